"""Moved."""

from .tracker.state import track_infos_of as track_infos_of  # SHIM
