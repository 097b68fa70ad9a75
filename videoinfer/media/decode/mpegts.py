"""Follows one video through MPEG-TS or MPEG-PS recordings that were joined end to end.

PyAV gives the packets of only those streams that FFmpeg met as it opened the file.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

import av
from av.container import InputContainer

from ...errors import SourceError
from .tracks import demux, describe, largest, select, unread_notices, video_tracks

_PACKET_BYTES = 188
_CHUNK_BYTES = 2**20
# More than FFmpeg probes.
_HEAD_BYTES = 8 * 2**20
# Streams that run side by side alternate after fewer PES packets than this.
_MAX_RUN = 4
_VIDEO_PES = re.compile(b"\0\0\1[\xe0-\xef]")
_PROGRAM_TABLE = b"\x47\x40\x00"
_PACK_HEADER = b"\0\0\1\xba"
# With fewer bytes between two packets, no other stream can have had a run there.
_MIN_GAP_BYTES = 5 * 188
_MAX_STEP_SECONDS = 1


class PesStart(NamedTuple):
    """Where a PES packet of video begins, with FFmpeg's id for its stream and the TS counter."""

    position: int
    stream_id: int
    counter: int


@dataclass
class Multiplex:
    """Finds the video streams in an open file, without moving the offset that FFmpeg shares."""

    descriptor: int
    is_transport: bool

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def offset(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR)

    @offset.setter
    def offset(self, offset: int) -> None:
        os.lseek(self.descriptor, offset, os.SEEK_SET)

    def starts(self, start: int, end: int) -> Iterator[PesStart]:
        for offset in range(start, end, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, end - offset)
            data = os.pread(self.descriptor, length + _PACKET_BYTES, offset)
            for found in _VIDEO_PES.finditer(data):
                at = found.start()
                pes = (
                    _header(data, at) if self.is_transport else PesStart(at, 256 + data[at + 3], 0)
                )
                if pes and pes.position < length:
                    yield pes._replace(position=offset + pes.position)

    def at(self, position: int) -> PesStart | None:
        """The PES start of the packet to which FFmpeg gives that position."""
        return next(self.starts(position, position + _PACKET_BYTES), None)

    def first_streams(self, start: int) -> set[int]:
        """The ids of the first stream from there on, and of those that run beside it."""
        ids = [pes.stream_id for pes in self.starts(start, start + _HEAD_BYTES)]
        if not self.is_transport:
            return set(ids)  # A frame is many PES packets, so that runs say nothing.
        beside = set(ids[:1])
        for other in set(ids) - beside:
            runs = [len(list(run)) for _, run in groupby(i for i in ids if i in (ids[0], other))]
            if min(runs[:-1]) <= _MAX_RUN:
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
                if counts[pes.stream_id] > _MAX_RUN * self.is_transport:
                    return self._tables_before(first, start), set()
        return None, set(counts)

    def _tables_before(self, position: int, limit: int) -> int:
        start = max(limit, position - _CHUNK_BYTES)
        data = os.pread(self.descriptor, position - start, start)
        found = data.rfind(_PROGRAM_TABLE if self.is_transport else _PACK_HEADER)
        return position if found < 0 else start + found


def _header(data: bytes, payload: int) -> PesStart | None:
    """Find the header of the TS packet whose payload starts there. Joins may break alignment."""
    at, lowest = payload - 3, max(0, payload - _PACKET_BYTES)
    while (at := data.rfind(b"G", lowest, max(at, 0))) >= 0:
        header_bytes = 5 + data[at + 4] if data[at + 3] & 0x20 else 4
        starts_unit = data[at + 1] & 0xC0 == 0x40 and data[at + 3] & 0xD0 == 0x10
        if starts_unit and at + header_bytes == payload:
            return PesStart(at, int.from_bytes(data[at + 1 : at + 3]) & 0x1FFF, data[at + 3] & 15)
    return None


