"""What to do about packets that have waited too long."""

from __future__ import annotations

import math
from typing import Literal

from .timing import LiveTimeouts

_HUNGRY_SECONDS = 1.0


class DropPolicy:
    """Tells a hiccup, which is worth catching up, from overload, where that only adds work."""

    def __init__(self, timing: LiveTimeouts) -> None:
        self._timing = timing
        self._late_at = -math.inf
        self._catch_up_until = -math.inf
        self._dropping_since: float | None = None

    def verdict(self, now: float, due: float) -> Literal["deliver", "decode", "drop"]:
        """For a late packet with no due keyframe behind it. "decode" withholds its frame."""
        if self._dropping_since is not None and now - self._dropping_since > _HUNGRY_SECONDS:
            # Otherwise a feed whose turn always comes late would never show anything.
            return "deliver"
        allowance = self._timing.catch_up_seconds
        # Under lasting overload packets are late again and again, which earns no second chance.
        if now - self._late_at > 3 * allowance:
            self._catch_up_until = now + allowance
        self._late_at = now
        return "decode" if now < self._catch_up_until and now - due < 2 * allowance else "drop"

    def dropped(self, now: float) -> None:
        if self._dropping_since is None:
            self._dropping_since = now

    def clear(self) -> None:
        """The feed is not going hungry."""
        self._dropping_since = None
