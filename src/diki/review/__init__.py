"""Checking a bank: how often it is right, where it looks, and which labels it needs."""
