"""Cuts a stream's packets into parts where that pays, and otherwise passes them on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import av

from ....config import Sampling
from ....devices.base import Device
from ..clock import Clock
from ..demuxer import Demuxer
from ..hardware.pool import Decoder, DecoderPool, StreamFormat
from ..timestamps import MAX_AHEAD
from .kinds import CODECS, Kind, NalClassifier
from .lanes import ParallelDecoders
from .part import MAY_LACK_FRAMES, Coded, Irregular, Part, Undecoded

Frames = Iterable[av.VideoFrame | Undecoded]
Send = Callable[[Any], list[av.VideoFrame]]
# Each part costs a hand-over, and the decoding of the next entry twice.
_SHORTEST_PART = 48
_LONGEST_PART, _MAX_UNDER_WAY = MAX_AHEAD // 4, MAX_AHEAD // 2
# About what a decoder holds for itself, however few frames are wanted of it.
_SURFACES = 20
_LAST_FRAMES = 4


@dataclass(eq=False)
class DecodeHints:
    """What one file's reader may do to save time, and what came of it.

    Attributes:
        device: With it, the file may be given further decoders.
        decoders: How many it may have at once. Its owner may change this at any time.
        ahead_frames: How many frames they may hold.
        clock: The reader's, once it has one.
        most_decoders: How many have been at work at once.
        obstacle: Why the file goes through one decoder, packet by packet.
    """

    sampling: Sampling | None = None
    device: Device | None = None
    decoders: int = 1
    ahead_frames: int = 0
    clock: Clock | None = None
    most_decoders: int = 1
    obstacle: str | None = None


class GopSplitter:
    """Stands between one `Decoding` and its decoder. See Note [Parts change no result].

    Args:
        hardware: Where further decoders come from.

    Attributes:
        is_unbroken: Whether these packets, in display order, show no sign of loss.
    """

    def __init__(
        self,
        shortcuts: DecodeHints,
        demuxer: Demuxer,
        decoder: Decoder,
        hardware: tuple[DecoderPool, StreamFormat] | None,
    ) -> None:
        self._shortcuts, self._demuxer, self._decoder = shortcuts, demuxer, decoder
        self._hardware = hardware
        self.is_unbroken: Callable[[list[int]], bool]
        self._kinds = NalClassifier(demuxer.stream.codec_context)
        self._lanes: ParallelDecoders | None = None
        self._origin: tuple[int, float] | None = None
        self.reset()

    @staticmethod
    def suits(shortcuts: DecodeHints, decoder: Decoder) -> bool:
        if decoder.codec.canonical_name not in CODECS:
            shortcuts.obstacle = "only H.264 and HEVC are decoded in parts"
        return not shortcuts.obstacle

    def reset(self) -> None:
        """Drop what is under way, and free the further decoders. Packets are passed on again."""
        if self._lanes is not None:
            self._lanes.close()
        self._lanes = None
        self._own: list[Coded] = []
        self._joint: list[Coded] = []
        self._passed = 0

    def notice(self, packet: Any) -> None:
        """The decoder is being given this packet past the cutter."""
        if self._kinds.of(packet) is Kind.UNFIT:
            self._shortcuts.obstacle = self._kinds.complaint

    def feed(self, number: int, timestamp: int | None, packet: Any, send: Send) -> Frames:
        """The frames must be used up before the next call. `send` decodes in the plain way."""
        shortcuts = self._shortcuts
        if shortcuts.obstacle:
            return send(packet)
        kind = self._kinds.of(packet)
        if not (self._own or self._joint):
            if kind is Kind.UNFIT:
                shortcuts.obstacle = self._kinds.complaint
            if kind is not Kind.ENTRY or not (shortcuts.sampling or self._decoders() > 1):
                self._passed += 1
                return send(packet)
            self._joint = [Coded(number, timestamp, packet, kind)]
            return ()
        if kind is Kind.UNFIT:
            raise Irregular(self._kinds.complaint)
        if max(len(self._own), len(self._joint)) > _LONGEST_PART:
            raise Irregular("its keyframes are too far apart")
        coded = Coded(number, timestamp, packet, kind)
        if self._joint and kind is Kind.LEADING:
            self._joint.append(coded)
            return ()
        frames = self._cut(send) if self._joint else ()
        if kind is Kind.ENTRY and (shortcuts.sampling or len(self._own) >= _SHORTEST_PART):
            self._joint = [coded]
        else:
            self._own.append(coded)
        return frames

    def end(self, send: Send) -> Iterator[av.VideoFrame | Undecoded]:
        if not (self._own or self._joint):
            yield from send(None)
            return
        if self._joint:
            yield from self._cut(send)
        yield from self._run(self._own, [])
        while self._lanes:
            yield from self._lanes.oldest()

    def _decoders(self) -> int:
        shortcuts = self._shortcuts
        return min(shortcuts.decoders, shortcuts.ahead_frames // _SURFACES) if self._hardware else 1

    def _cut(self, send: Send) -> Frames:
        own, joint = self._own, self._joint
        self._own, self._joint = joint[:1], []
        if own:
            return self._run(own, joint)
        if not self._passed and len(joint) == 1:
            return ()
        # The plain decoder ends with what is shown before this entry.
        frames = [frame for item in joint for frame in send(item.packet)] + send(None)
        self._decoder.flush_buffers()
        if not frames or frames.pop().pts != joint[0].number:
            raise Irregular("a keyframe is not where it seems")
        return frames

    def _run(self, own: list[Coded], joint: list[Coded]) -> Iterator[av.VideoFrame | Undecoded]:
        part, shortcuts = Part(own, joint), self._shortcuts
        # A recording that stops may lack its last few B-frames.
        shown = part.shown if joint else part.shown[:-_LAST_FRAMES]
        if not self.is_unbroken([item.number for item in shown]):
            raise Irregular(MAY_LACK_FRAMES)
        if shortcuts.sampling:
            self._narrow(part, shortcuts.sampling)
        fits = 2 * len(part.wanted) <= shortcuts.ahead_frames
        if not (fits and self._decoders() > 1):
            while self._lanes:
                yield from self._lanes.oldest()
            if self._lanes is not None and self._decoders() <= 1:
                self._lanes.trim(0, 0)
            yield from part.frames(self._decoder)
            return
        if self._lanes is None:
            assert shortcuts.device and self._hardware
            self._lanes = ParallelDecoders(shortcuts.device, *self._hardware)
        lanes, done = self._lanes, []
        while lanes and (
            len(lanes) >= self._decoders()
            or lanes.frames + len(part.wanted) > shortcuts.ahead_frames
            or lanes.packets + len(part.shown) > _MAX_UNDER_WAY
        ):
            done += lanes.oldest()
        lanes.trim(self._decoders(), shortcuts.ahead_frames)
        # First, so that the lane is not idle while those frames are taken.
        lanes.start(part)
        shortcuts.most_decoders = max(shortcuts.most_decoders, len(lanes))
        done.reverse()
        while done:
            yield done.pop()

    def _narrow(self, part: Part, sampling: Sampling) -> None:
        """By the times that the frames should get. The reader has the last word."""
        clock, tick_seconds = self._shortcuts.clock, self._demuxer.rate.tick_seconds
        origin = (clock and clock.state().origin) or self._origin or (part.shown[0].timestamp, 0.0)
        self._origin = timestamp, seconds = origin

        def takes(frame: Coded, before: Coded) -> bool:
            now, then = (
                seconds + (f.timestamp - timestamp) * tick_seconds for f in (frame, before)
            )
            return sampling.takes(now, then, False)

        reorders = self._demuxer.stream.codec_context.reorder_depth > 0
        part.narrow(takes, reorders=reorders, layered=self._kinds.layered)
