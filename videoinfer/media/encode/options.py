"""What a user may choose about encoded video. Importing it does not load FFmpeg."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ...errors import SettingsError, SourceError
from ...util import urls

Codec = Literal["h264", "hevc", "av1"]
Preset = Literal[
    "ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow"
]
_SCHEMES = ("rtsp://", "rtsps://", "rtmp://", "rtmps://")


class EncodeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """
    Attributes:
        bitrate: In bit/s. None gives constant quality.
        b_frames: The most in a row. None leaves it to the writer, which uses none for live video.
    """

    codec: Codec = "h264"
    # SVT-AV1 takes no more than 100 Mbit/s.
    bitrate: Annotated[int, Meta(ge=10_000, le=100_000_000)] | None = None
    keyframe_seconds: Annotated[float, Meta(gt=0, le=600)] = 2.0
    b_frames: Annotated[int, Meta(ge=0, le=16)] | None = None
    preset: Preset = "veryfast"


def check_url(url: str) -> None:
    """Raises SettingsError unless video can be published there. It never quotes the URL."""
    if not url.strip().lower().startswith(_SCHEMES):
        raise SettingsError(f"a URL for video must start with one of {', '.join(_SCHEMES)}")
    try:
        _, flags = urls.split_flags(urls.check_url(url))
    except SourceError as error:
        raise SettingsError(str(error)) from None
    if "udp" in flags:
        raise SettingsError("video is published over TCP only, so leave #udp out of the URL")
