"""NVIDIA's driver, without CuPy: starting it early, and asking whether a GPU is too old."""

import ctypes
import re
from contextlib import suppress

from ..errors import DeviceError

# CUDA 13 compiles for nothing older.
_MIN_CAPABILITY = 7, 5
# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_CAPABILITY_ATTRIBUTES = 75, 76


def _open(index: int) -> tuple[ctypes.CDLL, ctypes.c_int] | None:
    """The started driver, and its handle for that GPU."""
    with suppress(OSError, AttributeError):
        driver, gpu = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(gpu), index):
            return driver, gpu
    return None


def compute_capability(index: int) -> tuple[int, int] | None:
    """None if there is no such GPU. It answers with a driver that is too old for CuPy, too."""
    if not (opened := _open(index)):
        return None
    (driver, gpu), major, minor = opened, ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        if driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, gpu):
            return None
    return major.value, minor.value


def is_too_old(index: int) -> bool:
    return (compute_capability(index) or _MIN_CAPABILITY) < _MIN_CAPABILITY


def refuse_old_gpu(index: int) -> None:
    if (found := compute_capability(index)) and found < _MIN_CAPABILITY:
        has, needs = ("{}.{}".format(*each) for each in (found, _MIN_CAPABILITY))
        raise DeviceError(
            f"cuda:{index} is too old: it has compute capability {has}, and CUDA 13 needs {needs} "
            "(GTX 16, RTX 20, T4) or more. The device cpu works without it."
        )


def start_cuda(device: str, *, with_context: bool) -> None:
    """For a thread of its own: it takes up to a second, without the GIL.

    The context lasts as long as the process. Whatever fails here is told by `open_device`.
    """
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", device)):
        return
    index = int(match[1] or 0)
    if (opened := _open(index)) and with_context and not is_too_old(index):
        driver, gpu = opened
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), gpu)
