"""When a live source's records and recordings go to a new file."""

import math
import os
import time
from contextlib import suppress

from ..config import RunConfig
from .history import history_folder
from .output_dir import OutputDir

# Retention deletes only whole, closed files. So each is at most this part of its limits.
_FILES_IN_KEEP = 10
_FILES_IN_SHARE = 16
_COUNT_SECONDS = 2.0
# Frames that are on their way may still belong to a period that has just ended.
_IDLE_SECONDS = 3.0


class Rotation:
    """At each multiple of `rotate_seconds` in UTC, and sooner if retention needs that.

    Attributes:
        has_retention: Whether there is a limit on age or size.
    """

    def __init__(self, config: RunConfig) -> None:
        self.has_retention = bool(config.keep or config.max_disk)
        self._seconds = self._part_seconds = config.rotate_seconds
        if keep := config.keep_seconds:
            parts = math.ceil(self._seconds * _FILES_IN_KEEP / keep)
            self._part_seconds = math.ceil(self._seconds / parts)
        self._folder = OutputDir(config.out) if config.out else None
        self._max_bytes = config.max_disk_bytes
        self._cameras, self._count_due = 1, 0.0

    def period(self, wall_time: float) -> range:
        """The seconds that may share a file with this one."""
        whole, into = divmod(int(wall_time), self._seconds)
        start = whole * self._seconds + into - into % self._part_seconds
        return range(start, min(start + self._part_seconds, (whole + 1) * self._seconds))

    def is_too_large(self, size: int) -> bool:
        if not (self._max_bytes and self._folder):
            return False
        if time.monotonic() > self._count_due:
            self._count_due = time.monotonic() + _COUNT_SECONDS
            # By their histories, so that those of other workers count too.
            with suppress(OSError), os.scandir(history_folder(self._folder)) as entries:
                self._cameras = max(1, sum(1 for _ in entries))
        return size * _FILES_IN_SHARE * self._cameras > self._max_bytes

    def is_overdue(self, started: float) -> bool:
        """Whether to close a file without waiting for a frame, since its camera may be down."""
        return self.has_retention and time.time() > self.period(started).stop + _IDLE_SECONDS
