"""NVDEC through FFmpeg. Frames stay on the GPU.

Note [Sharing a decoder]: FFmpeg takes new parameter sets in mid-stream, and keeps its CUVID decoder
through a flush. In H.264 it makes a new one if the coded size or the pixel format changes, or if
the matrix or the pixel aspect differs from the codec context's, which we therefore set first. It
never adds surfaces, so each decoder is opened with enough for most streams. In HEVC any change to
the VPS or SPS makes a new one, so only files that agree in those gain by sharing.
"""

import ctypes
from collections.abc import Hashable
from typing import cast

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.codeccontext import VideoCodecContext

from ....errors import DeviceError
from ..formats import HDR_TRANSFERS, yuv_layout
from .pool import Decoder, DecoderPool, StreamFormat


def require_nvdec() -> None:
    if "cuda" not in hwdevices_available():
        raise DeviceError(
            "this PyAV's FFmpeg has no NVDEC. Install PyPI's: pip install --force-reinstall av"
        )
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        raise DeviceError(
            f"NVDEC needs the NVIDIA driver's video library ({error}). Install it, or in a "
            "container set NVIDIA_DRIVER_CAPABILITIES=compute,utility,video."
        ) from error


def _family(format: StreamFormat) -> Hashable:
    """What the formats that can share a decoder have in common. See Note [Sharing a decoder]."""
    sets = format.sets
    if not sets or sets.has_further:
        return None
    sequence = [own.coded_size or own.unit for own in sets.sequence.values()]
    # No flush makes FFmpeg forget a transfer function that an SEI message has stated.
    hdr = HDR_TRANSFERS.get(format.color_trc)
    surfaces = format.width, format.height, format.pixel_format, format.pictures
    # With the same ids, each of the last file's parameter sets is replaced.
    return sets.ids, sets.length_bytes, *sequence, surfaces, hdr


class NvdecPool(DecoderPool):
    """Lends NVDEC decoders on one GPU."""

    name, title = "nvdec", "NVDEC"
    codecs = frozenset(
        {"av1", "h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vc1", "vp8", "vp9"}
    )
    # FFmpeg looks for their chroma one row too early: it comes out shifted, under a row of junk.
    takes_odd_heights = False
    has_many_engines = True

    def __init__(self, gpu_index: int, *, capacity: int) -> None:
        super().__init__(capacity)
        self._gpu_index = gpu_index

    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        # FFmpeg silently turns to software where NVDEC refuses.
        return frame.sw_format is not None and yuv_layout(frame.sw_format.name) is not None

    def _suits(self, kept: StreamFormat, wanted: StreamFormat) -> bool:
        if (kept.width, kept.height) != (wanted.width, wanted.height):
            return False
        family = _family(kept)
        return kept == wanted or (family is not None and family == _family(wanted))

    def _prepare(self, decoder: Decoder, wanted: StreamFormat) -> None:
        if wanted.sets:
            decoder.decode(wanted.sets.packet())
            decoder.flush_buffers()
            wanted.tag(cast(VideoCodecContext, decoder))

    def _open(self, wanted: StreamFormat) -> Decoder:
        # FFmpeg cannot open the primary context itself once CuPy has: it wants other flags.
        acceleration = HWAccel(
            "cuda",
            device=str(self._gpu_index),
            is_hw_owned=True,
            options={"primary_ctx": "0", "current_ctx": "1"},
        )
        context = cast(VideoCodecContext, av.CodecContext.create(wanted.codec, "r", acceleration))
        wanted.configure(context)
        if wanted.sets and wanted.codec == "h264":
            context.options = {"extra_hw_frames": str(wanted.pictures - wanted.own_pictures)}
        return context
