"""The packets of a video that is not finished. docs/encoding.md describes the format.

FFmpeg's containers cannot be reopened to append, and their readers skip damage in silence.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ...errors import OutputError
from .muxing import Coded

VERSION = 1
_MAGIC = b"videoinfer video"
_START = struct.Struct("<16sI")
_RECORD = struct.Struct("<II")
_TIMES = struct.Struct("<qq")
_LENGTH = struct.Struct("<I")
_FORMAT, _KEYFRAME, _FRAME, _CHECKPOINT = b"V", b"K", b"F", b"C"
_ADVICE = "Start this source again with --overwrite."


class VideoFormat(msgspec.Struct, frozen=True):
    """What must stay the same from one run to the next."""

    codec: str
    size: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.codec} of {self.size[0]}x{self.size[1]}"


class Contents(msgspec.Struct, forbid_unknown_fields=True):
    """
    Attributes:
        last: The latest time at which a frame is shown.
        lead: The most by which a frame is shown before its stored decoding time.
    """

    frames: int = 0
    last: int | None = None
    lead: int = 0


class PacketJournal:
    """With `resume`, it is checked and then cut to that size. A refusal changes nothing."""

    def __init__(self, path: Path, video: VideoFormat, resume: int | None) -> None:
        self._path = path
        self.contents = Contents()
        if resume is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        elif not path.exists():
            raise self._refusal("is missing")
        self._file = path.open("w+b" if resume is None else "r+b")
        try:
            if resume is None:
                self._file.write(_START.pack(_MAGIC, VERSION))
                self._append(_FORMAT + msgspec.json.encode(video))
            else:
                self._resume(video, resume)
        except BaseException:
            self.close()
            raise

    def add(self, coded: Coded) -> None:
        kind = _KEYFRAME if coded.is_keyframe else _FRAME
        self._append(kind + _TIMES.pack(coded.pts, coded.dts) + coded.data)
        contents = self.contents
        contents.frames += 1
        contents.last = coded.dts
        contents.lead = max(contents.lead, coded.dts - coded.pts)

    def checkpoint(self) -> int:
        """Hands everything to the system, and gives the size at which it can be resumed."""
        state = msgspec.json.encode(self.contents)
        # It ends in its length, so that it can be found from behind without reading the rest.
        length = _RECORD.size + len(_CHECKPOINT) + len(state) + _LENGTH.size
        self._append(_CHECKPOINT + state + _LENGTH.pack(length))
        self._file.flush()
        return self._file.tell()

    def packets(self) -> Generator[Coded, None, None]:
        """All of them. Nothing may be added until this has ended or been closed."""
        end = self._file.tell()
        try:
            place = self._file.seek(_START.size)
            while place < end:
                body = self._read(end - place)
                place += _RECORD.size + len(body)
                if (kind := body[:1]) in (_KEYFRAME, _FRAME):
                    pts, dts = _TIMES.unpack_from(body, 1)
                    yield Coded(body[1 + _TIMES.size :], pts, dts, kind == _KEYFRAME)
        finally:
            self._file.seek(end)

    def close(self) -> None:
        # What a full disk keeps it from writing lies after the last checkpoint.
        with suppress(OSError):
            self._file.close()

    def _append(self, body: bytes) -> None:
        self._file.write(_RECORD.pack(len(body), zlib.crc32(body)) + body)

    def _read(self, room: int) -> bytes:
        if room > _RECORD.size and len(head := self._file.read(_RECORD.size)) == _RECORD.size:
            length, checksum = _RECORD.unpack(head)
            body = self._file.read(min(length, room - _RECORD.size))
            if body and zlib.crc32(body) == checksum:
                return body
        raise self._refusal("is damaged")

    def _resume(self, video: VideoFormat, size: int) -> None:
        file = self._file
        magic, version = _START.unpack(file.read(_START.size).ljust(_START.size, b"\0"))
        if magic == _MAGIC and version > VERSION:
            raise self._refusal(f"has format {version}, from a later version of videoinfer")
        if (magic, version) != (_MAGIC, VERSION):
            raise self._refusal("is damaged")
        if not _START.size < size <= os.fstat(file.fileno()).st_size:
            raise self._refusal("is shorter than at its last checkpoint")
        if (stored := self._parse(self._read(size)[1:], VideoFormat)) != video:
            raise self._refusal(f"holds {stored}, not {video}")
        file.seek(size - _LENGTH.size)
        [length] = _LENGTH.unpack(file.read(_LENGTH.size))
        file.seek(max(0, size - length))
        self.contents = self._parse(self._read(length)[1 : -_LENGTH.size], Contents)
        file.seek(file.truncate(size))

    def _parse(self, text: bytes, schema: type[msgspec.Struct]) -> Any:
        try:
            return msgspec.json.decode(text, type=schema)
        except msgspec.DecodeError:
            raise self._refusal("is damaged") from None

    def _refusal(self, problem: str) -> OutputError:
        return OutputError(f"{self._path.name} {problem}. {_ADVICE}")
