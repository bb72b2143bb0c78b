"""Methods that train prompts for each task of a vision-language model."""
