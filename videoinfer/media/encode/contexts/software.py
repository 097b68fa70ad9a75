"""x264, x265 and SVT-AV1."""

from __future__ import annotations

import av
from av.video.codeccontext import VideoCodecContext

from ....errors import OutputError
from ..tuning import SOFTWARE, Tuning
from .common import open_codec

# x265 and SVT-AV1 accept smaller frames than one block of 64 pixels, but then corrupt the heap.
_SIDES = {"libx264": (2, 16384), "libx265": (64, 16384), "libsvtav1": (64, 8704)}


def open_software(size: tuple[int, int], tuning: Tuning) -> VideoCodecContext:
    name = SOFTWARE[tuning.options.codec]
    refusal = f"{name} cannot encode frames of {size[0]}x{size[1]}"
    least, most = _SIDES[name]
    if min(size) < least or max(size) > most:
        raise OutputError(f"{refusal}: each side must be from {least} to {most} pixels")
    try:
        return open_codec(name, size, tuning.rate, tuning.software())
    except av.codec.codec.UnknownCodecError:
        raise OutputError(f"this build of PyAV has no {name}; choose another codec") from None
    except av.FFmpegError as error:
        raise OutputError(f"{refusal} with these options ({error.strerror})") from error
