"""The methods that a bank learns, measured through the code that users run."""
