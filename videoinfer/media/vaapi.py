"""Opens FFmpeg's codecs on a VAAPI render node, for decoding and encoding alike."""

from __future__ import annotations

import os
from glob import glob
from typing import Literal, cast

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.codeccontext import VideoCodecContext

_NODES = "/dev/dri/renderD*"


def vaapi_context(codec: str, mode: Literal["r", "w"], node: str | None) -> VideoCodecContext:
    """On that node, or the first that works. PyAV copies each frame down or up."""
    # A downloaded frame looks like any other, so FFmpeg must fail rather than turn to software.
    acceleration = HWAccel("vaapi", device=node, allow_software_fallback=False)
    return cast(VideoCodecContext, av.CodecContext.create(codec, mode, acceleration))


def why_no_vaapi(node: str | None) -> str | None:
    """With the fix. FFmpeg's own errors do not tell the causes apart."""
    if "vaapi" not in hwdevices_available():
        return (
            "this PyAV's FFmpeg has no VAAPI, which PyPI's wheel leaves out. "
            "Install conda-forge's av: conda install -c conda-forge av"
        )
    try:
        vaapi_context("h264", "r", node)
    except av.FFmpegError as error:
        return _explain(node, error)
    return None


def _explain(node: str | None, error: av.FFmpegError) -> str:
    present = sorted(glob(_NODES))
    if not present and not (node and os.path.exists(node)):
        return (
            f"VAAPI needs a render node, and there is no {node or _NODES}. Load the GPU's driver, "
            "or start a container with --device /dev/dri."
        )
    if node and node not in present and os.path.realpath(node) not in present:
        return f"{node} is not a render node for VAAPI. Choose from {', '.join(present)}."
    tried = [node] if node else present
    if not any(os.access(path, os.R_OK | os.W_OK) for path in tried):
        return f"VAAPI may not open {', '.join(tried)}. Add this user to the group render."
    return (
        f"VAAPI does not start on {', '.join(tried)} ({error.strerror}). Install its driver, "
        "mesa-va-drivers for AMD or intel-media-va-driver for Intel, and check it with vainfo. "
        "conda-forge's libva may need LIBVA_DRIVERS_PATH to name the driver's folder."
    )
