"""The passes over memory between convolutions, which cost PyTorch more than the convolutions do.

It adds a bias, pools, and copies a slice of channels, one element at a time. Inside `queued_on`,
tensors that suit `kernels/layers.cu` go through that instead. Elsewhere these are plain torch
calls, which `torch.compile` can trace.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...devices.gpu import Argument, GpuStream, Kernel

_GROUP, _ALIGNMENT, _THREADS, _MEAN_THREADS = 8, 16, 256, 128
# A larger image is better shared out among blocks, as torch does.
_MAX_MEAN_PIXELS = 128 * 128
_stream = ContextVar[GpuStream | None]("stream", default=None)


class Activation(NamedTuple):
    """What follows a convolution in the same kernel: SiLU, a clamp, or both."""

    silu: bool = False
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, x: Tensor) -> Tensor:
        x = functional.silu(x) if self.silu else x
        return x.clamp(self.low, self.high) if self.low > -math.inf or self.high < math.inf else x


@contextmanager
def queued_on(stream: GpuStream | None) -> Iterator[None]:
    """It must be torch's current stream too."""
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def convolved(
    convolve: Callable[[Tensor, Tensor | None], Tensor],
    x: Tensor,
    bias: Tensor | None,
    activation: Activation,
) -> Tensor:
    """`convolve` takes the input and the bias, and gives a new tensor."""
    if not _stream.get() or bias is None:
        return activation(convolve(x, bias))
    if _suits(x) and x.stride(3) != x.shape[1]:
        x = _gathered([x])
    y, bias = convolve(x, None), bias.contiguous()
    if not (_suits(y) and y.stride(3) == y.shape[1] and bias.data_ptr() % _ALIGNMENT == 0):
        return activation(y.add_(bias[:, None, None]))
    bounds = np.float32(activation.low), np.float32(activation.high)
    _launch("activate", y, _address(bias), _depth(y), np.int32(activation.silu), *bounds)
    return y


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    is_alike = len({part.dtype for part in parts}) == 1
    if _stream.get() and axis in (1, -3) and is_alike and all(map(_suits, parts)):
        return _gathered(parts)
    return torch.cat(list(parts), axis)


def joined_in(*parts: Tensor, whole: Tensor) -> Tensor:
    """Their channels, in a tensor in which some may be in their places already."""
    for part, target in zip(parts, _places(whole, parts), strict=True):
        if part.data_ptr() == target.data_ptr():
            continue
        if _stream.get() and _suits(part) and _suits(target):
            _copy_channels(part, target, 1)
        else:
            target.copy_(part)
    return whole


def enlarged(x: Tensor, scale: int) -> Tensor:
    """Each pixel repeated down and across."""
    if _stream.get() and _suits(x):
        return _gathered([x], scale)
    # Plain "nearest" multiplies by a rounded reciprocal, and so misses the first of some repeats.
    return functional.interpolate(x, scale_factor=scale, mode="nearest-exact")


def pooled(
    plain: Callable[[Tensor], Tensor], x: Tensor, side: int, stride: int, padding: int, mean: bool
) -> Tensor:
    """The largest or the mean of each square window, as `plain` gives it. A mean has no padding."""
    if not (_stream.get() and _suits(x)):
        return plain(x)
    size = [(extent + 2 * padding - side) // stride + 1 for extent in x.shape[2:]]
    y, numbers = _like(x, *size), map(np.int32, (*x.shape[2:], *size, side, stride, padding, mean))
    _launch("pool", y, _address(x), _pitch(x), _depth(x), *numbers)
    return y


def mean_of_pixels(x: Tensor) -> Tensor:
    pixels = math.prod(x.shape[2:])
    if not ((stream := _stream.get()) and _suits(x) and pixels <= _MAX_MEAN_PIXELS):
        return x.mean(list(range(2, x.ndim)), keepdim=True)
    y, kernel = _like(x, 1, 1), Kernel("layers", "mean_of_pixels", half=x.dtype == torch.float16)
    arguments = _address(y), _address(x), _pitch(x), _depth(x), np.int32(pixels)
    stream.launch(kernel, (y.numel() // _GROUP,), (_MEAN_THREADS,), *arguments)
    return y


def multiplied(a: Tensor, b: Tensor) -> Tensor:
    """Quicker where one has a factor for each channel of each row, as in squeeze-and-excitation."""
    for x, factors in ((a, b), (b, a)) if _stream.get() and a.dtype == b.dtype else ():
        is_dense = factors.is_contiguous() and factors.data_ptr() % _ALIGNMENT == 0
        if factors.shape == (*x.shape[:2], 1, 1) and is_dense and _suits(x):
            y, pixels = _like(x, *x.shape[2:]), np.int32(math.prod(x.shape[2:]))
            source = _address(x), _pitch(x), _depth(x), pixels
            _launch("scale_channels", y, *source, _address(factors))
            return y
    return a * b


def _like(x: Tensor, height: int, width: int) -> Tensor:
    return x.new_empty((len(x), height, width, x.shape[1])).permute(0, 3, 1, 2)


def _suits(x: Tensor) -> bool:
    """Whether its pixels are evenly spaced runs of whole groups, as in a slice of channels."""
    if x.ndim != 4 or x.dtype not in (torch.float16, torch.float32) or not 0 < x.numel() < 2**31:
        return False
    batch, channels, height, width = x.shape
    pitch = x.stride(3)
    return (
        x.stride()[1:] == (1, width * pitch, pitch)
        and (batch == 1 or x.stride(0) == height * width * pitch)
        and pitch >= channels
        and channels % _GROUP == pitch % _GROUP == x.data_ptr() % _ALIGNMENT == 0
    )


def _gathered(parts: Sequence[Tensor], scale: int = 1) -> Tensor:
    batch, _, height, width = parts[0].shape
    channels = sum(part.shape[1] for part in parts)
    whole = parts[0].new_empty((batch, height * scale, width * scale, channels))
    whole = whole.permute(0, 3, 1, 2)
    for part, target in zip(parts, _places(whole, parts), strict=True):
        _copy_channels(part, target, scale)
    return whole


def _places(whole: Tensor, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return whole.split_with_sizes([part.shape[1] for part in parts], 1)


def _copy_channels(part: Tensor, target: Tensor, scale: int) -> None:
    sizes = _depth(part), np.int32(target.shape[3]), np.int32(scale)
    _launch("copy_channels", target, _pitch(target), _address(part), _pitch(part), *sizes)


def _launch(function: str, target: Tensor, *arguments: Argument) -> None:
    stream, count = _stream.get(), target.numel() // _GROUP
    assert stream
    kernel = Kernel("layers", function, half=target.dtype == torch.float16)
    grid = (math.ceil(count / _THREADS),)
    stream.launch(kernel, grid, (_THREADS,), _address(target), np.int32(count), *arguments)


def _address(x: Tensor) -> np.uint64:
    return np.uint64(x.data_ptr())


def _depth(x: Tensor) -> np.int32:
    return np.int32(x.shape[1] // _GROUP)


def _pitch(x: Tensor) -> np.int32:
    return np.int32(x.stride(3) // _GROUP)
