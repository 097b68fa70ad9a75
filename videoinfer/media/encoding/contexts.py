"""Opens FFmpeg's encoders: NVENC or VAAPI where they will, and otherwise software."""

from __future__ import annotations

import errno
import functools
import os
import threading
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, cast

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from ...devices.base import Device
from ...devices.gpu import GpuDevice
from ...errors import DeviceError, OutputError
from ..vaapi import render_nodes, vaapi_device, working_node
from .options import Codec, EncodeOptions
from .tuning import SOFTWARE, Tuning

Family = Literal["software", "nvenc", "vaapi"]

# BT.709 and limited range both have this number in each of FFmpeg's four lists.
_BT709_LIMITED = 1
# x265 and SVT-AV1 accept smaller frames than one block of 64 pixels, but then corrupt the heap.
_SIDES = {"libx264": (2, 16384), "libx265": (64, 16384), "libsvtav1": (64, 8704)}
# What FFmpeg makes of no driver library, of no encoding engine, and of a codec that it lacks.
_FOR_GOOD = (errno.EPERM, errno.ENOENT, errno.ENOSYS)
_PLAIN_SIZE = (640, 360)
_TRIAL_FRAMES = 3

_refusals: dict[tuple[int, str], str] = {}
_nvenc_lock = threading.Lock()


def open_context(
    size: tuple[int, int], tuning: Tuning, gpu: int | None, vaapi_nodes: Sequence[str] | None
) -> tuple[VideoCodecContext, Family, str | None]:
    """An open encoder, and if hardware was offered and it is software, why. See `Setup`."""
    reasons = []
    if gpu is not None:
        if not isinstance(opened := _open_nvenc(size, tuning, gpu), str):
            return opened, "nvenc", None
        reasons.append(opened)
    if vaapi_nodes is not None:
        if not isinstance(opened := _open_vaapi(size, tuning, vaapi_nodes), str):
            return opened, "vaapi", None
        reasons.append(opened)
    return _open_software(size, tuning), "software", "; ".join(reasons) or None


def nvenc_gpu(device: Device) -> int | None:
    return device.index if isinstance(device, GpuDevice) and device.platform == "cuda" else None


def try_encoder(family: Family, codec: Codec, device: Device) -> str | None:
    """Encode a few frames and decode them again. None if that works, and otherwise why not."""
    # Some GPUs code AV1 only in whole blocks.
    size, tuning = (640, 384), Tuning(EncodeOptions(codec=codec), 25, 1, live=False)
    with device.working():
        opened: VideoCodecContext | str
        if family == "software":
            try:
                opened = _open_software(size, tuning)
            except OutputError as error:
                return str(error)
        elif family == "vaapi":
            opened = _open_vaapi(size, tuning, render_nodes(device))
        elif (gpu := nvenc_gpu(device)) is None:
            return f"NVENC needs a cuda device, and this one is {device.name}. Use --device cuda."
        elif isinstance(opened := _open_nvenc(size, tuning, gpu), str):
            return f"{opened}. It needs a GPU with NVENC, and the driver's libnvidia-encode."
        try:
            return opened if isinstance(opened, str) else _round_trip(opened, codec)
        except av.FFmpegError as error:
            return f"{family} opens for {codec}, but then fails ({error.strerror})"
        finally:
            del opened  # While the GPU's context is current.


def _round_trip(context: VideoCodecContext, codec: Codec) -> str | None:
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


def _open(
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
    context.open()
    return context


def _open_software(size: tuple[int, int], tuning: Tuning) -> VideoCodecContext:
    name = SOFTWARE[tuning.options.codec]
    refusal = f"{name} cannot encode frames of {size[0]}x{size[1]}"
    least, most = _SIDES[name]
    if min(size) < least or max(size) > most:
        raise OutputError(f"{refusal}: each side must be from {least} to {most} pixels")
    # SVT-AV1 prints to stderr by itself, and this is its only switch.
    os.environ.setdefault("SVT_LOG", "0")
    try:
        return _open(name, size, tuning.rate, tuning.software())
    except av.codec.codec.UnknownCodecError:
        raise OutputError(f"this build of PyAV has no {name}; choose another codec") from None
    except av.FFmpegError as error:
        raise OutputError(f"{refusal} with these options ({error.strerror})") from error


def _open_vaapi(
    size: tuple[int, int], tuning: Tuning, nodes: Sequence[str]
) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{tuning.options.codec}_vaapi"
    try:
        node = working_node(nodes)
        # PyAV makes the encoder's pool of surfaces as it opens it.
        return _vaapi_fault(size, tuning.options.codec, node) or _open(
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
    return _round_trip(_open(f"{codec}_vaapi", size, 25, settings, vaapi_device(node)), codec)


def _open_nvenc(size: tuple[int, int], tuning: Tuning, gpu: int) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{tuning.options.codec}_nvenc"
    # One at a time, so that the files that start together do not each find out.
    with _nvenc_lock:
        if known := _refusals.get((gpu, name)):
            return known
        try:
            return _open(name, size, tuning.rate, tuning.nvenc(gpu))
        except av.codec.codec.UnknownCodecError:
            return f"this build of PyAV has no {name}"
        except av.FFmpegError:
            return _diagnose(name, size, gpu)


def _diagnose(name: str, size: tuple[int, int], gpu: int) -> str:
    """Tries the plainest encoder.

    Left to pick its device, FFmpeg gives one error for every refusal. Handed one, it passes on
    the driver's, which tells a GPU without NVENC from one whose sessions are all taken.
    """
    try:
        device = HWAccel("cuda", device=str(gpu), options={"primary_ctx": "0"})
        _open(name, _PLAIN_SIZE, 25, {"bf": "0"}, device)
    except av.FFmpegError as error:
        if error.errno not in _FOR_GOOD:
            return f"{name} has no session or memory free on GPU {gpu} ({error.strerror})"
        _refusals[gpu, name] = f"GPU {gpu} or its driver has no {name}"
        return _refusals[gpu, name]
    return f"{name} does not take frames of {size[0]}x{size[1]} with these options"
