"""Opens FFmpeg's encoders: NVENC or VAAPI where they will, and otherwise software."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import av
from av.video.codeccontext import VideoCodecContext

from ....devices.base import Device
from ....devices.gpu import GpuDevice
from ....errors import OutputError
from ...vaapi import render_nodes
from ..options import Codec, EncodeOptions
from ..tuning import Tuning
from .common import round_trip
from .nvenc import open_nvenc
from .software import open_software
from .vaapi import open_vaapi

Family = Literal["software", "nvenc", "vaapi"]


def open_context(
    size: tuple[int, int], tuning: Tuning, gpu: int | None, vaapi_nodes: Sequence[str] | None
) -> tuple[VideoCodecContext, Family, str | None]:
    """An open encoder, and if hardware was offered and it is software, why. See `Setup`."""
    reasons = []
    if gpu is not None:
        if not isinstance(opened := open_nvenc(size, tuning, gpu), str):
            return opened, "nvenc", None
        reasons.append(opened)
    if vaapi_nodes is not None:
        if not isinstance(opened := open_vaapi(size, tuning, vaapi_nodes), str):
            return opened, "vaapi", None
        reasons.append(opened)
    return open_software(size, tuning), "software", "; ".join(reasons) or None


def nvenc_gpu(device: Device) -> int | None:
    return device.index if isinstance(device, GpuDevice) and device.platform == "cuda" else None


def try_encoder(family: Family, codec: Codec, device: Device) -> str | None:
    """Encode a few frames and decode them again. None if that works, and otherwise why not."""
    # Some GPUs code AV1 only in whole blocks.
    size, tuning = (640, 384), Tuning(EncodeOptions(codec=codec), 25, 1, live=False)
    with device.activate():
        opened: VideoCodecContext | str
        if family == "software":
            try:
                opened = open_software(size, tuning)
            except OutputError as error:
                return str(error)
        elif family == "vaapi":
            opened = open_vaapi(size, tuning, render_nodes(device))
        elif (gpu := nvenc_gpu(device)) is None:
            return f"NVENC needs a cuda device, and this one is {device.name}. Use --device cuda."
        elif isinstance(opened := open_nvenc(size, tuning, gpu), str):
            return f"{opened}. It needs a GPU with NVENC, and the driver's libnvidia-encode."
        try:
            return opened if isinstance(opened, str) else round_trip(opened, codec)
        except av.FFmpegError as error:
            return f"{family} opens for {codec}, but then fails ({error.strerror})"
        finally:
            del opened  # While the GPU's context is current.
