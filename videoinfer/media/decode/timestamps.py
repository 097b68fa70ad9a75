"""From packets' timestamps to frame times that start at zero and always rise."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Self, cast

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType

from ...config import MAX_RATE
from .resume_point import ClockState

_NO_TIMESTAMPS = cast(int, av.format.Flags.no_timestamps.value)
DEFAULT_RATE = 25
# No codec holds a frame back for so many packets.
MAX_HELD = 64
# No frame comes so many packets late, even where the GOPs of a file are decoded in parallel.
MAX_AHEAD = 6000


def stated_rate(context: VideoCodecContext) -> float | None:
    """The rate in the codec's headers, unless it is a time base, as in variable-rate video."""
    rate = float(context.framerate or 0)
    return rate if 0 < rate < MAX_RATE else None


def assumed_rate_notice(rate: float) -> str:
    return f"it states no frame rate, so its times assume {rate} frames/s: give --rate"


@dataclass(frozen=True)
class Rate:
    """How a stream's time passes.

    Attributes:
        tick_seconds: The unit of its timestamps.
        frame_seconds: The nominal time between frames.
        is_raw: The container has no timestamps, so that any are FFmpeg's own.
        notice: For the user, if the rate is a guess.
    """

    tick_seconds: float
    frame_seconds: float
    is_raw: bool = False
    notice: str | None = None

    @classmethod
    def of(cls, stream: av.VideoStream, given: float | None) -> Self:
        """`given` is the frame rate for a stream that states none."""
        container, tick_seconds = stream.container.format, float(stream.time_base or 0)
        guessed = float(stream.guessed_rate or DEFAULT_RATE)
        is_images = container.name.endswith("_pipe") or container.name == "mpjpeg"
        # Each picture of MPEG-4 Part 2 has its time.
        is_untimed = container.flags & _NO_TIMESTAMPS and container.name != "m4v"
        if not (is_images or is_untimed):
            return cls(tick_seconds, 1 / guessed)
        # FFmpeg's guess may be the rate of fields.
        if stated := stated_rate(stream.codec_context):
            return cls(tick_seconds, 1 / stated, is_raw=True)
        rate = given or DEFAULT_RATE
        notice = None if given else assumed_rate_notice(rate)
        return cls(tick_seconds * guessed / rate, 1 / rate, True, notice)


@dataclass(slots=True, eq=False)
class SkippedFrame:
    """Keeps the place of a frame that nobody wants. As with a frame, `pts` names its packet."""

    pts: int
    # The kind that may be shown ahead of earlier packets.
    pict_type = PictureType.B


AnyFrame = av.VideoFrame | SkippedFrame


class Timestamps:
    """Carries timestamps past a decoder, by packet number, and puts them in display order.

    AVI and ASF store decoding times alone, and careless muxers write them into any container. A
    B-frame is shown before some packet that came earlier, so if all of those have earlier
    timestamps, the timestamps are in decoding order and are handed out in turn.

    Args:
        outlier_ticks: A step so long that it suggests a bad timestamp rather than a bad order.

    Attributes:
        is_near_break: By packet number, whether a loss may have upset the decoder's order there.
    """

    def __init__(self, outlier_ticks: float) -> None:
        self._outlier_ticks = outlier_ticks
        self._held: dict[int, int | None] = {}
        self._last: int | None = None
        self.is_near_break: Callable[[int], bool] = lambda number: False

    def __bool__(self) -> bool:
        return bool(self._held)

    def put(self, number: int, timestamp: int | None) -> None:
        held = self._held
        held[number] = timestamp
        if len(held) > MAX_AHEAD:
            del held[next(iter(held))]

    def take(self, number: int, frame: AnyFrame) -> int | None:
        """The timestamp for the frame that this packet gave."""
        held = self._held
        timestamp = held.pop(number, None)
        for oldest in held:
            if oldest < number:
                other = held[oldest]
                plain = other is not None and timestamp is not None and other > timestamp
                if not plain or number - oldest > MAX_HELD:
                    timestamp = self._take_reordered(number, timestamp, frame)
            break
        self._last = timestamp
        return timestamp

    def _take_reordered(self, number: int, timestamp: int | None, frame: AnyFrame) -> int | None:
        """A frame has come out ahead of earlier packets, which are reordered or gave no frame."""
        held, reordered = self._held, frame.pict_type == PictureType.B
        waiting: dict[int, int] = {}
        in_decoding_order = True
        for earlier, other in list(takewhile(lambda item: item[0] < number, held.items())):
            shown_later = other is not None and timestamp is not None and other > timestamp
            if number - earlier > MAX_HELD or not (reordered or shown_later):
                del held[earlier]
            elif other is None or shown_later:
                in_decoding_order = False
            elif self._last is None or other >= self._last:
                waiting[earlier] = other
        if timestamp is None or not (waiting and in_decoding_order) or self.is_near_break(number):
            return timestamp
        first, *rest = *waiting.values(), timestamp
        if timestamp - max(waiting.values()) > self._outlier_ticks:
            return timestamp
        held.update(zip(waiting, rest, strict=True))
        return first


