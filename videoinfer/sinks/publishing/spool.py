"""One publisher's events on disk, and taking over those that another has left.

Note [Whose events]: each publisher writes to a folder of its own, and takes over those that nobody
has locked. It does so at once for an equal `PublishOptions.sender`. Another sender's are left for
that sender until sources start. What remains then is from before a login was corrected.

Note [Order across processes]: a source's events may lie in several folders, if it has moved to
another worker. So a record is not sent while the file before it, in another folder, is still there.
"""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from .options import PublishOptions
from .spool_files import (
    SPOOL_FORMAT,
    SpooledRecord,
    SpoolEntry,
    SpoolFolder,
    SpoolOwner,
    entries_in,
    entry_of,
    owners_in,
    source_digest,
    spool_root,
)

_CLOSING_SYNC_SECONDS = 0.2


class EventSpool:
    """One publisher's events on disk. The `Outbox` queues and counts them.

    Attributes:
        lock: The caller holds it for `write`, `take_over` and `release`.
        senders: Its own, and those that it succeeds, whose events other workers may still hold.
    """

    def __init__(self, out: Path, options: PublishOptions) -> None:
        self.path = spool_root(out) / options.destination
        self.lock = threading.Lock()
        self.senders = {options.sender}
        self._owner = SpoolOwner(SPOOL_FORMAT, options.sender, options.name)
        self._held: list[SpoolFolder] = []
        self._own: SpoolFolder | None = None
        self._stamp = 0
        # The sources for which it has looked for earlier events.
        self._known: set[str] = set()
        self._sources: set[str] = set()
        self._waiting: list[SpooledRecord] = []
        self._unsynced = deque[Path]()

    def expect(self, source: str) -> None:
        """The source may have been running elsewhere."""
        self._known.discard(source)
        self._sources.add(source_digest(source))

    def has_had(self, source: str) -> bool:
        return source_digest(source) in self._sources

    def write(self, source: str, payload: bytes) -> SpooledRecord:
        """Raises OSError, and then leaves no part of it."""
        key, earlier = source_digest(source), None
        if source not in self._known:
            earlier = max((e for e in self._others_entries() if e.source == key), default=None)
        # Rising even if the clock is set back, or differs between nodes.
        self._stamp = max(time.time_ns(), self._stamp + 1, earlier.stamp + 1 if earlier else 0)
        if not (self._own and self._own.path.exists()):
            self._own = self._new_folder()
        entry = SpoolEntry(self._stamp, key, self._own.path / f"{self._stamp}-{key}")
        try:
            entry.path.write_bytes(payload)
        except OSError:
            with suppress(OSError):
                entry.path.unlink()
            raise
        self._known.add(source)
        self._sources.add(key)
        self._unsynced.append(entry.path)
        record = SpooledRecord(self._own, entry, len(payload))
        if earlier:
            record.after = earlier.path
            self._waiting.append(record)
        return record

    def _new_folder(self) -> SpoolFolder:
        self.path.mkdir(parents=True, exist_ok=True)
        folder = SpoolFolder(self.path / secrets.token_hex(8))
        try:
            folder.sign(self._owner)
            # Only now, since others look for folders that are not locked.
            folder.path.mkdir()
        except OSError:
            folder.release()
            raise
        self._held.append(folder)
        self._unsynced.append(folder.path.with_suffix(".json"))
        return folder

    def take_over(self, any_login: bool, source: str | None) -> list[SpooledRecord]:
        """The messages of the folders that nobody holds, oldest first. See Note [Whose events].

        Args:
            any_login: Also those of other senders.
            source: Only the folders that have a message of this source.
        """
        taken: dict[Path, SpooledRecord] = {}
        for path, owner in self._others():
            if any_login or owner.sender in self.senders:
                with suppress(OSError):
                    if found := self._take(SpoolFolder(path), source):
                        taken |= found
                        self.senders.add(owner.sender)
        if not taken:
            return []
        latest: dict[str, SpoolEntry] = {}
        for entry in sorted([*self._others_entries(), *map(entry_of, taken)]):
            earlier, record = latest.get(entry.source), taken.get(entry.path)
            if record and earlier and earlier.path not in taken:
                record.after = earlier.path
                self._waiting.append(record)
            latest[entry.source] = entry
        records = sorted(taken.values(), key=lambda record: record.stamp)
        self._stamp = max(self._stamp, records[-1].stamp)
        return records

    def _take(self, folder: SpoolFolder, source: str | None) -> dict[Path, SpooledRecord]:
        try:
            records = {}
            if source is None or source_digest(source) in {
                e.source for e in entries_in(folder.path)
            }:
                # First, so that other workers know at once to wait for it.
                folder.sign(self._owner)
                for entry in entries_in(folder.path):
                    self._sources.add(entry.source)
                    if length := entry.path.stat().st_size:
                        records[entry.path] = SpooledRecord(folder, entry, length)
                    else:
                        # Its writer died before the event reached the results.
                        entry.path.unlink()
                self._held.append(folder)
            return records
        finally:
            if folder not in self._held:
                folder.release()

    def _others(self) -> Iterator[tuple[Path, SpoolOwner]]:
        held = {folder.path for folder in self._held}
        return ((path, owner) for path, owner in owners_in(self.path) if path not in held)

    def _others_entries(self) -> Iterator[SpoolEntry]:
        for path, owner in self._others():
            if owner.sender in self.senders:
                with suppress(OSError):
                    yield from entries_in(path)

    def note_gone(self) -> None:
        """Let the records go whose earlier file has been delivered."""
        if self._waiting:
            with self.lock:
                for record in self._waiting:
                    if record.after and not record.after.exists():
                        record.after = None
                self._waiting = [record for record in self._waiting if record.after]

    def sync(self, give_up: Callable[[], bool]) -> None:
        """Make what still waits outlast a power cut. Most is delivered before this comes."""
        for _ in range(len(self._unsynced)):
            if give_up():
                return
            with suppress(OSError, IndexError), self._unsynced.popleft().open("rb") as file:
                os.fsync(file.fileno())
        with self.lock:
            # A directory keeps the size that it had at its fullest.
            self._release([folder for folder in self._held if folder.removed >= folder.added])

    def release(self) -> None:
        """Leave all that it has for whoever takes it over."""
        self._release(list(self._held))
        self._waiting = []
        self._known.clear()
        self._sources.clear()

    def _release(self, folders: list[SpoolFolder]) -> None:
        for folder in folders:
            folder.release()
            self._held.remove(folder)
            if folder is self._own:
                self._own = None

    def close(self) -> list[Path]:
        """Gives the folders that it leaves."""
        deadline = time.monotonic() + _CLOSING_SYNC_SECONDS
        self.sync(lambda: time.monotonic() > deadline)
        with self.lock:
            held = [folder.path for folder in self._held]
            self.release()
        return held
