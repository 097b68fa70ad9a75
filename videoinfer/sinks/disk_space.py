"""How much room the output folder's disk has, and what live sources give up when it has little."""

import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

log = logging.getLogger(__name__)

# In the order in which they are given up. The index's entries go with the crops.
Evidence = Literal["recordings", "clips", "crops"]
EVIDENCE: tuple[Evidence, ...] = get_args(Evidence)
# In reserves of free space. Below the last, all that is left is for records.
_THRESHOLDS = {"warning": 5, "recordings": 3, "clips": 2, "crops": 1}
# So that a disk near a threshold does not start and stop a recording every second.
_HYSTERESIS = 0.5
_WARNING_SHARE = 0.05
_CHECK_SECONDS = 0.25


class DiskUsage(NamedTuple):
    """A file system's size and what is left of it. One without a fixed number of inodes has 0."""

    total_bytes: int
    free_bytes: int
    total_inodes: int = 0
    free_inodes: int = 0


def disk_usage(folder: Path) -> DiskUsage | None:
    """None if the folder is not there, or its file system does not say."""
    try:
        status = os.statvfs(folder)
    except OSError:
        return None
    total, free = status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize
    return DiskUsage(total, free, status.f_files, status.f_favail) if total else None


class DiskState(NamedTuple):
    """What a disk has left. `shortages` has "warning", and whichever of `EVIDENCE` is given up."""

    usage: DiskUsage | None = None
    shortages: tuple[str, ...] = ()

    def after(self, usage: DiskUsage | None) -> "DiskState":
        if not usage:
            return DiskState()
        total, room = usage.total_bytes, float(usage.free_bytes)
        if usage.total_inodes:
            room = min(room, total * usage.free_inodes / usage.total_inodes)
        # 5 MB of 100 MB, 500 MB of 100 GB, and 20 GB of 10 TB.
        reserve = min(total / 20, max(500e6, total / 500))
        limits = {name: count * reserve for name, count in _THRESHOLDS.items()}
        limits["warning"] = max(limits["warning"], total * _WARNING_SHARE)
        for name in self.shortages:
            limits[name] += _HYSTERESIS * reserve
        return DiskState(usage, tuple(name for name, limit in limits.items() if room < limit))

    @property
    def warning(self) -> str | None:
        """For the operator, in whole sentences."""
        if not (self.shortages and (usage := self.usage)):
            return None
        left = f"{_size(usage.free_bytes)} of {_size(usage.total_bytes)}"
        if usage.free_inodes * usage.total_bytes < usage.free_bytes * usage.total_inodes:
            left = f"{usage.free_inodes:,} of {usage.total_inodes:,} inodes"
        effect = ""
        if given_up := self.shortages[1:]:
            effect = f" Cameras' {_listed(given_up)} are not saved, to leave room for results."
        is_full = not usage.free_bytes or (usage.total_inodes and not usage.free_inodes)
        return (
            f"The output folder's disk is {'' if is_full else 'nearly '}full: "
            f"{left} are free.{effect} "
            "Make room, or keep less with --keep or --max-disk."
        )


def _listed(kinds: Sequence[str]) -> str:
    *first, last = [*kinds, "index entries"] if "crops" in kinds else kinds
    return " and ".join(filter(None, [", ".join(first), last]))


def _size(count: int) -> str:
    power = min(4, max(2, (len(str(count)) - 1) // 3))
    return f"{count / 1000**power:.1f} {('MB', 'GB', 'TB')[power - 2]}"


class DiskSpace:
    """Answers from a look at the disk that is at most a moment old. Safe from any thread.

    A pipeline's sinks share one, as `context.service(DiskSpace)`.
    """

    def __init__(self) -> None:
        self._state, self._due = DiskState(), -math.inf
        self._given_up: dict[Evidence, bool] = {}

    def state(self, folder: Path) -> DiskState:
        if (now := time.monotonic()) >= self._due:
            self._state = self._state.after(disk_usage(folder))
            self._due = now + _CHECK_SECONDS
        return self._state

    def has_room(self, folder: Path, kind: Evidence) -> bool:
        """Whether a live source may write more of that kind. Not for an inference thread."""
        is_short = kind in self.state(folder).shortages
        if is_short != self._given_up.get(kind, False):
            self._given_up[kind], listed = is_short, _listed([kind])
            if is_short:
                log.warning("Cameras' %s are not saved while the disk is nearly full.", listed)
            else:
                log.info("Cameras' %s are saved again.", listed)
        return not is_short
