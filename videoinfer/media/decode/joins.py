"""Moved."""

from .tracks import demux as demux  # fmt: skip  # SHIM