class Clock:
    """Turns timestamps into seconds. Where one is missing or not to be believed, a frame passes.

    Attributes:
        lost_seconds: Set it before a frame without a timestamp, for lost frames that precede it.
    """

    def __init__(self, tick_seconds: float, frame_seconds: float, first: float = 0.0) -> None:
        self._tick_seconds = tick_seconds
        self.frame_seconds = frame_seconds
        self.seconds = first - frame_seconds
        self.lost_seconds = 0.0
        self._last: int | None = None
        self._origin: tuple[int, float] | None = None

    def advance(self, timestamp: int | None, following: int | None = None) -> float:
        """The time of the next frame. The timestamp of the one after it exposes an outlier."""
        last, origin, step = self._last, self._origin, self.frame_seconds
        if last is not None and origin is not None:
            if (
                following is not None
                and following > last
                and (timestamp is None or not last < timestamp <= following)
            ):
                timestamp = None
                room = origin[1] + (following - origin[0]) * self._tick_seconds - self.seconds
                step = min(step, room / 2) if room > 0 else step
            elif timestamp == last:
                timestamp = None
            elif timestamp is not None:
                seconds = origin[1] + (timestamp - origin[0]) * self._tick_seconds
                if seconds > self.seconds:
                    self.seconds, self._last = seconds, timestamp
                    return seconds
        self.seconds += step + self.lost_seconds
        self.lost_seconds = 0.0
        if timestamp is not None:
            self._origin, self._last = (timestamp, self.seconds), timestamp
        return self.seconds

    def expects(self, timestamp: int | None) -> float:
        """What `advance` will give, or more if the timestamp turns out to be an outlier."""
        if timestamp is not None and (origin := self._origin):
            seconds = origin[1] + (timestamp - origin[0]) * self._tick_seconds
            if seconds > self.seconds:
                return seconds
        return self.seconds + (self.frame_seconds + self.lost_seconds)

    def forget_timestamps(self) -> None:
        """The next frame follows the last, whatever its timestamp."""
        self._last = self._origin = None

    def state(self) -> ClockState:
        return ClockState(self.seconds, self._last, self._origin, self.lost_seconds)

    def restore(self, state: ClockState) -> None:
        self.seconds, self._last, self._origin = state.seconds, state.timestamp, state.origin
        self.lost_seconds = state.lost_seconds


class LiveTimeline:
    """Frame times that go on rising from one connection, or one loop of a file, to the next.

    Within each, time follows the timestamps; between two, the time that really passed.

    Attributes:
        loops: How many times a file has begun again.
    """

    def __init__(self) -> None:
        self.loops = 0
        self._last: tuple[float, float] | None = None

    def start(self, clock: Clock, due: float, start_seconds: float | None) -> None:
        """A new stream, whose first keyframe is due then. A file states its `start_seconds`."""
        self._offset = 0.0
        self.loops += bool(start_seconds)
        if self._last:
            seconds, last_due = self._last
            start = seconds + due - last_due if start_seconds is None else start_seconds
            self._offset = max(start, seconds + clock.frame_seconds)
        self._clock = clock
        self._number: int | None = None

    def advance(self, timestamp: int | None, number: int, due: float) -> float:
        """The time of that frame. Those between it and the one before were dropped."""
        if timestamp is None and self._number is not None:
            self._clock.seconds += (number - self._number - 1) * self._clock.frame_seconds
        self._number = number
        seconds = self._offset + self._clock.advance(timestamp)
        self._last = seconds, due
        return seconds
