"""Moved."""

from .preprocess import bounded_plane as bounded_plane  # fmt: skip  # SHIM
from .preprocess import rgb_levels as rgb_levels  # fmt: skip  # SHIM
