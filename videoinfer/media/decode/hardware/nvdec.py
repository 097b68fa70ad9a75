"""NVDEC through FFmpeg. Frames stay on the GPU."""

import ctypes
from typing import cast

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.codeccontext import VideoCodecContext

from ....errors import DeviceError
from ..formats import yuv_layout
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
        return context
