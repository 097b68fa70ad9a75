"""The cost of one stage or feature."""
