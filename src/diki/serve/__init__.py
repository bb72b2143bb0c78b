"""A read-only HTTP server for one bank."""
