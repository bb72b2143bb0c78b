"""Pixels to named features: the passes, one batching loop, and caches on disk and in memory."""
