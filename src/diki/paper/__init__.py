"""DIKI as published (Tang et al., arXiv 2407.05342): two towers and a Gaussian gate."""
