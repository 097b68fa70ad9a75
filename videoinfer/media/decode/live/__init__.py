"""Live sources: cameras, and files replayed at their own pace. See docs/live.md."""

from .old_calls import LiveReader as LiveReader  # fmt: skip  # SHIM
from .packets import LiveTimeouts as LiveTimeouts  # fmt: skip  # SHIM
from .packets import Timer as Timer  # fmt: skip  # SHIM
from .reader import LiveFrame as LiveFrame  # fmt: skip  # SHIM
