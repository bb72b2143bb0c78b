"""The paper's analyses, each a short list of runs."""
