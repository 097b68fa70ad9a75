"""Moved."""

from .gpu import CaptureLock as CaptureLock  # fmt: skip  # SHIM
