"""Deletes the oldest of live sources' output, and warns of a disk that is nearly full.

Note [Sweeps]: the folder is the only list of what it holds, since workers, earlier runs and users
all change it. Each group of files is swept by itself, and rests in proportion to what that cost.
So millions of crops are seldom listed, and do not delay the count of recordings. What is written
during a rest is then a like share of the whole, however large that is.
"""

import heapq
import logging
import math
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import NamedTuple, get_args

from ..config import RunConfig
from ..util.open_files import is_being_written
from ..util.sweep import Sweep
from ..util.threads import start_thread
from .disk_space import DiskSpace, DiskState
from .history import keeping_totals
from .live_files import RECORDS_ENDING, FileGroup, LiveFile, LiveFiles, record_of
from .output_dir import OutputDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 0.5
_DELETING_SECONDS = 0.1
_CLOSING_SECONDS = 0.3
# Of its files, a group remembers only the oldest: so many, and one in 32 of all.
_MIN_REMEMBERED = 20_000
# A file is locked only just after it is made, and crops and tables not at all.
_FRESH_SECONDS, _FRESH_TABLE_SECONDS = 1.0, 600.0
_REMINDER_SECONDS = 3600.0
_TAIL_BYTES = 2**18


class _Candidate(NamedTuple):
    """A file that may be deleted. `end` is the time of the last that it holds."""

    end: float
    file: LiveFile
    size: int
    modified: float


class _Inventory:
    """What the last sweep found of one group of files, less what has been deleted since.

    Attributes:
        size: In bytes. None until it has been swept.
        oldest: The oldest first.
        has_more: There are later files than those.
    """

    def __init__(self, files: LiveFiles, group: FileGroup, rotate_seconds: int) -> None:
        self.size: int | None = None
        self.oldest = deque[_Candidate]()
        self.has_more = False
        self.sweep = Sweep(self._swept, _SWEEP_SECONDS)
        self._files, self._group, self._rotate_seconds = files, group, rotate_seconds
        self._counted, self._has_shrunk = 0, False

    def note_gone(self, size: int) -> None:
        # A sweep under way may not have counted it. Too low a sum only puts off a deletion.
        self._counted -= size
        self.size, self._has_shrunk = (self.size or 0) - size, True

    def needs_sweep(self) -> bool:
        """Whether its oldest file is unknown. A sweep would not help if none could be deleted."""
        return self.size is None or (self.has_more and self._has_shrunk and not self.oldest)

    def _swept(self) -> Iterator[None]:
        # No file that is left out starts before the horizon.
        self._counted, count, horizon = 0, 0, math.inf
        newest_first = list[tuple[float, LiveFile, int, float]]()
        for found in self._files.scan(self._group):
            if found:
                file, status = found
                # A small file takes a whole block.
                size = max(status.st_size, status.st_blocks * 512)
                self._counted, count = self._counted + size, count + 1
                if file.start < horizon:
                    heapq.heappush(newest_first, (-file.start, file, size, status.st_mtime))
                if len(newest_first) > _MIN_REMEMBERED + count // 32:
                    horizon = min(horizon, -heapq.heappop(newest_first)[0])
            yield
        oldest = list[_Candidate]()
        following: dict[tuple[str, str], float] = {}
        last_times: dict[str, float] = {}
        while newest_first:
            _, file, size, modified = heapq.heappop(newest_first)
            # Copying a folder makes every file look new, so the names bound that time.
            end = following.get((file.camera, file.ending))
            if self._group == "crops":
                end = file.start + 1
            elif end is None and modified > file.start + self._rotate_seconds + 60:
                end = self._end_of_last(file, last_times)
            following[file.camera, file.ending] = file.start + 1
            end = max(file.start, min(modified, end or math.inf))
            if end <= horizon + 1:
                oldest.append(_Candidate(end, file, size, modified))
            yield
        self.oldest, self.has_more = deque(sorted(oldest)), horizon < math.inf
        self.size, self._has_shrunk = self._counted, False

    def _end_of_last(self, file: LiveFile, known: dict[str, float]) -> float | None:
        """By the last of the records of the same start, if there are any."""
        path = file.path.removesuffix(file.ending) + RECORDS_ENDING
        with suppress(OSError):
            if path not in known and (records := self._files.open(path)):
                with records:
                    records.seek(max(0, records.seek(0, os.SEEK_END) - _TAIL_BYTES))
                    tail = (record_of(file.camera, line) for line in records.readlines()[::-1])
                    if last := next(filter(None, tail), None):
                        known[path] = last.wall_time
        return known.get(path)


