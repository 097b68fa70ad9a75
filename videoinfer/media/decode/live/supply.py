"""The packets of a live source, from the demuxer to the decoder."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

import av
from av.video.codeccontext import VideoCodecContext

from ....frames import Crop
from ..geometry import stated_aspect, stated_crop
from ..rates import Rate
from .timing import LiveTimeouts

State = Literal["connecting", "running", "reconnecting"]
_LONGEST_STEP_SECONDS = 10.0
_HIGHEST_RATE = 240


@dataclass(frozen=True, slots=True, eq=False)
class StreamInfo:
    """The video of one connection, or of one pass through a file. It outlives its container.

    Attributes:
        pixel_aspect: What the container says of the start, which overrides the codec.
        start_seconds: For a pass through a file, how long all passes before it were.
        notices: What the user should know of it, although it is no fault.
    """

    software: VideoCodecContext
    tick_seconds: float
    frame_seconds: float
    pixel_aspect: float | None
    crop: Crop
    start_seconds: float | None = None
    notices: tuple[str, ...] = ()

    @classmethod
    def of(cls, stream: av.VideoStream, *, bare: bool, rate: float | None = None) -> StreamInfo:
        """A `bare` stream's pixel aspect comes from wherever probing stopped, so it is left out."""
        own = Rate.of(stream, rate)
        # A short probe may take the time base for the rate.
        is_credible = own.is_raw or own.frame_seconds * _HIGHEST_RATE >= 1
        crop = stated_crop(stream)
        return cls(
            stream.codec_context,
            own.tick_seconds,
            own.frame_seconds if is_credible else 1 / 25,
            None if bare else stated_aspect(stream, crop) or None,
            crop,
            notices=(own.notice,) if own.notice else (),
        )


@dataclass(slots=True, eq=False)
class QueuedPacket:
    """A packet in the queue, or without one, the mark that its track is complete.

    Attributes:
        index: How many frames' packets came before it, queued or not.
        is_frame: False for a packet that an edit list hides, which only others refer to.
    """

    packet: Any
    track: StreamInfo
    due: float
    index: int
    timestamp: int | None = None
    size: int = 0
    is_key: bool = False
    is_frame: bool = False


class PacketPacer:
    """The time from each packet of a track to the next, for pacing."""

    def __init__(self, track: StreamInfo) -> None:
        self._track = track
        self._longest = max(_LONGEST_STEP_SECONDS, 2 * track.frame_seconds)
        self._last: int | None = None

    def before(self, timestamp: int | None) -> float:
        last, self._last = self._last, timestamp
        if last is not None and timestamp is not None:
            seconds = (timestamp - last) * self._track.tick_seconds
            if 0 <= seconds <= self._longest:
                return seconds
        return self._track.frame_seconds


class PacketQueue:
    """A bounded queue with one writer and one reader. Each field has one writer, so no lock.

    Attributes:
        count: Frames' packets so far, leaving out those before each track's first keyframe.
        finished: Nothing more will be queued.
        notices: What has been found unread in a file.
    """

    def __init__(self, timing: LiveTimeouts) -> None:
        self.queue: deque[QueuedPacket] = deque()
        self.count = 0
        self.bytes_taken = 0
        self.state: State = "connecting"
        self.message: str | None = None
        self.notices: list[str] = []
        self.reconnects = 0
        self.finished = False
        self._timing = timing
        self._bytes_queued = 0

    @property
    def is_full(self) -> bool:
        return (
            len(self.queue) >= self._timing.queue_packets
            or self._bytes_queued - self.bytes_taken >= self._timing.queue_bytes
        )

    def count_due(self, now: float) -> int:
        """`count`, without the packets that were read ahead of their time."""
        count = self.count
        return next((early.index for early in self.queue.copy() if early.due > now), count)

    def _put(
        self, packet: Any, timestamp: int | None, track: StreamInfo, due: float, is_frame: bool
    ) -> None:
        """The packet gets its index for a `pts`, so that the frame from it will name it."""
        index, size = self.count, packet.size
        packet.pts = index if is_frame else None
        self._bytes_queued += size
        self.count = index + is_frame
        self.queue.append(
            QueuedPacket(packet, track, due, index, timestamp, size, packet.is_keyframe, is_frame)
        )

    def fill(self, now: float) -> None:
        """On the reader's thread: queue what is due, if no other thread does."""

    def begin(self, now: float) -> None:
        """On the reader's thread: the decoder is ready."""

    def stop(self) -> None:
        """From any thread, without waiting."""

    def close(self) -> None:
        self.queue.clear()

    def join(self, timeout: float | None) -> bool:
        """Whether no thread is left."""
        return True
