"""Where pixels and tensors live, and where work is queued. The only user of CuPy."""

import logging
import re

from ..errors import DeviceError, SettingsError
from . import driver, platforms
from .base import CopyCounter, CpuDevice, Device

log = logging.getLogger(__name__)

DEVICE_PATTERN = r"cpu|(cuda|hip)(?::([0-9]{1,4}))?"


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
        if platforms.platforms_present():
            log.warning("Running on the CPU, since %s", error)
        return CpuDevice(copies)


def full_name(name: str) -> str:
    """With the GPU's index: "cuda" is "cuda:0"."""
    return f"{name}:0" if name in platforms.PLATFORMS else name


def _open_gpu(platform: str | None, index: int, copies: CopyCounter | None) -> Device:
    try:
        module = platforms.load_cupy(platform)
    except DeviceError:
        # Nobody should install CuPy only to learn that.
        if platform == "cuda" or (not platform and platforms.platforms_present() == ["cuda"]):
            driver.refuse_old_gpu(index)
        raise
    if module.PLATFORM == "cuda":
        driver.refuse_old_gpu(index)
    device: Device = module.CupyGpu(index, copies)
    return device
