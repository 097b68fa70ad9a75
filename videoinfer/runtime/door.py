"""Lets live frames into the graphs no faster than they come out, and each source in its turn.

Note [Delay under overload]: a frame's time in its graph is the number of frames inside over the
rate at which they leave. So the door keeps that number within a window, which it sets from the
times that it sees. Sources that find it shut queue up; a frame that waits too long is dropped.
A source that has lately dropped any sends its newest frames when its turn comes, and drops the rest.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

_TARGET_SECONDS = 0.15
# The share of the window that the frames of one whole window replace.
_LEARNING = 0.7

Wake = Callable[[], None]


class Door:
    """Thread-safe. A source is known by the function that wakes it.

    Args:
        least: The window never gets smaller, so that the workers have something to do.
    """

    def __init__(self, least: int) -> None:
        self.inside = 0
        self.window = float(least)
        self._least = least
        self._lock = threading.Lock()
        self._sources = 0
        self._queue: dict[Wake, None] = {}
        # Places that are kept for the sources whose turn has come, and count as inside.
        self._granted: dict[Wake, int] = {}
        # Those that had no frame when their turn came.
        self._owed: set[Wake] = set()

    def join(self) -> None:
        with self._lock:
            self._sources += 1

    def leave(self, source: Wake) -> None:
        with self._lock:
            self._sources -= 1
            self._queue.pop(source, None)
            self._owed.discard(source)
            self.inside -= self._granted.pop(source, 0)
            self._grant()

    def admit(self, source: Wake, waiting: int) -> int:
        """How many of its waiting frames may enter now. If none, it is woken in its turn."""
        with self._lock:
            if granted := self._granted.pop(source, 0):
                count = min(waiting, max(granted, self._room(granted)))
                self.inside += count - granted
                if not count:
                    self._owed.add(source)
                self._grant()
                return count
            if not waiting:
                return 0
            if source in self._owed or (not self._queue and self.inside < self.window):
                self._owed.discard(source)
                count = min(waiting, max(self._share(), self._room(0)))
                self.inside += count
                return count
            self._queue[source] = None
            return 0

    def release(self, count: int, inside_at_entry: int, seconds: float) -> None:
        """So many frames have come out, that long after they entered."""
        with self._lock:
            self.inside -= count
            fitting = inside_at_entry * _TARGET_SECONDS / max(seconds, 1e-3)
            weight = min(1.0, count / max(inside_at_entry, 1)) * _LEARNING
            self.window = max(self._least, self.window + (fitting - self.window) * weight)
            if self._queue:
                self._grant()

    def _share(self) -> int:
        return max(1, round(self.window / max(self._sources, 1)))

    def _room(self, own: int) -> int:
        """What is left when each source in the queue has had its share."""
        return int(self.window) - (self.inside - own) - len(self._queue) * self._share()

    def _grant(self) -> None:
        while self._queue and self.inside < self.window:
            source = next(iter(self._queue))
            del self._queue[source]
            self._granted[source] = share = self._share()
            self.inside += share
            source()
