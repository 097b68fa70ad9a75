"""Decodes H.264 and HEVC a GOP at a time, so as to skip GOPs or decode them in parallel.

Note [GOPs change no result]: frames leave in the order in which one decoder would give them, so
nothing later can tell the difference. That order is predicted from the timestamps, and each decoded
frame is checked against it. At the first mismatch `IrregularStream` is raised, and the reader goes
on from its resume point with sequential decoding.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import av

from ...config import Sampling
from ...devices.base import Device
from ...util.threads import executor
from .gop import MAY_LACK_FRAMES, Gop, GopPacket, IrregularStream, NalClassifier, PacketKind
from .hardware.pool import Decoder, DecoderPool, HardwareFailure, StreamFormat
from .packet_tap import PacketTap
from .session import DecodeSession
from .timestamps import MAX_AHEAD, AnyFrame, Clock, SkippedFrame

SPLIT_CODECS = frozenset({"h264", "hevc"})
MAX_PARALLEL_DECODERS = 10
# After so many frames a decoder's thread lets the GPU be paused, and checks for cancellation.
_FRAMES_PER_STEP = 16
_Send = Callable[[Any], list[av.VideoFrame]]
# Shorter GOPs are joined: each costs a hand-over, and the decoding of the next entry twice.
_MIN_GOP_PACKETS = 48
_MAX_GOP_PACKETS, _MAX_PACKETS_IN_FLIGHT = MAX_AHEAD // 4, MAX_AHEAD // 2
# About how many frames a decoder holds for itself, however few are wanted of it.
_SURFACES = 20
_LAST_FRAMES = 4


@dataclass(eq=False)
class DecodeHints:
    """What a reader's owner tells it: its share of the GPU, its start time and a tap for clips.

    Only the owner writes it.

    Attributes:
        device: With it, the file may be given further decoders.
        decoders: How many it may have at once. This may change between reads.
        ahead_frames: How many frames they may hold.
        reserve: Called with the bytes that its first decoder will take. What it raises comes out
            of the reader's constructor.
        first_seconds: The time of its first frame, which in a joined file follows one at
            `previous_seconds`.
        tap: Is given its packets, for clips. This may change between reads.
    """

    device: Device | None = None
    decoders: int = 1
    ahead_frames: int = 0
    reserve: Callable[[int], None] | None = field(default=None, kw_only=True)
    first_seconds: float = field(default=0.0, kw_only=True)
    previous_seconds: float | None = field(default=None, kw_only=True)
    tap: PacketTap | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class GopStats:
    """How one file was split into GOPs, for the summary.

    Attributes:
        max_decoders: How many have been at work at once.
        sequential_reason: Why the file goes through one decoder, packet by packet.
    """

    max_decoders: int = 1
    sequential_reason: str | None = None


class _DecoderSlot:
    """One further decoder, opened on first use."""

    decoder: Decoder | None = None
    # A decoder keeps the memory of all the frames that it has had out at once.
    max_frames = 0


class ParallelDecoders:
    """Further hardware decoders for one file, each decoding a GOP ahead of the reader.

    For the reader's thread, inside `Device.activate`. GOPs come back in the order given.
    """

    def __init__(self, device: Device, pool: DecoderPool, format: StreamFormat) -> None:
        self._device, self._pool, self._format = device, pool, format
        self._threads = executor("gop", MAX_PARALLEL_DECODERS)
        self._free: list[_DecoderSlot] = []
        self._busy: deque[tuple[_DecoderSlot, Gop, Future[list[AnyFrame]]]] = deque()
        self._cancelled = False

    def __len__(self) -> int:
        return len(self._busy)

    def has_room(self, gop: Gop, max_decoders: int, max_frames: int) -> bool:
        """Whether this GOP can be started too, within the limits."""
        gops = [gop, *(busy[1] for busy in self._busy)]
        frames, packets = sum(len(g.wanted) for g in gops), sum(len(g.shown) for g in gops)
        return (
            len(gops) <= max_decoders and frames <= max_frames and packets <= _MAX_PACKETS_IN_FLIGHT
        )

    def start(self, gop: Gop) -> None:
        slot = self._free.pop() if self._free else _DecoderSlot()
        slot.max_frames = max(slot.max_frames, len(gop.wanted))
        self._busy.append((slot, gop, self._threads.submit(self._decode, slot, gop)))

    def oldest(self) -> list[AnyFrame]:
        with self._device.waiting():
            frames = self._busy[0][2].result()
        self._free.append(self._busy.popleft()[0])
        return frames

    def trim(self, max_slots: int, max_frames: int) -> None:
        """Close idle decoders until all together are within these."""
        while self._free:
            slots = [*self._free, *(busy[0] for busy in self._busy)]
            if len(slots) <= max_slots and sum(slot.max_frames for slot in slots) <= max_frames:
                return
            self._retire(self._free.pop(0))

    def _decode(self, slot: _DecoderSlot, gop: Gop) -> list[AnyFrame]:
        if not slot.decoder:
            with self._device.activate():
                slot.decoder = self._borrow()
        frames: list[AnyFrame] = []
        coming = gop.frames(slot.decoder)
        while not self._cancelled:
            with self._device.activate():
                step = list(islice(coming, _FRAMES_PER_STEP))
            # The hardware may refuse only at the first packet, and then software steps in.
            decoded = [frame for frame in step if not isinstance(frame, SkippedFrame)]
            if decoded and not self._pool.decoded(slot.decoder, decoded[-1]):
                raise IrregularStream("there is no further decoder")
            frames += step
            if len(step) < _FRAMES_PER_STEP:
                break
        return frames

    def _borrow(self) -> Decoder:
        try:
            return self._pool.borrow(self._format)
        except HardwareFailure as failure:
            self._pool.give_back(self._format, None)
            raise IrregularStream(f"there is no further decoder: {failure}") from None

    def _retire(self, slot: _DecoderSlot) -> None:
        if slot.decoder:
            self._pool.give_back(self._format, None)
            slot.decoder = None

    def close(self) -> None:
        self._cancelled = True
        with self._device.waiting():
            self._threads.shutdown()
        for slot in (*self._free, *(busy[0] for busy in self._busy)):
            self._retire(slot)
        self._free.clear()
        self._busy.clear()


@dataclass(eq=False)
class GopSplitter:
    """Cuts a file's packets into GOPs where that pays, and otherwise passes them to the decoder.

    See Note [GOPs change no result].

    Attributes:
        clock: The reader's clock, once it has one.
        may_share: Whether to borrow further decoders like the session's.
        is_unbroken: Whether these packets, in display order, show no sign of loss.
    """

    session: DecodeSession
    hints: DecodeHints
    stats: GopStats
    clock: Clock | None
    may_share: bool

    def __post_init__(self) -> None:
        self.is_unbroken: Callable[[list[int]], bool]
        self._sampling = self.session.options.sampling
        self._kinds = NalClassifier(self.session.stream.software)
        self._parallel: ParallelDecoders | None = None
        self._origin: tuple[int, float] | None = None
        self.reset()

    def reset(self) -> None:
        """Drop what is under way, and free the further decoders. Packets are passed on again."""
        if self._parallel is not None:
            self._parallel.close()
        self._parallel = None
        self._own: list[GopPacket] = []
        self._boundary: list[GopPacket] = []
        self._passed = 0

    def notice(self, packet: Any) -> PacketKind | None:
        """The kind of a packet while no GOP is under way. None ends the splitting."""
        try:
            return self._kinds.of(packet)
        except IrregularStream as error:
            self.stats.sequential_reason = str(error)
            return None

    def feed(
        self, number: int, timestamp: int | None, packet: Any, send: _Send
    ) -> Iterable[AnyFrame]:
        """The frames must be used up before the next call. `send` decodes sequentially."""
        if self.stats.sequential_reason:
            return send(packet)
        if not (self._own or self._boundary):
            kind = self.notice(packet)
            if kind is not PacketKind.ENTRY or not (self._sampling or self._decoders() > 1):
                self._passed += 1
                return send(packet)
            self._boundary = [GopPacket(number, timestamp, packet, kind)]
            return ()
        kind = self._kinds.of(packet)
        if max(len(self._own), len(self._boundary)) > _MAX_GOP_PACKETS:
            raise IrregularStream("its keyframes are too far apart")
        coded = GopPacket(number, timestamp, packet, kind)
        if self._boundary and kind is PacketKind.LEADING:
            self._boundary.append(coded)
            return ()
        frames = self._cut(send) if self._boundary else ()
        if kind is PacketKind.ENTRY and (self._sampling or len(self._own) >= _MIN_GOP_PACKETS):
            self._boundary = [coded]
        else:
            self._own.append(coded)
        return frames

    def end(self, send: _Send) -> Iterator[AnyFrame]:
        if not (self._own or self._boundary):
            yield from send(None)
            return
        if self._boundary:
            yield from self._cut(send)
        yield from self._run(self._own, [])
        while self._parallel:
            yield from self._parallel.oldest()

    def _decoders(self) -> int:
        hints = self.hints
        return min(hints.decoders, hints.ahead_frames // _SURFACES) if self.may_share else 1

    def _cut(self, send: _Send) -> Iterable[AnyFrame]:
        own, boundary = self._own, self._boundary
        self._own, self._boundary = boundary[:1], []
        if own:
            return self._run(own, boundary)
        if not self._passed and len(boundary) == 1:
            return ()
        # Sequential decoding ends with what is shown before this entry.
        frames = [frame for item in boundary for frame in send(item.packet)] + send(None)
        self.session.decoder.flush_buffers()
        if not frames or frames.pop().pts != boundary[0].number:
            raise IrregularStream("a keyframe is not where it seems")
        return frames

    def _run(self, own: list[GopPacket], boundary: list[GopPacket]) -> Iterator[AnyFrame]:
        gop, hints = Gop(own, boundary), self.hints
        # A recording that stops may lack its last few B-frames.
        shown = gop.shown if boundary else gop.shown[:-_LAST_FRAMES]
        if not self.is_unbroken([item.number for item in shown]):
            raise IrregularStream(MAY_LACK_FRAMES)
        if self._sampling:
            self._narrow(gop, self._sampling)
        fits = 2 * len(gop.wanted) <= hints.ahead_frames
        if not (fits and self._decoders() > 1):
            while self._parallel:
                yield from self._parallel.oldest()
            if self._parallel is not None and self._decoders() <= 1:
                self._parallel.trim(0, 0)
            yield from gop.frames(self.session.decoder)
            return
        if self._parallel is None:
            pool, format = self.session.pool, self.session.hardware_format
            assert hints.device and pool and format
            self._parallel = ParallelDecoders(hints.device, pool, format)
        parallel, done = self._parallel, []
        while parallel and not parallel.has_room(gop, self._decoders(), hints.ahead_frames):
            done += parallel.oldest()
        parallel.trim(self._decoders(), hints.ahead_frames)
        # First, so that the decoder is not idle while those frames are taken.
        parallel.start(gop)
        self.stats.max_decoders = max(self.stats.max_decoders, len(parallel))
        done.reverse()
        while done:
            yield done.pop()

    def _narrow(self, gop: Gop, sampling: Sampling) -> None:
        """Sample the GOP by its frames' predicted times. The reader checks their real ones."""
        clock, tick_seconds = self.clock, self.session.stream.tick_seconds
        first = gop.shown[0].timestamp, self.hints.first_seconds
        origin = (clock and clock.state().origin) or self._origin or first
        self._origin = timestamp, seconds = origin

        def takes(frame: GopPacket, before: GopPacket) -> bool:
            now, then = (
                seconds + (f.timestamp - timestamp) * tick_seconds for f in (frame, before)
            )
            return sampling.takes(now, then, False)

        reorders = self.session.stream.software.reorder_depth > 0
        gop.narrow(takes, reorders=reorders, layered=self._kinds.layered)
