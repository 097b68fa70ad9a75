"""Deletes the oldest of live sources' output, and warns of a disk that is nearly full.

Note [Sweeps]: the folder is the only list of what it holds, since workers, earlier runs and users
all change it. Each group of files is swept by itself, and rests in proportion to what that cost.
So millions of crops are seldom listed, and do not delay the count of recordings. What is written
during a rest is then a like share of the whole, however large that is.

Note [A file's age]: it is that of the file's modification time. But copying a folder makes every
file look new, so the time in its name bounds that: by the start of the camera's next file, or by
how long such a file can last.
"""

import heapq
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from ..config import RunConfig
from ..sources.names import VIDEO_ENDING
from ..sources.spec import SourceSpec
from ..util.sweep import Sweep
from ..util.threads import start_thread
from .deletion import Candidate, FileDeleter
from .disk_space import DiskSpace, DiskState
from .index.expiry import IndexExpiry
from .live_files import RECORDS_ENDING, FileGroup, LiveFile, LiveFiles, bytes_on_disk
from .output_dir import OutputDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 0.5
_DELETING_SECONDS = 0.1
_CLOSING_SECONDS = 0.3
# Of its files, a group remembers only the oldest: four times as many as went since its last sweep.
_MIN_REMEMBERED, _MAX_REMEMBERED = 20_000, 200_000
_REMINDER_SECONDS = 3600.0
# The longest that a file lasts. An earlier run may have rotated its files less often than this one.
_MAX_SECONDS: dict[FileGroup, float] = {
    "segments": 86_400,
    "clips": 1200,
    "crops": 1,
    "thumbnails": 1,
}
_LATE_SECONDS = 60


class _Inventory:
    """What the last sweep found of one group of files, less what has been deleted since.

    Args:
        index: For thumbnails, whose entries count and go with them.

    Attributes:
        size: In bytes. None until it has been swept.
        oldest: The oldest first.
    """

    def __init__(
        self,
        files: LiveFiles,
        group: FileGroup,
        config: RunConfig,
        deleter: FileDeleter,
        index: IndexExpiry | None,
    ) -> None:
        self.size: int | None = None
        self.oldest = deque[Candidate]()
        self.sweep = Sweep(self._swept, _SWEEP_SECONDS)
        self._files, self._group, self._deleter, self._index = files, group, deleter, index
        self._rotate_seconds = config.rotate_seconds
        self._keep_seconds = config.keep_seconds or math.inf
        self._counted = self._gone = 0
        self._has_more = False

    def delete_oldest(self) -> None:
        if self._deleter.delete(candidate := self.oldest.popleft()):
            # A sweep under way may not have counted it. Too low a sum only puts off a deletion.
            self._counted -= candidate.size
            self.size = (self.size or 0) - candidate.size
            self._gone += 1
            if self._index:
                self._index.follow(candidate)

    def needs_sweep(self) -> bool:
        """Whether its oldest file is unknown. A sweep would not help if none could be deleted."""
        return self.size is None or bool(self._has_more and self._gone and not self.oldest)

    def _swept(self) -> Iterator[None]:
        # No file that is left out is older than the horizon.
        self._counted, horizon = 0, math.inf
        room = min(max(_MIN_REMEMBERED, 4 * self._gone), _MAX_REMEMBERED)
        newest_first = list[tuple[float, LiveFile, int, float, float]]()
        expiry = time.time() - self._keep_seconds
        entry_bytes = self._index.entry_bytes() if self._index else 0
        for found in self._files.scan(self._group):
            yield
            if not found:
                continue
            file, status = found
            size, modified = bytes_on_disk(status) + entry_bytes, status.st_mtime
            if self._index:
                # Its name has the start of a track of any length. See Note [An entry's age].
                file = file._replace(start=max(file.start, modified))
            # No tool sets the time of change, so here the file server's clock is behind.
            end = math.inf if status.st_ctime < file.start - _LATE_SECONDS else modified
            start = min(file.start, end)
            # At once, since a backlog would take many sweeps.
            is_due = self._group == "crops" and start + 1 < expiry
            if is_due and self._deleter.delete(Candidate(start, file, size, modified)):
                continue
            self._counted += size
            if start < horizon:
                heapq.heappush(newest_first, (-start, file, size, modified, end))
            if len(newest_first) > room:
                horizon = min(horizon, -heapq.heappop(newest_first)[0])
        oldest = list[Candidate]()
        following: dict[tuple[str, str], float] = {}
        while newest_first:
            _, file, size, modified, end = heapq.heappop(newest_first)
            # See Note [A file's age].
            if (next_start := following.get((file.camera, file.ending), 0)) > file.start:
                end = min(end, next_start + 1)
            following[file.camera, file.ending] = file.start
            end = self._bounded(file, end)
            if end <= horizon + 1:
                oldest.append(Candidate(end, file, size, modified))
            yield
        self.oldest, self._has_more = deque(sorted(oldest)), horizon < math.inf
        self.size, self._gone = self._counted, 0

    def _bounded(self, file: LiveFile, end: float) -> float:
        if self._group != "segments":
            return min(end, file.start + _MAX_SECONDS[self._group])
        if end <= file.start + self._rotate_seconds + _LATE_SECONDS:
            return end
        records = file.path.removesuffix(file.ending) + RECORDS_ENDING
        if (seconds := self._files.duration(file.camera, records)) is None:
            seconds = max(self._rotate_seconds, _MAX_SECONDS["segments"])
        elif file.ending == VIDEO_ENDING:
            # Its records may have gone to a new file sooner, for their size.
            seconds = max(seconds, self._rotate_seconds)
        return min(end, file.start + seconds + 1)


