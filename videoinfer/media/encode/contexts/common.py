"""What every family of encoders shares: how one is set up, and how it is checked."""

from __future__ import annotations

from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from ..options import Codec
from .svt import svt_restrained

# BT.709 and limited range both have this number in each of FFmpeg's four lists.
_BT709_LIMITED = 1
_TRIAL_FRAMES = 3


def open_codec(
    name: str,
    size: tuple[int, int],
    rate: float,
    settings: dict[str, str],
    device: HWAccel | None = None,
) -> VideoCodecContext:
    context = cast(VideoCodecContext, av.CodecContext.create(name, "w", device))
    context.width, context.height = size
    context.pix_fmt = "yuv420p" if name in ("libx265", "libsvtav1") else "nv12"
    context.framerate = frames_per_second = Fraction(rate).limit_denominator(1001)
    context.time_base = 1 / frames_per_second
    context.colorspace = context.color_primaries = context.color_trc = _BT709_LIMITED
    context.color_range = _BT709_LIMITED
    context.options = dict(settings)
    with svt_restrained():
        context.open()
    return context


def round_trip(context: VideoCodecContext, codec: Codec) -> str | None:
    """Uses the encoder up. Says what is wrong with its output."""
    width, height = context.width, context.height
    packets = []
    for number in range(_TRIAL_FRAMES):
        grey = np.full((height * 3 // 2, width), 128, np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(grey, "nv12")
        frame.pts = number
        packets += context.encode(frame)
    packets += context.encode(None)
    name = "libdav1d" if codec == "av1" else codec
    decoder = cast(VideoCodecContext, av.CodecContext.create(name, "r"))
    decoder.thread_count = 1
    sizes = [(f.width, f.height) for packet in [*packets, None] for f in decoder.decode(packet)]
    if len(sizes) != _TRIAL_FRAMES:
        return f"{context.name} makes {len(sizes)} frames of {_TRIAL_FRAMES}"
    if sizes[0] != (width, height):
        return f"{context.name} makes {sizes[0][0]}x{sizes[0][1]} of {width}x{height}"
    return None
