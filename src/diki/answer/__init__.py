"""Answering from tasks, in memory. Start at `ways`."""
