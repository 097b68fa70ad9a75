"""One GOP of H.264 or HEVC: the kinds of its packets, and decoding it apart from the others.

A GOP here begins at an entry: a random access point, such as an IDR picture.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple

import av
from av.video.codeccontext import VideoCodecContext

from .hardware.pool import Decoder, HardwareFailure
from .nal import PARAMETER_SET_TYPES, first_units, length_size, states_orientation
from .timestamps import AnyFrame, SkippedFrame

MAY_LACK_FRAMES = "it may lack some frames"
_DISORDER = "its timestamps do not give the order of its frames"


class PacketKind(Enum):
    """What a packet depends on, and what depends on it."""

    # Nothing that is shown after it refers to anything before it.
    ENTRY = auto()
    # It follows an entry but is shown before it, and may refer to earlier pictures.
    LEADING = auto()
    # Nothing refers to it.
    DISPOSABLE = auto()
    OTHER = auto()
    # Only a NAL unit has this kind, never a whole packet.
    PARAMETER_SET = auto()


# By nal_unit_type.
_H264_TYPES = {
    1: PacketKind.OTHER,
    5: PacketKind.ENTRY,
    **dict.fromkeys(PARAMETER_SET_TYPES["h264"], PacketKind.PARAMETER_SET),
}
_HEVC_TYPES = (
    dict.fromkeys((0, 2, 4), PacketKind.DISPOSABLE)
    | dict.fromkeys((1, 3, 5), PacketKind.OTHER)
    | dict.fromkeys(range(6, 10), PacketKind.LEADING)
    | dict.fromkeys(range(16, 22), PacketKind.ENTRY)
    | dict.fromkeys(PARAMETER_SET_TYPES["hevc"], PacketKind.PARAMETER_SET)
)
# By the first byte of a unit. In H.264 it also says whether anything refers to the picture.
_H264 = [PacketKind.DISPOSABLE if b & 0x7F == 1 else _H264_TYPES.get(b & 31) for b in range(256)]
_HEVC = [_HEVC_TYPES.get(byte >> 1) for byte in range(256)]
_LOWEST_LAYER = b"\x01"


class NalClassifier:
    """Finds the kind of each packet of H.264 or HEVC, from the headers of its units.

    Attributes:
        layered: HEVC's higher temporal layers may refer to frames that are otherwise disposable.
    """

    def __init__(self, context: VideoCodecContext) -> None:
        self.layered = False
        self._length_bytes = length_size(context.codec.canonical_name, context.extradata)
        self._extradata = context.extradata or b""
        self._is_hevc = context.codec.canonical_name == "hevc"
        self._by_first_byte = _HEVC if self._is_hevc else _H264

    def of(self, packet: Any) -> PacketKind:
        """Raises `IrregularStream` if, from here on, frames may depend on where decoding began."""
        if packet.is_corrupt:
            raise IrregularStream("it is damaged")
        is_keyframe = packet.is_keyframe
        if is_keyframe and packet.has_sidedata("new_extradata"):
            raise IrregularStream("its parameter sets change")
        is_oriented = False
        for unit in first_units(packet, self._length_bytes):
            kind = self._by_first_byte[unit[0]]
            if kind is PacketKind.PARAMETER_SET:
                # Every decoder is given the extradata, and nothing else of what it has missed.
                if unit.rstrip(b"\0") not in self._extradata:
                    raise IrregularStream("its parameter sets change")
            elif kind:
                if self._is_hevc and unit[1:2] != _LOWEST_LAYER:
                    self.layered = True
                if kind is PacketKind.ENTRY and (packet.is_discard or not is_keyframe):
                    kind = PacketKind.OTHER
                # A skipped frame would take its message with it, and in HEVC only the decoder
                # that met a message goes on reporting it.
                if is_oriented and (self._is_hevc or kind is not PacketKind.ENTRY):
                    raise IrregularStream("it states an orientation inside the stream")
                return kind
            elif states_orientation(unit, is_hevc=self._is_hevc):
                is_oriented = True
        raise IrregularStream("a packet has no picture")


class IrregularStream(Exception):
    """The stream must go through one decoder, packet by packet. The message says why."""


class GopPacket(NamedTuple):
    """A packet, with its number, timestamp and kind."""

    number: int
    timestamp: Any
    packet: Any
    kind: PacketKind


class Gop:
    """The packets from one entry to the next: the order of their frames, and which to decode.

    All of them are decoded, unless `narrow` is called.

    Args:
        own: An entry, and what follows it apart from its leading pictures.
        boundary: The next entry and its leading pictures, which are shown as the last of this GOP.

    Attributes:
        shown: Its packets in display order.
        wanted: The numbers of the packets whose frames are to be kept.
    """

    def __init__(self, own: Sequence[GopPacket], boundary: Sequence[GopPacket]) -> None:
        coded = [*own, *boundary[1:]]
        if any(item.packet.is_discard for item in coded):
            raise IrregularStream("its edit list hides frames")
        if any(item.timestamp is None for item in (*own, *boundary)):
            raise IrregularStream(_DISORDER)
        self.shown = sorted(coded, key=lambda item: item.timestamp)
        if (
            self.shown[0] is not own[0]
            or any(a.timestamp == b.timestamp for a, b in pairwise(self.shown))
            or (len(boundary) > 1 and self.shown[-1].timestamp >= boundary[0].timestamp)
        ):
            raise IrregularStream(_DISORDER)
        # A B-frame is shown before one that it refers to.
        last = max(own, key=lambda item: item.timestamp)
        if last.kind is PacketKind.DISPOSABLE and any(
            a.timestamp > b.timestamp for a, b in pairwise(own)
        ):
            raise IrregularStream(MAY_LACK_FRAMES)
        self.wanted = {item.number for item in coded}
        # The next entry too: it may make a decoder drop the frames that it still holds.
        self._fed = [*own, *boundary]

    def narrow(
        self, takes: Callable[[GopPacket, GopPacket], bool], *, reorders: bool, layered: bool
    ) -> None:
        """Want only keyframes, and each frame for which `takes(frame, previous)` is true."""
        entry = self.shown[0].number
        # Resume points count from keyframes.
        chosen = (b for a, b in pairwise(self.shown) if b.packet.is_keyframe or takes(b, a))
        self.wanted = wanted = {entry, *(item.number for item in chosen)}
        in_order = all(a.number < b.number for a, b in pairwise(self.shown))
        if reorders and in_order and len(wanted) > 1:
            # These may be decoding times, which only decoding all of the frames would show.
            return
        last = max(wanted)
        self._fed = [
            item
            for item in self._fed
            if item.number in wanted
            or (item.number < last and (layered or item.kind is not PacketKind.DISPOSABLE))
        ]

    def frames(self, decoder: Decoder) -> Iterator[AnyFrame]:
        """A frame for each of `shown`. The decoder must be flushed, and is so again at the end."""
        fed = {item.number for item in self._fed}
        packets = deque([*(item.packet for item in self._fed), None])
        ready = deque[av.VideoFrame]()
        for item in self.shown:
            if item.number not in fed:
                yield SkippedFrame(item.number)
                continue
            try:
                while packets and not ready:
                    ready.extend(decoder.decode(packets.popleft()))
            except (av.FFmpegError, HardwareFailure) as error:
                raise IrregularStream(f"a GOP could not be decoded alone ({error})") from None
            if not ready or (frame := ready.popleft()).pts != item.number:
                raise IrregularStream(_DISORDER)
            if frame.is_corrupt or frame.interlaced_frame:
                raise IrregularStream("it is damaged" if frame.is_corrupt else "it is interlaced")
            yield frame if item.number in self.wanted else SkippedFrame(item.number)
        decoder.flush_buffers()
