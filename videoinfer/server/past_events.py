"""Keeps the index of events up to date with the records, and reads what it finds from them."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from ..errors import writing
from ..sinks.disk_space import DiskSpace
from ..sinks.live_files import RECORDS_ENDING, LiveFile, LiveFiles, parse_path, record_of
from ..sinks.output_dir import STATE_FOLDER
from ..sources.names import utc_stamp
from ..util.sweep import Sweep
from ..util.threads import start_thread
from .errors import HttpError
from .event_index import EventIndex, EventKey, EventQuery, IndexedEvent

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.4
_SWEEP_SECONDS = 2.0
_BLOCK_BYTES = 2**19
# Files that a camera may have begun and ended between two looks at its history.
_MAX_MISSED_FILES = 10
# For this long, queries wait for a new index. That is enough for all but large folders.
_WAIT_SECONDS = 2.0

FoundEvents = list[tuple[EventKey, dict[str, Any]]]


class PastEvents:
    """The events of all live sources that have records in a folder, whichever process wrote them.

    Its thread follows the file that each camera's history names. A sweep of the folder finds all
    others, the newest first, and those that have gone.

    Attributes:
        is_complete: Set while the index has all the records that were there when it was opened.
    """

    def __init__(self, files: LiveFiles) -> None:
        self.files = files
        self.is_complete = threading.Event()
        self._index = EventIndex(files.folder.path / STATE_FOLDER / "events.sqlite")
        self._generation = self._index.generation
        self._sweep = Sweep(self._swept, _SWEEP_SECONDS)
        self._latest: dict[str, LiveFile] = {}
        # Of the latest files. The index is told only with events, which spares the disk.
        self._offsets: dict[str, int] = {}
        self._discovery = files.discover()
        self._ready_by = 0.0
        self._disk = DiskSpace()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._ready_by = time.monotonic() + _WAIT_SECONDS
        self._thread = start_thread("events", self._work)

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._index.close()

    def find(self, query: EventQuery) -> FoundEvents:
        """The newest first. Safe from any thread."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while True:
            generation = self._generation
            self.is_complete.wait(min(self._ready_by, deadline) - time.monotonic())
            try:
                found = self._index.find(query)
                if self._index.generation != generation and time.monotonic() < deadline:
                    # It has been lost, and is about to be made again.
                    time.sleep(0.02)
                elif (events := self._read_events(found)) is not None:
                    return events
            except sqlite3.Error as error:
                if time.monotonic() > deadline:
                    raise HttpError(503, f"the index of events cannot be used: {error}") from error
                self._closing.wait(_POLL_SECONDS)

    def _read_events(self, found: list[IndexedEvent]) -> FoundEvents | None:
        """None if files have been deleted or changed, which the index then forgets."""
        events: FoundEvents = []
        by_place = sorted(found, key=lambda event: (event.path, event.key[2]))
        for path, own in groupby(by_place, lambda event: event.path):
            with writing(self.files.folder.path / path):
                read = self._events_in(path, list(own))
            if read is None:
                self._forget(path)
            events += read or ()
        events.sort(key=lambda event: event[0], reverse=True)
        return events if len(events) == len(found) else None

    def _events_in(self, path: str, wanted: list[IndexedEvent]) -> FoundEvents | None:
        if not (file := self.files.open(path)):
            return None
        events: FoundEvents = []
        with file:
            for offset, alike in groupby(wanted, lambda event: event.key[2]):
                file.seek(offset)
                record = record_of(wanted[0].source, file.readline())
                for key, _, source, kind in alike:
                    ms, _, _, place = key
                    if not record or round(record.wall_time * 1000) != ms:
                        return None
                    if place >= len(record.events) or record.events[place].get("type") != kind:
                        return None
                    where = {"source": source, "wall_time": record.wall_time, "frame": record.frame}
                    events.append((key, where | record.events[place] | where))
        return events

    def _forget(self, path: str) -> None:
        self._index.forget(path)
        self._offsets.pop(path, None)

    def _work(self) -> None:
        pause, follow_at, has_warned = 0.0, 0.0, False
        while not self._closing.wait(pause):
            started, pause = time.monotonic(), _POLL_SECONDS
            try:
                if self._generation != self._index.generation:
                    self.is_complete.clear()
                    self._ready_by = started + _WAIT_SECONDS
                    self._generation, self._offsets = self._index.generation, {}
                    self._sweep.restart()
                is_behind = started >= follow_at and self._follow()
                if started >= follow_at and not is_behind:
                    follow_at = started + _POLL_SECONDS
                if self._sweep.advance() or is_behind:
                    # Frames come first, so it takes at most a third of the GIL's time.
                    pause = min(2 * (time.monotonic() - started), _POLL_SECONDS)
                has_warned = False
            except (sqlite3.Error, OSError) as error:
                if self._generation != self._index.generation:
                    log.info("The index of events is made again from the records (%s).", error)
                elif not has_warned and self._is_unexpected():
                    has_warned = True
                    log.warning("New events cannot be indexed for now: %s", error)
        self._sweep.restart()

    def _is_unexpected(self) -> bool:
        """A full disk and a deleted folder have warnings of their own."""
        folder = self.files.folder.path
        return (folder / STATE_FOLDER).is_dir() and not self._disk.state(folder).shortages

    def _follow(self) -> bool:
        """Read on in each camera's latest file. True if any has more."""
        self.files.read_histories()
        has_more = False
        for camera, path in self.files.latest.items():
            before = self._latest.get(camera)
            if not (file := parse_path(path)):
                continue
            if file != before:
                first = max(before.start if before else 0, file.start - _MAX_MISSED_FILES)
                for second in range(int(first), int(file.start)):
                    if missed := self.files.owned(f"{camera}.{utc_stamp(second)}{RECORDS_ENDING}"):
                        self._read_on(missed, self._index.size(missed.path))
                if before:
                    self._read_on(before, self._offsets.pop(before.path, 0))
                self._latest[camera] = file
            if (offset := self._offsets.get(path)) is None:
                offset = self._offsets[path] = self._index.size(path)
            reached = self._read_on(file, offset, is_latest=True)
            # Or a query has just found that the file is not what was indexed.
            if path in self._offsets:
                self._offsets[path] = reached
            has_more |= reached - offset >= _BLOCK_BYTES
        return has_more

    def _swept(self) -> Iterator[None]:
        # Not `yield from`, which would end it if this sweep is given up.
        for _ in self._discovery:
            yield
        indexed, unread = self._index.sizes(), list[LiveFile]()
        for found in self.files.scan("segments"):
            if found and found[0].ending == RECORDS_ENDING:
                file, size = found[0], found[1].st_size
                known = indexed.pop(file.path, 0)
                if size < known:
                    self._forget(file.path)
                if size != known and not (self.is_complete.is_set() and file.path in self._offsets):
                    unread.append(file)
            yield
        for path in indexed:
            self._forget(path)
            yield
        for file in sorted(unread, reverse=True):
            offset = self._index.size(file.path)
            # One file that cannot be read must not hide the others.
            with suppress(OSError):
                while (reached := self._read_on(file, offset)) - offset >= _BLOCK_BYTES:
                    offset = reached
                    # What is left of a full disk is for new records.
                    while "crops" in self._disk.state(self.files.folder.path).shortages:
                        self._closing.wait(_POLL_SECONDS)
                        yield
                    yield
            yield
        if self._generation == self._index.generation:
            self.is_complete.set()

    def _read_on(self, file: LiveFile, start: int, *, is_latest: bool = False) -> int:
        """Index a block of whole lines. Returns where it ends."""
        if not (records := self.files.open(file.path)):
            return start
        with records:
            records.seek(start)
            block = records.read(_BLOCK_BYTES) + records.readline()
        size, events, line_end = block.rfind(b"\n") + 1, list[tuple[str, int, int, int]](), 0
        # Most records have no events, and are never parsed.
        while (hit := block.find(b'"events"', line_end, size)) >= 0:
            line_start, line_end = block.rfind(b"\n", 0, hit) + 1, block.index(b"\n", hit)
            if record := record_of(file.camera, block[line_start:line_end]):
                events += [
                    (event["type"], round(record.wall_time * 1000), start + line_start, place)
                    for place, event in enumerate(record.events)
                    if isinstance(event.get("type"), str)
                ]
        if events or (size and not is_latest):
            self._index.add(file.path, file.camera, start + size, events)
        return start + size
