"""Pixels to named features: the passes, one batching loop and one cache."""
