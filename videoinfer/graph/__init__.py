"""Graphs: which models run on which frames of each source."""
