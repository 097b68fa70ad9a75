"""Tells when files have been saved."""

import os
import time
from collections.abc import Sequence
from pathlib import Path


class FileWatch:
    """Watches some files, by being asked now and then.

    They are looked at by name, so it makes no difference whether an editor writes in place or
    renames, or whether a link is switched or the file is on another machine.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._read = self._seen = self._stamps()
        self._seen_since = time.monotonic()

    def _stamps(self) -> list[object]:
        return [_stamp(path) for path in self._paths]

    def note_read(self) -> None:
        """Call it just before they are read."""
        self._read = self._stamps()

    def saved(self) -> bool:
        """True once they have changed, and then stayed the same from one call to the next."""
        before, self._seen = self._seen, self._stamps()
        if self._seen != before:
            self._seen_since = time.monotonic()
        return self._read != self._seen == before

    def is_quiet_for(self, seconds: float) -> bool:
        """Whether they are still as `saved` last saw them, and have been for so long."""
        return self._stamps() == self._seen and time.monotonic() - self._seen_since >= seconds


def _stamp(path: Path) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
