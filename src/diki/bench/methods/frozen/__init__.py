"""Methods that read the frozen features and train nothing in the model."""