class Retention:
    """Looks after a folder in which live sources write, for all of a run's processes.

    It deletes nothing unless `config` has `keep` or `max_disk`. See Note [Sweeps].

    Args:
        sources: Gives those that the run has now, whose files stay wherever they lie.

    Attributes:
        disk: As of a moment ago.
    """

    def __init__(
        self,
        folder: OutputDir,
        config: RunConfig,
        sources: Callable[[], Iterable[SourceSpec]] = tuple,
    ) -> None:
        self.disk = DiskState()
        self._folder, self._files = folder, LiveFiles(folder, sources)
        self.deleter = FileDeleter(self._files)
        self._keep_seconds = config.keep_seconds or math.inf
        self._max_bytes = config.max_disk_bytes or math.inf
        groups = get_args(FileGroup) if config.keep or config.max_disk else ()
        self._index = index = IndexExpiry(self._files, self.deleter, self._keep_seconds)
        self._inventories = [
            _Inventory(self._files, g, config, self.deleter, index if g == "thumbnails" else None)
            for g in groups
        ]
        self._discovery = Sweep(self._files.discover, math.inf) if groups else None
        self._space = DiskSpace()
        self._reminders: dict[str, float] = {}
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def kept_bytes(self) -> int | None:
        """Of live sources' output. None if it is not counted, or not yet."""
        sizes = [inventory.size for inventory in self._inventories]
        return sum(filter(None, sizes)) if sizes and None not in sizes else None

    @property
    def failure(self) -> str | None:
        """Why something that is due cannot be deleted."""
        return self.deleter.failure or self._index.failure

    @property
    def warnings(self) -> list[str]:
        """For the operator."""
        return list(filter(None, [self.disk.warning, self.failure]))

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
        self._index.close()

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
        try:
            return self._delete_due() | self._index.advance()
        finally:
            self.deleter.release()
            self._warn()

    def _delete_due(self) -> bool:
        if self._discovery and self._discovery.advance():
            return True
        self._discovery = None
        is_sweeping = [inventory.sweep.advance() for inventory in self._inventories]
        deadline = time.monotonic() + _DELETING_SECONDS
        while inventory := self._due():
            inventory.delete_oldest()
            if inventory.needs_sweep():
                inventory.sweep.hurry()
                return True
            if time.monotonic() > deadline:
                return True
        return any(is_sweeping)

    def _warn(self) -> None:
        before, self.disk = self.disk, self._space.state(self._folder.path)
        if before.shortages and self.disk.usage and not self.disk.shortages:
            log.info("The output folder's disk has room again.")
            self._reminders.pop("disk", None)
        for topic, warning in (("disk", self.disk.warning), ("deletion", self.failure)):
            if warning and time.monotonic() >= self._reminders.get(topic, -math.inf):
                self._reminders[topic] = time.monotonic() + _REMINDER_SECONDS
                log.warning("%s", warning)

    def _due(self) -> _Inventory | None:
        """The one with the oldest file of all, if that must go."""
        having = [inventory for inventory in self._inventories if inventory.oldest]
        if not (first := min(having, key=lambda own: own.oldest[0], default=None)):
            return None
        if first.oldest[0].end < time.time() - self._keep_seconds:
            return first
        is_known = not any(inventory.needs_sweep() for inventory in self._inventories)
        return first if is_known and (self.kept_bytes or 0) > self._max_bytes else None
