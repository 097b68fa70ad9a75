"""Starts NVIDIA's driver before CuPy is imported, so that the one does not wait for the other."""

import ctypes
import re
from contextlib import suppress


def start_cuda(device: str, *, with_context: bool) -> None:
    """For a thread of its own: it takes up to a second, without the GIL.

    The context lasts as long as the process. Whatever fails here is told by `open_device`.
    """
    if not (match := re.fullmatch(r"auto|cuda(?::([0-9]{1,4}))?", device)):
        return
    with suppress(OSError, AttributeError):
        driver, gpu, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(gpu), int(match[1] or 0)):
            return
        if with_context:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
