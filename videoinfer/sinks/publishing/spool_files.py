"""How events are stored while they wait: a file for each message, deleted on delivery.

    .videoinfer/spool/DESTINATION-SENDER/OWNER/owner.json      locked by the publisher that has it
    .videoinfer/spool/DESTINATION-SENDER/OWNER/STAMP-SOURCE    a message, as it will be sent

It is not SQLite, which cannot delete on a full disk, and whose write-ahead log cannot be shared
between nodes. Files need only `flock` and `rename` of a shared folder, and damage costs one.
"""

import fcntl
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from ...errors import writing
from ..output_dir import STATE_FOLDER

SPOOL_FORMAT = 1
_OWNER_FILE = "owner.json"
_BLOCK_BYTES = 4096


class SpoolOwner(msgspec.Struct):
    """Who a folder's messages are from. `publisher` is its name, which has no secret."""

    format: int
    publisher: str = "another publisher"


class _Addressed(msgspec.Struct):
    """The part of a message from which its topic is made."""

    source: str


class SpoolFolder:
    """A folder of messages, and its lock. Raises OSError if another publisher has that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = io.FileIO(path / _OWNER_FILE, "a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise

    @classmethod
    def create(cls, parent: Path, publisher: str) -> Self:
        name = secrets.token_hex(8)
        # Hidden until it is locked, or another would take it over.
        (hidden := parent / f".{name}").mkdir(parents=True)
        folder = cls(hidden)
        try:
            folder._file.write(msgspec.json.encode(SpoolOwner(SPOOL_FORMAT, publisher)))
            folder.path = hidden.rename(parent / name)
        except OSError:
            folder.release()
            raise
        return folder

    def release(self) -> None:
        """It is deleted if it has no message."""
        with suppress(OSError):
            with self._file:
                if messages_in(self.path):
                    return
                (self.path / _OWNER_FILE).unlink()
            self.path.rmdir()


class SpooledRecord:
    """A message in a spool. It has the interface of a `MessageBatch`.

    Attributes:
        name: Its file's. Names sort by age.
        size: What it takes on the disk.
        source: Known once `payload` has been called.
    """

    __slots__ = ("folder", "name", "size", "source")

    def __init__(self, folder: Path, name: str, length: int) -> None:
        self.folder, self.name, self.size, self.source = folder, name, disk_bytes(length), ""

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def payload(self, position: int) -> bytes:
        """Raises FileNotFoundError if it has been moved, and DecodeError if it is damaged."""
        content = self.path.read_bytes()
        self.source = msgspec.json.decode(content, type=_Addressed).source
        return content

    def remove(self) -> None:
        """If it cannot be deleted, the next run sends it again."""
        with suppress(OSError):
            self.path.unlink()


def disk_bytes(length: int) -> int:
    return -(-length // _BLOCK_BYTES) * _BLOCK_BYTES


def spool_root(out: Path) -> Path:
    return out / STATE_FOLDER / "spool"


def folders_in(root: Path, pattern: str) -> Iterator[tuple[Path, SpoolOwner]]:
    """Those that this version can read, of the publishers that match `DESTINATION-SENDER`."""
    for path in root.glob(f"{pattern}/[!.]*/"):
        try:
            owner = msgspec.json.decode((path / _OWNER_FILE).read_bytes(), type=SpoolOwner)
        except (OSError, ValueError):
            # A power cut may leave it empty, and its messages whole.
            owner = SpoolOwner(SPOOL_FORMAT)
        if owner.format <= SPOOL_FORMAT:
            yield path, owner


def messages_in(folder: Path) -> list[str]:
    try:
        # Much faster than `iterdir`, for a long backlog.
        return [name for name in os.listdir(folder) if name[:20].isdecimal()]  # noqa: PTH208
    except OSError:
        return []


def run_id(out: Path) -> bytes:
    """Random, and the same for all who ask until `forget_run`. Raises OutputError."""
    path = spool_root(out) / "run"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not file.seek(0, os.SEEK_END):
                file.write(secrets.token_hex(16).encode())
                os.fsync(file.fileno())
            file.seek(0)
            return file.read()


def forget_run(out: Path) -> None:
    """Files that are read again from now on give new events, and not repeats."""
    with writing(path := spool_root(out) / "run"):
        path.unlink(missing_ok=True)
