"""Builds, merges and purges an index's segments, in a process of its own. See Note [Segments]."""

import fcntl
import logging
import os
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from ...errors import OutputError, writing
from ...util.open_files import is_being_written
from ...util.process import describe_exit, end_with_parent, start_helper
from .database import IndexDatabase, Segment
from .segments import SegmentTable, segments_folder

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_RETRY_SECONDS = 300
# A segment is written again for a deleted entry's sake no more often than this.
_PURGE_SECONDS = 3600
_MAX_REMOVED_SHARE = 0.2
_BACKGROUND_NICENESS = 10


class SegmentSizes(NamedTuple):
    """How many entries are scanned before they get a segment, and how many one may have."""

    min_rows: int = 16_384
    max_rows: int = 131_072


class IndexUpkeep:
    """Starts the process whenever there is work for it. For one thread at a time."""

    def __init__(self, database: IndexDatabase, sizes: SegmentSizes) -> None:
        self._database, self._sizes = database, sizes
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._next_poll = 0.0

    def poll(self) -> None:
        """It never waits."""
        self._collect(timeout=0)
        if not self._helper and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + _POLL_SECONDS
            if not _is_locked(self._database):
                self._start(time.time() - _PURGE_SECONDS, _BACKGROUND_NICENESS)

    def finish(self, interrupted: Callable[[], bool]) -> None:
        """Wait until all that is due has been done, and no deleted entry is left on the disk."""
        # On a busy machine, the one in the background would take many times as long.
        self.stop()
        try:
            self._start(time.time(), niceness=0)
            if self._helper:
                log.info("Updating the search index, which can take a while.")
            while self._helper and not interrupted():
                self._collect(timeout=0.1)
        finally:
            self.stop()

    def stop(self) -> None:
        """Abandon what is under way, which loses nothing."""
        if self._helper:
            (process, connection), self._helper = self._helper, None
            process.kill()
            process.wait()
            connection.close()

    def _start(self, purge_before: float, niceness: int) -> None:
        try:
            if _next_build(self._database, self._sizes, purge_before) or _orphans(self._database):
                # LanceDB logs to the standard error.
                self._helper = start_helper(_serve, output=subprocess.DEVNULL)
                self._helper[1].send((self._database.path, self._sizes, purge_before, niceness))
        except OSError as error:
            self.stop()
            self._fail(str(error))

    def _collect(self, timeout: float) -> None:
        if not (self._helper and self._helper[1].poll(timeout)):
            return
        process, connection = self._helper
        try:
            failure = connection.recv()
        except (EOFError, OSError):
            failure = describe_exit(process.wait())
        self.stop()
        if failure:
            self._fail(failure)

    def _fail(self, cause: str) -> None:
        self._next_poll = time.monotonic() + _RETRY_SECONDS
        folder = segments_folder(self._database)
        log.warning("cannot update %s: %s. Until then, searches are slower.", folder, cause)


def keep_up(database: IndexDatabase, sizes: SegmentSizes, purge_before: float) -> None:
    """Do all that is due, after any other process that is doing so. It may be killed at any time.

    Segments that were built before that time are rid of their deleted entries.
    """
    with writing(_lock_path(database)), _lock_path(database).open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _remove_orphans(database)
        while segment := _next_build(database, sizes, purge_before):
            try:
                _build(database, segment)
            finally:
                _remove_orphans(database)
        if orphans := _orphans(database):
            raise OutputError(f"{orphans.pop()} cannot be deleted")


def _serve(connection: Connection) -> None:
    path, sizes, purge_before, niceness = connection.recv()
    end_with_parent(connection)
    os.nice(niceness)
    try:
        keep_up(IndexDatabase(path), sizes, purge_before)
    except Exception as error:
        connection.send(str(error) or type(error).__name__)
    else:
        connection.send("")


def _next_build(
    database: IndexDatabase, sizes: SegmentSizes, purge_before: float
) -> Segment | None:
    """The range that should next be built, in place of the segments in it."""
    folder = segments_folder(database)
    for number in database.models():
        segments = database.segments(number)
        due = [
            segment
            for segment in segments
            if segment.removed > _MAX_REMOVED_SHARE * segment.rows
            or (segment.removed and segment.built < purge_before)
            or not (folder / segment.name).exists()
        ]
        first_key = segments[-1].last_key + 1 if segments else 0
        [(rows, last_key)] = database.read(
            "SELECT count(*), max(key) FROM "
            "(SELECT key FROM entries WHERE model = ? AND key >= ? ORDER BY key LIMIT ?)",
            *(number, first_key, sizes.max_rows),
        )
        if rows >= sizes.min_rows:
            segments.append(Segment(number, first_key, last_key, rows))
            due.append(segments[-1])
        if due:
            return _merged(due[0], segments[: segments.index(due[0])], sizes.max_rows)
    return None


def _merged(segment: Segment, earlier: list[Segment], max_rows: int) -> Segment:
    """Merging those of like size keeps both their number and the rewriting logarithmic."""
    rows, first_key = segment.rows - segment.removed, segment.first_key
    for other in reversed(earlier):
        more = other.rows - other.removed
        if more > 1.5 * rows or rows + more > max_rows:
            break
        rows, first_key = rows + more, other.first_key
    return Segment(segment.model, first_key, segment.last_key, rows)


def _build(database: IndexDatabase, segment: Segment) -> None:
    if not segment.rows:
        query = "DELETE FROM segments WHERE model = ? AND first_key BETWEEN ? AND ?"
        return database.write(query, segment.model, segment.first_key, segment.last_key)
    length = database.models()[segment.model].length
    # It takes under three bytes a number, and results need the room more.
    if shutil.disk_usage(database.path).free < 2 * 3 * length * segment.rows:
        raise OutputError("the disk is nearly full")
    folder, started = segments_folder(database) / uuid.uuid4().hex, time.time()
    folder.mkdir(parents=True)
    with closing(SegmentTable(folder)) as table:
        rows = table.build(database, segment, length)
    # LanceDB leaves its files to the system's cache.
    for path in (*folder.rglob("*"), folder, folder.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    database.add_segment(segment._replace(name=folder.name, rows=rows, built=started))


def _orphans(database: IndexDatabase) -> set[Path]:
    """Segments that have been replaced, or were never finished."""
    names = {name for (name,) in database.read("SELECT name FROM segments")}
    return {path for path in segments_folder(database).glob("*/") if path.name not in names}


def _remove_orphans(database: IndexDatabase) -> None:
    for path in _orphans(database):
        # On NFS, a file that a reader has open stays until the next time.
        shutil.rmtree(path, ignore_errors=True)


def _lock_path(database: IndexDatabase) -> Path:
    return database.path.with_name("upkeep.lock")


def _is_locked(database: IndexDatabase) -> bool:
    with suppress(OSError):
        return is_being_written(_lock_path(database))
    return False
