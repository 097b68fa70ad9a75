"""Moved."""

from .spec import OTHER_TIME as OTHER_TIME  # fmt: skip  # SHIM
from .spec import FileSignature as FileSignature  # fmt: skip  # SHIM
