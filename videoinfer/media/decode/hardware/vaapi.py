"""VAAPI through FFmpeg. PyAV hides its surfaces, so every frame comes to the host.

The download keeps all that FFmpeg knows of a frame: its time, flags, colour tags and side data.
"""

from typing import Any, cast

import av
from av.video.codeccontext import VideoCodecContext

from ....devices.base import CopyCounter, Device
from ...vaapi import render_nodes, vaapi_device, working_node
from ..formats import yuv_layout
from .pool import Decoder, DecoderPool, HardwareFailure, StreamFormat


class _CountingDecoder:
    """A decoder whose downloads are counted. They happen inside PyAV, for unused frames too."""

    def __init__(self, context: VideoCodecContext, copies: CopyCounter) -> None:
        self._context, self._copies = context, copies

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def decode(self, packet: Any) -> list[av.VideoFrame]:
        frames = self._context.decode(packet)
        for frame in frames:
            bits = frame.width * frame.height * frame.format.padded_bits_per_pixel
            self._copies.add("pixels", "to_host", bits // 8)
        return frames


class VaapiPool(DecoderPool):
    """Lends VAAPI decoders on one render node. Raises `DeviceError` where there is no VAAPI."""

    name, title = "vaapi", "VAAPI"
    codecs = frozenset({"av1", "h264", "hevc", "mpeg2video", "vc1", "vp8", "vp9"})

    def __init__(self, device: Device, node: str | None, *, capacity: int) -> None:
        super().__init__(capacity)
        self.node = working_node([node] if node else render_nodes(device))
        self._copies = device.copies

    def decoded(self, decoder: Decoder, frame: av.VideoFrame) -> bool:
        # Only the context still shows where a downloaded frame came from.
        on_hardware = cast(VideoCodecContext, decoder).pix_fmt == "vaapi"
        return on_hardware and yuv_layout(frame.format.name) is not None

    def refusal(self, what: object, cause: object = None) -> HardwareFailure:
        # FFmpeg calls a profile that the driver lacks invalid data.
        return HardwareFailure(f"{super().refusal(what, cause)}; vainfo lists what it decodes")

    def _open(self, wanted: StreamFormat) -> Decoder:
        device = vaapi_device(self.node)
        context = cast(VideoCodecContext, av.CodecContext.create(wanted.codec, "r", device))
        # PyAV ignores the request for a codec that FFmpeg was built to decode only in software.
        if not context.is_hwaccel:
            raise self.refusal(wanted)
        wanted.configure(context)
        return _CountingDecoder(context, self._copies)
