"""Decodes a file's packets, and finds each frame's place: its keyframe, and the losses before it.

Note [Evidence of loss]: a gap in the timestamps proves nothing, since healthy recordings have them.
A loss needs a hole in the numbers of the pictures, a picture that gave no frame, or damage that the
container or the decoder reports. Only then do steady timestamps say how many frames it cost, as
the numbers wrap, and start again at keyframes.
"""

import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise, takewhile
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from .demuxer import Demuxer, NumberedPacket
from .formats import stated_aspect
from .gop import IrregularStream
from .gop_splitter import GopSplitter
from .nal import SEQUENCE_BITS, PictureOrder
from .packet_tap import TappedStream
from .picture_order import picture_order
from .resume_point import PacketMark, RandomAccessPoint, SeekTarget
from .session import UPRIGHT, DecodeSession, FrameWrapper, SequenceHeaderReader, SequenceInfo
from .timestamps import MAX_AHEAD, AnyFrame, Rate, SkippedFrame, Timestamps

# Evidence of loss applies to the frames within so many packets of it.
_EVIDENCE_PACKETS = 32
# So many are read ahead at a time.
_RUN_PACKETS = 15
# A longer gap is more likely a change of clock, or another recording.
_MAX_LOST_SECONDS = 60
_PAST_THE_END = 1 << 2 * SEQUENCE_BITS

# (frame or `SkippedFrame`, timestamp, wrapper, the previous GOP's keyframe, its own keyframe,
# frames since that keyframe, frames lost just before it). A plain tuple, since each frame has one.
DecodedFrame = tuple[
    Any, int | None, FrameWrapper, RandomAccessPoint | None, RandomAccessPoint | None, int, int
]


class FramesWithheld(Exception):
    """A threaded decoder ended with frames missing: PyAV stops draining at a bad packet."""


@dataclass(slots=True)
class _Keyframe:
    """What was known when a keyframe went in, kept until it comes out."""

    packet: PacketMark
    headers: tuple[PacketMark, ...]
    sequence_info: SequenceInfo | None
    pixel_aspect: float
    follows_keyframe: bool


