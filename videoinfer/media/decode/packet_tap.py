"""Hands on a source's own packets, each with its time among the frames, for clips.

Note [Times of packets]: a frame's time is settled only after decoding, where broken timestamps are
repaired. So a packet waits until its frame, or a later packet's, has come out of the decoder. The
packets before that one have given no frame yet, since they are shown later or were dropped. They
are placed by how far their timestamps are from that of a frame with a known time. So a frame can be
written to a clip as soon as it has been analysed, and a packet that a camera drops is in its clips.
"""

import math
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from ...frames import PictureFormat
from .nal import (
    MAX_REORDER_PACKETS,
    PARAMETER_SET_TYPES,
    first_units,
    length_size,
    parameter_sets_among,
    parse_extradata,
)
from .session import StreamInfo

_COPIED_CODECS = frozenset({"av1", "h264", "hevc"})
# A timestamp that is further from its neighbour's is not believed.
_MAX_STEP_SECONDS = 60.0
# One frame with another time than its packet was given may be damage.
_MAX_MISTIMED = 3
_MAX_RUN_FRAMES = 128
_MAX_IDR_SECONDS = 10.0
_H264_NON_IDR_SLICE = 1


class ClipTrack(msgspec.Struct, frozen=True):
    """What a player must know of the packets from a keyframe on. It is stored in checkpoints.

    Attributes:
        parameter_sets: The ones in force, unless the keyframe carries them.
        length_bytes: See `length_size`.
        reorder_frames: By how many places a frame may be shown ahead of its packet.
        rotation: In degrees counter-clockwise.
    """

    codec: str
    frame_seconds: float
    parameter_sets: tuple[bytes, ...] = ()
    length_bytes: int = 0
    reorder_frames: int = 0
    rotation: int = 0
    pixel_aspect: float = 1.0


