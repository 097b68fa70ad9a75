"""An NVIDIA or AMD GPU through CuPy, in the primary context that decoders and engines share.

CuPy's ROCm build has the same names for HIP's calls. That has never been run on an AMD GPU.

Note [The caller's context]: CuPy and PyTorch keep kernels and memory for each GPU, not for each
context, so our work is always in the primary one. A caller's thread may have another, as PyCUDA's
`autoinit` makes, or another GPU's. It gets that back whenever our work on it ends. One that
had none keeps ours, since going back to GPU 0 would start a context there.
"""

import ctypes
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.typing import DTypeLike

from ..errors import DeviceError
from ..frames import DevicePicture, Picture
from ..util.threads import is_own_thread
from . import hopper
from .base import Array, CopyCounter, Platform, Shape, Tensor
from .capture_lock import CaptureLock
from .gpu import (
    Argument,
    GpuDevice,
    GpuStream,
    HostKind,
    Kernel,
    Returned,
    TensorMap,
    kernel_source,
)
from .platforms import DRIVERS

PLATFORM: Platform = "hip" if runtime.is_hip else "cuda"
_NEEDS = {
    "cuda": f"an NVIDIA GPU with {DRIVERS['cuda']}",
    "hip": f"an AMD GPU with {DRIVERS['hip']}, and a user in the groups render and video",
}
# Both runtimes give it this number.
_OUT_OF_MEMORY = 2
# Pipelines on one GPU share its context, and so its capture lock.
_CAPTURE_LOCKS: dict[int, CaptureLock] = {}
_thread = threading.local()


@functools.cache
def _compiled(kernel: Kernel) -> Any:
    return cupy.RawKernel(kernel_source(kernel.file, half=kernel.half), kernel.function)


@contextmanager
def _allocation_errors(size: int, where: str) -> Iterator[None]:
    try:
        yield
    except runtime.CUDARuntimeError as error:
        if error.status == _OUT_OF_MEMORY:
            raise MemoryError(f"{where} has no room for {size / 1e6:,.0f} MB more") from error
        raise


class CupyStream(GpuStream):
    """A non-blocking CUDA or HIP stream."""

    def __init__(self, device: GpuDevice) -> None:
        super().__init__(device)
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
        call = (
            hopper.compiled(kernel, self.device.index) if kernel.hopper_bytes else _compiled(kernel)
        )
        with self._stream:
            call(grid, block, values)

    def follow_pictures(self) -> None:
        # Decoders fill their frames on the legacy default stream.
        self._pictures_ready.record(cupy.cuda.Stream.null)
        self._stream.wait_event(self._pictures_ready)

    def _queue_copy(self, source: int, target: int, size: int, *, to_host: bool) -> None:
        kind = runtime.memcpyDeviceToHost if to_host else runtime.memcpyHostToDevice
        runtime.memcpyAsync(target, source, size, kind, self.handle)

    def _capture_graph(self, queue: Callable[[], Returned]) -> tuple[Callable[[], None], Returned]:
        try:
            # In the relaxed mode, an allocation or a blocking copy would go unnoticed.
            self._stream.begin_capture(runtime.streamCaptureModeThreadLocal)
            try:
                returned = queue()
            finally:
                graph = self._stream.end_capture()
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise DeviceError(f"the capture of a CUDA graph failed ({error})") from error
        return functools.partial(graph.launch, self._stream), returned

    def wait(self) -> None:
        self._finished.record(self._stream)
        self._finished.synchronize()


