"""One clip: a fragmented MP4 that is only ever appended to, and plays at any length.

Note [Own fragments]: FFmpeg writes the header, and the fragments are written here. Its muxer holds
the latest frame back until the next comes, which in a clip is the frame of the event, and it cannot
append to the file of an earlier run.
"""

import heapq
import io
import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Self, cast

import av
import msgspec
from av.stream import Stream

from ...errors import OutputError, writing
from ...util.open_files import lock_while_open
from ..decode.nal import START_CODE, split_units
from ..decode.packet_tap import ClipPacket, ClipTrack, parameter_sets_among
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
_MAX_OFFSET_TICKS = 2**31 - 1


class ClipFileState(msgspec.Struct):
    """How far a clip has been written. It is stored in checkpoints. Times are in ticks.

    Attributes:
        origin_seconds: The source's time at its start.
        undecoded: A heap of the times that have yet to serve as decoding times.
        lead: By how much the first frame is decoded before it is shown.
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
        """With its first packets, which begin with a keyframe."""
        first, track = packets[0], packets[0].track
        assert track
        frame = _ticks(track.frame_seconds)
        depth = max(track.reorder_frames, _reorder_frames(packets))
        earlier, lead = [place * frame for place in range(-depth, 0)], depth * frame
        state = ClipFileState(first.seconds, track, earlier, lead, -lead - 1)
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
        parts, start = [header], 0
        for end in range(1, len(packets) + 1):
            if end == len(packets) or packets[end].track:
                parts += self._fragment(packets[start:end])
                start = end
        with writing(self.path):
            try:
                for start in range(0, len(parts), _MAX_BUFFERS):
                    self._write(parts[start : start + _MAX_BUFFERS])
            except OSError:
                self._file.truncate(self.state.size)
                raise
        self.state.size += sum(map(len, parts))

    def _write(self, parts: list[bytes]) -> None:
        """Joining them first would copy the video once more, and under the GIL."""
        written = os.writev(self._file.fileno(), parts)
        if written < sum(map(len, parts)):
            self._write([b"".join(parts)[written:]])

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _fragment(self, packets: Sequence[ClipPacket]) -> list[bytes]:
        """Of packets among which only the first may be a keyframe. See Note [Own fragments]."""
        state, first = self.state, packets[0]
        if first.track:
            self._follow(first.track)
        samples = [_sample(packet.data, state.track) for packet in packets]
        if first.track:
            # They may change later in the clip, and a player that seeks back keeps the new ones.
            samples[0] = _with_lengths(first.track.parameter_sets) + samples[0]
        shown = [_ticks(packet.seconds - state.origin_seconds) for packet in packets]
        decoded = []
        for pts in shown:
            # The n-th packet is decoded when an earlier frame than the n-th is shown.
            state.last_dts = max(heapq.heappushpop(state.undecoded, pts), state.last_dts + 1)
            decoded.append(state.last_dts)
        # The last duration is a guess, which the next fragment's own time overrules.
        guess = min(state.undecoded, default=decoded[-1] + _ticks(state.track.frame_seconds))
        ends, table = [*decoded[1:], max(guess, decoded[-1] + 1)], []
        for packet, sample, pts, dts, end in zip(
            packets, samples, shown, decoded, ends, strict=True
        ):
            duration, offset = (min(max(t - dts, 0), _MAX_OFFSET_TICKS) for t in (end, pts))
            table.append(
                _SAMPLE.pack(duration, len(sample), _SYNC if packet.track else _NOT_SYNC, offset)
            )
        state.fragments += 1
        size = _FRAGMENT.size + _SAMPLE.size * len(table)
        head = _FRAGMENT.pack(
            *(size, b"moof"),
            *(16, b"mfhd", 0, state.fragments),
            *(size - 24, b"traf"),
            *(16, b"tfhd", _BASE_IS_MOOF, 1),
            *(20, b"tfdt", _VERSION_1, decoded[0] + state.lead),
            *(size - 68, b"trun", _ALL_FIELDS, len(table), size + 8),
        )
        return [head, b"".join(table), (8 + sum(map(len, samples))).to_bytes(4), b"mdat", *samples]

    def _follow(self, track: ClipTrack) -> None:
        state = self.state
        state.track = track
        while len(state.undecoded) < track.reorder_frames:
            heapq.heappush(state.undecoded, state.last_dts)


def _ticks(seconds: float) -> int:
    return round(seconds * TICKS_PER_SECOND)


def _reorder_frames(packets: Sequence[ClipPacket]) -> int:
    """As far as these show. Not every stream states it."""
    times = [packet.seconds for packet in packets[:64]]
    return max(sum(other > own for other in times[:at]) for at, own in enumerate(times))


def _with_lengths(units: Sequence[bytes]) -> bytes:
    return b"".join([len(unit).to_bytes(_LENGTH_BYTES) + unit for unit in units])


def _sample(data: bytes, track: ClipTrack) -> bytes:
    """A packet, framed as MP4 wants it."""
    if track.codec == "av1":
        return data.removeprefix(AV1_DELIMITER)
    if track.length_bytes == _LENGTH_BYTES:
        return data
    return _with_lengths(split_units(data, track.length_bytes))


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
