"""Tells whether a file is still the one that was read, without reading a long one again."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import msgspec

OTHER_TIME = "its time of modification differs (if it is a copy, make it with cp -p or rsync -a)"
_HASHED_WHOLE = 4 * 2**20
_END_BYTES = 2**16


class Stamp(msgspec.Struct, frozen=True):
    """`digest` covers a small file whole, and both ends of a larger one."""

    size: int
    modified_ns: int
    changed_ns: int
    digest: str

    @classmethod
    def of(cls, path: Path) -> Stamp:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size <= _HASHED_WHOLE:
                content = file.read(status.st_size)
            else:
                content = file.read(_END_BYTES)
                file.seek(status.st_size - _END_BYTES)
                content += file.read(_END_BYTES)
        digest = hashlib.sha256(content).hexdigest()[:32]
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest)

    def difference(self, path: Path) -> str | None:
        """How the file differs from the one that was stamped. Raises OSError."""
        status = path.stat()
        if status.st_size != self.size:
            return f"its size was {self.size:,} bytes and is {status.st_size:,}"
        if (status.st_mtime_ns, status.st_ctime_ns) == (self.modified_ns, self.changed_ns):
            return None
        if Stamp.of(path).digest != self.digest:
            return "its content differs"
        # Whole seconds, since that is all that some copies keep.
        if self.size > _HASHED_WHOLE and status.st_mtime_ns // 10**9 != self.modified_ns // 10**9:
            return OTHER_TIME
        return None
