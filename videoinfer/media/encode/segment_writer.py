"""Moved."""

from .live_writers import SegmentWriter as SegmentWriter  # fmt: skip  # SHIM
