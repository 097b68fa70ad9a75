"""Slows clients' images while cameras drop frames.

The batcher shares out the device. But reading requests and decoding them also take the GIL and the
cores, which cameras may be short of first. Clients wait for their answers, so pacing their images
slows all of that work.
"""

import time
from collections.abc import Callable

_CHECK_SECONDS, _IDLE_SECONDS = 0.25, 2.0
# However many frames are dropped, 20 images a second go in.
_MAX_INTERVAL_SECONDS = 0.05
_RECOVERY = 0.9


class ImagePacer:
    """Halves the rate of images after each check that finds new drops, and otherwise raises it.

    For one thread at a time. `count_drops` gives how many frames the cameras have dropped so far.
    """

    def __init__(
        self, count_drops: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._count_drops, self._clock = count_drops, clock
        self._drops, self._images, self._interval = count_drops(), 0, 0.0
        self._checked_at = self._next_at = clock()

    def delay(self) -> float:
        """How many seconds the next image must wait."""
        now = self._clock()
        self._images += 1
        if (elapsed := now - self._checked_at) >= _CHECK_SECONDS:
            drops = self._count_drops()
            if elapsed > _IDLE_SECONDS:
                self._interval = 0.0
            elif drops > self._drops:
                self._interval = min(_MAX_INTERVAL_SECONDS, 2 * elapsed / self._images)
            else:
                self._interval *= _RECOVERY ** (elapsed / _CHECK_SECONDS)
            self._drops, self._images, self._checked_at = drops, 0, now
        # A short lag is made up for, so that a rate which is no limit delays no burst.
        start = max(self._next_at, now - _MAX_INTERVAL_SECONDS)
        self._next_at = start + self._interval
        return max(0.0, start - now)
