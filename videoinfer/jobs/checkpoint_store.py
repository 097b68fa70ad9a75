"""The ledger: what an output folder remembers of its sources. Holding it keeps other runs out."""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import OutputError, writing
from ..frames import UntaggedMatrix
from ..sinks.checkpoint import Checkpoint, encrypt
from ..sinks.history import CameraHistory
from ..sinks.output_dir import STATE_FOLDER
from ..sources.spec import FileSignature, FurtherTrack
from ..stats import SourceStats

log = logging.getLogger(__name__)

LEDGER_FORMAT = 2


class SourceEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """One source's row of the ledger.

    Attributes:
        path: Of the file that has this name.
        track: Which of its tracks, if not the main one.
        graph: The fingerprint of all that its results depend on, apart from the file itself.
        bare_graph: For a file with params, which may be secret and so are not kept: the fingerprint
            of the graph for a source without any. Empty if that is not known.
        size: How many bytes of results the fields below account for.
        checkpoint: None before the first, and once it is finished. See `encrypt`.
        report: Its part of the summary.
        labels: How many objects of each label were written.
        resume_point: Once it is finished, an earlier entry to go on from if the file grows.
        legacy: Its job was begun under format 1. See `ResumePlan.legacy`.
        start_time: As in its `SourceSpec`.
        has_entries: The index had some of it when this was stored.
        pixelated: The labels that all of those cover, whichever their model.
        earlier_stamp: That of an earlier run whose entries stay, until `stamp` tells as much.
        rate: As in its `RunConfig`, like `untagged_matrix`. Clips of hits are decoded with them.
        is_set_aside: It has left the summary, and stays for the sake of its entries in the index.
        history: Of a live source, whose entry is only sent to workers and never stored.
    """

    name: str
    path: bytes
    graph: str
    bare_graph: str | None = None
    size: int = 0
    stamp: FileSignature | None = None
    track: FurtherTrack | None = None
    finished: bool = False
    checkpoint: Checkpoint | None = None
    report: SourceStats | None = None
    labels: dict[str, int] = {}
    resume_point: SourceEntry | None = None
    legacy: bool = False
    history: CameraHistory | None = None
    start_time: float | None = None
    has_entries: bool = False
    pixelated: tuple[str, ...] = ()
    earlier_stamp: FileSignature | None = None
    is_set_aside: bool = False
    rate: float | None = None
    untagged_matrix: UntaggedMatrix | None = None

    @property
    def start(self) -> tuple[Checkpoint, FileSignature] | CameraHistory | None:
        return (self.checkpoint, self.stamp) if self.checkpoint and self.stamp else self.history

    @property
    def index_stamp(self) -> FileSignature | None:
        """The signature of the input that its entries in the index were made from."""
        return self.earlier_stamp or self.stamp


class CheckpointStore:
    """The entries of a folder. Thread-safe. The system drops its lock however the process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = self.path_in(folder)
        self._lock = threading.RLock()
        self._open()

    def _open(self) -> None:
        with self._using():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(self._path.parent, os.W_OK):
                raise OutputError(f"cannot write {self._folder}: it is read-only")
            self._database = sqlite3.connect(self._path, timeout=0.2, check_same_thread=False)
        try:
            with self._using():
                self._prepare()
        except BaseException:
            self._database.close()
            raise

    @staticmethod
    def path_in(folder: Path) -> Path:
        return folder / STATE_FOLDER / "ledger.sqlite"

    def _prepare(self) -> None:
        database = self._database
        # In this mode the log needs no shared memory, which network file systems lack.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.execute("PRAGMA journal_mode = WAL")
        with database:
            database.execute("BEGIN EXCLUSIVE")
            [(version,)] = database.execute("PRAGMA user_version")
            if version > LEDGER_FORMAT:
                raise OutputError(
                    f"{self._folder} was written by a newer videoinfer; upgrade, or choose "
                    "another --out"
                )
            if not version:
                database.execute("CREATE TABLE sources (name TEXT PRIMARY KEY, entry BLOB)")
                database.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")
        if version == 1:
            self._convert_format_1()
        self._inode = self._path.stat().st_ino

    def _convert_format_1(self) -> None:
        """It kept sources' params."""
        database = self._database
        with database:
            for name, content in database.execute("SELECT name, entry FROM sources").fetchall():
                entry = replace(msgspec.msgpack.decode(content, type=SourceEntry), legacy=True)
                if params := msgspec.msgpack.decode(content).get("params"):
                    checkpoint = entry.checkpoint and encrypt(entry.checkpoint, params)
                    entry = replace(entry, bare_graph="", checkpoint=checkpoint)
                content = msgspec.msgpack.encode(entry)
                database.execute("UPDATE sources SET entry = ? WHERE name = ?", (content, name))
        # They would linger in free pages and in the log.
        database.execute("VACUUM")
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        database.execute(f"PRAGMA user_version = {LEDGER_FORMAT}")

    def renew(self) -> bool:
        """If it has been deleted, take the folder again with an empty one, and say so."""
        with self._lock:
            with suppress(OSError):
                if self._path.stat().st_ino == self._inode:
                    return False
            log.warning("%s has been deleted, and is made again", self._path.parent)
            self._database.close()
            self._open()
            return True

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with writing(self._folder), self._lock:
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise OutputError(
                    f"another run is using {self._folder}. Wait for it, or choose another --out."
                ) from None
            raise OutputError(f"cannot write {self._path}: {error}") from error
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise OutputError(
                f"{self._path} is damaged ({error}). Choose another --out, or delete "
                f"{self._path.parent} and start again with --overwrite."
            ) from error

    def entries(self) -> dict[str, SourceEntry]:
        decoder = msgspec.msgpack.Decoder(SourceEntry)
        with self._using():
            rows = self._database.execute("SELECT name, entry FROM sources ORDER BY rowid")
            return {name: decoder.decode(entry) for name, entry in rows}

    def store(self, entries: Iterable[SourceEntry], forget: Iterable[str] = ()) -> None:
        """All of it or none, and on the disk when this returns."""
        with self._using(), self._database as database:
            database.executemany("DELETE FROM sources WHERE name = ?", zip(forget))
            database.executemany(
                "INSERT INTO sources VALUES (?, ?) "
                "ON CONFLICT (name) DO UPDATE SET entry = excluded.entry",
                ((entry.name, msgspec.msgpack.encode(entry)) for entry in entries),
            )

    def close(self) -> None:
        # Checkpoints with pictures are far larger than what is left of them.
        with suppress(sqlite3.Error), self._lock:
            [(free,)] = self._database.execute("PRAGMA freelist_count")
            [(pages,)] = self._database.execute("PRAGMA page_count")
            if 2 * free > pages:
                self._database.execute("VACUUM")
        self._database.close()
