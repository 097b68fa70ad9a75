"""One decoder's pass over a stream's packets."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import av
from av.video.frame import PictureType

from ..pictures import UntaggedMatrix
from .appearance import UPRIGHT, Appearance
from .bookmark import Entry, PacketMark
from .decoders.pool import Decoder, DecoderPool
from .demuxer import Demuxer, Numbered
from .frames import FrameWrapper
from .headers import Headers, Shape
from .parts import Cutter, Undecoded
from .timestamps import MOST_AHEAD, Timestamps

# A frame or an `Undecoded`, its timestamp and wrapper, the keyframe before its own, its own, and
# how far it is from that. A plain tuple, since there is one for every frame.
Decoded = tuple[Any, int | None, FrameWrapper, Entry | None, Entry | None, int]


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
    """

    def __init__(
        self,
        demuxer: Demuxer,
        context: Decoder,
        hardware: DecoderPool | None,
        untagged: UntaggedMatrix | None,
        cutter: Cutter | None = None,
    ) -> None:
        self.context = context
        self._cutter = cutter
        self.appearance = Appearance(context, hardware, untagged)
        self.damaged = False
        self.fed = -1
        self._demuxer, self._hardware = demuxer, hardware
        self._codec = context.codec.canonical_name
        self._headers = Headers(demuxer.stream.codec_context)
        self._keyframes: deque[_Keyframe] = deque(maxlen=MOST_AHEAD)
        self._first_keyframe: Any = None
        self._latest_keyframe = -2
        self._header: bytes | None = None
        self._header_marks: tuple[PacketMark, ...] = ()
        self._shape: Shape | None = None
        self._stated_aspect = self._pixel_aspect = float(demuxer.stream.sample_aspect_ratio or 1)

    def frames(
        self, packets: Iterable[Numbered], entry: Entry | None = None
    ) -> Generator[Decoded, None, None]:
        """`entry` is the first of the packets, unless they are the file's first."""
        demuxer, keyframes = self._demuxer, self._keyframes
        timestamps = Timestamps.of_stream(demuxer.frame_seconds, demuxer.tick_seconds)
        previous, offset = None, 0
        signature: tuple[object, ...] = ()
        wrapper: Any = None
        if entry:
            self._flush()
            self.appearance.turn = entry.turn
        for frame in chain.from_iterable(self._decode(packets, timestamps)):
            number = frame.pts
            if number is None:
                number = -1
            if isinstance(frame, Undecoded):
                offset += 1
                yield frame, timestamps.take(number, frame), wrapper, previous, entry, offset
                continue
            if frame.is_corrupt:
                self.damaged = True
            keyframe = None
            # A keyframe may be hidden, or come out after B-frames that already obey its headers.
            while keyframes and keyframes[0].packet.number <= number:
                keyframe = keyframes[0]
                self.appearance.shape = keyframe.shape
                self.appearance.pixel_aspect = keyframe.pixel_aspect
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
                    entry, offset = Entry(keyframe.packet, keyframe.headers, turn), 0
            elif keyframe or seen != signature:
                wrapper = self.appearance.wrapper(frame, new_sequence=False)
            signature = seen
            yield frame, timestamps.take(number, frame), wrapper, previous, entry, offset
        if timestamps and self.context.thread_count != 1:
            raise FramesWithheld

    def take_headers(self, number: int, timestamp: int | None, packet: Any) -> bool:
        """Show the decoder a keyframe for the sake of its headers. False if it has none."""
        self._flush()
        if self._cutter:
            self._cutter.notice(packet)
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
        for number, timestamp, packet in packets:
            self.fed = number
            if packet.is_keyframe:
                self._note_keyframe(number, timestamp, packet)
            if not packet.is_discard:
                timestamps.put(number, timestamp)
            if packet.is_corrupt:
                self.damaged = True
            yield cutter.feed(number, timestamp, packet, send) if cutter else send(packet)
        yield cutter.end(send) if cutter else send(None)

    def _send(self, packet: Any) -> list[av.VideoFrame]:
        try:
            return self.context.decode(packet)
        except av.FFmpegError as error:
            # The hardware's own failures can come back as invalid data too, so software must judge.
            if self._hardware and not (packet is not None and packet.is_corrupt):
                raise self._hardware.refusal(self._codec, error.strerror) from error
            if isinstance(error, MemoryError):
                raise
            self.damaged = True
            return []

    def _note_keyframe(self, number: int, timestamp: int | None, packet: Any) -> None:
        mark = PacketMark(number, packet.pos, packet.size, timestamp)
        header = self._headers.find(packet)
        if self._first_keyframe is None:
            self._first_keyframe, self._header = packet, header
            # FFmpeg's figure for a bare stream comes from wherever its probing stopped.
            if self._demuxer.bare and (shape := self._headers.shape(packet)):
                self._stated_aspect = self._pixel_aspect = shape.pixel_aspect or 1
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
