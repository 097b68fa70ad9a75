"""What a GPU adds to the device interface: kernels, pinned memory, copies and CUDA graphs."""

import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import resources
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DeviceError
from ..frames import DevicePicture, HostPicture, Picture
from .base import Arena, Array, CopyCounter, CopyKind, Device, Direction, Shape, Stream, Tensor
from .driver import is_too_old

# A uint64 is an address on the device, for memory that is not ours. An array is one struct.
Argument = Tensor | np.int32 | np.float32 | np.uint64 | Array
# Host memory that copies can use without blocking. Kernels reach the last two in place.
HostKind = Literal["pinned", "mapped", "unified"]
Returned = TypeVar("Returned")
_PLANE_ALIGNMENT = 512
_INCLUDE = re.compile(r'^#include "(\w+\.cuh)"', re.MULTILINE)


def kernel_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(str(resources.files("videoinfer")))
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


def kernel_source(file: str, *, half: bool) -> str:
    """One self-contained translation unit, so that a changed header misses the compiler's cache."""
    folder, included = kernel_folder(), set()

    def inlined(name: str) -> str:
        if name in included:
            return ""
        included.add(name)
        return _INCLUDE.sub(lambda match: inlined(match[1]), (folder / name).read_text())

    return f"#define HALF_VALUES {int(half)}\n{inlined(f'{file}.cu')}"


@dataclass(frozen=True)
class Kernel:
    """A function of `kernels/<file>.cu`, whose tensors hold fp16 if `half` and otherwise fp32.

    Attributes:
        hopper_bytes: The shared memory that it needs, if it is for compute capability 9.0 alone.
    """

    file: str
    function: str
    half: bool = False
    hopper_bytes: int = 0


@dataclass(frozen=True)
class TensorMap:
    """Tells TMA, the copy unit of compute capability 9.0, how to move tiles of an fp16 tensor.

    Axes go from the innermost outwards. A tile has so many `lines` of 64 values of the first.

    Attributes:
        pitches: In bytes, of each axis but the first.
        windows: For images, whose lines are then a convolution's windows. Across and down: the
            first's corner, how far the last's may lie from the last pixel, and the stride.
    """

    address: int
    sizes: Shape
    pitches: Shape
    lines: int
    windows: tuple[Shape, Shape, Shape] | None = None


@dataclass
class Recording:
    """What must go with a CUDA graph of a stream's work.

    Attributes:
        copies: Those that each replay makes, as arguments for `CopyCounter.add`.
        memory: Keeps the scratch alive that the graph may use.
    """

    copies: list[tuple[CopyKind, Direction, int]] = field(default_factory=list)
    memory: list[Any] = field(default_factory=list)


class GpuStream(Stream):
    """A stream that runs beside the decoders' without waiting for them, except on request."""

    handle: int

    def __init__(self, device: "GpuDevice") -> None:
        super().__init__(Arena(device.allocate, device.tensor))
        self.device = device
        pinned, mapped = (partial(device.allocate_host, kind) for kind in ("pinned", "mapped"))
        self._pinned_arena = Arena[Array](pinned, np.asarray)
        self._mapped_arena = Arena(mapped, device.shared_tensor)
        self._recording: Recording | None = None

    @contextmanager
    def recording(self) -> Iterator[Recording]:
        """For capturing a CUDA graph. Meanwhile copies are noted in place of being counted."""
        recording = self._recording = Recording()
        try:
            yield recording
        finally:
            self._recording = None
            recording.memory += [*self.arena.blocks, *self._pinned_arena.blocks]

    def capture(self, queue: Callable[[], Returned]) -> Callable[[], Returned]:
        """A call that queues the same work as one CUDA graph, and gives what `queue` gave.

        `queue` must have run before, since a capture may neither allocate nor wait. If it cannot
        be captured, that raises `DeviceError`, and the stream can still be used.
        """
        with self.recording() as recording, self.device.capturing():
            launch, returned = self._capture_graph(queue)

        def replay() -> Returned:
            for copy in recording.copies:
                self.device.copies.add(*copy)
            launch()
            return returned

        return replay

    def _capture_graph(self, queue: Callable[[], Returned]) -> tuple[Callable[[], None], Returned]:
        """The call that launches the graph, and what `queue` gave."""
        raise DeviceError(f"{self.device.name} has no CUDA graphs")

    def pinned(self, name: str, shape: Shape, dtype: DTypeLike) -> Array:
        """Host scratch memory that copies can use without blocking."""
        return self._pinned_arena.view(name, shape, dtype)

    def mapped(self, name: str, shape: Shape, dtype: DTypeLike) -> Tensor:
        """Host scratch memory that kernels write in place. `host` has their work after `wait`."""
        return self._mapped_arena.view(name, shape, dtype)

    @abstractmethod
    def copy(self, source: int, target: int, size: int) -> None:
        """Queue a copy of so many bytes between two addresses on the device."""

    @abstractmethod
    def launch(self, kernel: Kernel, grid: Shape, block: Shape, *arguments: Argument) -> None: ...

    @abstractmethod
    def follow_pictures(self) -> None:
        """Make later work wait until the pictures decoded or adopted so far are complete."""

    @abstractmethod
    def _queue_copy(self, source: int, target: int, size: int, *, to_host: bool) -> None: ...

    def upload(self, source: Array, target: Tensor, kind: CopyKind) -> None:
        assert source.flags.c_contiguous and source.nbytes <= target.nbytes
        self._count(kind, "to_device", source.nbytes)
        self._queue_copy(source.ctypes.data, target.pointer, source.nbytes, to_host=False)

    def download(self, source: Tensor, target: Array, kind: CopyKind) -> None:
        assert target.flags.c_contiguous and target.nbytes <= source.nbytes
        self._count(kind, "to_host", target.nbytes)
        self._queue_copy(source.pointer, target.ctypes.data, target.nbytes, to_host=True)

    def _count(self, kind: CopyKind, direction: Direction, size: int) -> None:
        if self._recording:
            self._recording.copies.append((kind, direction, size))
        else:
            self.device.copies.add(kind, direction, size)


