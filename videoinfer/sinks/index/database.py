"""The SQLite file that holds an index's entries and vectors. See docs/reference/formats.md."""

import errno
import json
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...errors import OutputError
from .entry import IndexEntry, IndexModel

INDEX_FORMAT = 1
# A statement locks out other processes, so none handles more rows than this.
CHUNK_ROWS = 512
_BUSY_SECONDS = 60
STORED_NUMBER = np.dtype("<f2")

_COLUMNS = (
    "id, source, track_id, label, start_time, end_time, wall_start, wall_end, frame, time, "
    "x0, y0, x1, y1, file, quality, thumbnail, is_live, last_frame, vector"
)
_ROW = f"({', '.join('?' * (_COLUMNS.count(',') + 2))})"
# With small pages, an index of a few entries is small too. A key is never used twice, and a row
# never changes, so whatever is known of a key stays true until it is deleted.
_TABLES = f"""
PRAGMA page_size = 1024;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS models (
    number INTEGER PRIMARY KEY, fingerprint TEXT UNIQUE, description TEXT
);
CREATE TABLE IF NOT EXISTS entries (
    key INTEGER PRIMARY KEY AUTOINCREMENT, model INTEGER, id TEXT, source TEXT, track_id INTEGER,
    label TEXT, start_time REAL, end_time REAL, wall_start REAL, wall_end REAL, frame INTEGER,
    time REAL, x0 REAL, y0 REAL, x1 REAL, y1 REAL, file TEXT, quality REAL, thumbnail TEXT,
    is_live INTEGER, last_frame INTEGER, vector BLOB, UNIQUE (id, model)
);
CREATE INDEX IF NOT EXISTS by_model ON entries (model);
CREATE INDEX IF NOT EXISTS by_track ON entries (source, track_id);
CREATE INDEX IF NOT EXISTS by_age ON entries (wall_end) WHERE is_live;
CREATE TABLE IF NOT EXISTS counts (
    model INTEGER, source TEXT, label TEXT, is_live INTEGER, count INTEGER,
    PRIMARY KEY (model, source, label, is_live)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS segments (
    model INTEGER, first_key INTEGER, last_key INTEGER, rows INTEGER, removed INTEGER, name TEXT,
    built REAL, PRIMARY KEY (model, first_key)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS rebuilt BEFORE INSERT ON segments BEGIN
    DELETE FROM segments
    WHERE model = new.model AND first_key BETWEEN new.first_key AND new.last_key;
END;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
    INSERT INTO counts VALUES (new.model, new.source, new.label, new.is_live, 1)
    ON CONFLICT (model, source, label, is_live) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER IF NOT EXISTS deleted AFTER DELETE ON entries BEGIN
    UPDATE counts SET count = count - 1
    WHERE (model, source, label, is_live) = (old.model, old.source, old.label, old.is_live);
    DELETE FROM counts WHERE count = 0
    AND (model, source, label, is_live) = (old.model, old.source, old.label, old.is_live);
    UPDATE segments SET removed = removed + 1
    WHERE model = old.model AND old.key BETWEEN first_key AND last_key;
END;
PRAGMA user_version = {INDEX_FORMAT};
COMMIT;
"""
# Not a write-ahead log, which needs shared memory: nodes have none, nor has a read-only folder.
# A replaced row fires `deleted` only with recursive triggers.
_SETTINGS = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA recursive_triggers = ON;
"""

Vector = NDArray[np.float32]
Match = tuple[IndexEntry, Vector]


class Segment(NamedTuple):
    """A model's entries from one key to another. See Note [Segments].

    Attributes:
        rows: How many it was built from, of which `removed` have since been deleted or replaced.
        name: Of its folder.
        built: In seconds since 1970.
    """

    model: int
    first_key: int
    last_key: int
    rows: int
    removed: int = 0
    name: str = ""
    built: float = 0.0


class IndexDatabase:
    """The file, opened when it is first used. Thread-safe. Its methods raise OutputError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._registered: dict[str, tuple[IndexModel, int]] = {}

    def read(self, query: str, *values: object) -> list[Any]:
        """The rows of a query, which are none if there is no index."""
        with self._connected("read") as connection:
            return connection.execute(query, values).fetchall() if connection else []

    def write(self, statement: str, *values: object) -> None:
        with self._connected("write") as connection:
            if connection:
                connection.execute(statement, values)

    def revision(self) -> object:
        """Something that differs after any change, by this process or another."""
        with self._connected("read") as connection:
            others = connection and connection.execute("PRAGMA data_version").fetchall()
            return connection and (connection, others, connection.total_changes)

    def insert(self, model: IndexModel, entries: Sequence[IndexEntry], vectors: Vector) -> None:
        """Up to CHUNK_ROWS, which are durable on return."""
        packed = unit_vectors(vectors).astype(STORED_NUMBER)
        with self._connected("write", create=True) as connection:
            assert connection
            number = self._register(connection, model)
            values: list[object] = []
            for entry, vector in zip(entries, packed, strict=True):
                fields = msgspec.structs.astuple(entry)
                values += number, *fields[:10], *entry.box, *fields[11:], vector.tobytes()
            # One statement is one transaction, so the file is not locked while we wait for the GIL.
            rows = ", ".join([_ROW] * len(entries))
            connection.execute(f"REPLACE INTO entries (model, {_COLUMNS}) VALUES {rows}", values)

    def models(self) -> dict[int, IndexModel]:
        """By number, the most lately written first."""
        rows = self.read(
            "SELECT number, description FROM models "
            "ORDER BY (SELECT max(key) FROM entries WHERE model = number) DESC"
        )
        return {number: msgspec.convert(json.loads(text), IndexModel) for number, text in rows}

    def segments(self, model: int) -> list[Segment]:
        """In order of their keys. Every entry up to the end of the last is in one."""
        rows = self.read("SELECT * FROM segments WHERE model = ? ORDER BY first_key", model)
        return [Segment(*row) for row in rows]

    def add_segment(self, segment: Segment) -> None:
        """In place of those within its range. Entries may have gone while it was built."""
        self.write(
            "INSERT INTO segments SELECT ?1, ?2, ?3, ?4, ?4 - count(*), ?6, ?7 "
            "FROM entries WHERE model = ?1 AND key BETWEEN ?2 AND ?3",
            *segment,
        )

    def scan(
        self, columns: str, model: int, first_key: int, last_key: int = 2**63 - 1
    ) -> Iterator[list[Any]]:
        """Chunks of rows, in order of `key`, which is the first column."""
        query = (
            f"SELECT {columns} FROM entries WHERE model = ? AND key BETWEEN ? AND ? "
            f"ORDER BY key LIMIT {CHUNK_ROWS}"
        )
        while rows := self.read(query, model, first_key, last_key):
            yield rows
            if len(rows) < CHUNK_ROWS:
                return
            first_key = rows[-1][0] + 1

    def matches(self, condition: str, *values: object) -> dict[int, Match]:
        """The entries that meet it, which must be of one model, with their vectors, by key."""
        rows = self.read(f"SELECT key, {_COLUMNS} FROM entries WHERE {condition}", *values)
        vectors = unpack_vectors([row[-1] for row in rows]) if rows else ()
        return {row[0]: (_entry(row), vector) for row, vector in zip(rows, vectors, strict=True)}

    def close(self) -> None:
        with self._lock:
            self._close()

    def _register(self, connection: sqlite3.Connection, model: IndexModel) -> int:
        known, number = self._registered.get(model.fingerprint, (None, 0))
        if known == model:
            return number
        # The same model may since have been renamed or moved. Its number is random so that no
        # reader takes a new index in the same folder for the one that it has cached.
        connection.execute(
            "INSERT INTO models VALUES (1 + abs(random() % 0x7fffffff), ?, ?) "
            "ON CONFLICT (fingerprint) DO UPDATE SET description = excluded.description",
            # Unlike msgspec, it can escape a path that is not UTF-8.
            [model.fingerprint, json.dumps(msgspec.to_builtins(model))],
        )
        query = "SELECT number FROM models WHERE fingerprint = ?"
        [(number,)] = connection.execute(query, [model.fingerprint])
        self._registered[model.fingerprint] = model, number
        return int(number)

    @contextmanager
    def _connected(self, verb: str, create: bool = False) -> Iterator[sqlite3.Connection | None]:
        with self._lock:
            try:
                inode = _inode(self.path)
                if inode != self._inode:
                    self._close()
                if not self._connection and (create or inode is not None):
                    self._open(create)
                yield self._connection
            except OutputError:
                raise
            except OSError as error:
                raise OutputError(f"cannot {verb} {self.path}: {error.strerror}") from error
            except sqlite3.DatabaseError as error:
                self._fail(verb, error)

    def _fail(self, verb: str, error: sqlite3.DatabaseError) -> NoReturn:
        name, failed = getattr(error, "sqlite_errorname", ""), f"cannot {verb} {self.path}"
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            advice = f"Delete {self.path.parent}, and index the footage again."
            raise OutputError(f"{self.path} is damaged ({error}). {advice}") from error
        if name == "SQLITE_FULL":
            full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            raise OutputError(f"{failed}: {full.strerror}") from full
        if name == "SQLITE_READONLY_ROLLBACK":
            advice = "Search it once with permission to write, or search a copy of the folder."
            raise OutputError(f"{failed}: a run was killed as it wrote. {advice}") from error
        raise OutputError(f"{failed}: {error}") from error

    def _open(self, create: bool) -> None:
        if create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode={'rwc' if create else 'rw'}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            # Those that insert differ in their number of rows, and are large.
            cached_statements=16,
        )
        try:
            [(version,)] = connection.execute("PRAGMA user_version")
            if version > INDEX_FORMAT:
                advice = "upgrade, or choose another folder"
                raise OutputError(f"{self.path} was written by a newer videoinfer; {advice}")
            if version or create:
                connection.executescript(_SETTINGS if version else _TABLES + _SETTINGS)
                self._connection, self._inode = connection, _inode(self.path)
        finally:
            if not self._connection:
                connection.close()

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._inode, self._registered = None, None, {}


def unit_vectors(vectors: Vector) -> Vector:
    """One without a direction becomes zeros, which resemble nothing."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    has_direction = np.isfinite(lengths) & (lengths > 0)
    units: Vector = np.divide(vectors, lengths, out=np.zeros_like(vectors), where=has_direction)
    return units


def unpack_vectors(blobs: Sequence[bytes]) -> Vector:
    packed = np.frombuffer(b"".join(blobs), STORED_NUMBER)
    return packed.reshape(len(blobs), -1).astype(np.float32)


def key_in(keys: Iterable[int]) -> str:
    return f"key IN ({', '.join(map(str, keys))})"


def _entry(row: Sequence[Any]) -> IndexEntry:
    fields: list[Any] = [*row[1:11], tuple(row[11:15]), *row[15:18], bool(row[18]), row[19]]
    return IndexEntry(**dict(zip(IndexEntry.__struct_fields__, fields, strict=True)))


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None
