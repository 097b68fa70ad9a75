"""NVENC, and why a GPU refuses it."""

from __future__ import annotations

import errno
import threading

import av
from av.codec.hwaccel import HWAccel
from av.video.codeccontext import VideoCodecContext

from ..tuning import Tuning
from .common import open_codec

# What FFmpeg makes of no driver library, of no encoding engine, and of a codec that it lacks.
_FOR_GOOD = (errno.EPERM, errno.ENOENT, errno.ENOSYS)
_PLAIN_SIZE = (640, 360)

_refusals: dict[tuple[int, str], str] = {}
_nvenc_lock = threading.Lock()


def open_nvenc(size: tuple[int, int], tuning: Tuning, gpu: int) -> VideoCodecContext | str:
    """The encoder, or why there is none."""
    name = f"{tuning.options.codec}_nvenc"
    # One at a time, so that the files that start together do not each find out.
    with _nvenc_lock:
        if known := _refusals.get((gpu, name)):
            return known
        try:
            return open_codec(name, size, tuning.rate, tuning.nvenc(gpu))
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
        open_codec(name, _PLAIN_SIZE, 25, {"bf": "0"}, device)
    except av.FFmpegError as error:
        if error.errno not in _FOR_GOOD:
            return f"{name} has no session or memory free on GPU {gpu} ({error.strerror})"
        _refusals[gpu, name] = f"GPU {gpu} or its driver has no {name}"
        return _refusals[gpu, name]
    return f"{name} does not take frames of {size[0]}x{size[1]} with these options"
