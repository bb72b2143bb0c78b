"""The methods that the benchmark compares: a folder for each family, a file for each method."""
