"""Moved."""

from . import DrawOptions as DrawOptions  # SHIM