class CupyGpu(GpuDevice):
    """A GPU through CuPy, for whichever platform CuPy was built for."""

    platform = PLATFORM

    def __init__(self, index: int, copies: CopyCounter | None = None) -> None:
        super().__init__(copies)
        self.index = index
        self.name = f"{PLATFORM}:{index}"
        try:
            self.gpu_count = count = runtime.getDeviceCount()
            if index >= count:
                raise DeviceError(f"{self.name} does not exist: this machine has {count} GPU(s)")
            properties = runtime.getDeviceProperties(index)
        except runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"{self.name} cannot be used ({error}). It needs {_NEEDS[PLATFORM]}; "
                "the device cpu needs neither."
            ) from error
        self.pci_address = runtime.deviceGetPCIBusId(index).lower()
        self.description = properties["name"].decode()
        self.processor_count = properties["multiProcessorCount"]
        if runtime.is_hip:
            self.architecture = properties["gcnArchName"].decode()
        else:
            self.architecture = f"{properties['major']}.{properties['minor']}"
        self._capture_lock = _CAPTURE_LOCKS.setdefault(index, CaptureLock())

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._capture_lock.shared():
            if getattr(_thread, "index", None) == self.index == runtime.getDevice():
                yield
            else:
                with self._entering():
                    yield

    @contextmanager
    def _entering(self) -> Iterator[None]:
        """See Note [The caller's context]. Our own threads keep theirs, which saves the calls."""
        before = getattr(_thread, "index", None)
        with ExitStack() as leaving:
            if before is not None or not is_own_thread():
                leaving.callback(setattr, _thread, "index", before)
                if runtime.is_hip:
                    leaving.callback(runtime.setDevice, runtime.getDevice())
                elif context := driver.ctxGetCurrent():
                    leaving.callback(driver.ctxSetCurrent, context)
            # Since CUDA 12 this also makes the primary context current, which FFmpeg needs.
            runtime.setDevice(self.index)
            if not hasattr(_thread, "index"):
                runtime.free(0)
            _thread.index = self.index
            yield

    def waiting(self) -> AbstractContextManager[object]:
        return self._capture_lock.outside()

    def finish_callers_work(self) -> None:
        with self._capture_lock.shared():
            if runtime.is_hip or driver.ctxGetCurrent():
                cupy.cuda.Stream.null.synchronize()
        with self.activate():
            cupy.cuda.Stream.null.synchronize()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self._capture_lock.exclusive():
            # A collection could free GPU memory, which a capturing thread must not do.
            collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collecting:
                    gc.enable()

    def stream(self) -> CupyStream:
        with self.activate():
            return CupyStream(self)

    def allocate(self, size: int) -> Any:
        # Outside CuPy's pool, so that the memory returns to the driver when its pipeline closes.
        with _allocation_errors(size, "the GPU"):
            memory = cupy.cuda.Memory(size)
        runtime.memset(memory.ptr, 0, size)
        cupy.cuda.Stream.null.synchronize()
        return cupy.ndarray(size, np.uint8, cupy.cuda.MemoryPointer(memory, 0))

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Tensor:
        with self.activate(), cupy.cuda.Stream.null as stream:
            array = cupy.zeros(shape, dtype)
            stream.synchronize()
        return self.tensor(array)

    def allocate_host(self, kind: HostKind, size: int) -> Array:
        with _allocation_errors(size, f"{kind} memory"):
            if kind == "pinned":
                return np.frombuffer(cupy.cuda.alloc_pinned_memory(size), np.uint8, size)
            if kind == "mapped":
                flags = runtime.hostAllocMapped | runtime.hostAllocPortable
                memory = cupy.cuda.PinnedMemory(size, flags)
            else:
                memory = cupy.cuda.ManagedMemory(size)
        content: Any = (ctypes.c_uint8 * size).from_address(memory.ptr)
        content.owner = memory
        return np.frombuffer(content, np.uint8)

    def tensor(self, array: Any) -> Tensor:
        return Tensor(array, array.data.ptr, array.shape, array.dtype)

    def shared_tensor(self, host: Array) -> Tensor:
        # With unified addressing, which every 64-bit system has, both sides use one address.
        pointer = host.ctypes.data
        memory = cupy.cuda.UnownedMemory(pointer, host.nbytes, host, self.index)
        array = cupy.ndarray(host.shape, host.dtype, cupy.cuda.MemoryPointer(memory, 0))
        return Tensor(array, pointer, host.shape, host.dtype, host)

    def _store(self, array: Array) -> Tensor:
        with self.activate(), cupy.cuda.Stream.null:
            stored = cupy.empty(array.shape, array.dtype)
            # CuPy's own `set` would return while pinned memory is still being read.
            kind = runtime.memcpyHostToDevice
            runtime.memcpy(stored.data.ptr, array.ctypes.data, array.nbytes, kind)
        return self.tensor(stored)

    def _load(self, pointer: int, target: Array) -> None:
        with self.activate():
            runtime.memcpy(target.ctypes.data, pointer, target.nbytes, runtime.memcpyDeviceToHost)

    def _put(self, source: Array, pointer: int) -> None:
        with self.activate():
            runtime.memcpy(pointer, source.ctypes.data, source.nbytes, runtime.memcpyHostToDevice)
            # A copy from pageable memory may return before it has arrived.
            cupy.cuda.Stream.null.synchronize()

    def planes(self, picture: Picture) -> tuple[Any, ...]:
        assert isinstance(picture, DevicePicture)
        dtype, planes = picture.format.layout.dtype, []
        with self.activate():
            # The caller may read them on any stream, and in another context.
            cupy.cuda.Stream.null.synchronize()
            for pointer, pitch, shape in zip(
                picture.pointers, picture.pitches, picture.format.plane_shapes(), strict=True
            ):
                memory = cupy.cuda.UnownedMemory(pointer, pitch * shape[0], picture, self.index)
                strides = pitch, shape[2] * dtype.itemsize, dtype.itemsize
                planes.append(
                    cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)
                )
        return tuple(planes)

    def encoded(self, tensor_map: TensorMap) -> bytes:
        return hopper.encoded(tensor_map)

    def memory(self) -> tuple[int, int]:
        with self.activate():
            free, total = runtime.memGetInfo()
        return free, total
