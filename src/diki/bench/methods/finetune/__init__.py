"""Methods that train all of the model, with the recipe of `plain.py`."""
