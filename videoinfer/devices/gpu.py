"""What a GPU adds to the device interface: kernels, pinned memory and counted copies."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ..pictures import DevicePicture, HostPicture
from .base import CopyKind, Device, Shape, Stream, Tensor

Argument = Tensor | np.int32 | np.float32


def kernel_folder() -> Path:
    """Inside the package when installed from a wheel, and beside it in a checkout."""
    package = Path(str(resources.files("videoinfer")))
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


def kernel_source(file: str, *, half: bool) -> str:
    """One self-contained translation unit, so that a changed header misses the compiler's cache."""
    folder = kernel_folder()
    header = (folder / "common.cuh").read_text()
    source = (folder / f"{file}.cu").read_text().replace('#include "common.cuh"', header)
    return f"#define HALF_VALUES {int(half)}\n{source}"


@dataclass(frozen=True)
class Kernel:
    """A function of `kernels/<file>.cu`, whose tensors hold fp16 if `half` and otherwise fp32."""

    file: str
    function: str
    half: bool = False


class GpuStream(Stream):
    """A stream that runs beside the decoders' without waiting for them, except on request."""

    handle: int

    def __init__(self, device: GpuDevice) -> None:
        super().__init__()
        self.device = device

    @abstractmethod
    def pinned(self, name: str, shape: Shape, dtype: DTypeLike) -> np.ndarray[Any, Any]:
        """Host scratch memory that copies can use without blocking."""

    @abstractmethod
    def launch(self, kernel: Kernel, grid: Shape, block: Shape, *arguments: Argument) -> None: ...

    @abstractmethod
    def follow_pictures(self) -> None:
        """Make later work wait until the pictures decoded or adopted so far are complete."""

    @abstractmethod
    def _queue_copy(self, source: int, target: int, size: int, *, to_host: bool) -> None: ...

    def upload(self, source: np.ndarray[Any, Any], target: Tensor, kind: CopyKind) -> None:
        assert source.flags.c_contiguous and source.nbytes <= target.nbytes
        self.device.copies.add(kind, "to_device", source.nbytes)
        self._queue_copy(source.ctypes.data, target.pointer, source.nbytes, to_host=False)

    def download(self, source: Tensor, target: np.ndarray[Any, Any], kind: CopyKind) -> None:
        assert target.flags.c_contiguous and target.nbytes <= source.nbytes
        self.device.copies.add(kind, "to_host", target.nbytes)
        self._queue_copy(source.pointer, target.ctypes.data, target.nbytes, to_host=True)


class GpuDevice(Device):
    index: int
    compute_capability: str

    def __init__(self, *, require_zero_copy: bool = False) -> None:
        super().__init__(require_zero_copy=require_zero_copy)
        self._constants: dict[int, tuple[object, Tensor]] = {}

    @abstractmethod
    def recording(self) -> AbstractContextManager[None]:
        """Inside `working`: pause other threads. See Note [Recording needs a quiet context]."""

    @abstractmethod
    def stream(self) -> GpuStream: ...

    @abstractmethod
    def _store(self, array: np.ndarray[Any, Any]) -> Tensor:
        """Copy a contiguous array to new memory, in the order that `follow_pictures` observes."""

    def constant(self, array: np.ndarray[Any, Any]) -> Tensor:
        """The device's copy of a small table that never changes, made on first use."""
        if id(array) not in self._constants:
            stream = self.stream()
            table = stream.scratch("constant", array.shape, array.dtype)
            stream.upload(np.ascontiguousarray(array), table, "parameters")
            stream.wait()
            self._constants.setdefault(id(array), (array, table))
        return self._constants[id(array)][1]

    def adopt(self, picture: HostPicture) -> DevicePicture:
        self.copies.add("pixels", "to_device", sum(plane.nbytes for plane in picture.planes))
        planes = [self._store(np.ascontiguousarray(plane)) for plane in picture.planes]
        pointers = tuple(plane.pointer for plane in planes)
        pitches = tuple(plane.nbytes // plane.shape[0] for plane in planes)
        return DevicePicture(picture.format, pointers, pitches, planes)
