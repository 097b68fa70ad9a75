"""The search index of an output folder: what goes into it, and where it is kept."""
