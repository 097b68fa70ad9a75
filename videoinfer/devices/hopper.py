"""What kernels for compute capability 9.0 alone need, and CuPy has no call for."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, nvrtc

from ..errors import DeviceError
from ..util import memo
from .gpu import Kernel, TensorMap, kernel_source

_MAP_BYTES, _MAP_ALIGNMENT, _LINE_VALUES = 128, 64, 64
# The driver's numbers for fp16; and for no interleaving, a swizzle of 128 bytes, fetches of 128
# bytes into the L2 cache, and zeros outside the tensor.
_FLOAT16, _OPTIONS = 6, (0, 3, 2, 0)


@functools.cache
def compiled(kernel: Kernel, gpu: int) -> Any:
    """To be called as a RawKernel is, on this GPU, which must be the current one."""
    function = _module(kernel.file, kernel.half, gpu).get_function(kernel.function)
    limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.funcSetAttribute(function.ptr, limit, kernel.hopper_bytes)
    return functools.partial(function, shared_mem=kernel.hopper_bytes)


@functools.cache
def _module(file: str, half: bool, gpu: int) -> Any:
    source, module = kernel_source(file, half=half), cupy.cuda.Module()
    module.load(memo.memoized(("sm_90a", nvrtc.getVersion(), source), lambda: binary_of(source)))
    return module


def binary_of(source: str) -> bytes:
    """CuPy compiles for sm_90, which lacks the instructions that later GPUs have dropped."""
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--gpu-architecture=sm_90a", "--std=c++17"])
        # CuPy takes its last byte for the end of a string.
        return bytes(nvrtc.getCUBIN(program)) + b"\0"
    except nvrtc.NVRTCError as error:
        raise DeviceError(f"a kernel does not compile: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def encoded(tensor_map: TensorMap) -> bytes:
    memory, rank = np.zeros(_MAP_BYTES + _MAP_ALIGNMENT, np.uint8), len(tensor_map.sizes)
    target = memory[-memory.ctypes.data % _MAP_ALIGNMENT :][:_MAP_BYTES]
    tensor = (
        target.ctypes,
        _FLOAT16,
        rank,
        ctypes.c_void_p(tensor_map.address),
        *(_array(ctypes.c_uint64, each) for each in (tensor_map.sizes, tensor_map.pitches)),
    )
    box = _LINE_VALUES, tensor_map.lines
    if tensor_map.windows:
        first, last, stride = tensor_map.windows
        corners = _array(ctypes.c_int, first), _array(ctypes.c_int, last)
        steps = _array(ctypes.c_uint32, (1, *stride, 1))
        status = _driver().cuTensorMapEncodeIm2col(*tensor, *corners, *box, steps, *_OPTIONS)
    else:
        shape, steps = _array(ctypes.c_uint32, box), _array(ctypes.c_uint32, [1] * rank)
        status = _driver().cuTensorMapEncodeTiled(*tensor, shape, steps, *_OPTIONS)
    if status:
        raise DeviceError(f"the driver refuses {tensor_map} (error {status})")
    return target.tobytes()


def _array(kind: Any, values: Sequence[int]) -> Any:
    return (kind * len(values))(*values)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
