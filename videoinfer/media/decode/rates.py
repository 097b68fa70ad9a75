"""A stream's frame rate, also where its container has no timestamps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import av
from av.video.codeccontext import VideoCodecContext

from ...config import MAX_RATE

_NO_TIMESTAMPS = cast(int, av.format.Flags.no_timestamps.value)
_DEFAULT_RATE = 25


def stated_rate(context: VideoCodecContext) -> float | None:
    """In the stream's own headers. Encoders of uneven video put their time base there instead."""
    rate = float(context.framerate or 0)
    return rate if 0 < rate < MAX_RATE else None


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
    def of(cls, stream: av.VideoStream, given: float | None) -> Rate:
        """`given` serves a stream that states none."""
        container, tick_seconds = stream.container.format, float(stream.time_base or 0)
        guessed = float(stream.guessed_rate or _DEFAULT_RATE)
        is_images = container.name.endswith("_pipe") or container.name == "mpjpeg"
        # Each picture of MPEG-4 Part 2 has its time.
        is_untimed = container.flags & _NO_TIMESTAMPS and container.name != "m4v"
        if not (is_images or is_untimed):
            return cls(tick_seconds, 1 / guessed)
        # FFmpeg's guess may be the rate of fields.
        if stated := stated_rate(stream.codec_context):
            return cls(tick_seconds, 1 / stated, is_raw=True)
        rate = given or _DEFAULT_RATE
        notice = f"it states no frame rate, so its times assume {rate} frames/s: give --rate"
        return cls(tick_seconds * guessed / rate, 1 / rate, True, None if given else notice)
