"""The device interface, which lets one runtime serve the CPU and GPUs, and the CPU as a device."""

import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..errors import CopyForbidden
from ..frames import HostPicture, Picture

Shape = tuple[int, ...]
Array = np.ndarray[Any, Any]
Platform = Literal["cpu", "cuda", "hip"]
View = TypeVar("View")
# "parameters" are tables that steer kernels; "checks" are the test runs made while loading.
CopyKind = Literal["pixels", "tensors", "results", "parameters", "checks"]
Direction = Literal["to_device", "to_host"]


def cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A contiguous block of device memory. `array`, a NumPy or CuPy view, keeps it alive.

    `host` is the same memory as the host sees it, if a GPU shares it with the host.
    """

    array: Any
    pointer: int
    shape: Shape
    dtype: np.dtype[Any]
    host: Array | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, count: int) -> "Tensor":
        rows = slice(start, start + count)
        pointer = self.pointer + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        host = None if self.host is None else self.host[rows]
        return Tensor(self.array[rows], pointer, (count, *self.shape[1:]), self.dtype, host)


class CopyCounter:
    """Counts every copy between host and GPU, and forbids those that zero copy rules out."""

    def __init__(self, *, require_zero_copy: bool = False) -> None:
        self.require_zero_copy = require_zero_copy
        self._lock = threading.Lock()
        self._totals = {
            name: {"count": 0, "bytes": 0}
            for kind in ("pixels", "tensors", "results")
            for name in (f"{kind}_to_device", f"{kind}_to_host")
            if name != "results_to_device"
        }

    def allow(self, kind: CopyKind, cause: str) -> None:
        """Raise if such copies are forbidden."""
        if self.require_zero_copy and kind in ("pixels", "tensors"):
            raise CopyForbidden(f"zero copy is required, but {cause}")

    def add(self, kind: CopyKind, direction: Direction, size: int) -> None:
        self.allow(kind, f"{kind} would be copied {direction.replace('_', ' the ')}")
        with self._lock:
            total = self._totals.setdefault(f"{kind}_{direction}", {"count": 0, "bytes": 0})
            total["count"] += 1
            total["bytes"] += size

    def totals(self) -> dict[str, dict[str, int]]:
        with self._lock:
            return {name: dict(total) for name, total in self._totals.items()}


class Arena(Generic[View]):
    """Named scratch blocks, shared by all the models that run on one stream.

    A block that proves too small is replaced, not resized: views handed out before keep the old
    one alive, so addresses captured in CUDA graphs stay valid.
    """

    def __init__(self, allocate: Callable[[int], Any], wrap: Callable[[Any], View]) -> None:
        self._allocate = allocate
        self._wrap = wrap
        self._blocks: dict[str, Any] = {}
        self._views: dict[tuple[str, Shape, Any], View] = {}

    @property
    def blocks(self) -> list[Any]:
        return list(self._blocks.values())

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in self.blocks)

    def view(self, name: str, shape: Shape, dtype: DTypeLike) -> View:
        key = name, shape, dtype
        if key not in self._views:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            block = self._blocks.get(name)
            if block is None or block.size < size:
                # Growing by half at least keeps the outgrown blocks to twice the newest in all.
                grown = size if block is None else max(size, block.size * 3 // 2)
                block = self._blocks[name] = self._allocate(max(grown, 1))
                self._views = {k: view for k, view in self._views.items() if k[0] != name}
            self._views[key] = self._wrap(block[:size].view(dtype).reshape(shape))
        return self._views[key]


class Stream(ABC):
    """An ordered queue of work with its scratch memory. Whoever uses it holds `lock`."""

    def __init__(self, arena: Arena[Tensor]) -> None:
        self.lock = threading.Lock()
        self.arena = arena

    def scratch(self, name: str, shape: Shape, dtype: DTypeLike) -> Tensor:
        """Device memory whose content lasts until the name is next used on this stream."""
        return self.arena.view(name, shape, dtype)

    @abstractmethod
    def clear(self, tensor: Tensor) -> None:
        """Queue filling it with zeros."""

    @abstractmethod
    def upload(self, source: Array, target: Tensor, kind: CopyKind) -> None:
        """Queue a copy of a contiguous array to the start of `target`."""

    @abstractmethod
    def download(self, source: Tensor, target: Array, kind: CopyKind) -> None:
        """Queue a copy of the start of `source` that fills a contiguous array."""

    @abstractmethod
    def wait(self) -> None:
        """Sleep until all that was queued has run."""


class Device(ABC):
    """One processor as one pipeline sees it. Safe to share between threads."""

    name: str
    platform: Platform
    description: str

    def __init__(self, copies: CopyCounter | None = None) -> None:
        self.copies = copies or CopyCounter()

    @abstractmethod
    def stream(self) -> Stream: ...

    @abstractmethod
    def adopt(self, picture: HostPicture) -> Picture:
        """The picture in this device's memory."""

    @abstractmethod
    def fetch(self, picture: Picture) -> HostPicture:
        """One of this device's pictures in host memory."""

    @abstractmethod
    def planes(self, picture: Picture) -> tuple[Any, ...]:
        """Its planes as this device's arrays, which share its memory and keep it alive."""

    def activate(self) -> AbstractContextManager[object]:
        """The context in which a thread may use the device, through any library."""
        return nullcontext()

    def waiting(self) -> AbstractContextManager[object]:
        """Inside `activate`, the context in which a thread may wait for another's work."""
        return nullcontext()


def host_tensor(array: Array) -> Tensor:
    return Tensor(array, array.ctypes.data, array.shape, array.dtype)


class CpuStream(Stream):
    """A stream on the CPU, where queued work has already run."""

    def __init__(self) -> None:
        super().__init__(Arena(lambda size: np.zeros(size, np.uint8), host_tensor))

    def clear(self, tensor: Tensor) -> None:
        tensor.array.fill(0)

    def upload(self, source: Array, target: Tensor, kind: CopyKind) -> None:
        target.array[: len(source)] = source

    def download(self, source: Tensor, target: Array, kind: CopyKind) -> None:
        target[...] = source.array[: len(target)]

    def wait(self) -> None:
        pass


class CpuDevice(Device):
    """The CPU as a device: its memory is the host's."""

    name = platform = "cpu"

    def __init__(self, copies: CopyCounter | None = None) -> None:
        super().__init__(copies)
        self.description = f"{cpu_count()} cores"

    def stream(self) -> CpuStream:
        return CpuStream()

    def adopt(self, picture: HostPicture) -> HostPicture:
        return picture

    def fetch(self, picture: Picture) -> HostPicture:
        assert isinstance(picture, HostPicture)
        return picture

    def planes(self, picture: Picture) -> tuple[Any, ...]:
        shapes, planes = picture.format.plane_shapes(), self.fetch(picture).planes
        return tuple(
            p[:rows, :columns] for p, (rows, columns, _) in zip(planes, shapes, strict=True)
        )
