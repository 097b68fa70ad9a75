"""Moved."""

from .counting import CountOptions as CountOptions  # SHIM
from .counting import CountTotals as CountTotals  # SHIM
from .counting import LineOptions as LineOptions  # SHIM
from .counting import ZoneOptions as ZoneOptions  # SHIM
