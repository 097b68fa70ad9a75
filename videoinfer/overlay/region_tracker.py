"""Moved."""

from .regions import LOOKBACK_SECONDS as LOOKBACK_SECONDS  # SHIM
from .regions import RegionTracker as RegionTracker  # SHIM
