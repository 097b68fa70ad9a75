"""Clips, networks and references that the tests make for themselves."""