class ClipPacket(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A packet, with its frame's time in the source. Only a keyframe has a `track`."""

    data: bytes
    seconds: float
    number: int = 0
    track: ClipTrack | None = None


@dataclass(slots=True, eq=False)
class TappedStream:
    """The packets of one file or connection that are in its decoder.

    Attributes:
        is_ordered: Its timestamps say when frames are shown, and not when they are decoded.
        waiting: Each packet with its number and timestamp.
        anchor: The timestamp and time of the latest frame.
        placed: By number, the times that were given to packets ahead of their frames.
        lacks_idr: It has too few keyframes at which a browser can start.
    """

    tap: "PacketTap"
    info: StreamInfo
    is_ordered: bool
    waiting: deque[tuple[int, int | None, Any]]
    anchor: tuple[int, float] | None = None
    placed: dict[int, float] = field(default_factory=dict)
    next_in: int = 0
    next_out: int | None = None
    has_begun: bool = False
    idr_seconds: float = 0.0
    lacks_idr: bool = False
    mistimed: int = 0
    format: PictureFormat | None = None
    geometry: tuple[int, float] | None = None
    extradata: bytes | None = None
    parameter_sets: dict[int, list[bytes]] = field(default_factory=dict)

    def put(self, number: int, timestamp: int | None, packet: Any) -> None:
        """Add a file's packet, unless its reader has started over and gives it again."""
        if number >= self.next_in:
            self.next_in = number + 1
            self.waiting.append((number, timestamp, packet))


class PacketTap:
    """Collects one source's packets as it is decoded. Any thread may `take` them meanwhile.

    What it gives can be decoded: after any loss it goes on at a keyframe. Frames are only noted as
    they come, and dealt with in runs, since each call to a decoder empties the CPU's caches.

    Args:
        max_packets: How many may wait for their times, and as many to be taken.

    Attributes:
        can_copy: False while the video is of a kind that an MP4 or a browser would not show right.
    """

    def __init__(self, max_packets: int) -> None:
        self.can_copy = True
        self._max_packets = max_packets
        # A frame's stream, packet number and timestamp, and then its time.
        self._decoded: tuple[TappedStream, int, int | None] | None = None
        self._shown = deque[tuple[TappedStream, int, int | None, float]]()
        self._ready: list[ClipPacket] = []
        self._seconds = 0.0
        # Until its owner has learned that copying must end, the packets are all that it has.
        self._was_copying = False
        self._lock = threading.Lock()

    def stream(self, info: StreamInfo, *, is_ordered: bool = True) -> TappedStream:
        return TappedStream(self, info, is_ordered, deque(maxlen=self._max_packets))

    def decoded(
        self,
        stream: TappedStream,
        number: int,
        timestamp: int | None,
        format: PictureFormat,
        seconds: float | None = None,
    ) -> None:
        """That packet has given the next frame. Without its time, `shown` may follow."""
        if format is not stream.format or len(self._shown) >= _MAX_RUN_FRAMES:
            with self._lock:
                self._time_packets()
                if format is not stream.format:
                    stream.format, stream.geometry = format, _geometry(stream, format)
                    self._update_can_copy(stream)
        if seconds is None:
            self._decoded = stream, number, timestamp
        else:
            self._shown.append((stream, number, timestamp, seconds))

    def shown(self, seconds: float) -> None:
        """The time of the frame that was last `decoded`."""
        if self._decoded:
            self._shown.append((*self._decoded, seconds))
            self._decoded = None

    def end(self, stream: TappedStream) -> None:
        """A live stream has broken off, so its last packets will give no frames."""
        with self._lock:
            self._time_packets()
            while stream.waiting and stream.anchor:
                number, timestamp, packet = stream.waiting.popleft()
                self._release(stream, number, packet, self._place(stream, timestamp, stream.anchor))

    def take(self) -> list[ClipPacket]:
        with self._lock:
            self._time_packets()
            ready, self._ready, self._was_copying = self._ready, [], self.can_copy
        return ready

    def _update_can_copy(self, stream: TappedStream) -> None:
        is_unfit = stream.lacks_idr or stream.mistimed >= _MAX_MISTIMED
        self.can_copy = stream.geometry is not None and not is_unfit

    def _time_packets(self) -> None:
        """Give the waiting packets their times. See Note [Times of packets]."""
        while self._shown:
            stream, number, timestamp, seconds = self._shown.popleft()
            if stream.placed:
                self._check_placed(stream, number, seconds)
            waiting, earlier = stream.waiting, stream.anchor
            own = stream.anchor = earlier if timestamp is None else (timestamp, seconds)
            if not stream.has_begun:
                self._begin(stream, number)
            while waiting and waiting[0][0] <= number:
                other, its_timestamp, packet = waiting.popleft()
                at = seconds
                if other != number or packet.is_discard:
                    # The clock may have been reset at a keyframe, but not amid reordered frames.
                    is_ahead = timestamp is not None and (its_timestamp or 0) > timestamp
                    anchors = (own, earlier) if is_ahead else (earlier, own)
                    at = self._place(stream, its_timestamp, *anchors)
                    if 0 < number - other <= MAX_REORDER_PACKETS:
                        stream.placed[other] = at
                self._release(stream, other, packet, at)

    def _begin(self, stream: TappedStream, number: int) -> None:
        """Drop the GOPs before the first frame's: they were read to resume, or are an overlap."""
        stream.has_begun, waiting = True, stream.waiting
        # A copy, because the reader may add to it meanwhile.
        keys = [
            at for at, (own, _, p) in enumerate(waiting.copy()) if own <= number and p.is_keyframe
        ]
        for _ in range(keys[-1] if keys else 0):
            # They may be the only ones to carry the parameter sets.
            if (packet := waiting.popleft()[2]).is_keyframe and stream.geometry:
                _track(stream, packet)

    def _check_placed(self, stream: TappedStream, number: int, seconds: float) -> None:
        """Careless muxers write decoding times, which shows only once frames are reordered."""
        placed = stream.placed
        if (at := placed.pop(number, None)) is not None and stream.mistimed < _MAX_MISTIMED:
            is_right = abs(at - seconds) < stream.info.frame_seconds / 4
            stream.mistimed = max(0, stream.mistimed + (-1 if is_right else 1))
            self._update_can_copy(stream)
        while placed and (oldest := next(iter(placed))) < number - MAX_REORDER_PACKETS:
            del placed[oldest]

    def _place(
        self, stream: TappedStream, timestamp: int | None, *anchors: tuple[int, float] | None
    ) -> float:
        for anchor in anchors:
            if anchor and timestamp is not None:
                step = (timestamp - anchor[0]) * stream.info.tick_seconds
                if abs(step) <= _MAX_STEP_SECONDS:
                    return anchor[1] + step
        return self._seconds + stream.info.frame_seconds / 2

    def _release(self, stream: TappedStream, number: int, packet: Any, seconds: float) -> None:
        follows = stream.next_out is not None and number <= stream.next_out
        stream.next_out, self._seconds = None, seconds
        if len(ready := self._ready) >= self._max_packets:
            # Nothing has been taken for long, so the oldest GOP goes.
            del ready[: next((at for at, own in enumerate(ready) if at and own.track), len(ready))]
            follows &= bool(ready)
        if stream.geometry and (self.can_copy or self._was_copying):
            track = _track(stream, packet) if packet.is_keyframe else None
            if track and _is_recovery_point(packet, track):
                track = None
                stream.lacks_idr |= not follows or seconds - stream.idr_seconds > _MAX_IDR_SECONDS
                self._update_can_copy(stream)
            elif track:
                stream.idr_seconds = seconds
            if track or follows:
                stream.next_out = number + 1
                self._ready.append(ClipPacket(bytes(packet), seconds, number, track))


def _geometry(stream: TappedStream, format: PictureFormat) -> tuple[int, float] | None:
    """The rotation and pixel aspect, or None if a copy of the packets would not do."""
    context, layout = stream.info.software, format.layout
    codec, to_shown = context.codec.canonical_name, np.linalg.inv(format.to_stored[:2, :2])
    is_plain = layout.chroma_shift == (1, 1) and (layout.sample_bytes == 1 or codec != "h264")
    is_whole = format.window == (0, 0, *format.stored_size)
    is_turned = np.linalg.det(to_shown) > 0 and not format.is_oblique
    has_times = stream.is_ordered or not context.reorder_depth
    if not (codec in _COPIED_CODECS and is_plain and is_whole and is_turned and has_times):
        return None
    across, down = np.hypot(*to_shown).tolist()
    return round(math.degrees(math.atan2(-to_shown[1, 0], to_shown[0, 0]))), across / down


def _is_recovery_point(keyframe: Any, track: ClipTrack) -> bool:
    """Chromium fails on H.264 that starts at an open GOP or an intra refresh."""
    units = first_units(keyframe, track.length_bytes) if track.codec == "h264" else []
    return any(unit[0] & 31 == _H264_NON_IDR_SLICE for unit in units)


def _track(stream: TappedStream, keyframe: Any) -> ClipTrack:
    context = stream.info.software
    codec, extradata = context.codec.canonical_name, stream.extradata or context.extradata
    if keyframe.has_sidedata("new_extradata"):
        extradata = bytes(keyframe.get_sidedata("new_extradata"))
    length_bytes, lacking = length_size(codec, extradata), list[bytes]()
    if kinds := PARAMETER_SET_TYPES.get(codec):
        if extradata and extradata != stream.extradata:
            stream.extradata = extradata
            with suppress(IndexError):
                units = parse_extradata(extradata, is_hevc=codec == "hevc")[1]
                stream.parameter_sets = parameter_sets_among(units, codec)
        own = parameter_sets_among(first_units(keyframe, length_bytes), codec)
        stream.parameter_sets |= own
        if len(own) < len(kinds):
            lacking = [unit for kind in kinds for unit in stream.parameter_sets.get(kind, ())]
    assert stream.geometry
    given = codec, stream.info.frame_seconds, tuple(lacking), length_bytes, context.reorder_depth
    return ClipTrack(*given, *stream.geometry)
