"""Moved."""

from .base import CpuDevice as CpuDevice  # fmt: skip  # SHIM
