"""One publisher's events on disk, and how it gets those that another has left.

Note [Whose events]: in each process a publisher writes to a folder of its own, which it locks.

- It takes over whole the folders of an equal `PublishOptions.sender` that nobody has locked: those
  of an earlier run, or of a worker that died.
- When a source starts to use it, it claims that source's files, by moving them to its own folder,
  also from a process that is still sending. So they are in one queue, ahead of the new ones.
- It claims them from another sender too, since a login may have been corrected, but not if the
  source has or had several publishers to that destination. Other sources' files are never claimed,
  since their login may be another customer's.
"""

import hashlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from .options import PublishOptions
from .spool_files import SpooledRecord, SpoolFolder, folders_in, messages_in, spool_root

# Ends a file's name if its source has several publishers to the destination.
_RESERVED = "-reserved"


class EventSpool:
    """One publisher's events on disk. The `Outbox` queues and counts them.

    Attributes:
        lock: The caller holds it for all but `sync`.
    """

    def __init__(self, out: Path, options: PublishOptions) -> None:
        self._destination, self._name = options.destination, options.name
        self.path = spool_root(out) / f"{self._destination}-{options.sender}"
        self.lock = threading.Lock()
        self._held: dict[Path, SpoolFolder] = {}
        self._own: Path | None = None
        self._stamp = 0
        self._reserved: set[str] = set()
        self._unsynced = deque[SpooledRecord]()

    @property
    def folders(self) -> list[Path]:
        return list(self._held)

    def write(self, source: str, payload: bytes) -> SpooledRecord:
        """Raises OSError, and then leaves no part of it."""
        # Rising even if the clock is set back, or differs between nodes.
        self._stamp = max(time.time_ns(), self._stamp + 1)
        name = self._file_name(self._stamp, _digest(source))
        record = SpooledRecord(self._own_folder(), name, len(payload))
        try:
            record.path.write_bytes(payload)
        except OSError:
            record.remove()
            raise
        self._unsynced.append(record)
        return record

    def _file_name(self, stamp: int, digest: str) -> str:
        return f"{stamp:020}-{digest}{_RESERVED * (digest in self._reserved)}"

    def _own_folder(self) -> Path:
        if not (self._own and self._own.exists()):
            folder = SpoolFolder.create(self.path, self._name)
            self._own, self._held[folder.path] = folder.path, folder
        return self._own

    def take_over(self) -> list[SpooledRecord]:
        """See Note [Whose events]."""
        records = []
        for path, _ in folders_in(self.path.parent, self.path.name):
            if path not in self._held:
                with suppress(OSError):
                    self._held[path] = SpoolFolder(path)
                    records += self._found(path, messages_in(path))
        return records

    def claim(self, sources: Mapping[str, bool], *, are_running: bool) -> list[SpooledRecord]:
        """See Note [Whose events].

        Args:
            sources: For each, whether this is its only publisher to the destination.
            are_running: Here. Otherwise what an equal sender has stays where it is.
        """
        digests = {_digest(source): is_only for source, is_only in sources.items()}
        self._reserved -= digests.keys()
        self._reserved |= {digest for digest, is_only in digests.items() if not is_only}
        moves = []
        for folder, _ in folders_in(self.path.parent, f"{self._destination}-*"):
            is_equal = folder.parent == self.path
            for name in messages_in(folder) if are_running or not is_equal else ():
                if (digest := name[21:].removesuffix(_RESERVED)) not in digests:
                    continue
                if is_equal or (digests[digest] and not name.endswith(_RESERVED)):
                    new_name = self._file_name(int(name[:20]), digest)
                    if new_name != name or folder not in self._held:
                        moves.append((new_name, folder / name))
        records = []
        # Newest first, so that a process which is still sending them skips none.
        for name, path in sorted(moves, reverse=True):
            with suppress(OSError):
                path.rename((own := self._own_folder()) / name)
                records += self._found(own, [name])
        return records

    def _found(self, folder: Path, names: Collection[str]) -> list[SpooledRecord]:
        records = []
        for name in names:
            self._stamp = max(self._stamp, int(name[:20]))
            with suppress(FileNotFoundError):
                if length := (folder / name).stat().st_size:
                    records.append(SpooledRecord(folder, name, length))
                else:
                    # Its writer died before the event reached the results.
                    (folder / name).unlink()
        return records

    def sweep(self) -> dict[Path, set[str]]:
        """The messages that its folders still have. Those that are empty are deleted."""
        left = {path: set(messages_in(path)) for path in self._held}
        self.release([path for path, names in left.items() if not names])
        return left

    def release(self, folders: Collection[Path]) -> None:
        """Leave them for whoever takes them over."""
        for path in folders:
            self._held.pop(path).release()
        if self._own in folders:
            self._own = None

    def sync(self, give_up: Callable[[], bool]) -> None:
        """Make what still waits outlast a power cut. Most is delivered before this comes."""
        for _ in range(len(self._unsynced)):
            if give_up():
                return
            with suppress(OSError, IndexError), self._unsynced.popleft().path.open("rb") as file:
                os.fsync(file.fileno())


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()[:12]
