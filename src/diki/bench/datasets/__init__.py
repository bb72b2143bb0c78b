"""A protocol's tasks as labelled sets: the 11 MTIL datasets, and any others."""
