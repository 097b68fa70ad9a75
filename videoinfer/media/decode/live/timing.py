"""Moved."""

from .packets import LiveTimeouts as LiveTimeouts  # fmt: skip  # SHIM
