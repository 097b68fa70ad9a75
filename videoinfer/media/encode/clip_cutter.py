"""Keeps a source's latest packets in a ring, and cuts clips from it."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from ...errors import OutputError
from ..decode.packet_tap import ClipPacket, ClipTrack
from .clip_writer import ClipFileState, ClipHeaders, ClipWriter, split_at_keyframes

MAX_RING_BYTES = 128 * 2**20
# An event that would make a clip longer begins another, unless its own seconds are over half that.
MAX_CLIP_SECONDS = 60.0
# A longer time without a frame is an outage, which a clip neither begins nor ends with.
_GAP_SECONDS = 2.0
# How long after its time a camera's clip still waits for packets.
_GRACE_SECONDS = 10.0
# An encoder rounds its frames' times, and a packet's may be a rounding error off its frame's.
_SLACK_SECONDS = 1e-4


class ClipSpan(msgspec.Struct):
    """Which of a source's packets a clip is to have. Times are the source's, in seconds.

    Attributes:
        name: Its path below the output folder.
        end: The end that its last event asked for.
        cursor: The place of its next packet, counting all that have entered the ring.
        keyframe: The time of its first packet.
        newest: The latest time of its packets so far.
    """

    name: str
    end: float
    cursor: int
    keyframe: float
    newest: float = -math.inf


class CutterState(msgspec.Struct):
    """A `ClipCutter` in a checkpoint. `first` is the place of the first of the packets."""

    packets: list[ClipPacket]
    first: int
    clips: list[tuple[ClipSpan, ClipFileState]]


@dataclass(slots=True, eq=False)
class _Gop:
    """The packets in the ring from one keyframe, at place `first`, to the next."""

    first: int
    track: ClipTrack
    start: float
    packets: list[ClipPacket] = field(default_factory=list)
    size: int = 0

    def reaches(self, seconds: float) -> bool:
        """Whether it lasts until then, or ends too shortly before for an outage."""
        end = max(packet.seconds for packet in self.packets)
        return seconds <= end + max(_GAP_SECONDS, 2 * self.track.frame_seconds)


class PacketRing:
    """Whole GOPs, as far back as is asked for and as fit. Thread-safe, and never does I/O."""

    def __init__(self, first: int = 0) -> None:
        self._gops = deque[_Gop]()
        self._count, self._size = first, 0
        self._lock = threading.Lock()

    def extend(self, packets: Sequence[ClipPacket], keep_from: float = -math.inf) -> None:
        """Add them, and forget what is not needed to show the time `keep_from`."""
        gops = self._gops
        with self._lock:
            for run in split_at_keyframes(packets):
                if track := run[0].track:
                    gops.append(_Gop(self._count, track, run[0].seconds))
                self._count += len(run)
                if gops:
                    gop, size = gops[-1], sum([len(packet.data) for packet in run])
                    gop.packets += run
                    gop.size += size
                    self._size += size
                while self._size > MAX_RING_BYTES:
                    self._size -= gops.popleft().size
            while len(gops) > 1 and gops[1].start <= keep_from:
                self._size -= gops.popleft().size

    def keyframe_for(self, start: float, event: float) -> tuple[int, float] | None:
        """The place and time at which a clip from `start` begins. None if the event is not here."""
        with self._lock:
            gops = [gop for gop in self._gops if gop.start <= event + _SLACK_SECONDS]
        if not gops or not gops[-1].reaches(event):
            return None
        first = max(0, sum(gop.start <= start + _SLACK_SECONDS for gop in gops) - 1)
        first += not gops[first].reaches(start)
        # A clip cannot go back to before a change of codec or orientation.
        kinds = [(gop.track.codec, gop.track.rotation) for gop in gops]
        while len(set(kinds[first:])) > 1:
            first += 1
        return gops[first].first, gops[first].start

    def since(self, place: int) -> list[ClipPacket] | None:
        """The packets from that place on. None if some of them have been forgotten."""
        with self._lock:
            if place < (self._gops[0].first if self._gops else self._count):
                return None
            return [p for gop in self._gops for p in gop.packets[max(0, place - gop.first) :]]

    @property
    def first(self) -> int:
        with self._lock:
            return self._gops[0].first if self._gops else self._count


@dataclass(slots=True, eq=False)
class _OpenClip:
    """A clip that may still grow. `deadline` is the `time.monotonic()` at which it gives up."""

    span: ClipSpan
    writer: ClipWriter
    deadline: float = math.inf


class ClipCutter:
    """The clips of one source. Thread-safe. All but `add` do I/O, and may raise OutputError.

    A clip stays open for as long as a later event could overlap it. One that fails is closed.

    Args:
        is_live: Its clips are not synced, and are closed in time if no more packets come.
    """

    def __init__(self, folder: Path, *, is_live: bool) -> None:
        self.ring = PacketRing()
        self._folder, self._is_live = folder, is_live
        self._clips: list[_OpenClip] = []
        self._headers = ClipHeaders()
        # No event will ask for an earlier time.
        self._earliest = -math.inf
        self._lock = threading.Lock()

    @property
    def has_open_clips(self) -> bool:
        return bool(self._clips)

    def add(self, packets: Sequence[ClipPacket], earliest: float | None = None) -> None:
        """The next packets. From now on, no clip will be asked to start before `earliest`."""
        keep_from = self._earliest = self._earliest if earliest is None else earliest
        for clip in self._clips:
            keep_from = min(keep_from, clip.span.newest - _GAP_SECONDS)
        self.ring.extend(packets, keep_from)

    def cut(
        self, start: float, event: float, end: float, new_name: Callable[[], str]
    ) -> tuple[str, float] | None:
        """A clip's name and the event's time in it, once it has all that has come of those seconds.

        None if there has been no keyframe from which to reach the event.
        """
        with self._lock:
            found = self.ring.keyframe_for(start, event)
            clip = self._extended(start, event, end, found)
            if not clip and found:
                place, keyframe = found
                clip = self._created(ClipSpan(new_name(), end, place, keyframe))
            if not clip:
                return None
            if self._is_live:
                clip.deadline = time.monotonic() + end - start + _GRACE_SECONDS
            return clip.span.name, max(0.0, event - clip.writer.state.origin_seconds)

    def flush(self) -> None:
        """Write what has come, and close the clips that are whole."""
        with self._lock:
            for clip in self._clips:
                # Taken first, since `add` may bring the packets up to then meanwhile. An
                # encoder's may lag.
                is_over = clip.span.end + _GAP_SECONDS < self._earliest
                is_over |= clip.deadline < time.monotonic()
                if self._write(clip) and is_over:
                    self._close(clip)

    def save(self) -> CutterState:
        """After `flush`. The state must be stored before the next call."""
        with self._lock:
            for clip in self._clips:
                clip.writer.sync()
            first, clips = self.ring.first, [(c.span, c.writer.state) for c in self._clips]
            return CutterState(self.ring.since(first) or [], first, clips)

    def restore(self, state: CutterState) -> None:
        self.ring = PacketRing(state.first)
        self.ring.extend(state.packets)
        for span, written in state.clips:
            if (path := self._folder / span.name).exists():
                self._clips = [*self._clips, _OpenClip(span, ClipWriter.resume(path, written))]

    def close(self) -> None:
        """End the open clips where they are."""
        with self._lock:
            clips, self._clips = self._clips, []
            try:
                for clip in () if self._is_live else clips:
                    clip.writer.sync()
            finally:
                for clip in clips:
                    clip.writer.close()

    def _extended(
        self, start: float, event: float, end: float, found: tuple[int, float] | None
    ) -> _OpenClip | None:
        """The latest clip, if this event can share it."""
        if not self._clips or start > (clip := self._clips[-1]).span.end:
            return None
        span, longest = clip.span, max(MAX_CLIP_SECONDS, 2 * (end - start))
        # With a very long GOP, another clip would only repeat this one.
        if end - span.keyframe > longest and found and found[1] > span.keyframe:
            return None
        if clip.writer.is_deleted:
            self._close(clip)
            return None
        span.end = max(span.end, end)
        return clip if self._write(clip) else None

    def _created(self, span: ClipSpan) -> _OpenClip | None:
        if not (packets := _due(span, self.ring.since(span.cursor) or [])):
            return None
        path = self._folder / span.name
        writer = ClipWriter.create(path, packets, self._headers)
        # Replaced and not changed, since `add` reads it without the lock.
        self._clips = [*self._clips, clip := _OpenClip(span, writer)]
        return clip

    def _write(self, clip: _OpenClip) -> bool:
        """False if it cannot go on, and has been closed."""
        writer, waiting = clip.writer, self.ring.since(clip.span.cursor)
        packets = _due(clip.span, waiting or [])
        unfit = (at for at, p in enumerate(packets) if p.track and not writer.takes(p.track))
        count = next(unfit, len(packets))
        try:
            writer.append(packets[:count])
        except OutputError:
            self._close(clip)
            raise
        if waiting is None or count < len(packets):
            self._close(clip)
            return False
        return True

    def _close(self, clip: _OpenClip) -> None:
        self._clips = [other for other in self._clips if other is not clip]
        try:
            if not self._is_live:
                clip.writer.sync()
        finally:
            clip.writer.close()


def _due(span: ClipSpan, packets: list[ClipPacket]) -> list[ClipPacket]:
    """Those of a clip's next packets that belong in it. Its cursor is moved past them."""
    due, last = [], span.end - _SLACK_SECONDS
    for packet in packets:
        seconds = packet.seconds
        # It ends before a frame that is later than all so far, so that no B-frame is left out.
        if seconds > span.newest:
            if span.newest >= last or seconds > span.end + _GAP_SECONDS:
                break
            span.newest = seconds
        span.cursor += 1
        # The frames that lead its first keyframe refer to earlier ones.
        if packet.track or span.newest > span.keyframe or seconds >= span.keyframe:
            due.append(packet)
    return due
