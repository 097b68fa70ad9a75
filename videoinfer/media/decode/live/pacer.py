"""One thread that keeps the time for all live sources."""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable

from ....util.threads import start_thread

log = logging.getLogger(__name__)

# Each waking takes the GIL from a thread that has work, so calls are gathered for this long.
_REST_SECONDS = 0.003


class Timer:
    """Calls functions when they are due, never early. Its thread starts with the first one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._calls: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._wake_if_before = -math.inf
        self._closed = False
        self._thread: threading.Thread | None = None

    def call_at(self, due: float, function: Callable[[], None]) -> None:
        """`due` is a `time.monotonic()`. The function must return at once."""
        with self._lock:
            if self._closed:
                return
            heapq.heappush(self._calls, (due, next(self._order), function))
            if due < self._wake_if_before:
                self._wake_if_before = -math.inf
                self._changed.notify()
            elif self._thread is None:
                self._thread = start_thread("pacer", self._work)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._calls.clear()
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        while functions := self._wait():
            for function in functions:
                try:
                    function()
                except Exception:
                    # Every other source depends on this thread.
                    log.exception("a live source's timer failed")
            time.sleep(_REST_SECONDS)

    def _wait(self) -> list[Callable[[], None]]:
        """All that is due, or nothing once closed."""
        calls, due = self._calls, list[Callable[[], None]]()
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                while calls and calls[0][0] <= now:
                    due.append(heapq.heappop(calls)[2])
                if due:
                    break
                self._wake_if_before = calls[0][0] if calls else math.inf
                self._changed.wait(calls[0][0] - now if calls else None)
                self._wake_if_before = -math.inf
        return due
