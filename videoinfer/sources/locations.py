"""Moved."""

from .spec import Location as Location  # fmt: skip  # SHIM
from .spec import local_path as local_path  # fmt: skip  # SHIM
from .spec import locate as locate  # fmt: skip  # SHIM
