"""Live sources: cameras, and files replayed at their own pace. See docs/live.md."""

from .feed import Feed
from .pacer import Pacer
from .sequence import LiveFrame
from .timing import Timing

__all__ = ["Feed", "LiveFrame", "Pacer", "Timing"]
