"""A VAAPI render node for FFmpeg, for decoding and encoding alike."""

from __future__ import annotations

import os
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel, hwdevices_available

_FOLDER = Path("/dev/dri")


def vaapi_device(node: str | None) -> HWAccel:
    """That node, or the first that works. PyAV copies each frame down or up."""
    # A downloaded frame looks like any other, so FFmpeg must fail rather than turn to software.
    return HWAccel("vaapi", device=node or None, allow_software_fallback=False)


def why_no_vaapi(node: str | None) -> str | None:
    """With the fix. FFmpeg's own errors do not tell the causes apart."""
    if "vaapi" not in hwdevices_available():
        return (
            "this PyAV's FFmpeg has no VAAPI, which PyPI's wheel leaves out. "
            "Install conda-forge's av: conda install -c conda-forge av"
        )
    try:
        av.CodecContext.create("h264", "r", vaapi_device(node))
    except av.FFmpegError as error:
        return _explain(node, error)
    return None


def _explain(node: str | None, error: av.FFmpegError) -> str:
    present = sorted(map(str, _FOLDER.glob("renderD*")))
    if not present:
        return (
            f"VAAPI needs a render node, and {_FOLDER} has none. Load the GPU's driver, "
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