class Retention:
    """Looks after a folder in which live sources write, for all of a run's processes.

    It deletes nothing unless `config` has `keep` or `max_disk`. See Note [Sweeps].

    Attributes:
        disk: As of a moment ago.
        deleted_files: By this run, as is `deleted_bytes`.
    """

    def __init__(self, folder: OutputDir, config: RunConfig) -> None:
        self.disk = DiskState()
        self.deleted_files = self.deleted_bytes = 0
        self._folder, self._files = folder, LiveFiles(folder)
        self._keep_seconds = config.keep_seconds or math.inf
        self._max_bytes = config.max_disk_bytes or math.inf
        groups = get_args(FileGroup) if config.keep or config.max_disk else ()
        self._inventories = [_Inventory(self._files, g, config.rotate_seconds) for g in groups]
        self._discovery = Sweep(self._files.discover, math.inf) if groups else None
        self._space = DiskSpace()
        self._warned_at = self._failed_at = -math.inf
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def kept_bytes(self) -> int | None:
        """Of live sources' output. None if it is not counted, or not yet."""
        sizes = [inventory.size for inventory in self._inventories]
        return sum(filter(None, sizes)) if sizes and None not in sizes else None

    def make_room(self) -> None:
        """Before `start`: if the disk is too full for a run to begin, delete what is due now."""
        while "crops" in self._space.state(self._folder.path).shortages and self.step():
            pass

    def start(self) -> None:
        self._thread = start_thread("retention", self._work)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        pause = 0.0
        while not self._closing.wait(pause):
            started = time.monotonic()
            has_more = self.step()
            # Frames come first, so it takes at most half of the GIL's time.
            pause = min(time.monotonic() - started, _POLL_SECONDS) if has_more else _POLL_SECONDS
        # For the files that the run has just closed, and for a run that was short.
        deadline = time.monotonic() + _CLOSING_SECONDS
        for inventory in self._inventories:
            inventory.sweep.hurry()
        while self.step() and time.monotonic() < deadline:
            pass

    def step(self) -> bool:
        """Do a short piece of work. True if there is more to do at once."""
        self._watch_disk()
        if self._discovery and self._discovery.advance():
            return True
        self._discovery = None
        is_sweeping = [inventory.sweep.advance() for inventory in self._inventories]
        deadline = time.monotonic() + _DELETING_SECONDS
        while inventory := self._due():
            self._take_oldest(inventory)
            if inventory.needs_sweep():
                inventory.sweep.hurry()
                return True
            if time.monotonic() > deadline:
                return True
        return any(is_sweeping)

    def _watch_disk(self) -> None:
        before, self.disk = self.disk, self._space.state(self._folder.path)
        if warning := self.disk.warning:
            if not before.shortages or time.monotonic() > self._warned_at + _REMINDER_SECONDS:
                self._warned_at = time.monotonic()
                log.warning("%s", warning)
        elif before.shortages and self.disk.usage:
            log.info("The output folder's disk has room again.")

    def _due(self) -> _Inventory | None:
        """The one with the oldest file of all, if that must go."""
        having = [inventory for inventory in self._inventories if inventory.oldest]
        if not (first := min(having, key=lambda own: own.oldest[0], default=None)):
            return None
        if first.oldest[0].end < time.time() - self._keep_seconds:
            return first
        is_known = not any(inventory.needs_sweep() for inventory in self._inventories)
        return first if is_known and (self.kept_bytes or 0) > self._max_bytes else None

    def _take_oldest(self, inventory: _Inventory) -> None:
        candidate = inventory.oldest.popleft()
        try:
            if self._is_foreign(candidate.file):
                inventory.size = (inventory.size or 0) - candidate.size
            elif self._delete(candidate):
                inventory.note_gone(candidate.size)
                self.deleted_files += 1
                self.deleted_bytes += candidate.size
        except FileNotFoundError:
            inventory.note_gone(candidate.size)
        except OSError as error:
            if time.monotonic() > self._failed_at + _REMINDER_SECONDS:
                self._failed_at = time.monotonic()
                log.warning("%s is not deleted: %s", candidate.file.path, error.strerror or error)

    def _is_foreign(self, file: LiveFile) -> bool:
        """Whether the records of its name are another source's, as when the ledger was lost."""
        stem = file.path.removesuffix(file.ending)
        if file.ending == ".jpg":
            return False
        if os.path.lexists(self._folder.unfinished_path(stem)):
            return True
        line = self._files.first_line(stem + RECORDS_ENDING)
        # A crash can leave a file with no whole line, or with zeros.
        start = line.partition(b"\0")[0]
        if b'{"source":'.startswith(start[:10]) and not start.endswith(b"\n"):
            return False
        return not record_of(file.camera, line)

    def _delete(self, candidate: _Candidate) -> bool:
        """False if it is in use."""
        file = candidate.file
        below, _, name = file.path.rpartition("/")
        with self._files.directory(below) as parent:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            fresh_seconds = _FRESH_TABLE_SECONDS if name.endswith(".part") else _FRESH_SECONDS
            if (
                not stat.S_ISREG(status.st_mode)
                or status.st_mtime != candidate.modified
                or abs(time.time() - status.st_mtime) < fresh_seconds
                or is_being_written(self._folder.path / file.path)
            ):
                return False
            keeping = keeping_totals(self._folder, file.camera, file.path)
            with keeping if file.ending == RECORDS_ENDING else nullcontext():
                os.unlink(name, dir_fd=parent)
        return True
