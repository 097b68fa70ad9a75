"""Where pixels and tensors live, and where work is queued. The only user of CuPy."""

from __future__ import annotations

import logging
import os
import re
import shutil

from ..errors import DeviceError, SettingsError
from .base import CopyCounter, Device
from .cpu import CpuDevice

log = logging.getLogger(__name__)

DEVICE_PATTERN = r"cpu|(cuda|hip)(?::([0-9]{1,4}))?"
_EXTRAS = {"cuda": "nvidia", "hip": "amd"}


def open_device(name: str, copies: CopyCounter | None = None) -> Device:
    """Open "cpu", "cuda[:N]", "hip[:N]", or "auto": the first GPU if it works, else the CPU."""
    match = re.fullmatch(f"auto|{DEVICE_PATTERN}", str(name))
    if not match:
        raise SettingsError(f"device {name!r} is not one of auto, cpu, cuda, cuda:N, hip, hip:N")
    require_zero_copy = copies is not None and copies.require_zero_copy
    if name == "cpu":
        if require_zero_copy:
            raise SettingsError("zero copy means that pixels stay on a GPU, but the device is cpu")
        return CpuDevice(copies)
    try:
        return _open_gpu(match[1], int(match[2] or 0), copies)
    except DeviceError as error:
        if name != "auto" or require_zero_copy:
            raise
        if platforms_present():
            log.warning("Running on the CPU, since %s", error)
        return CpuDevice(copies)


def full_name(name: str) -> str:
    return f"{name}:0" if name in _EXTRAS else name


def platforms_present() -> list[str]:
    """Those whose driver this machine has, whatever Python has installed."""
    drivers = {"cuda": shutil.which("nvidia-smi"), "hip": os.path.lexists("/dev/kfd")}
    return [platform for platform, found in drivers.items() if found]


def _open_gpu(platform: str | None, index: int, copies: CopyCounter | None) -> Device:
    """Without a platform, the one that CuPy is built for."""
    wanted = [platform] if platform else platforms_present()
    likely = wanted[0] if wanted else "cuda"
    install = f"Install videoinfer with its [{_EXTRAS[likely]}] extra."
    try:
        from . import cupy_gpu
    except ImportError as error:
        # CuPy wraps the name of a missing library in twenty lines of advice.
        cause = str(error.__cause__ or error)
        raise DeviceError(f"{likely}:{index} needs CuPy ({cause}). {install}") from error
    if wanted and cupy_gpu.PLATFORM not in wanted:
        raise DeviceError(
            f"{likely}:{index} needs CuPy built for {likely}, and this one is for "
            f"{cupy_gpu.PLATFORM}. Uninstall it. {install}"
        )
    return cupy_gpu.CupyGpu(index, copies)