@dataclass(eq=False)
class JoinFollower:
    """Gives a stream's packets, and then those of any stream that takes over from it.

    Attributes:
        known: The ids of the streams that run side by side with `stream`, and its own.
        open_at: Opens the file again from a byte on, and moves the offset that containers share.
        notices: Gains the streams that are not read.
        follows: False for a further track, since the main one gets what comes after both.
        only_at_end: For a resume point whose frame numbers leave out what came in between.
        fault: Why a part of the file could not be read.
        joins: The bytes at which other streams have taken over.
    """

    multiplex: Multiplex
    container: InputContainer
    stream: av.VideoStream
    known: set[int]
    open_at: Callable[[int], InputContainer]
    notices: list[str]
    follows: bool
    only_at_end: bool

    def __post_init__(self) -> None:
        self.fault: str | None = None
        self.joins: list[int] = []
        self._codec = self.stream.codec_context.name
        self._max_step = _MAX_STEP_SECONDS / float(self.stream.time_base or 1)

    def packets(self) -> Iterator[Any]:
        is_ts = self.multiplex.is_transport
        while True:
            packets = demux(self.container, self.stream)
            last: Any = None
            for packet in self._without_false_damage(packets) if is_ts else packets:
                if packet.pos is not None:
                    may_join = last and is_ts and (packet.is_keyframe or self._jumps(last, packet))
                    if may_join and self._changes_stream(last, packet.pos):
                        break
                    last = packet
                yield packet
            else:
                if not (last and self._changes_stream(last, self.multiplex.size)):
                    return

    def _jumps(self, before: Any, packet: Any) -> bool:
        earlier, later = before.dts, packet.dts
        return None not in (earlier, later) and not 0 < later - earlier < self._max_step

    def _without_false_damage(self, packets: Iterator[Any]) -> Iterator[Any]:
        """A new recording breaks the continuity counter, for which FFmpeg blames the last one."""
        for packet in packets:
            if not packet.is_corrupt:
                yield packet
                continue
            # The parser is a packet behind.
            near = [packet, *islice(packets, 2)]
            packet.is_corrupt = not any(map(self._begins_recording, near, near[1:]))
            yield from near

    def _begins_recording(self, before: Any, packet: Any) -> bool:
        start = packet.is_keyframe and packet.pos is not None and self.multiplex.at(packet.pos)
        return bool(start and (start.counter == 0 or self._jumps(before, packet)))

    def _changes_stream(self, last: Any, end: int) -> bool:
        if not self.follows or end - last.pos - last.size * 188 // 184 < _MIN_GAP_BYTES:
            return False
        position, beside = self.multiplex.newcomers(last.pos, end, self.known)
        self.known |= beside
        self.notices += unread_notices(f"video that begins later under id {i}" for i in beside)
        if position is not None and self.only_at_end and end < self.multiplex.size:
            self.fault = f"its video from byte {position:,} is not read: give --overwrite"
            return False
        return position is not None and self._enter(position)

    def _enter(self, position: int) -> bool:
        """Change to the stream that starts there, if the same decoder can take it."""
        offset, container = self.multiplex.offset, None
        try:
            container = self.open_at(position)
            tracks = video_tracks(container, self.multiplex.first_streams(position))
            stream = select(container, largest(tracks))
            if stream.codec_context.name != self._codec:
                raise SourceError(f"it goes on in {stream.codec_context.name}")
        except (SourceError, av.InvalidDataError, av.EOFError) as error:
            if container:
                container.close()
            self.multiplex.offset = offset
            self.fault = f"its video from byte {position:,} is not read ({error}): cut it there"
            return False
        self.close()
        self.joins.append(position)
        self.container, self.stream, self.known = container, stream, {t.id for t in tracks}
        self.notices += unread_notices(
            f"{describe(track)} from byte {position:,}" for track in tracks if track is not stream
        )
        return True

    def seek(self, position: int) -> None:
        """Go to the packet there, whichever stream has it."""
        start = self.multiplex.at(position)
        if start and start.stream_id != self.stream.id:
            self._enter(position)
        self.container.seek(position, unsupported_byte_offset=True)

    def close(self) -> None:
        """Close a container that was opened at a join. The first is the demuxer's to close."""
        if self.joins:
            self.container.close()
