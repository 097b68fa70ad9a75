"""Slows clients' images while the cameras fall behind.

The batcher shares out the device. But reading requests and decoding them also take the GIL and the
cores, which cameras may be short of first. Clients wait for their answers, so pacing their images
slows all of that work.

A shortage of those delays all of a process's cameras alike. One that is behind by itself has a bad
network or a slow graph, which slower clients would not mend.
"""

import time
from collections.abc import Callable, Iterable

from ..runtime.live_source import LiveSource

_CHECK_SECONDS = 0.1
# However far behind the cameras are, 10 images a second go in.
_MAX_INTERVAL_SECONDS = 0.1
_RECOVERY = 0.9
# A larger image counts as several.
_IMAGE_PIXELS = 500_000


class ImagePacer:
    """Halves the rate of images at each check that finds most cameras behind, and else raises it.

    For one thread at a time.
    """

    def __init__(
        self,
        cameras: Callable[[], Iterable[LiveSource]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._cameras, self._clock = cameras, clock
        self._images = self._interval = 0.0
        self._checked_at = self._next_at = clock()

    def delay(self, pixels: int) -> float:
        """How many seconds the next image, which has so many pixels, must wait."""
        now, images = self._clock(), max(1, pixels / _IMAGE_PIXELS)
        self._images += images
        if (elapsed := now - self._checked_at) >= _CHECK_SECONDS:
            behind = [own.is_behind for own in self._cameras() if own.state == "running"]
            if 2 * sum(behind) > len(behind):
                self._interval = min(_MAX_INTERVAL_SECONDS, 2 * elapsed / self._images)
            else:
                self._interval *= _RECOVERY ** (elapsed / _CHECK_SECONDS)
            self._images, self._checked_at = 0, now
        # A short lag is made up for, so that a rate which is no limit delays no burst.
        start = max(self._next_at, now - _MAX_INTERVAL_SECONDS)
        self._next_at = start + images * self._interval
        return max(0.0, start - now)
