"""Long work that is repeated in the background, at a cost that does not grow with its length."""

import time
from collections.abc import Callable, Iterator

_SLICE_SECONDS = 0.05
# The pause after a sweep, in multiples of the processor time that it took.
_REST = 60
# A sweep may also have done a backlog of other work, which says nothing of the next one.
_MAX_REST_SECONDS = 1800.0


class Sweep:
    """Runs a generator in slices, and again after a rest. For one thread."""

    def __init__(self, steps: Callable[[], Iterator[object]], min_rest_seconds: float) -> None:
        self._steps, self._min_rest_seconds = steps, min_rest_seconds
        self._running: Iterator[object] | None = None
        self._due = self._cpu_seconds = 0.0

    def restart(self) -> None:
        """Give up any that is under way, and begin the next without a rest."""
        self._running, self._due = None, 0.0

    def hurry(self) -> None:
        """End the rest, if it is resting."""
        self._due = 0.0

    def advance(self) -> bool:
        """Do a slice, if one is due. True if there is more to do at once."""
        started, cpu_before = time.monotonic(), time.thread_time()
        if not self._running:
            if started < self._due:
                return False
            self._running, self._cpu_seconds = self._steps(), 0.0
        has_more = any(time.monotonic() - started > _SLICE_SECONDS for _ in self._running)
        self._cpu_seconds += time.thread_time() - cpu_before
        if not has_more:
            rest = min(max(self._min_rest_seconds, _REST * self._cpu_seconds), _MAX_REST_SECONDS)
            self._running, self._due = None, time.monotonic() + rest
        return has_more
