"""VAAPI's encoders, each tried on a few frames before it is trusted."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import av
from av.video.codeccontext import VideoCodecContext

from ....errors import DeviceError
from ...vaapi import vaapi_device, working_node
from ..options import Codec, EncodeOptions
from ..tuning import Tuning
from .common import open_codec, round_trip


def open_vaapi(
    size: tuple[int, int], tuning: Tuning, nodes: Sequence[str]
) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{tuning.options.codec}_vaapi"
    try:
        node = working_node(nodes)
        # PyAV makes the encoder's pool of surfaces as it opens it.
        return _vaapi_fault(size, tuning.options.codec, node) or open_codec(
            name, size, tuning.rate, tuning.vaapi(), vaapi_device(node)
        )
    except DeviceError as error:
        return str(error)
    except av.codec.codec.UnknownCodecError:
        return f"this build of PyAV has no {name}"
    except av.FFmpegError as error:
        return (
            f"{name} does not take frames of {size[0]}x{size[1]} with these options "
            f"({error.strerror}); vainfo lists what the driver encodes"
        )


@functools.lru_cache(maxsize=64)
def _vaapi_fault(size: tuple[int, int], codec: Codec, node: str) -> str | None:
    """Some drivers fail only at the first frame, and some silently pad the picture."""
    settings = Tuning(EncodeOptions(codec=codec), 25, 1, live=False).vaapi()
    return round_trip(open_codec(f"{codec}_vaapi", size, 25, settings, vaapi_device(node)), codec)
