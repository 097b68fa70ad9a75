"""One decoder's pass over a stream's packets."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import av
from av.video.frame import PictureType

from ...frames import UntaggedMatrix
from .appearance import UPRIGHT, DisplayGeometry
from .demuxer import Demuxer, Numbered
from .frames import FrameWrapper
from .geometry import stated_aspect, stated_crop
from .gop import GopSplitter, Irregular, Undecoded
from .hardware.pool import Decoder, DecoderPool
from .headers import Headers, Shape
from .losses import LossCounter
from .resume_point import PacketMark, RandomAccessPoint
from .slice_headers import picture_order
from .timestamps import MAX_AHEAD, Timestamps

# A frame or an `Undecoded`, its timestamp and wrapper, the keyframe before its own, its own, how
# far it is from that, and how many frames are lost just before it. A plain tuple, since there is
# one for every frame.
Decoded = tuple[
    Any, int | None, FrameWrapper, RandomAccessPoint | None, RandomAccessPoint | None, int, int
]


class FramesWithheld(Exception):
    """A threaded decoder ended with frames missing: PyAV stops draining at a bad packet."""


@dataclass(slots=True)
class _Keyframe:
    """What was known when a keyframe went in, kept until it comes out."""

    packet: PacketMark
    headers: tuple[PacketMark, ...]
    shape: Shape | None
    pixel_aspect: float
    follows_keyframe: bool


class Decoding:
    """Turns packets into frames, the same whatever the decoder and its threads.

    Attributes:
        damaged: A bad packet has been met, perhaps a little beyond the last frame given.
        fed: The number of the last packet that went in.
        lost_at_end: How many frames are lost after the last, once that has been given.
        frame_seconds: The nominal time between frames, which a raw stream may change.
    """

    def __init__(
        self,
        demuxer: Demuxer,
        context: Decoder,
        hardware: DecoderPool | None,
        untagged: UntaggedMatrix | None,
        cutter: GopSplitter | None = None,
    ) -> None:
        self.context = context
        self._cutter = cutter
        crop = stated_crop(demuxer.stream)
        self.appearance = DisplayGeometry(context, hardware, untagged, crop)
        self.damaged = False
        self.fed = -1
        self.lost_at_end = 0
        self.frame_seconds = demuxer.rate.frame_seconds
        self._demuxer, self._hardware = demuxer, hardware
        self._codec = context.codec.canonical_name
        self._headers = Headers(demuxer.stream.codec_context)
        self._pictures = picture_order(demuxer.stream.codec_context)
        self._losses = self._loss_counter()
        self._keyframes: deque[_Keyframe] = deque(maxlen=MAX_AHEAD)
        self._first_keyframe: Any = None
        self._latest_keyframe = -2
        self._header: bytes | None = None
        self._header_marks: tuple[PacketMark, ...] = ()
        self._shape: Shape | None = None
        self._first_shape: Shape | None = None
        self._stated_aspect = self._pixel_aspect = stated_aspect(demuxer.stream, crop) or 1

    def frames(
        self, packets: Iterable[Numbered], entry: RandomAccessPoint | None = None
    ) -> Generator[Decoded, None, None]:
        """`entry` is the first of the packets, unless they are the file's first."""
        rate, keyframes = self._demuxer.rate, self._keyframes
        timestamps = Timestamps.of_stream(rate.frame_seconds, rate.tick_seconds)
        previous, offset = None, 0
        signature: tuple[object, ...] = ()
        wrapper: Any = None
        if entry:
            self._flush()
            self.appearance.turn = entry.turn
            self._losses = self._loss_counter()
        if not self._demuxer.has_decoding_times:
            timestamps.is_near_break = self._losses.is_near_break
        lost_before = self._losses.before
        for frame in chain.from_iterable(self._decode(packets, timestamps)):
            number = frame.pts
            if number is None:
                number = -1
            timestamp = timestamps.take(number, frame)
            lost = lost_before(number, timestamp)
            if isinstance(frame, Undecoded):
                offset += 1
                yield frame, timestamp, wrapper, previous, entry, offset, lost or 0
                continue
            if frame.is_corrupt:
                self._note_damage()
            keyframe = None
            # A keyframe may be hidden, or come out after B-frames that already obey its headers.
            while keyframes and keyframes[0].packet.number <= number:
                keyframe = keyframes[0]
                self.appearance.shape = keyframe.shape
                self.appearance.pixel_aspect = keyframe.pixel_aspect
                if rate.is_raw and (stated := (keyframe.shape or self._first_shape)):
                    self.frame_seconds = 1 / stated.rate if stated.rate else rate.frame_seconds
                own = len(keyframes) == 1 or keyframes[1].packet.number > number
                if own and keyframe.packet.number < number and frame.pict_type == PictureType.B:
                    break
                keyframes.popleft()
            seen = (
                frame.width, frame.height, frame.format.name,
                frame.colorspace, frame.color_range, frame.rotation,
            )  # fmt: skip
            offset += 1
            if keyframe and keyframe.packet.number == number:
                if self._codec == "dvvideo":
                    self.appearance.pixel_aspect = float(self.context.sample_aspect_ratio or 1)
                new_sequence = bool(keyframe.headers) and keyframe.headers[0] is keyframe.packet
                wrapper = self.appearance.wrapper(frame, new_sequence=new_sequence)
                if self._can_start_at(keyframe, frame):
                    if not (entry and entry.packet.number == number):
                        previous = entry
                    turn = self.appearance.turn or UPRIGHT
                    entry, offset = RandomAccessPoint(keyframe.packet, keyframe.headers, turn), 0
            elif keyframe or seen != signature:
                wrapper = self.appearance.wrapper(frame, new_sequence=False)
            signature = seen
            if lost is not None:
                yield frame, timestamp, wrapper, previous, entry, offset, lost
        if timestamps and self.context.thread_count != 1:
            raise FramesWithheld
        self.lost_at_end = self._losses.at_end()

    def _loss_counter(self) -> LossCounter:
        conceals = self._hardware is not None and self._hardware.conceals_loss
        return LossCounter(self._pictures, self._demuxer.rate, concealed=conceals)

    def _note_damage(self, *, rejected: bool = False) -> None:
        self.damaged = True
        self._losses.damage(rejected=rejected)

    def take_headers(self, number: int, timestamp: int | None, packet: Any) -> bool:
        """Show the decoder a keyframe for the sake of its headers. False if it has none."""
        self._flush()
        if self._cutter:
            self._cutter.notice(packet)
        self._pictures.note(number, packet)
        self._note_keyframe(number, timestamp, packet)
        self._send(packet)
        return any(mark.number == number for mark in self._header_marks)

    def stop(self) -> None:
        """End the work of any further decoders, and free them."""
        if self._cutter:
            self._cutter.reset()

    def _flush(self) -> None:
        self.stop()
        self.context.flush_buffers()

    def _decode(
        self, packets: Iterable[Numbered], timestamps: Timestamps
    ) -> Iterator[Iterable[av.VideoFrame | Undecoded]]:
        cutter, send = self._cutter, self._send
        if cutter:
            cutter.is_unbroken = self._losses.is_unbroken
        for number, timestamp, packet in self._losses.watch(packets):
            self.fed = number
            if packet.is_keyframe:
                shape = self._shape
                self._note_keyframe(number, timestamp, packet)
                if number in self._pictures.rewinds or self._is_resized_mpeg(shape):
                    # Unless it starts afresh here, the decoder drops frames on either side.
                    if cutter:
                        raise Irregular("cuts are joined at an open keyframe")
                    yield send(None)
                    self.context.flush_buffers()
            if not packet.is_discard:
                timestamps.put(number, timestamp)
            if packet.is_corrupt:
                self._note_damage()
            yield cutter.feed(number, timestamp, packet, send) if cutter else send(packet)
        yield cutter.end(send) if cutter else send(None)

    def _is_resized_mpeg(self, before: Shape | None) -> bool:
        shape, context = self._shape, self.context
        if shape is None or shape is before or not self._codec.startswith("mpeg"):
            return False
        return shape.size != (context.width, context.height)

    def _send(self, packet: Any) -> list[av.VideoFrame]:
        try:
            return self.context.decode(packet)
        except av.FFmpegError as error:
            # The hardware's own failures can come back as invalid data too, so software must judge.
            if self._hardware and not (packet is not None and packet.is_corrupt):
                raise self._hardware.refusal(self._codec, error.strerror) from error
            if isinstance(error, MemoryError):
                raise
            self._note_damage(rejected=True)
            return []

    def _note_keyframe(self, number: int, timestamp: int | None, packet: Any) -> None:
        mark = PacketMark(number, packet.pos, packet.size, timestamp)
        header = self._headers.find(packet)
        if self._first_keyframe is None:
            self._first_keyframe, self._header = packet, header
            # FFmpeg's figure for a bare stream comes from wherever its probing stopped.
            if self._demuxer.bare and (shape := self._headers.shape(packet)):
                self._stated_aspect = self._pixel_aspect = shape.pixel_aspect or 1
                self._first_shape = shape
        elif header and header != self._header:
            self._header, self._shape = header, self._headers.shape(packet)
            if self._shape:
                # The container's aspect overrides the one that the stream began with, not others.
                first = self._headers.shape(self._first_keyframe)
                same = first is not None and first.pixel_aspect == self._shape.pixel_aspect
                self._pixel_aspect = self._stated_aspect if same else self._shape.pixel_aspect or 1
        if header:
            self._header_marks = (mark,)
        elif self._headers.has_picture_parameters(packet):
            self._header_marks = (*self._header_marks[:1], mark)
        follows = number == self._latest_keyframe + 1
        self._latest_keyframe = number
        self._keyframes.append(
            _Keyframe(mark, self._header_marks, self._shape, self._pixel_aspect, follows)
        )

    def _can_start_at(self, keyframe: _Keyframe, frame: av.VideoFrame) -> bool:
        """Some containers call every packet a keyframe, so the decoder must agree."""
        if frame.format.has_palette:
            return False  # A palette may come from any earlier packet.
        # H.264 has recovery points, after which its decoder withholds frames until they are whole.
        return frame.key_frame or (self._codec == "h264" and not keyframe.follows_keyframe)
