"""One clip: a fragmented MP4 that is only ever appended to, and plays at any length.

Note [Own fragments]: FFmpeg writes the header, and the fragments are written here. Its muxer holds
the latest frame back until the next comes, which in a clip is the frame of the event, and it cannot
append to the file of an earlier run.
"""

import heapq
import io
import operator
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, pairwise
from pathlib import Path
from typing import Self, cast

import av
import msgspec
from av.stream import Stream

from ...errors import OutputError, writing
from ...util.open_files import lock_while_open
from ..decode.nal import START_CODE, parameter_sets_among, split_units
from ..decode.packet_tap import ClipPacket, ClipTrack
from .muxer import AV1_DELIMITER, MP4_OPTIONS, TICKS_PER_SECOND, EncodedPacket, Muxer

# With the header put off until the first fragment, it has the edit list that B-frames need.
_OPTIONS = MP4_OPTIONS | {"movflags": "frag_keyframe+delay_moov+default_base_moof+skip_trailer"}
# The boxes moof, mfhd, traf, tfhd, tfdt and trun of ISO 14496-12, up to the table of samples.
_FRAGMENT = struct.Struct(">I4s I4sII I4s I4sII I4sIQ I4sIII")
_SAMPLE = struct.Struct(">IIII")
_BASE_IS_MOOF, _VERSION_1, _ALL_FIELDS = 0x020000, 1 << 24, 0xF01
_SYNC, _NOT_SYNC = 0x02000000, 0x01010000
_LENGTH_BYTES = 4
_MAX_BUFFERS = 1024
_MAX_TICKS = 2**31 - 1
# It is almost twice as fast as `bytes.find`.
_start_codes = re.compile(START_CODE).finditer

_Buffer = bytes | memoryview


class ClipFileState(msgspec.Struct):
    """How far a clip has been written. It is stored in checkpoints. Times are in ticks.

    Attributes:
        origin_seconds: The source's time at its start.
        undecoded: A heap of the times that have yet to serve as decoding times.
        lead: By how much its first packet is decoded before its start.
    """

    origin_seconds: float
    track: ClipTrack
    undecoded: list[int]
    lead: int
    last_dts: int
    size: int = 0
    fragments: int = 0


class ClipHeaders:
    """Makes the headers of one source's clips. It keeps the last, since FFmpeg decodes for each."""

    def __init__(self) -> None:
        self._key: object = None
        self._header = b""

    def of(self, keyframe: ClipPacket, lead: int) -> bytes:
        track, raw = keyframe.track, keyframe.data
        assert track
        key: object = track, lead, raw
        if track.codec != "av1":
            units = [*track.parameter_sets, *split_units(raw, track.length_bytes)]
            key = track, lead, parameter_sets_among(units, track.codec)
            raw = b"".join(b"\0" + START_CODE + unit for unit in units)
        if key != self._key:
            self._header, self._key = _header(track, raw, lead), key
        return self._header


class ClipWriter:
    """Appends packets to a clip. For one thread at a time. Its calls raise OutputError."""

    def __init__(self, path: Path, state: ClipFileState, mode: str) -> None:
        self.path, self.state = path, state
        with writing(path):
            self._file = io.FileIO(path, mode)
            lock_while_open(self._file)

    @classmethod
    def create(cls, path: Path, packets: Sequence[ClipPacket], headers: ClipHeaders) -> Self:
        """Start a clip with these packets, which begin with a keyframe."""
        first, track = packets[0], packets[0].track
        assert track
        frame = _ticks(track.frame_seconds)
        depth = max(track.reorder_frames, _reorder_frames(packets))
        # What the source's edit list hides before its start, the clip's hides too.
        origin = max(0.0, first.seconds)
        lead = depth * frame + _ticks(origin - first.seconds)
        earlier = [place * frame - lead for place in range(depth)]
        state = ClipFileState(origin, track, earlier, lead, -lead - 1)
        try:
            header = headers.of(first, lead)
        except av.FFmpegError as error:
            raise OutputError(f"cannot write {path}: {error.strerror}") from None
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        writer = cls(path, state, "w")
        try:
            writer.append(packets, header)
        except OutputError:
            writer.close()
            with suppress(OSError):
                path.unlink()
            raise
        return writer

    @classmethod
    def resume(cls, path: Path, state: ClipFileState) -> Self:
        """What was appended after that state is forgotten."""
        writer = cls(path, state, "r+")
        with writing(path):
            if writer._file.seek(0, os.SEEK_END) < state.size:
                writer.close()
                raise OutputError(f"{path} is cut short. Start this source again with --overwrite.")
            writer._file.seek(writer._file.truncate(state.size))
        return writer

    def takes(self, track: ClipTrack) -> bool:
        """Whether the clip can go on with such packets. Their size may differ."""
        own = self.state.track
        return (own.codec, own.rotation) == (track.codec, track.rotation)

    @property
    def is_deleted(self) -> bool:
        return not os.path.lexists(self.path)

    def append(self, packets: Sequence[ClipPacket], header: bytes = b"") -> None:
        """After a failure the file is as it was before, and must be closed."""
        parts: list[_Buffer] = [header] if header else []
        for run in split_at_keyframes(packets):
            parts += self._fragment(run)
        with writing(self.path):
            try:
                for start in range(0, len(parts), _MAX_BUFFERS):
                    self._write(parts[start : start + _MAX_BUFFERS])
            except OSError:
                self._file.truncate(self.state.size)
                raise
        self.state.size += sum(map(len, parts))

    def _write(self, parts: list[_Buffer]) -> None:
        """Joining the parts first would copy the video once more, and under the GIL."""
        written = os.writev(self._file.fileno(), parts)
        if written < sum(map(len, parts)):
            self._write([b"".join(parts)[written:]])

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _fragment(self, packets: Sequence[ClipPacket]) -> list[_Buffer]:
        """One fragment, whose first packet alone may be a keyframe. See Note [Own fragments]."""
        state, first = self.state, packets[0]
        if first.track:
            self._follow(first.track)
        parts, sizes = _samples(packets, state.track)
        durations, offsets = self._timing(packets)
        flags = [_SYNC if first.track else _NOT_SYNC] + [_NOT_SYNC] * (len(packets) - 1)
        table = b"".join(map(_SAMPLE.pack, _capped(durations), sizes, flags, _capped(offsets)))
        start = state.last_dts - sum(durations[:-1])
        state.fragments += 1
        size = _FRAGMENT.size + len(table)
        head = _FRAGMENT.pack(
            *(size, b"moof"),
            *(16, b"mfhd", 0, state.fragments),
            *(size - 24, b"traf"),
            *(16, b"tfhd", _BASE_IS_MOOF, 1),
            *(20, b"tfdt", _VERSION_1, start + state.lead),
            *(size - 68, b"trun", _ALL_FIELDS, len(packets), size + 8),
        )
        return [head + table + (8 + sum(sizes)).to_bytes(4) + b"mdat", *parts]

    def _timing(self, packets: Sequence[ClipPacket]) -> tuple[list[int], list[int]]:
        """The packets' durations and composition offsets, in ticks."""
        state, decoded, offsets = self.state, [], []
        dts, origin, undecoded = state.last_dts, state.origin_seconds, state.undecoded
        for packet in packets:
            pts = round((packet.seconds - origin) * TICKS_PER_SECOND)
            # The n-th packet is decoded when an earlier frame than the n-th is shown.
            due = heapq.heappushpop(undecoded, pts)
            dts = due if due > dts else dts + 1
            decoded.append(dts)
            offsets.append(pts - dts)
        state.last_dts = dts
        # The last duration is a guess, which the next fragment's own time overrules.
        guess = min(undecoded, default=dts + _ticks(state.track.frame_seconds))
        return list(map(operator.sub, [*decoded[1:], max(guess, dts + 1)], decoded)), offsets

    def _follow(self, track: ClipTrack) -> None:
        state = self.state
        state.track = track
        while len(state.undecoded) < track.reorder_frames:
            heapq.heappush(state.undecoded, state.last_dts)


