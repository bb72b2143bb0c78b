"""Class-incremental methods: prompts and a linear head on an image model."""
