"""Checking a bank: how often it is right, and where it looks."""
