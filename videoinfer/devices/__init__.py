"""Where pixels and tensors live, and where work is queued. The only user of CuPy."""

from __future__ import annotations

import logging
import re
import shutil

from ..errors import DeviceError, SettingsError
from .base import CopyCounter, Device
from .cpu import CpuDevice

log = logging.getLogger(__name__)


def open_device(name: str, copies: CopyCounter | None = None) -> Device:
    """Open "cpu", "cuda", "cuda:N", or "auto": the first GPU if it works, otherwise the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(name))
    if not match:
        raise SettingsError(f"device {name!r} is not one of auto, cpu, cuda, cuda:N")
    require_zero_copy = copies is not None and copies.require_zero_copy
    if name == "cpu":
        if require_zero_copy:
            raise SettingsError("zero copy means that pixels stay on a GPU, but the device is cpu")
        return CpuDevice(copies)
    try:
        return _open_cuda(int(match[1] or 0), copies)
    except DeviceError as error:
        if name != "auto" or require_zero_copy:
            raise
        if shutil.which("nvidia-smi"):
            log.warning("Running on the CPU, since %s", error)
        return CpuDevice(copies)


def _open_cuda(index: int, copies: CopyCounter | None) -> Device:
    try:
        from .cuda import CudaDevice
    except ImportError as error:
        raise DeviceError(
            f"cuda:{index} needs CuPy ({error}). Install videoinfer with its [nvidia] extra."
        ) from error
    return CudaDevice(index, copies)
