"""Moved."""

from .old_calls import VideoReader as VideoReader  # fmt: skip  # SHIM
