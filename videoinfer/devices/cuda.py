"""An NVIDIA GPU through CuPy, in the primary context that FFmpeg and the engines share."""

from __future__ import annotations

import functools
import gc
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import runtime

from ..errors import DeviceError
from ..pictures import DevicePicture, Picture
from .base import Arena, CopyCounter, Shape, Tensor
from .gate import Gate
from .gpu import Argument, GpuDevice, GpuStream, Kernel, kernel_source

# Pipelines on one GPU share its context, and so its gate.
_GATES: defaultdict[int, Gate] = defaultdict(Gate)
_thread = threading.local()


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    return cupy.RawKernel(kernel_source(kernel.file, half=kernel.half), kernel.function)


def _tensor(array: Any) -> Tensor:
    return Tensor(array, array.data.ptr, array.shape, array.dtype)


def _allocate(size: int) -> Any:
    """Outside CuPy's pool, so that the memory returns to the driver when its pipeline closes."""
    try:
        memory = cupy.cuda.Memory(size)
    except runtime.CUDARuntimeError as error:
        if "MemoryAllocation" in str(error):
            raise MemoryError(f"the GPU has no room for {size / 1e6:,.0f} MB more") from error
        raise
    runtime.memset(memory.ptr, 0, size)
    cupy.cuda.Stream.null.synchronize()
    return cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(memory, 0))


class CudaStream(GpuStream):
    def __init__(self, device: CudaDevice) -> None:
        pinned = functools.partial(cupyx.empty_pinned, dtype=np.uint8)
        super().__init__(device, Arena(_allocate, _tensor), pinned)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self.handle = self._stream.ptr
        self._pictures_ready = cupy.cuda.Event(disable_timing=True)
        self._finished = cupy.cuda.Event(block=True, disable_timing=True)

    def clear(self, tensor: Tensor) -> None:
        runtime.memsetAsync(tensor.pointer, 0, tensor.nbytes, self.handle)

    def copy(self, source: int, target: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDeviceToDevice, self.handle)

    def launch(self, kernel: Kernel, grid: Shape, block: Shape, *arguments: Argument) -> None:
        values = tuple([item.array if isinstance(item, Tensor) else item for item in arguments])
        with self._stream:
            _compiled(kernel)(grid, block, values)

    def follow_pictures(self) -> None:
        # FFmpeg fills its frames on the legacy default stream.
        self._pictures_ready.record(cupy.cuda.Stream.null)
        self._stream.wait_event(self._pictures_ready)

    def _queue_copy(self, source: int, target: int, size: int, *, to_host: bool) -> None:
        kind = runtime.memcpyDeviceToHost if to_host else runtime.memcpyHostToDevice
        runtime.memcpyAsync(target, source, size, kind, self.handle)

    def wait(self) -> None:
        self._finished.record(self._stream)
        self._finished.synchronize()


class CudaDevice(GpuDevice):
    def __init__(self, index: int, copies: CopyCounter | None = None) -> None:
        super().__init__(copies)
        self.index = index
        self.name = f"cuda:{index}"
        try:
            if index >= (count := runtime.getDeviceCount()):
                raise DeviceError(f"{self.name} does not exist: this machine has {count} GPU(s)")
            properties = runtime.getDeviceProperties(index)
        except runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"{self.name} cannot be used ({error}). It needs an NVIDIA GPU with driver 580 "
                "or newer; the device cpu needs neither."
            ) from error
        self.description = properties["name"].decode()
        self.compute_capability = f"{properties['major']}.{properties['minor']}"
        self._gate = _GATES[index]

    @contextmanager
    def working(self) -> Iterator[None]:
        with self._gate.shared():
            if runtime.getDevice() != self.index or not hasattr(_thread, "has_context"):
                # Since CUDA 12 this also makes the primary context current, which FFmpeg needs.
                runtime.setDevice(self.index)
                runtime.free(0)
                _thread.has_context = True
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._gate.exclusive():
            # A collection could free GPU memory, which a recording thread must not do.
            collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()

    def stream(self) -> CudaStream:
        with self.working():
            return CudaStream(self)

    def _store(self, array: np.ndarray[Any, Any]) -> Tensor:
        with self.working(), cupy.cuda.Stream.null:
            stored = cupy.empty(array.shape, array.dtype)
            stored.set(array)
        return _tensor(stored)

    def _load(self, pointer: int, target: np.ndarray[Any, Any]) -> None:
        with self.working():
            runtime.memcpy(target.ctypes.data, pointer, target.nbytes, runtime.memcpyDeviceToHost)

    def planes(self, picture: Picture) -> tuple[Any, ...]:
        # FFmpeg fills frames on the legacy default stream, which is also CuPy's current one.
        assert isinstance(picture, DevicePicture)
        dtype, planes = picture.format.layout.dtype, []
        with self.working():
            for pointer, pitch, shape in zip(
                picture.pointers, picture.pitches, picture.format.plane_shapes(), strict=True
            ):
                memory = cupy.cuda.UnownedMemory(pointer, pitch * shape[0], picture, self.index)
                strides = pitch, shape[2] * dtype.itemsize, dtype.itemsize
                planes.append(
                    cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
                )
        return tuple(planes)

    def memory(self) -> tuple[int, int]:
        with self.working():
            free, total = runtime.memGetInfo()
        return free, total
