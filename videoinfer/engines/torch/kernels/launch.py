"""What the custom kernels are given: a stream, tensors' addresses and pitches, and a window."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....devices.gpu import Argument, GpuStream, Kernel

# The channels that a thread moves in one access: `struct Group` of the kernels.
GROUP = 8
ALIGNMENT, THREADS = 16, 256
_stream = ContextVar[GpuStream | None]("stream", default=None)


class SlidingWindow(NamedTuple):
    """How a convolution moves over an image: down, and then across."""

    kernel: Sequence[int] = (1, 1)
    stride: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    before: Sequence[int] = (0, 0)
    after: Sequence[int] = (0, 0)

    @property
    def reach(self) -> list[int]:
        """From its first tap to its last."""
        return [(side - 1) * step for side, step in zip(self.kernel, self.dilation, strict=True)]

    @property
    def packed(self) -> tuple[int, ...]:
        """As the kernels take it."""
        return *self.kernel, *self.stride, *self.dilation, *self.before

    def result_size(self, size: Sequence[int]) -> tuple[int, int]:
        spans = [size[i] + self.before[i] + self.after[i] - self.reach[i] for i in range(2)]
        return -(-spans[0] // self.stride[0]), -(-spans[1] // self.stride[1])


@contextmanager
def queued_on(stream: GpuStream | None) -> Iterator[None]:
    """Meanwhile the custom kernels run on this stream, which must be torch's current one too."""
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def current_stream() -> GpuStream | None:
    return _stream.get()


def is_queued() -> bool:
    return _stream.get() is not None


def launch_groups(file: str, function: str, target: Tensor, *arguments: Argument) -> None:
    """With a thread for each of the target's groups. The kernel first gets it and their number."""
    stream, count = _stream.get(), target.numel() // GROUP
    assert stream
    kernel = Kernel(file, function, half=target.dtype == torch.float16)
    grid = (math.ceil(count / THREADS),)
    stream.launch(kernel, grid, (THREADS,), address_of(target), np.int32(count), *arguments)


def address_of(x: Tensor | None) -> np.uint64:
    return np.uint64(0 if x is None else x.data_ptr())


def depth_in_groups(x: Tensor) -> np.int32:
    return np.int32(x.shape[1] // GROUP)


def pitch_in_groups(x: Tensor) -> np.int32:
    return np.int32((pixel_pitch(x) or 0) // GROUP)


def empty_pixels(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    """A new tensor with its channels last, in which each pixel has room for whole groups."""
    stored = -(-channels // GROUP) * GROUP
    whole = like.new_empty((len(like), height, width, stored)).permute(0, 3, 1, 2)
    return whole if stored == channels else whole[:, :channels]


def pixel_pitch(x: Tensor) -> int | None:
    """The values from each pixel to the next, if all are evenly spaced runs that begin a group."""
    axes = [(x.shape[axis], x.stride(axis)) for axis in (3, 2, 0) if x.shape[axis] > 1]
    pitch = axes[0][1] if axes else -(-x.shape[1] // GROUP) * GROUP
    is_even = all(outer == size * inner for (size, inner), (_, outer) in pairwise(axes))
    is_run = (x.stride(1) == 1 or x.shape[1] == 1) and pitch >= x.shape[1]
    return pitch if is_even and is_run and pitch % GROUP == x.data_ptr() % ALIGNMENT == 0 else None


def is_float(x: Tensor) -> bool:
    return x.dtype in (torch.float16, torch.float32) and 0 < x.numel() < 2**31


def has_whole_groups(x: Tensor) -> bool:
    """Whether its pixels are evenly spaced runs of whole groups, as in a slice of channels."""
    return x.ndim == 4 and is_float(x) and x.shape[1] % GROUP == 0 and bool(pixel_pitch(x))


def is_dense_like(weight: Tensor | None, beside: Tensor) -> bool:
    """Whether a kernel can read it along with `beside`, as it can a weight that is left out."""
    if weight is None:
        return True
    is_dense = weight.is_contiguous() and weight.data_ptr() % ALIGNMENT == 0
    return is_dense and weight.dtype == beside.dtype
