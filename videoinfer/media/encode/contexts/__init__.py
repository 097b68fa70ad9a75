"""Moved."""

from ..backends import Family as Family  # fmt: skip  # SHIM
from ..backends import nvenc_gpu as nvenc_gpu  # fmt: skip  # SHIM
from ..backends import try_encoder as try_encoder  # fmt: skip  # SHIM
