"""Backpressure for files: when those that wait may be opened."""

import threading
from collections import deque

from ..util.threads import PoolTask


class FileQueue:
    """Starts the files that wait, so that `limit` are read at once. Thread-safe.

    Attributes:
        reading_seconds: Summed over files: time spent decoding.
        stalled_seconds: Likewise, time spent waiting for credits.
    """

    def __init__(self, limit: int) -> None:
        self.reading_seconds = self.stalled_seconds = 0.0
        self._limit = limit
        self._lock = threading.Lock()
        self._waiting: deque[PoolTask] = deque()
        self._open = self._parked = self._unconsumed = 0

    def add(self, file: PoolTask) -> None:
        self._waiting.append(file)
        self.update()

    def update(self, *, closed: int = 0, parked: int = 0, consumed: int = 0) -> None:
        """So many more have been closed, wait for a compiler, or have had their end consumed."""
        with self._lock:
            self._open, self._parked = self._open - closed, self._parked + parked
            self._unconsumed -= consumed
            # Parked files give up their places, but not without end: each keeps its decoder.
            places = self._limit + min(self._parked, self._limit)
            # Files shorter than their credits end at once, and would otherwise pile up.
            while self._waiting and self._open < places and self._unconsumed < 4 * self._limit:
                self._open, self._unconsumed = self._open + 1, self._unconsumed + 1
                self._waiting.popleft().start()
