"""Moved."""

from .loaded import errors_naming as errors_naming  # fmt: skip  # SHIM
