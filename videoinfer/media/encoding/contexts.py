"""Opens FFmpeg's encoders: NVENC where it will, and otherwise software."""

from __future__ import annotations

import errno
import os
import threading
from fractions import Fraction
from typing import cast

import av
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from ...errors import OutputError
from .tuning import SOFTWARE, Tuning

# BT.709 and limited range both have this number in each of FFmpeg's four lists.
_BT709_LIMITED = 1
# x265 and SVT-AV1 accept smaller frames than one block of 64 pixels, but then corrupt the heap.
_SIDES = {"libx264": (2, 16384), "libx265": (64, 16384), "libsvtav1": (64, 8704)}
# What FFmpeg makes of no driver library, of no encoding engine, and of a codec that it lacks.
_FOR_GOOD = (errno.EPERM, errno.ENOENT, errno.ENOSYS)
_PLAIN_SIZE = (640, 360)

_refusals: dict[tuple[int, str], str] = {}
_nvenc_lock = threading.Lock()


def open_context(
    size: tuple[int, int], tuning: Tuning, gpu: int | None
) -> tuple[VideoCodecContext, str | None]:
    """An open encoder, and why it is not NVENC if a GPU was given."""
    nvenc = None if gpu is None else _open_nvenc(size, tuning, gpu)
    if nvenc is None or isinstance(nvenc, str):
        return _open_software(size, tuning), nvenc
    return nvenc, None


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
