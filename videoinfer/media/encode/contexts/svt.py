"""Moved."""

from ..backends import svt_restrained as svt_restrained  # fmt: skip  # SHIM
