"""Tells whether the files of a joined source are still those that were read."""

import os
import struct
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from .discovery import is_still
from .names import printable
from .spec import GROWN, SMALL_FILE_BYTES, FileSignature, Part, SourceSpec

# Checksums of a file's name and start, of its size and times on the disk, and of its content.
_MARK = struct.Struct("<III")
_UNREAD = FileSignature(0, 0, 0, "")


class PlacedPart(NamedTuple):
    """Where one of a joined source's files was put in its time.

    Attributes:
        first: The time of its first frame.
        previous: That of the last frame before it, or -1. Its own frames up to then were left out.
    """

    name: str
    first: float
    previous: float


class JoinedSignature:
    """The signature of a joined source, which gains each file as that is opened."""

    def __init__(self, source: SourceSpec, start: FileSignature | None, is_indexed: bool) -> None:
        self._source, self._last = source, _UNREAD
        # Stills may be millions, and an export finds them by their frames' numbers.
        is_wanted = is_indexed or not is_still(source.first_file)
        self._is_placing = bool(start.placed) if start and start.parts else is_wanted
        self._marks = bytearray(start.parts if start else b"")
        self._placed = start.placed.split(b"\0") if start else []

    def add(self, index: int, first: float, previous: float | None) -> None:
        """It replaces any from that index on. See `PlacedPart` for the times. Raises OSError."""
        part = self._source.parts[index]
        path = Path(self._source.location, part.name)
        self._last = own = FileSignature.of(path) if path.is_file() else _UNREAD
        status = _checksum(own.size, own.modified_ns, own.changed_ns)
        mark = _MARK.pack(_identity(part), status, _content(own))
        self._marks[index * _MARK.size :] = mark
        if self._is_placing:
            # Packed, since each checkpoint carries them all. No name has a slash or a NUL.
            placed = f"{part.name}/{first}/{-1 if previous is None else previous}"
            self._placed[index:] = [os.fsencode(placed)]

    def so_far(self) -> FileSignature:
        return replace(self._last, parts=bytes(self._marks), placed=b"\0".join(self._placed))


def placed_parts(signature: FileSignature) -> list[PlacedPart]:
    fields = (os.fsdecode(part).split("/") for part in signature.placed.split(b"\0") if part)
    return [PlacedPart(name, float(first), float(previous)) for name, first, previous in fields]


def joined_change(signature: FileSignature, source: SourceSpec) -> str | None:
    """How the files differ from those that were read. GROWN if there is only more at the end."""
    marks, parts = list(_MARK.iter_unpack(signature.parts)), source.parts
    known = {mark[0] for mark in marks}
    for index, (identity, status, content) in enumerate(marks):
        if index == len(parts):
            return "its last files have gone"
        path, name = Path(source.location, parts[index].name), printable(parts[index].name)
        if (own := _identity(parts[index])) != identity:
            if own in known:
                return f"a file before {name} has gone"
            return f"{name} is new or has another time, and comes before files that have been read"
        # One that cannot be read now was read all the same, or fails when it is reached.
        with suppress(OSError):
            now = path.stat()
            if _checksum(now.st_size, now.st_mtime_ns, now.st_ctime_ns) == status:
                continue
            if index == len(marks) - 1 and signature.has_grown(path):
                return GROWN
            if path.is_file() and _content(FileSignature.of(path)) != content:
                return f"{name} differs in its content or, if it is large, its time of modification"
    return GROWN if len(parts) > len(marks) else None


def part_count(signature: FileSignature) -> int:
    return len(signature.parts) // _MARK.size


def is_part_unchanged(signature: FileSignature, index: int, path: Path) -> bool:
    """Whether that file still has all that was read from it. Raises OSError."""
    _, _, content = _MARK.unpack_from(signature.parts, index * _MARK.size)
    is_last = index + 1 == part_count(signature)
    return _content(FileSignature.of(path)) == content or (is_last and signature.has_grown(path))


def _identity(part: Part) -> int:
    # A still's place within its second depends on how many follow it.
    second = part.start_time and int(part.start_time)
    return zlib.crc32(os.fsencode(part.name), _checksum(second))


def _content(signature: FileSignature) -> int:
    """Covers what `FileSignature.difference` compares."""
    modified = signature.modified_ns // 10**9 if signature.size > SMALL_FILE_BYTES else 0
    return _checksum(signature.size, signature.digest, modified)


def _checksum(*values: object) -> int:
    return zlib.crc32(" ".join(map(str, values)).encode())
