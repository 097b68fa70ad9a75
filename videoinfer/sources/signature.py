"""Tells whether a file is still the one that was read, without reading a long one again."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import msgspec

OTHER_TIME = "its time of modification differs (if it is a copy, make it with cp -p or rsync -a)"
_HASHED_WHOLE = 4 * 2**20
_END_BYTES = 2**16
_TELLING_BYTES = 256


class FileSignature(msgspec.Struct, frozen=True):
    """A file as it was read.

    Attributes:
        digest: Covers a small file whole, and both ends of a larger one.
        end_digest: Covers only its end, which stays when a recorder rewrites its header.
    """

    size: int
    modified_ns: int
    changed_ns: int
    digest: str
    end_digest: str | None = None

    @classmethod
    def of(cls, path: Path, size: int | None = None) -> FileSignature:
        """With `size`, of only so many of its first bytes."""
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            size = status.st_size if size is None else size
            if size <= _HASHED_WHOLE:
                content = file.read(size)
            else:
                content = file.read(_END_BYTES)
                file.seek(size - _END_BYTES)
                content += file.read(_END_BYTES)
        end = content[max(len(content) // 2, len(content) - _END_BYTES) :]
        digest, end_digest = (hashlib.sha256(part).hexdigest()[:32] for part in (content, end))
        # Space that a recorder has reserved looks the same in every file.
        is_telling = len(set(end[-_TELLING_BYTES:])) > 1
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(size, *times, digest, end_digest if is_telling else None)

    def has_grown(self, path: Path) -> bool:
        """Whether the file is the stamped one with more behind it. Raises OSError."""
        if path.stat().st_size <= self.size:
            return False
        start = FileSignature.of(path, self.size)
        return start.digest == self.digest or start.end_digest == (self.end_digest or "")

    def difference(self, path: Path) -> str | None:
        """How the file differs from the one that was stamped. Raises OSError."""
        status = path.stat()
        if status.st_size != self.size:
            return f"its size was {self.size:,} bytes and is {status.st_size:,}"
        if (status.st_mtime_ns, status.st_ctime_ns) == (self.modified_ns, self.changed_ns):
            return None
        if FileSignature.of(path).digest != self.digest:
            return "its content differs"
        # Whole seconds, since that is all that some copies keep.
        if self.size > _HASHED_WHOLE and status.st_mtime_ns // 10**9 != self.modified_ns // 10**9:
            return OTHER_TIME
        return None
