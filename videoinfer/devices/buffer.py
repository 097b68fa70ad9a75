"""`Buffer`: one array that the host and a GPU can both ask for."""

import math
import operator
import threading
from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..errors import SettingsError
from ..util.options import unknown
from . import open_device
from .base import Device, Tensor, host_tensor
from .gpu import GpuDevice

MemoryKind = Literal["pageable", "pinned", "mapped", "device", "unified"]


class Buffer:
    """An array of zeros, which is copied between host and GPU only to a side that is stale.

    Ask for a side again before each use, with `write=True` if you will change it. Work that you
    have queued on the default stream is waited for; any other stream is yours to wait for. Safe to
    share between threads.

    Args:
        shape: Its dimensions.
        dtype: A NumPy type of numbers.
        kind: "pageable" or "pinned" host memory, or "device" memory, each with a copy on the other
            side that is made when first asked for; or "mapped" or "unified" memory, which both
            sides use in place. On the CPU all are plain memory.
        device: "auto", "cpu", "cuda:N" or "hip:N".

    Attributes:
        copies: How many times it has been copied, either way.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike = "float32",
        *,
        kind: MemoryKind = "pinned",
        device: str = "auto",
    ) -> None:
        if kind not in get_args(MemoryKind):
            raise SettingsError(unknown("kind", str(kind), get_args(MemoryKind)))
        self._create(_checked_shape(shape), _checked_dtype(dtype), kind, open_device(device))

    @classmethod
    def _on(cls, device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Self:
        """Device memory on a device that is open already, so that its copies are counted there."""
        buffer = cls.__new__(cls)
        buffer._create(shape, dtype, "device", device)
        return buffer

    def _create(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], kind: MemoryKind, device: Device
    ) -> None:
        self.shape, self.dtype, self.kind, self.device = shape, dtype, kind, device.name
        self.copies = 0
        self._gpu = gpu = device if isinstance(device, GpuDevice) else None
        self._lock = threading.Lock()
        self._host: NDArray[Any] | None = None
        self._tensor: Tensor | None = None
        self._stale: Literal["host", "device"] | None = None
        self._is_shared = gpu is None or kind in ("mapped", "unified")
        if gpu is None:
            self._tensor = host_tensor(self._host_side())
        elif kind == "device":
            self._device_side()
        elif kind == "pageable":
            self._host_side()
        else:
            size = math.prod(shape) * dtype.itemsize
            with gpu.activate():
                # Mapped memory is pinned too, and unlike the pool's it is freed with the buffer.
                block = gpu.allocate_host("mapped" if kind == "pinned" else kind, max(size, 1))
                self._host = block[:size].view(dtype).reshape(shape)
                self._host.fill(0)
                self._tensor = gpu.shared_tensor(self._host) if self._is_shared else None

    def on_host(self, *, write: bool = False) -> NDArray[Any]:
        """A NumPy array that is up to date, and read-only unless you say that you will write."""
        with self._lock:
            host = self._host_side()
            if self._gpu and (self._is_shared or self._stale == "host"):
                self._gpu.finish_callers_work()
            if self._gpu and self._stale == "host":
                self._gpu.copy_to_host(self._device_side(), host)
                self.copies, self._stale = self.copies + 1, None
            if write and not self._is_shared:
                self._stale = "device"
        view = host.view()
        view.flags.writeable = write
        return view

    def on_device(self, *, write: bool = False) -> Any:
        """A CuPy array that is up to date, or on the CPU a NumPy array."""
        return self._fresh_tensor(write=write).array

    def _fresh_tensor(self, *, write: bool, replace: bool = False) -> Tensor:
        """`replace` promises to write all of it, so that nothing need be copied."""
        with self._lock:
            tensor = self._device_side()
            if self._gpu and self._stale == "device" and not replace:
                # The caller's kernels may still be reading what is about to be replaced.
                self._gpu.finish_callers_work()
                self._gpu.copy_to_device(self._host_side(), tensor)
                self.copies, self._stale = self.copies + 1, None
            if write and not self._is_shared:
                self._stale = "host"
            return tensor

    def _host_side(self) -> NDArray[Any]:
        if self._host is None:
            self._host = np.zeros(self.shape, self.dtype)
        return self._host

    def _device_side(self) -> Tensor:
        if self._tensor is None:
            assert self._gpu
            self._tensor = self._gpu.zeros(self.shape, self.dtype)
        return self._tensor

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.on_host(), dtype, copy=copy)

    def __repr__(self) -> str:
        return f"Buffer({self.shape}, '{self.dtype}', kind={self.kind!r}, device={self.device!r})"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        sizes = ()
    if not sizes or min(sizes) < 0:
        raise SettingsError(f"a shape is one or more whole numbers from 0, not {shape!r}")
    return sizes


def _checked_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        checked: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        checked = np.dtype(object)
    if checked.kind not in "biufc" or not checked.isnative:
        raise SettingsError(f"dtype is a NumPy type of numbers, such as float16, not {dtype!r}")
    return checked
