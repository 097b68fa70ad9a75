"""A job: sources in, a folder of results out."""
