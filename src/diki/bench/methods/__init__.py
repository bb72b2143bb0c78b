"""The methods that the benchmark compares, one to a file."""
