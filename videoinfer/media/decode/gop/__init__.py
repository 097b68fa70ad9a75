"""Moved."""

from ..old_calls import DecodeHints as DecodeHints  # fmt: skip  # SHIM
