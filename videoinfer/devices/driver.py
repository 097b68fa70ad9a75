"""The few CUDA driver calls that queue a batch's small operations, made without giving up the GIL.

Each takes microseconds. CuPy releases the GIL around them, and getting it back from the decoders
a dozen times for each batch takes longer than the batch does on the GPU.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from ctypes import c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any

from ..errors import DeviceError

_PARAMETERS: dict[str, list[Any]] = {
    "cuEventRecord": [c_void_p, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuMemcpyAsync": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_void_p, c_ubyte, c_size_t, c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
}


@functools.cache
def _function(name: str) -> Callable[..., int]:
    function = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")[name]
    function.argtypes = _PARAMETERS[name]
    return function


def call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        raise DeviceError(f"{name} failed with CUDA error {status}")
