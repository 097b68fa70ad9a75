"""From packets to numbered frames, with each packet accounted for."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import av

from ....config import Sampling
from ....errors import SourceError
from ....frames import Picture
from ..timestamps import Timestamps
from .decoder import LiveDecoder
from .supply import QueuedPacket, StreamInfo
from .timeline import Timeline

# No codec reorders over more frames than 16, or fields than twice that.
_REORDER_PACKETS = 32


@dataclass(slots=True, eq=False)
class LiveFrame:
    """
    Attributes:
        number: Counts the source's frames from its first keyframe, dropped ones included.
        due: The `time.monotonic()` at which the last packet that it needs arrived or was due.
        wall_time: The same moment as a `time.time()`.
        loops: How many times a looping file had begun again.
    """

    number: int
    seconds: float
    due: float
    wall_time: float
    picture: Picture
    loops: int


class FrameSequencer:
    """Is given every arrival in order, to `decode` or to `drop`.

    After any gap it waits for a keyframe.

    Attributes:
        frames: Those whose fate is settled, which is also the number of the next.
        decoded: Frames for `emit`. It must be empty before the next arrival is given.
        fault: Why frames are failing, until one succeeds.
        notices: Those of the latest track.
    """

    def __init__(self, decoder: LiveDecoder, sampling: Sampling | None) -> None:
        self.frames = self.skipped = self.dropped = self.failed = 0
        self.decoded: deque[av.VideoFrame] = deque()
        self.fault: str | None = None
        self.notices: tuple[str, ...] = ()
        self.needs_key = True
        self._decoder = decoder
        self._sampling = sampling
        self._sampled_seconds: float | None = None
        self._timeline = Timeline()
        self._track: StreamInfo | None = None
        self._next_index = 0
        # The indices of the packets in the decoder, oldest first.
        self._held: dict[int, None] = {}
        self._timestamps: Timestamps
        self.frame_seconds: float
        self._key: tuple[int, int | None] | None = None
        self._at_first_key = False
        self._new_extradata: Any = None
        self._due = 0.0
        self._withhold = False
        self._interlaced = False

    def prepare(self, keyframe: QueuedPacket) -> bool:
        """Get ready to decode it. False if the decoder cannot be opened just now."""
        self._notice(keyframe)
        if self.needs_key:
            if self._new_extradata:
                # The keyframe that brought it may have been dropped.
                keyframe.packet.set_sidedata(self._new_extradata)
            try:
                first = self._at_first_key
                if not self._decoder.prepare(keyframe.track, keyframe.packet, is_first=first):
                    return False
            except SourceError as error:
                self.fault = str(error)
            else:
                self.needs_key = False
                self._key = keyframe.index, keyframe.timestamp
                track = keyframe.track
                self.frame_seconds = track.frame_seconds
                self._timestamps = Timestamps.of_stream(track.frame_seconds, track.tick_seconds)
        return True

    def decode(self, arrival: QueuedPacket, *, withhold: bool = False) -> None:
        """A keyframe must have been prepared. Frames that are withheld count as dropped."""
        if arrival.index != self._next_index or arrival.track is not self._track:
            self._notice(arrival)
        self._next_index += arrival.is_frame
        packet = arrival.packet
        if packet is None:
            self._drain()
            return
        if self.needs_key:
            self._lose(arrival.is_frame, failed=bool(self.fault))
            return
        if self._key and self._leads_keyframe(arrival, *self._key):
            self._lose(arrival.is_frame and not self._at_first_key, failed=bool(self.fault))
            return
        if arrival.is_frame:
            self._held[arrival.index] = None
            self._timestamps.put(arrival.index, arrival.timestamp)
        self._due, self._withhold = arrival.due, withhold
        try:
            if packet.is_corrupt:
                raise SourceError("a packet is damaged")
            self.decoded.extend(self._decoder.decode(packet))
        except SourceError as error:
            self._break_off(str(error))
        held = self._held
        if len(held) > 1 and (oldest := next(iter(held))) < arrival.index - 2 * _REORDER_PACKETS:
            del held[oldest]
            self._gave_no_frame(1)

    def drop(self, arrival: QueuedPacket) -> None:
        self._notice(arrival)
        self._next_index += arrival.is_frame
        if self._at_first_key and arrival.is_key:
            self._timeline.advance(arrival.timestamp, self.frames, arrival.due)
        self._at_first_key = False
        self._break_off()
        self._lose(arrival.is_frame, failed=False)

    def emit(self, wanted: Callable[[int], bool]) -> LiveFrame | None:
        """Settle the next decoded frame."""
        frame, held, number = self.decoded.popleft(), self._held, self.frames
        index = frame.pts
        if index is None or index not in held:
            return None
        if len(held) > 1:
            self._interlaced = frame.interlaced_frame
        try:
            picture = self._decoder.picture(frame, wanted=not self._withhold and wanted(number))
        except SourceError as error:
            self._break_off(str(error))
            return None
        del held[index]
        self.frames, self.fault = number + 1, None
        due = self._due
        seconds = self._timeline.advance(self._timestamps.take(index, frame), number, due)
        if picture is not None and (not self._sampling or self._is_sampled(seconds, frame)):
            wall_time = time.time() - time.monotonic() + due
            return LiveFrame(number, seconds, due, wall_time, picture, self._timeline.loops)
        if self._withhold:
            self.dropped += 1
        else:
            self.skipped += 1
        return None

    def _is_sampled(self, seconds: float, frame: av.VideoFrame) -> bool:
        assert self._sampling
        if is_taken := self._sampling.takes(seconds, self._sampled_seconds, frame.key_frame):
            self._sampled_seconds = seconds
        return is_taken

    def finish(self, count: int) -> None:
        """The source had that many frames' packets, and all that are not settled are dropped."""
        self.decoded.clear()
        self._lose(len(self._held) + max(0, count - self._next_index), failed=False)
        self._held.clear()
        self._next_index, self._track = count, None

    def _notice(self, arrival: QueuedPacket) -> None:
        """See whether it follows on from the one before. Safe to repeat."""
        if arrival.index != self._next_index:
            self._break_off()
            self._lose(arrival.index - self._next_index, failed=False)
            self._next_index = arrival.index
        if arrival.track is not self._track:
            self._break_off()
            self._track, self._at_first_key, self._new_extradata = arrival.track, True, None
            self.notices = arrival.track.notices
            self._timeline.start(arrival.track, arrival.due)
        if arrival.is_key and arrival.packet.has_sidedata("new_extradata"):
            self._new_extradata = arrival.packet.get_sidedata("new_extradata")

    def _leads_keyframe(self, arrival: QueuedPacket, index: int, timestamp: int | None) -> bool:
        """Whether it is shown before the keyframe, and so may refer to frames before that."""
        own = arrival.timestamp
        if arrival.index == index and arrival.is_key:
            return False
        near = arrival.index <= index + _REORDER_PACKETS and not arrival.is_key
        if near and own is not None and timestamp is not None and own < timestamp:
            return True
        self._key, self._at_first_key = None, False
        return False

    def _drain(self) -> None:
        if not self.needs_key:
            try:
                self.decoded.extend(self._decoder.decode(None))
            except SourceError as error:
                self._break_off(str(error))
            coming = {frame.pts for frame in self.decoded}
            held = dict.fromkeys(index for index in self._held if index in coming)
            self._gave_no_frame(len(self._held) - len(held))
            self._held = held

    def _gave_no_frame(self, packets: int) -> None:
        """Without an error, that is: they may be second fields, or VP8's hidden frames."""
        assert self._track
        if not (self._interlaced or self._track.software.name == "vp8"):
            self._lose(packets, failed=True)

    def _break_off(self, fault: str | None = None) -> None:
        """Give up the frames that the decoder holds, whose places in the order are not known."""
        self.fault = fault or self.fault
        if not self.needs_key:
            self.needs_key, self._at_first_key = True, False
            self.decoded.clear()
            self._decoder.flush()
            self._lose(len(self._held), failed=bool(fault))
            self._held.clear()

    def _lose(self, frames: int, *, failed: bool) -> None:
        self.frames += frames
        if failed:
            self.failed += frames
        else:
            self.dropped += frames
