"""Moved."""

from .text import check_font as check_font  # SHIM
