"""Finds past events by source, type and time, in an SQLite table of where their records lie.

It holds nothing that the records lack, so whatever is wrong with it is mended by making it again.
"""

import os
import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

INDEX_FORMAT = 1
# A series is one type of one source. Any query is then a few seeks in one tree.
_TABLES = f"""
BEGIN;
CREATE TABLE files (
    id INTEGER PRIMARY KEY, path TEXT UNIQUE, source TEXT, indexed_bytes, first_ms, last_ms
);
CREATE TABLE series (id INTEGER PRIMARY KEY, source TEXT, type TEXT, UNIQUE (source, type));
CREATE TABLE events (
    series INTEGER, ms INTEGER, file INTEGER, offset INTEGER, place INTEGER,
    PRIMARY KEY (series, ms, file, offset, place)
) WITHOUT ROWID;
PRAGMA user_version = {INDEX_FORMAT};
COMMIT;
"""
_SETTINGS = (
    # So that it shrinks with retention.
    "auto_vacuum = FULL",
    # In this mode the log needs no shared memory, which network file systems lack.
    "locking_mode = EXCLUSIVE",
    "journal_mode = WAL",
    "synchronous = NORMAL",
    # The default log of 4 MB would be felt on a small disk.
    "wal_autocheckpoint = 64",
    "journal_size_limit = 300000",
)
_NEWEST = """
SELECT ms, file, offset, place, path FROM events CROSS JOIN files ON files.id = file
WHERE series = ? AND ms >= ? AND (ms, file, offset, place) < (?, ?, ?, ?)
ORDER BY ms DESC, file DESC, offset DESC, place DESC LIMIT ?
"""
# The disk's fault, and not the file's, so a new index would fare no better.
_PASSING = "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_NOMEM"

# Milliseconds since 1970, the file's id, the record's offset, and the event's place in the record.
EventKey = tuple[int, int, int, int]


class EventQuery(NamedTuple):
    """The newest events from `start_ms` on, whose keys are below `before`. Empty means any."""

    sources: Collection[str]
    types: Collection[str]
    start_ms: int
    before: EventKey
    limit: int

    def takes(self, source: str, kind: str) -> bool:
        is_of_source = not self.sources or source in self.sources
        return is_of_source and (not self.types or kind in self.types)


class IndexedEvent(NamedTuple):
    """Where an event is written."""

    key: EventKey
    path: str
    source: str
    type: str


class EventIndex:
    """The database, opened when it is first used. Thread-safe. Its methods raise sqlite3.Error.

    Attributes:
        generation: Rises whenever it has lost all that it had.
    """

    def __init__(self, path: Path) -> None:
        self.generation = 0
        self._path = path
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._database and not os.path.lexists(self._path):
                    self._discard()
                with self._database or self._open() as database:
                    yield database
            except sqlite3.Error as error:
                if not getattr(error, "sqlite_errorname", "").startswith(_PASSING):
                    self._discard()
                raise

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._path, timeout=0.2, check_same_thread=False)
        try:
            for setting in _SETTINGS:
                database.execute(f"PRAGMA {setting}")
            [(version,)] = database.execute("PRAGMA user_version")
            if not version:
                database.executescript(_TABLES)
            elif version != INDEX_FORMAT:
                raise sqlite3.DatabaseError(f"it has format {version}")
        except sqlite3.Error:
            database.close()
            raise
        self._database = database
        return database

    def _discard(self) -> None:
        self._close()
        for ending in ("", "-wal", "-journal"):
            with suppress(OSError):
                Path(f"{self._path}{ending}").unlink()
        self.generation += 1

    def sizes(self) -> dict[str, int]:
        """For each file of records, how many of its bytes have been indexed."""
        with self._transaction() as database:
            return dict(database.execute("SELECT path, indexed_bytes FROM files"))

    def size(self, path: str) -> int:
        with self._transaction() as database:
            rows = database.execute("SELECT indexed_bytes FROM files WHERE path = ?", [path])
            return sum(size for (size,) in rows)

    def add(
        self, path: str, source: str, size: int, events: Sequence[tuple[str, int, int, int]]
    ) -> None:
        """Each has its type, time, offset and place. With these, `size` bytes are indexed."""
        times = [event[1] for event in events]
        with self._transaction() as database:
            database.execute(
                "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET "
                "indexed_bytes = excluded.indexed_bytes, "
                "first_ms = min(first_ms, excluded.first_ms), "
                "last_ms = max(last_ms, excluded.last_ms)",
                [path, source, size, min(times, default=2**62), max(times, default=-(2**62))],
            )
            [(file,)] = database.execute("SELECT id FROM files WHERE path = ?", [path])
            types = {(source, event[0]) for event in events}
            database.executemany("INSERT OR IGNORE INTO series VALUES (NULL, ?, ?)", types)
            database.executemany(
                "INSERT OR IGNORE INTO events "
                "SELECT id, ?, ?, ?, ? FROM series WHERE source = ? AND type = ?",
                [(ms, file, offset, place, source, kind) for kind, ms, offset, place in events],
            )

    def forget(self, path: str) -> None:
        with self._transaction() as database:
            query = "SELECT id, source, first_ms, last_ms FROM files WHERE path = ?"
            for file, source, first, last in database.execute(query, [path]).fetchall():
                database.execute(
                    "DELETE FROM events WHERE series IN (SELECT id FROM series WHERE source = ?) "
                    "AND ms BETWEEN ? AND ? AND file = ?",
                    [source, first, last, file],
                )
                database.execute(
                    "DELETE FROM series WHERE source = ? "
                    "AND NOT EXISTS (SELECT 1 FROM events WHERE events.series = series.id)",
                    [source],
                )
                database.execute("DELETE FROM files WHERE id = ?", [file])

    def find(self, query: EventQuery) -> list[IndexedEvent]:
        """The newest first."""
        found, start = list[IndexedEvent](), query.start_ms
        with self._transaction() as database:
            for series, source, kind in database.execute("SELECT * FROM series").fetchall():
                if query.takes(source, kind):
                    rows = database.execute(_NEWEST, [series, start, *query.before, query.limit])
                    found += [IndexedEvent(row[:4], row[4], source, kind) for row in rows]
                    found = sorted(found, reverse=True)[: query.limit]
                    if len(found) == query.limit:
                        start = found[-1].key[0]
        return found

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()