class LossCounter:
    """Counts lost frames, by comparing the packets that enter a decoder with what comes out.

    Args:
        concealed: The decoder does not show that a reference is missing, so any hole must count.
    """

    def __init__(self, pictures: PictureOrder, rate: Rate, *, concealed: bool = False) -> None:
        pictures.restart()
        pictures.has_disposable = concealed
        self._pictures, self._orders, self._breaks = pictures, pictures.orders, pictures.breaks
        self._step = pictures.step
        self._tick_seconds = rate.tick_seconds or 1
        self._nominal_ticks = rate.frame_seconds / self._tick_seconds
        self._is_raw = rate.is_raw
        self._packets: Iterator[NumberedPacket] = iter(())
        self._ahead = deque[NumberedPacket]()
        self._rejected = 0
        self._given_up = deque[int](maxlen=_EVIDENCE_PACKETS)
        # Of the latest frames: the packet number, order, timestamp, and frames lost before it.
        self._shown = deque[tuple[int, int, int | None, int]](maxlen=16)
        self._order = 0

    def watch(self, packets: Iterable[NumberedPacket]) -> Iterator[NumberedPacket]:
        """Pass the packets on, noting their picture order. After the first frame, read ahead."""
        self._packets, ahead, note = iter(packets), self._ahead, self._pictures.note
        for item in self._packets:
            note(item[0], item[2])
            yield item
            # In runs, since each call to the decoder in between would empty the CPU's caches.
            for later in islice(self._packets, _RUN_PACKETS if self._order and not ahead else 0):
                note(later[0], later[2])
                ahead.append(later)
            while ahead:
                yield ahead.popleft()

    def damage(self, *, rejected: bool = False) -> None:
        """The container or the decoder has complained. A `rejected` packet gave no frame."""
        # What comes before the first frame is not counted.
        if self._shown:
            self._breaks.append(self._shown[-1][0])
            self._rejected += rejected

    def before(self, number: int, timestamp: int | None) -> int | None:
        """How many frames are lost between the last one and that of this packet.

        None if it is itself counted as lost, since the decoder gave later frames first.
        """
        order, lost = self._orders.pop(number, 0), 0
        if order - self._order != self._step and (order or self._order or self._breaks):
            if number in self._given_up:
                return None
            lost = self._count(number, order, timestamp)
        self._order = order or self._order
        self._shown.append((number, order, timestamp, lost))
        return lost

    def at_end(self) -> int:
        """How many are lost after the last frame."""
        return self._count(_PAST_THE_END, _PAST_THE_END if self._order else 0, None)

    def is_near_break(self, number: int) -> bool:
        return any(abs(at - number) <= _EVIDENCE_PACKETS for at in self._breaks)

    def is_unbroken(self, numbers: Sequence[int]) -> bool:
        """Whether these packets, in display order, show no sign of loss."""
        orders = [order for number in numbers if (order := self._orders.get(number))]
        steps = {b - a for a, b in pairwise(orders) if a >> SEQUENCE_BITS == b >> SEQUENCE_BITS}
        return not self._breaks and len(steps) < 2

    def _count(self, number: int, order: int, timestamp: int | None) -> int:
        """The frames lost before one whose order does not follow. See Note [Evidence of loss]."""
        rejected, self._rejected = self._rejected, 0
        pictures, last = self._pictures, self._order
        is_same_sequence = bool(order) and order >> SEQUENCE_BITS == last >> SEQUENCE_BITS
        if self._shown and (is_same_sequence or self._breaks):
            self._read_ahead(number)
        # Pictures that are shown before this one, and have given no frame.
        near = takewhile(lambda item: item[0] < number + _EVIDENCE_PACKETS, self._orders.items())
        passed = {packet: own for packet, own in near if own < order}
        for packet in passed:
            del self._orders[packet]
        expected = [packet for packet in passed if packet not in pictures.hidden]
        withheld = sorted(passed[packet] for packet in expected)
        if pictures.hidden:
            pictures.hidden &= self._orders.keys()
        if not self._shown:
            return 0
        self._breaks[:] = [at for at in self._breaks if at > self._shown[-1][0] - _EVIDENCE_PACKETS]
        if not self._breaks:
            pictures.missing.clear()
        self._given_up.extend(expected)
        if not (is_same_sequence or withheld or self._breaks):
            return 0
        is_proved = bool(withheld) or any(at <= number + _EVIDENCE_PACKETS for at in self._breaks)
        by_time = self._by_time(timestamp)
        if not (order and last):
            lost = rejected if by_time is None else 0
        elif not is_same_sequence:
            lost = len(withheld) + self._missing_before(order, withheld)
        elif len(withheld) < len(passed):
            lost = len(withheld)  # The others are hidden by an edit list.
        elif is_proved:
            lost = max((order - last) // self._step - 1, len(withheld))
            owed = pictures.missing[sequence := order >> SEQUENCE_BITS]
            pictures.missing[sequence] = max(0, owed - lost + len(withheld))
        else:
            lost = self._disposable_before(number, order, by_time)
        if by_time and by_time >= len(withheld) and (lost or (is_proved and not is_same_sequence)):
            lost = by_time
        return lost

    def _read_ahead(self, number: int) -> None:
        """Read a fixed way ahead, so that the count does not depend on the decoder's delay."""
        newest = self._ahead[-1][0] if self._ahead else next(reversed(self._orders), number)
        while newest < number + _EVIDENCE_PACKETS and (item := next(self._packets, None)):
            self._pictures.note(newest := item[0], item[2])
            self._ahead.append(item)

    def _missing_before(self, order: int, withheld: list[int]) -> int:
        """The pictures that the sequences before this order's are known to lack."""
        missing, last = self._pictures.missing, self._order
        ended = [sequence for sequence in missing if sequence < order >> SEQUENCE_BITS]
        own = [other for other in withheld if other >> SEQUENCE_BITS == last >> SEQUENCE_BITS]
        holes = (own[-1] - last) // self._step - len(own) if own else 0
        # A decoder withholds frames in silence only for want of one that they refer to.
        is_unexplained = own and not (self._breaks or any(lost for *_, lost in self._shown))
        return max(holes, sum(map(missing.pop, ended)), int(bool(is_unexplained)))

    def _disposable_before(self, number: int, order: int, by_time: int | None) -> int:
        """Pictures that nothing refers to leave only a hole in otherwise even numbers."""
        pictures, sequence = self._pictures, order >> SEQUENCE_BITS
        near = takewhile(lambda item: item[0] <= number + _EVIDENCE_PACKETS, self._orders.items())
        coming = {packet: own for packet, own in near if own >> SEQUENCE_BITS == sequence}
        shown = (own for _, own, *_ in self._shown if own >> SEQUENCE_BITS == sequence)
        steps = [b - a for a, b in pairwise(sorted({*shown, order, *coming.values()}))]
        step = min(steps, default=0)
        if 2 * steps.count(step) <= len(steps):
            return 0
        self._step = step
        holes, rest = divmod(order - self._order - step, step)
        if rest or holes < 0 or not pictures.has_disposable:
            return 0
        last_number = self._shown[-1][0]
        key = next((key for key in pictures.open_keyframes if key > last_number), _PAST_THE_END)
        if any(number < packet < key for packet in coming):
            return holes
        key_order = order if key == number else coming.get(key, _PAST_THE_END)
        if any(own > key_order for own in coming.values()):
            # Recordings are also cut and joined at such a keyframe.
            return holes if self._is_raw or by_time else 0
        # A recording that stops may lack B-frames that would have come next. It rarely spans
        # just as much as the sequence before it, with fewer packets.
        own, earlier = pictures.ended.get(sequence), pictures.ended.get(sequence - 1)
        return holes if own and earlier and own[0] == earlier[0] and own[1] < earlier[1] else 0

    def _by_time(self, timestamp: int | None) -> int | None:
        """How many frames fit in since the last, if the rate has been steady."""
        times = [(own, lost) for *_, own, lost in self._shown if own is not None]
        steps = [b - a for (a, _), (b, lost) in pairwise(times) if not lost]
        if self._is_raw or timestamp is None or len(times) < len(self._shown) or len(steps) < 4:
            return None
        step, ticks = sum(steps) / len(steps), timestamp - times[-1][0]
        is_steady = max(steps) - min(steps) < step / 4
        if not (is_steady and step / 2 < ticks <= _MAX_LOST_SECONDS / self._tick_seconds):
            return None
        # Matroska rounds to milliseconds, which the nominal rate is free of.
        step = self._nominal_ticks if abs(step / self._nominal_ticks - 1) < 0.02 else step
        return round(ticks / step) - 1


class FileDecoder:
    """Feeds a file's packets to a session, and notes each frame's keyframe and what was lost.

    Its frames are the same whatever the decoder and its threads.

    Attributes:
        frames: Those after the one from `start` or `jump`. It raises `HardwareFailure`,
            `IrregularStream` or `FramesWithheld` where a simpler decoder may succeed.
        damaged: A bad packet has been met, perhaps a little beyond the last frame given.
        lost_at_end: How many frames are lost after the last, once that has been given.
        frame_seconds: The nominal time between frames, which a raw stream may change.
        tapped: Is given each packet on its way to the decoder.
    """

    def __init__(
        self, demuxer: Demuxer, session: DecodeSession, splitter: GopSplitter | None, damaged: bool
    ) -> None:
        self.demuxer, self.session, self.splitter = demuxer, session, splitter
        self.frames: Iterator[DecodedFrame] = iter(())
        self.damaged = damaged
        self.lost_at_end = 0
        self.frame_seconds = demuxer.rate.frame_seconds
        self.tapped: TappedStream | None = None
        self._last_sent = -1
        self._headers = SequenceHeaderReader(session.stream.software)
        self._pictures = picture_order(session.stream.software)
        self._losses = self._loss_counter()
        self._keyframes: deque[_Keyframe] = deque(maxlen=MAX_AHEAD)
        self._first_keyframe: Any = None
        self._latest_keyframe = -2
        self._header: bytes | None = None
        self._header_marks: tuple[PacketMark, ...] = ()
        self._info: SequenceInfo | None = None
        self._first_info: SequenceInfo | None = None
        aspect = stated_aspect(demuxer.stream, session.stream.crop)
        self._stated_aspect = self._pixel_aspect = aspect or 1

    def start(self, packets: Iterable[NumberedPacket]) -> DecodedFrame | None:
        """The first frame, from the file's first packets."""
        self.frames = self._frames(packets)
        return next(self.frames, None)

    def jump(self, target: SeekTarget, *, seek: bool) -> Generator[None, None, DecodedFrame | None]:
        """Go to that frame in short steps. None if it is not found as described."""
        entry = target.entry
        for mark in entry.headers:
            if self._last_sent < mark.number < entry.packet.number:
                found = yield from self.demuxer.find(mark, seek=seek)
                if not (found and self._take_headers(*found)):
                    return None
        found = yield from self.demuxer.find(entry.packet, seek=seek)
        if not found:
            return None
        self.frames = self._frames(chain([found], self.demuxer.packets), entry)
        for count, decoded in enumerate(self.frames):
            frame, timestamp, _, _, keyframe, offset, _ = decoded
            # Pictures that lead the entry refer to frames that were skipped, which is no damage.
            self.damaged &= count > 0
            same = keyframe if keyframe and keyframe.packet == entry.packet else None
            if same and same.orientation != entry.orientation:
                return None  # HEVC's decoder has missed an orientation on the way.
            place = keyframe.packet.number if keyframe else -1, offset
            if place >= (target.keyframe, target.offset):
                sums = {target.checksum, self.checksum(frame)} - {None}
                right = place == (target.keyframe, target.offset) and timestamp == target.timestamp
                return decoded if right and len(sums) < 2 else None
            yield
        return None

    def checksum(self, frame: AnyFrame) -> int | None:
        """A CRC of the first plane. None in hardware, which may store or round it otherwise."""
        if self.session.pool or isinstance(frame, SkippedFrame):
            return None
        plane = frame.planes[0]
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        row_bytes = plane.width * frame.format.components[0].bits // 8
        return zlib.crc32(rows[::2, :row_bytes].tobytes())

    def close(self, *, finished: bool = False) -> None:
        """Free the decoders now, while the caller has the GPU's context current."""
        self.frames = iter(())
        if self.splitter:
            self.splitter.reset()
        sets = self._pictures.parameter_sets()
        self.session.close(reusable=finished and not self.damaged, sets=sets)

    def _frames(
        self, packets: Iterable[NumberedPacket], entry: RandomAccessPoint | None = None
    ) -> Generator[DecodedFrame, None, None]:
        """Decode the packets, which begin at the keyframe `entry`, or else at the file's start."""
        session, rate, keyframes = self.session, self.demuxer.rate, self._keyframes
        session.reset_timestamps()
        timestamps, previous, offset = session.timestamps, None, 0
        wrapper: Any = None
        if entry:
            self._flush()
            session.orientation = entry.orientation
            self._losses = self._loss_counter()
        if not self.demuxer.has_decoding_times:
            timestamps.is_near_break = self._losses.is_near_break
        lost_before = self._losses.before
        for frame in chain.from_iterable(self._decode(packets, timestamps)):
            number = frame.pts
            if number is None:
                number = -1
            timestamp = timestamps.take(number, frame)
            lost = lost_before(number, timestamp)
            if isinstance(frame, SkippedFrame):
                offset += 1
                yield frame, timestamp, wrapper, previous, entry, offset, lost or 0
                continue
            if frame.is_corrupt:
                self._note_damage()
            keyframe = None
            # A keyframe may be hidden, or come out after B-frames that already obey its headers.
            while keyframes and keyframes[0].packet.number <= number:
                keyframe = keyframes[0]
                session.sequence_info = keyframe.sequence_info
                session.pixel_aspect = keyframe.pixel_aspect
                if rate.is_raw and (stated := (keyframe.sequence_info or self._first_info)):
                    self.frame_seconds = 1 / stated.rate if stated.rate else rate.frame_seconds
                own = len(keyframes) == 1 or keyframes[1].packet.number > number
                if own and keyframe.packet.number < number and frame.pict_type == PictureType.B:
                    break
                keyframes.popleft()
            offset += 1
            if keyframe and keyframe.packet.number == number:
                if session.codec == "dvvideo":
                    session.pixel_aspect = float(session.decoder.sample_aspect_ratio or 1)
                starts_sequence = bool(keyframe.headers) and keyframe.headers[0] is keyframe.packet
                wrapper = session.wrapper(frame, True, starts_sequence)
                if self._can_start_at(keyframe, frame):
                    if not (entry and entry.packet.number == number):
                        previous = entry
                    orientation, offset = session.orientation or UPRIGHT, 0
                    entry = RandomAccessPoint(keyframe.packet, keyframe.headers, orientation)
            else:
                # After a jump the first frame may look like the last, yet be oriented otherwise.
                wrapper = session.wrapper(frame, keyframe is not None or wrapper is None)
            if lost is not None:
                yield frame, timestamp, wrapper, previous, entry, offset, lost
        if timestamps and session.decoder.thread_count != 1:
            raise FramesWithheld
        self.lost_at_end = self._losses.at_end()

    def _loss_counter(self) -> LossCounter:
        conceals = self.session.pool is not None and self.session.pool.conceals_loss
        return LossCounter(self._pictures, self.demuxer.rate, concealed=conceals)

    def _note_damage(self, *, rejected: bool = False) -> None:
        self.damaged = True
        self._losses.damage(rejected=rejected)

    def _take_headers(self, number: int, timestamp: int | None, packet: Any) -> bool:
        """Show the decoder a keyframe for the sake of its headers. False if it has none."""
        self._flush()
        if self.splitter:
            self.splitter.notice(packet)
        self._pictures.note(number, packet)
        self._note_keyframe(number, timestamp, packet)
        self._send(packet)
        return any(mark.number == number for mark in self._header_marks)

    def _flush(self) -> None:
        if self.splitter:
            self.splitter.reset()
        self.session.decoder.flush_buffers()

    def _decode(
        self, packets: Iterable[NumberedPacket], timestamps: Timestamps
    ) -> Iterator[Iterable[AnyFrame]]:
        splitter, send = self.splitter, self._send
        if splitter:
            splitter.is_unbroken = self._losses.is_unbroken
        for number, timestamp, packet in self._losses.watch(packets):
            self._last_sent = number
            if self.tapped:
                self.tapped.put(number, timestamp, packet)
            if packet.is_keyframe:
                info = self._info
                self._note_keyframe(number, timestamp, packet)
                if number in self._pictures.rewinds or self._is_resized_mpeg(info):
                    # Unless it starts afresh here, the decoder drops frames on either side.
                    if splitter:
                        raise IrregularStream("cuts are joined at an open keyframe")
                    yield send(None)
                    self.session.decoder.flush_buffers()
            if not packet.is_discard:
                timestamps.put(number, timestamp)
            if packet.is_corrupt:
                self._note_damage()
            yield splitter.feed(number, timestamp, packet, send) if splitter else send(packet)
        yield splitter.end(send) if splitter else send(None)

    def _is_resized_mpeg(self, before: SequenceInfo | None) -> bool:
        info, decoder = self._info, self.session.decoder
        if info is None or info is before or not self.session.codec.startswith("mpeg"):
            return False
        return info.size != (decoder.width, decoder.height)

    def _send(self, packet: Any) -> list[av.VideoFrame]:
        try:
            return self.session.decoder.decode(packet)
        except av.FFmpegError as error:
            # The hardware's own failures can come back as invalid data too, so software must judge.
            if (pool := self.session.pool) and not (packet is not None and packet.is_corrupt):
                raise pool.refusal(self.session.codec, error.strerror) from error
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
            if self.demuxer.bare and (info := self._headers.parse(packet)):
                self._stated_aspect = self._pixel_aspect = info.pixel_aspect or 1
                self._first_info = info
        elif header and header != self._header:
            self._header, self._info = header, self._headers.parse(packet)
            if self._info:
                # The container's aspect overrides the one that the stream began with, not others.
                first = self._headers.parse(self._first_keyframe)
                same = first is not None and first.pixel_aspect == self._info.pixel_aspect
                self._pixel_aspect = self._stated_aspect if same else self._info.pixel_aspect or 1
        if header:
            self._header_marks = (mark,)
        elif self._headers.has_picture_parameters(packet):
            self._header_marks = (*self._header_marks[:1], mark)
        follows = number == self._latest_keyframe + 1
        self._latest_keyframe = number
        self._keyframes.append(
            _Keyframe(mark, self._header_marks, self._info, self._pixel_aspect, follows)
        )

    def _can_start_at(self, keyframe: _Keyframe, frame: av.VideoFrame) -> bool:
        """Some containers call every packet a keyframe, so the decoder must agree."""
        if frame.format.has_palette:
            return False  # A palette may come from any earlier packet.
        # H.264 has recovery points, after which its decoder withholds frames until they are whole.
        return frame.key_frame or (self.session.codec == "h264" and not keyframe.follows_keyframe)
