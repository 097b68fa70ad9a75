"""Finds the entries of an output folder's index that match words or a picture."""
