"""Finds the video of every stream in MPEG-TS and MPEG-PS, whose streams may come and go.

PyAV gives the packets of only those streams that FFmpeg met as it opened the file.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import groupby
from typing import NamedTuple

_PACKET_BYTES = 188
_CHUNK_BYTES = 2**20
# More than FFmpeg probes.
_HEAD_BYTES = 8 * 2**20
# Streams that run side by side take turns more often than this.
_MAX_TURN = 4
_VIDEO_PES = re.compile(b"\0\0\1[\xe0-\xef]")
_PROGRAM_TABLE = b"\x47\x40\x00"
_PACK_HEADER = b"\0\0\1\xba"


class PesStart(NamedTuple):
    """Where a PES packet of video begins, with FFmpeg's id for its stream and the TS counter."""

    position: int
    stream_id: int
    counter: int


class Multiplex:
    """Reads an open file without moving its offset, which FFmpeg shares."""

    def __init__(self, descriptor: int, *, is_transport: bool) -> None:
        self.is_transport = is_transport
        self._descriptor = descriptor

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def offset(self) -> int:
        return os.lseek(self._descriptor, 0, os.SEEK_CUR)

    @offset.setter
    def offset(self, offset: int) -> None:
        os.lseek(self._descriptor, offset, os.SEEK_SET)

    def starts(self, start: int, end: int) -> Iterator[PesStart]:
        for offset in range(start, end, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, end - offset)
            data = os.pread(self._descriptor, length + _PACKET_BYTES, offset)
            for found in _VIDEO_PES.finditer(data):
                at = found.start()
                pes = (
                    _header(data, at) if self.is_transport else PesStart(at, 256 + data[at + 3], 0)
                )
                if pes and pes.position < length:
                    yield pes._replace(position=offset + pes.position)

    def at(self, position: int) -> PesStart | None:
        """That of the packet which FFmpeg places there."""
        return next(self.starts(position, position + _PACKET_BYTES), None)

    def first_streams(self, start: int) -> set[int]:
        """The ids of the first stream from there on, and of those that run beside it."""
        ids = [pes.stream_id for pes in self.starts(start, start + _HEAD_BYTES)]
        if not self.is_transport:
            return set(ids)  # A frame is many PES packets, so that turns say nothing.
        beside = set(ids[:1])
        for other in set(ids) - beside:
            turns = [len(list(run)) for _, run in groupby(i for i in ids if i in (ids[0], other))]
            if min(turns[:-1]) <= _MAX_TURN:
                beside.add(other)
        return beside

    def newcomers(
        self, start: int, end: int, known: Collection[int]
    ) -> tuple[int | None, set[int]]:
        """Between two packets of one stream: where another takes over, else which ones appear."""
        counts, first = Counter[int](), None
        for pes in self.starts(start, end):
            if pes.stream_id not in known:
                first = first or pes.position
                counts[pes.stream_id] += 1
                if counts[pes.stream_id] > _MAX_TURN * self.is_transport:
                    return self._tables_before(first, start), set()
        return None, set(counts)

    def _tables_before(self, position: int, limit: int) -> int:
        start = max(limit, position - _CHUNK_BYTES)
        data = os.pread(self._descriptor, position - start, start)
        found = data.rfind(_PROGRAM_TABLE if self.is_transport else _PACK_HEADER)
        return position if found < 0 else start + found


def _header(data: bytes, payload: int) -> PesStart | None:
    """Of the TS packet whose payload starts there. Joined files need not keep their alignment."""
    at, lowest = payload - 3, max(0, payload - _PACKET_BYTES)
    while (at := data.rfind(b"G", lowest, max(at, 0))) >= 0:
        header_bytes = 5 + data[at + 4] if data[at + 3] & 0x20 else 4
        starts_unit = data[at + 1] & 0xC0 == 0x40 and data[at + 3] & 0xD0 == 0x10
        if starts_unit and at + header_bytes == payload:
            return PesStart(at, int.from_bytes(data[at + 1 : at + 3]) & 0x1FFF, data[at + 3] & 15)
    return None
