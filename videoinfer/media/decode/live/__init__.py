"""Live sources: cameras, and files replayed at their own pace. See docs/live.md."""

from .pacer import Timer
from .reader import LiveReader
from .sequence import LiveFrame
from .timing import LiveTimeouts

__all__ = ["LiveFrame", "LiveReader", "LiveTimeouts", "Timer"]