def split_at_keyframes(packets: Sequence[ClipPacket]) -> list[Sequence[ClipPacket]]:
    """Runs in which only the first may be a keyframe."""
    starts = [at for at, packet in enumerate(packets) if packet.track or not at]
    return [packets[start:end] for start, end in pairwise([*starts, len(packets)])]


def _capped(ticks: list[int]) -> list[int]:
    return [own if 0 <= own <= _MAX_TICKS else _MAX_TICKS * (own > 0) for own in ticks]


def _ticks(seconds: float) -> int:
    return round(seconds * TICKS_PER_SECOND)


def _reorder_frames(packets: Sequence[ClipPacket]) -> int:
    """The reorder depth that these packets show. Not every stream states it."""
    times = [packet.seconds for packet in packets[:64]]
    return max(sum(other > own for other in times[:at]) for at, own in enumerate(times))


def _samples(packets: Sequence[ClipPacket], track: ClipTrack) -> tuple[list[_Buffer], list[int]]:
    """The packets as MP4 frames them, in parts that copy no video, and each one's size."""
    parts: list[_Buffer]
    if track.codec == "av1":
        parts = [packet.data.removeprefix(AV1_DELIMITER) for packet in packets]
        sizes = list(map(len, parts))
    elif track.length_bytes == _LENGTH_BYTES:
        parts = [packet.data for packet in packets]
        sizes = list(map(len, parts))
    else:
        framed = [_with_lengths(_units(packet.data, track.length_bytes)) for packet in packets]
        parts, sizes = list(chain(*framed)), [sum(map(len, own)) for own in framed]
    if packets[0].track:
        # They may change later in the clip, and a player that seeks back keeps the new ones.
        parts[:0] = sets = _with_lengths(track.parameter_sets)
        sizes[0] += sum(map(len, sets))
    return parts, sizes


def _with_lengths(units: Sequence[_Buffer]) -> list[_Buffer]:
    return [part for unit in units for part in (len(unit).to_bytes(_LENGTH_BYTES), unit)]


def _units(data: bytes, length_bytes: int) -> Sequence[_Buffer]:
    """As `split_units`, but those behind start codes are not copied."""
    if length_bytes:
        return split_units(data, length_bytes)
    view, units, end = memoryview(data), [], len(data)
    for code in reversed(list(_start_codes(data))):
        while end > code.end() and not data[end - 1]:
            end -= 1
        if end > code.end():
            units.append(view[code.end() : end])
        end = code.start()
    return units[::-1]


def _header(track: ClipTrack, keyframe: bytes, lead: int) -> bytes:
    """What FFmpeg writes before the first fragment."""

    def orient(stream: Stream) -> None:
        video = cast(av.VideoStream, stream)
        aspect = Fraction(track.pixel_aspect).limit_denominator(1000)
        video.codec_context.sample_aspect_ratio = aspect
        if track.rotation:
            video.set_display_rotation(track.rotation)

    file = io.BytesIO()
    muxer = Muxer(file, "mp4", _OPTIONS, track.codec, adjust=orient)
    muxer.add(EncodedPacket(keyframe, 0, -lead, True), _ticks(track.frame_seconds))
    muxer.close()
    content, end = file.getvalue(), 0
    while end < len(content) and content[end + 4 : end + 8] != b"moof":
        end += int.from_bytes(content[end : end + 4])
    return content[:end]
