"""Backpressure for files: when those that wait may be opened."""

import threading
from pathlib import Path

from ..util.threads import PoolTask
from .format_queue import FormatQueue

_SNIFFING_SECONDS, _FIRST_SNIFFING_SECONDS = 0.005, 0.05
# A GPU's default limit. With half as many files open, each of its decoding engines has one.
_USUAL_LIMIT = 16


class FileQueue:
    """Starts the files that wait, so that `limit` are read at once, or as many as fit in memory.

    Thread-safe.

    Attributes:
        reading_seconds: Summed over files: time spent decoding.
        stalled_seconds: Likewise, time spent waiting for credits.
    """

    def __init__(self, limit: int) -> None:
        self.reading_seconds = self.stalled_seconds = 0.0
        self._limit, self._max_bytes = limit, 0
        self._lock = threading.Lock()
        self._waiting = FormatQueue[PoolTask]()
        self._open = self._parked = self._unconsumed = 0
        self._has_looked = self._awaits_look = False
        # The bytes that files hold, and those that they wait for, in turn.
        self._reserved: dict[PoolTask, int] = {}
        self._wanted: dict[PoolTask, int] = {}

    def add(self, file: PoolTask, path: Path | None) -> None:
        """With its path, it may be read out of turn, after a file whose decoder it can take."""
        # Until formats are known the first starts alone, or the rest might all open decoders of
        # one format. That costs no time, since decoders open one by one anyway.
        with self._lock:
            self._awaits_look |= path is not None and not self._has_looked
        self._waiting.add(file, path)
        self.update()

    def look_ahead(self) -> None:
        """Learn the formats of a few more files. Call it after each turn. It reads the disk."""
        self._waiting.look_ahead(_SNIFFING_SECONDS if self._has_looked else _FIRST_SNIFFING_SECONDS)
        if not self._has_looked:
            with self._lock:
                self._has_looked, self._awaits_look = True, False
            self.update()

    def reserve(self, file: PoolTask, size: int, max_bytes: int) -> bool:
        """Claim a part of `max_bytes` until `close`. If False, it is woken once that is granted."""
        with self._lock:
            if file not in self._reserved:
                self._wanted[file], self._max_bytes = size, max_bytes
                self._grant()
            return file in self._reserved

    def awaits_memory(self, file: PoolTask) -> bool:
        return file in self._wanted

    def _grant(self) -> list[PoolTask]:
        granted = []
        for file, size in list(self._wanted.items()):
            # One file is always read, however large.
            if self._reserved and sum(self._reserved.values()) + size > self._max_bytes:
                break
            self._reserved[file] = self._wanted.pop(file)
            granted.append(file)
        return granted

    def close(self, file: PoolTask) -> None:
        """It has been read, and has given up its decoder."""
        with self._lock:
            self._open -= 1
            self._reserved.pop(file, None)
            self._wanted.pop(file, None)
            granted = self._grant()
        for other in granted:
            other.wake()
        self._waiting.finish(file)
        self.update()

    def update(self, *, parked: int = 0, consumed: int = 0) -> None:
        """Start what fits, now that so many more wait for a compiler or have been consumed."""
        with self._lock:
            self._parked, self._unconsumed = self._parked + parked, self._unconsumed - consumed
            # Parked files give up their places, but not without end: each keeps its decoder.
            places = 1 if self._awaits_look else self._limit + min(self._parked, self._limit)
            # Files shorter than their credits end at once, and would otherwise pile up.
            while self._open < places and self._unconsumed < 4 * self._limit:
                is_busy = 2 * (self._open - self._parked) >= max(self._limit, _USUAL_LIMIT)
                if (file := self._waiting.take(min_run=int(is_busy))) is None:
                    break
                self._open, self._unconsumed = self._open + 1, self._unconsumed + 1
                file.start()
