"""Writing results out."""
