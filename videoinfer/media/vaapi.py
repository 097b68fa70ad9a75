"""A VAAPI render node for FFmpeg, for decoding and encoding alike."""

import os
from collections.abc import Sequence
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel, hwdevices_available

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..errors import DeviceError

_FOLDER = Path("/dev/dri")
_SYSFS = Path("/sys/class/drm")


def vaapi_device(node: str) -> HWAccel:
    """A codec's device on that node. PyAV copies each frame between it and the host."""
    # A downloaded frame looks like any other, so FFmpeg must fail rather than turn to software.
    return HWAccel("vaapi", device=node, allow_software_fallback=False)


def render_nodes(device: Device | None = None) -> list[str]:
    """The machine's render nodes, with an AMD device's own first."""
    own = device.pci_address if isinstance(device, GpuDevice) and device.platform == "hip" else None

    def is_foreign(node: Path) -> bool:
        return (_SYSFS / node.name / "device").resolve().name != own

    return [str(node) for node in sorted(sorted(_FOLDER.glob("renderD*")), key=is_foreign)]


def working_node(nodes: Sequence[str]) -> str:
    """The first node on which VAAPI starts. By itself, FFmpeg tries only the first that opens.

    Raises:
        DeviceError: With the fix. FFmpeg's own errors do not tell the causes apart.
    """
    if "vaapi" not in hwdevices_available():
        raise DeviceError(
            "this PyAV's FFmpeg has no VAAPI, which PyPI's wheel leaves out. "
            "Install conda-forge's av: conda install -c conda-forge av"
        )
    errors = {}
    for node in nodes:
        try:
            av.CodecContext.create("h264", "r", vaapi_device(node))
        except av.FFmpegError as error:
            errors[node] = error.strerror
        else:
            return node
    raise DeviceError(_explain(errors))


def _explain(errors: dict[str, str | None]) -> str:
    if not (present := render_nodes()):
        return (
            f"VAAPI needs a render node, and {_FOLDER} has none. Load the GPU's driver, "
            "or start a container with --device /dev/dri."
        )
    for node in errors:
        if node not in present and os.path.realpath(node) not in present:
            return f"{node} is not a render node for VAAPI. Choose from {', '.join(present)}."
    causes = []
    if denied := [node for node in errors if not os.access(node, os.R_OK | os.W_OK)]:
        causes.append(f"VAAPI may not open {', '.join(denied)}. Add this user to the group render.")
    if failed := [f"{node} ({error})" for node, error in errors.items() if node not in denied]:
        causes.append(
            f"VAAPI does not start on {', '.join(failed)}. Install its driver, mesa-va-drivers "
            "for AMD or intel-media-va-driver for Intel, and check it with vainfo. "
            "conda-forge's libva may need LIBVA_DRIVERS_PATH to name the driver's folder."
        )
    return " ".join(causes)
