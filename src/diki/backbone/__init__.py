"""The frozen model: one block and tower, with each family's weights mapped onto it."""
