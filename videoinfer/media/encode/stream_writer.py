"""Moved."""

from .live_writers import StreamWriter as StreamWriter  # fmt: skip  # SHIM
