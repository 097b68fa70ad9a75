"""Moved."""

from .tracker import TrackOptions as TrackOptions  # SHIM
