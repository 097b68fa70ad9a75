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
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps")


class EncodeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The codec, quality and keyframe interval of one video.

    Attributes:
        bitrate: In bit/s. None gives constant quality.
        b_frames: The maximum in a row. None leaves it to the writer: live video gets none.
    """

    codec: Codec = "h264"
    # SVT-AV1 takes no more than 100 Mbit/s.
    bitrate: Annotated[int, Meta(ge=10_000, le=100_000_000)] | None = None
    keyframe_seconds: Annotated[float, Meta(gt=0, le=600)] = 2.0
    b_frames: Annotated[int, Meta(ge=0, le=16)] | None = None
    preset: Preset = "veryfast"


def check_url(url: str) -> str:
    """The URL as FFmpeg needs it. Raises SettingsError unless video can be published there."""
    try:
        checked = urls.check_url(url, _SCHEMES)
    except SourceError as error:
        raise SettingsError(str(error)) from None
    if "udp" in urls.split_flags(checked)[1]:
        raise SettingsError("video is published over TCP only, so leave #udp out of the URL")
    return checked