class GpuDevice(Device):
    """A GPU: allocates its memory, and moves pictures and tensors to and from it.

    Attributes:
        architecture: NVIDIA's compute capability, as "9.0", or AMD's target, as "gfx1100".
        pci_address: As Linux writes it: "0000:03:00.0".
        processor_count: Its streaming multiprocessors, or compute units.
        gpu_count: How many of its platform this process can see.
    """

    index: int
    architecture: str
    pci_address: str
    processor_count: int
    gpu_count = 1

    def __init__(self, copies: CopyCounter | None = None) -> None:
        super().__init__(copies)
        self._constants: dict[int, Tensor] = {}

    def usable_gpus(self) -> list[str]:
        """The names of its platform's GPUs, without those that are too old."""
        indices = (i for i in range(self.gpu_count) if self.platform != "cuda" or not is_too_old(i))
        return [f"{self.platform}:{index}" for index in indices]

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Bytes of device memory, as this device's array. Raises MemoryError."""

    @abstractmethod
    def zeros(self, shape: Shape, dtype: DTypeLike) -> Tensor:
        """From a pool, so that neither making nor freeing it holds up the GPU."""

    @abstractmethod
    def allocate_host(self, kind: HostKind, size: int) -> Array:
        """Bytes. Pinned ones come from a pool, in powers of two. Raises MemoryError."""

    @abstractmethod
    def tensor(self, array: Any) -> Tensor:
        """For a contiguous view of what `allocate` gave."""

    @abstractmethod
    def shared_tensor(self, host: Array) -> Tensor:
        """For a contiguous view of mapped or unified memory."""

    @abstractmethod
    def finish_callers_work(self) -> None:
        """Outside `activate`: wait for what the caller has queued on its default stream."""

    @abstractmethod
    def _load(self, pointer: int, target: Array) -> None:
        """Fill a contiguous array from the device, after the pictures so far are complete."""

    @abstractmethod
    def _put(self, source: Array, pointer: int) -> None:
        """Copy a contiguous array to the device, and wait until every stream can see it."""

    @abstractmethod
    def capturing(self) -> AbstractContextManager[None]:
        """Inside `activate`: pause other threads. See Note [Capture needs a quiet context]."""

    @abstractmethod
    def stream(self) -> GpuStream: ...

    @abstractmethod
    def _store(self, array: Array) -> Tensor:
        """Copy a contiguous array to new memory, in the order that `follow_pictures` observes."""

    @abstractmethod
    def encoded(self, tensor_map: TensorMap) -> bytes:
        """The driver's descriptor for it, which a kernel takes as an argument."""

    def constant(self, array: Array) -> Tensor:
        """The device's copy of a small table that never changes, made on first use."""
        if id(array) not in self._constants:
            self.copies.add("parameters", "to_device", array.nbytes)
            stored = self._store(np.ascontiguousarray(array))
            # Reading it back waits until it is there for every stream.
            self._load(stored.pointer, np.empty(1, np.uint8))
            if self._constants.setdefault(id(array), stored) is stored:
                weakref.finalize(array, self._constants.pop, id(array))
        return self._constants[id(array)]

    def adopt(self, picture: HostPicture) -> DevicePicture:
        """All its planes go in one copy, through pinned memory."""
        planes = picture.planes
        self.copies.add("pixels", "to_device", sum(plane.nbytes for plane in planes))
        sizes = (-(-plane.nbytes // _PLANE_ALIGNMENT) * _PLANE_ALIGNMENT for plane in planes)
        *starts, size = accumulate(sizes, initial=0)
        with self.activate():
            staged = self.allocate_host("pinned", size)
            for plane, start in zip(planes, starts, strict=True):
                np.ndarray(plane.shape, plane.dtype, staged, start)[...] = plane
            stored = self._store(staged)
        pointers = tuple(stored.pointer + start for start in starts)
        pitches = tuple(plane.nbytes // len(plane) for plane in planes)
        return DevicePicture(picture.format, pointers, pitches, stored)

    def copy_to_device(self, source: Array, target: Tensor) -> None:
        self.copies.add("tensors", "to_device", source.nbytes)
        self._put(source, target.pointer)

    def copy_to_host(self, source: Tensor, target: Array) -> None:
        self.copies.add("tensors", "to_host", target.nbytes)
        self._load(source.pointer, target)

    def fetch(self, picture: Picture) -> HostPicture:
        assert isinstance(picture, DevicePicture)
        layout, planes = picture.format.layout, []
        for index, (rows, columns, components) in enumerate(picture.format.plane_shapes()):
            padded = np.empty((rows, picture.pitches[index] // layout.sample_bytes), layout.dtype)
            self.copies.add("pixels", "to_host", padded.nbytes)
            self._load(picture.pointers[index], padded)
            planes.append(padded[:, : columns * components].reshape(rows, columns, components))
        return HostPicture(picture.format, tuple(planes))
