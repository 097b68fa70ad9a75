"""How events are stored while they wait: a file for each message, deleted on delivery.

    .videoinfer/outbox/DESTINATION/OWNER.json            a `SpoolOwner`, locked by its publisher
    .videoinfer/outbox/DESTINATION/OWNER/STAMP-SOURCE    a message, as it will be sent

Plain files and `flock` are all that a cluster's shared folder must support, they give their room
back at once, and damage costs one message.
"""

import hashlib
import io
import os
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ...errors import writing
from ..output_dir import STATE_FOLDER

SPOOL_FORMAT = 1
_BLOCK_BYTES = 4096


class LostRecord(Exception):
    """A stored message's file has been deleted or damaged."""


class SpoolOwner(msgspec.Struct):
    """Who a folder's messages are from. `publisher` is its name, which has no secret."""

    format: int
    sender: str = ""
    publisher: str = ""


class _Addressed(msgspec.Struct):
    """The part of a message from which its topic is made."""

    source: str


class SpoolEntry(NamedTuple):
    """A message's file. `source` is a digest of its source's name."""

    stamp: int
    source: str
    path: Path


class SpoolFolder:
    """One owner's messages. It is made with its lock, or raises OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.added = self.removed = 0
        # Deleting a synced file can take milliseconds, which new events must not wait for.
        self._deleting = threading.Lock()
        self._file = io.FileIO(path.with_suffix(".json"), "r+" if path.exists() else "x")
        try:
            _lock(self._file, wait=False)
        except OSError:
            self._file.close()
            raise

    def sign(self, owner: SpoolOwner) -> None:
        # Over the old text, in one write, so that neither a reader nor a crash finds it empty.
        size = os.fstat(self._file.fileno()).st_size
        self._file.write(msgspec.json.encode(owner).ljust(size))

    def remove(self, message: Path) -> None:
        """Unless it is now another's. If it cannot be deleted, the next run sends it again."""
        with self._deleting, suppress(OSError):
            if not self._file.closed:
                message.unlink(missing_ok=True)
            # Not after a failure, or the folder would be released and its message sent for ever.
            self.removed += 1

    def release(self) -> None:
        """It is deleted if it is empty."""
        with self._deleting, self._file, suppress(OSError):
            with suppress(FileNotFoundError):
                self.path.rmdir()
            self.path.with_suffix(".json").unlink()


class SpooledRecord:
    """A message in a spool. It has the interface of a `MessageBatch`.

    Attributes:
        source: Known once `payload` has been called.
        size: What it takes on the disk.
        after: The file that must go first. See Note [Order across processes].
    """

    __slots__ = ("_folder", "after", "path", "size", "source", "stamp")

    def __init__(self, folder: SpoolFolder, entry: SpoolEntry, length: int) -> None:
        self._folder, self.stamp, self.path = folder, entry.stamp, entry.path
        self.size, self.source = disk_bytes(length), ""
        self.after: Path | None = None
        folder.added += 1

    def payload(self, position: int) -> bytes:
        try:
            content = self.path.read_bytes()
            self.source = msgspec.json.decode(content, type=_Addressed).source
        except (FileNotFoundError, ValueError):
            raise LostRecord("its file in the outbox has been deleted or damaged") from None
        return content

    def remove(self) -> None:
        self._folder.remove(self.path)


def _lock(file: io.FileIO, *, wait: bool) -> None:
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def disk_bytes(length: int) -> int:
    return -(-length // _BLOCK_BYTES) * _BLOCK_BYTES


def unclaimed(out: Path) -> Iterator[tuple[Path, str, int]]:
    """Each folder of messages that no publisher holds, its publisher's name, and how many."""
    for destination in spool_root(out).glob("*/"):
        for path, owner in owners_in(destination):
            with suppress(OSError):
                SpoolFolder(path).release()
                if count := len(entries_in(path)):
                    yield path, owner.publisher, count


def run_id(out: Path) -> bytes:
    """Random, and the same for all who ask until `forget_run`. Raises OutputError."""
    path = spool_root(out) / "run"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:
            _lock(file, wait=True)
            if not file.seek(0, os.SEEK_END):
                file.write(secrets.token_hex(16).encode())
                os.fsync(file.fileno())
            file.seek(0)
            return file.read()


def forget_run(out: Path) -> None:
    """Files that are read again from now on give new events, and not repeats."""
    with writing(path := spool_root(out) / "run"):
        path.unlink(missing_ok=True)


def spool_root(out: Path) -> Path:
    return out / STATE_FOLDER / "outbox"


def source_digest(source: str) -> str:
    return hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()[:12]


def owners_in(destination: Path) -> list[tuple[Path, SpoolOwner]]:
    """The folders that this version can read."""
    found = []
    with suppress(OSError):
        for path in filter(Path.is_dir, destination.iterdir()):
            try:
                owner = msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=SpoolOwner)
            except OSError:
                continue
            except ValueError:
                # A power cut may leave it empty, and its messages whole.
                owner = SpoolOwner(SPOOL_FORMAT)
            if owner.format <= SPOOL_FORMAT:
                found.append((path, owner))
    return found


def entry_of(path: Path) -> SpoolEntry:
    stamp, _, source = path.name.partition("-")
    return SpoolEntry(int(stamp), source, path)


def entries_in(folder: Path) -> list[SpoolEntry]:
    return [entry_of(path) for path in folder.iterdir() if path.name.partition("-")[0].isdecimal()]
