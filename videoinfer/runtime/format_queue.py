"""The order in which files are read, so that each hardware decoder gets a run of like files.

Note [Runs of like files]: opening a decoder holds up all the others for as long as a short file
takes. So a file that ends is followed by one of its format, and several formats are read at once,
each on a few decoders. Sorting would instead open a full set of decoders for each format in turn.
A reader that has enough to do leaves a place empty, rather than open a decoder for a short run.
"""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ..media.decode.sniffing import sniff_format

File = TypeVar("File", bound=Hashable)

# So many of the files that wait are sniffed, and a file is overtaken by at most twice as many.
_WINDOW = 512
# A file of this size is read within about a second, so it cannot hold up the end of a job.
SMALL_BYTES = 8 * 2**20
# A format is best left to the worker that has decoders for it.
_OTHERS_WEIGHT = 4
_MAX_SPARE = 64
_UNKNOWN = object()


@dataclass(eq=False)
class _Entry(Generic[File]):
    """A file that waits or is being read. Its `format` is None until it has been sniffed."""

    file: File
    due: int
    format: Hashable = None
    size: int = 0
    is_waiting: bool = True


class FormatQueue(Generic[File]):
    """Files that wait for their readers. See Note [Runs of like files]. Thread-safe.

    A reader is whatever has decoders of its own, such as a worker. Files that have not been
    sniffed come in the order given.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Those that have been taken out of turn are dropped when they reach the front.
        self._order = deque[_Entry[File]]()
        self._unsniffed = deque[tuple[_Entry[File], Path]]()
        self._by_format = defaultdict[Hashable, deque[_Entry[File]]](deque)
        self._taken: dict[File, tuple[_Entry[File], int]] = {}
        # By reader, the formats of the decoders that it has to spare, the latest first.
        self._spare = defaultdict[int, deque[Hashable]](lambda: deque(maxlen=_MAX_SPARE))
        self._waiting = self._sniffed = self._turn = 0

    def __len__(self) -> int:
        return self._waiting

    def add(self, file: File, path: Path | None) -> None:
        """Without a path it keeps its turn."""
        with self._lock:
            entry = _Entry(file, self._turn + self._waiting + 2 * _WINDOW)
            self._order.append(entry)
            self._waiting += 1
            if path:
                self._unsniffed.append((entry, path))

    def add_first(self, file: File) -> None:
        with self._lock:
            self._order.appendleft(_Entry(file, 0))
            self._waiting += 1

    def look_ahead(self, seconds: float) -> None:
        """Sniff the next files, for about so long at most. It holds up no other call."""
        deadline = time.monotonic() + seconds
        while self._unsniffed and self._sniffed < _WINDOW and time.monotonic() < deadline:
            try:
                entry, path = self._unsniffed.popleft()
            except IndexError:
                return
            with suppress(OSError, ValueError):
                entry.size = path.stat().st_size
            format = sniff_format(path) or _UNKNOWN
            with self._lock:
                entry.format = format
                if entry.is_waiting:
                    self._by_format[format].append(entry)
                    self._sniffed += 1

    def take(
        self, reader: int = 0, accepts: Callable[[File], bool] | None = None, min_run: int = 0
    ) -> File | None:
        """The file that this reader should begin, if one waits and it `accepts` that.

        A small one gets a new decoder only if more than `min_run` of its format wait for each
        that is being read.
        """
        with self._lock:
            if not self._waiting:
                return None
            entry = self._choose(reader)
            if (accepts and not accepts(entry.file)) or self._can_wait(entry, reader, min_run):
                return None
            if entry.format is not None:
                self._sniffed -= 1
                self._by_format[entry.format].remove(entry)
                if not self._by_format[entry.format]:
                    del self._by_format[entry.format]
            if entry.format in self._spare[reader]:
                self._spare[reader].remove(entry.format)
            entry.is_waiting, self._taken[entry.file] = False, (entry, reader)
            self._waiting, self._turn = self._waiting - 1, self._turn + 1
            while self._order and not self._order[0].is_waiting:
                self._order.popleft()
            return entry.file

    def _choose(self, reader: int) -> _Entry[File]:
        first, waiting = self._order[0], self._by_format
        if first.format is None or first.due <= self._turn:
            return first
        format = next((format for format in self._spare[reader] if format in waiting), None)
        if format is None:
            # The longest run that a new decoder can expect.
            claims = Counter[Hashable]()
            for entry, own_reader in self._taken.values():
                claims[entry.format] += 1 if own_reader == reader else _OTHERS_WEIGHT
            format = max(waiting, key=lambda format: len(waiting[format]) / (1 + claims[format]))
        chosen = waiting[format][0]
        # A job has its long files first, so that they do not hold up its end.
        return first if first.size > max(SMALL_BYTES, 2 * chosen.size) else chosen

    def _can_wait(self, entry: _Entry[File], reader: int, min_run: int) -> bool:
        format = entry.format
        if format in (None, _UNKNOWN, *self._spare[reader]) or entry.size > SMALL_BYTES:
            return False
        reading = sum(other.format == format for other, _ in self._taken.values())
        return len(self._by_format[format]) <= min_run * reading

    def finish(self, file: File) -> None:
        """Its decoder is free. Nothing happens if it is not being read."""
        with self._lock:
            entry, reader = self._taken.pop(file, (None, 0))
            if entry and entry.format is not None:
                self._spare[reader].appendleft(entry.format)

    def lose(self, reader: int) -> None:
        """It has gone, with its files and its decoders."""
        with self._lock:
            self._taken = {file: own for file, own in self._taken.items() if own[1] != reader}
            self._spare.pop(reader, None)
