"""Moved."""

from .discovery import IMAGE_SUFFIXES as IMAGE_SUFFIXES  # fmt: skip  # SHIM
from .discovery import UNREAD_IMAGE_SUFFIXES as UNREAD_IMAGE_SUFFIXES  # fmt: skip  # SHIM
