"""Labelled sets, image decoding and batching."""
