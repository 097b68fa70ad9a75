"""The passes over memory between convolutions, which cost PyTorch more than the convolutions do.

It adds a bias, pools, and copies a slice of channels, one element at a time. Inside `queued_on`,
tensors that suit `kernels/layers.cu` go through that instead. Elsewhere these are plain torch
calls, which `torch.compile` can trace.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...devices.gpu import Argument, GpuStream, Kernel

# The channels that a thread moves in one access: `struct Group` of the kernels.
GROUP = 8
_ALIGNMENT, _THREADS, _MEAN_THREADS = 16, 256, 128
# A larger image is better shared out among blocks, as torch does.
_MAX_MEAN_PIXELS = 128 * 128
# The groups that a thread of `layer_norm` holds.
_HELD = 4
_stream = ContextVar[GpuStream | None]("stream", default=None)

# `struct Epilogue` of the kernels.
EPILOGUE = np.dtype([("gate", "i4"), ("curve", "f4", 5), ("bounds", "f4", 3)])
_ROOT = math.sqrt(8 / math.pi)
# Each activation as a torch call, and as the kernels' `gate` and `curve`. Exact GELU's curve is a
# fit, which is within 4e-6 of it everywhere.
_GATES: dict[str, tuple[Callable[[Tensor], Tensor], int, Sequence[float]]] = {
    "": (lambda x: x, 0, [0] * 5),
    "silu": (functional.silu, 1, [0] * 5),
    "gelu none": (
        functional.gelu,
        2,
        [1.59565515, 0.0729398614, -2.50952324e-4, -6.09344114e-5, 2.22526424e-6],
    ),
    "gelu tanh": (
        partial(functional.gelu, approximate="tanh"),
        2,
        [_ROOT, 0.044715 * _ROOT, 0, 0, 0],
    ),
    "gelu sigmoid": (lambda x: x * torch.sigmoid(1.702 * x), 2, [1.702, 0, 0, 0, 0]),
}


class Activation(NamedTuple):
    """What follows a layer in the same kernel: SiLU or a kind of GELU, a clamp, or both."""

    gate: str = ""
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_gelu(self) -> bool:
        return self.gate.startswith("gelu")

    def __call__(self, x: Tensor) -> Tensor:
        x = _GATES[self.gate][0](x)
        return x.clamp(self.low, self.high) if self.low > -math.inf or self.high < math.inf else x


class Epilogue(NamedTuple):
    """All that is done to a layer's sums, in this order. Its tensors have their channels second.

    Attributes:
        residual: Added after the activation.
        final_relu: Whether ReLU follows the residual.
        out: Memory that may be used for the result.
    """

    bias: Tensor | None = None
    activation: Activation = Activation()
    residual: Tensor | None = None
    final_relu: bool = False
    out: Tensor | None = None

    @property
    def packed(self) -> tuple[object, ...]:
        """As a `EPILOGUE`."""
        gate, low, high = self.activation
        return *_GATES[gate][1:], (low, high, 0 if self.final_relu else -math.inf)

    def __call__(self, y: Tensor) -> Tensor:
        """Apply it to a layer's sums, which it may overwrite."""
        bias, activation, residual, final_relu, out = self
        if bias is None and residual is None and activation == Activation():
            return y
        if not (
            is_queued()
            and _suits(y)
            and _is_vector(bias, y)
            and (residual is None or _suits(residual))
        ):
            y = activation(y if bias is None else y + bias[:, None, None])
            if residual is None:
                return y
            return (y + residual).relu_() if final_relu else y + residual
        target = out if out is not None and _suits(out) else y
        source = address_of(y), _pitch(y), _depth(y), address_of(bias)
        added = address_of(residual), _pitch(y if residual is None else residual)
        _launch(
            "activate", target, _pitch(target), *source, *added, np.array(self.packed, EPILOGUE)
        )
        return target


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


def dense_channels(x: Tensor) -> Tensor:
    """A slice of channels as a tensor of its own, which torch would make more slowly."""
    has_gaps = is_queued() and _suits(x) and pixel_pitch(x) != x.shape[1]
    return _concat_channels([x]) if has_gaps else x


def fused_layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    keeps_sum: bool,
) -> tuple[Tensor, Tensor] | None:
    """The layer norm of x + residual along the last axis, and that sum if it is kept, in one pass.

    None if the tensors do not suit the kernel.
    """
    stream, channels = _stream.get(), x.shape[-1]
    if not (
        stream and _is_float(x) and channels % GROUP == 0 and channels <= GROUP * _HELD * _THREADS
    ):
        return None
    if not all(
        _is_vector(each, x) and each.shape == (channels,)
        for each in (scale, bias)
        if each is not None
    ):
        return None
    x, residual = x.contiguous(), residual if residual is None else residual.contiguous()
    if (address_of(x) | address_of(residual)) % _ALIGNMENT:
        return None
    y, total = torch.empty_like(x), torch.empty_like(x) if keeps_sum else None
    lines, depth = x.numel() // channels, channels // GROUP
    lanes = math.ceil(depth / _HELD)
    stream.launch(
        Kernel("norms", "layer_norm", half=x.dtype == torch.float16),
        (math.ceil(lines / (_THREADS // lanes)),),
        (_THREADS,),
        address_of(y),
        *map(np.int32, (lines, depth, lanes)),
        *map(address_of, (x, residual, total, scale, bias)),
        np.float32(epsilon),
    )
    return y, y if total is None else total


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    is_alike = len({part.dtype for part in parts}) == 1
    if _stream.get() and axis in (1, -3) and is_alike and all(map(_suits, parts)):
        return _concat_channels(parts)
    return torch.cat(list(parts), axis)


def concat_into(*parts: Tensor, whole: Tensor) -> Tensor:
    """Copy them into the channels of `whole`, but for those that a layer has written there."""
    for part, target in zip(parts, _channel_slices(whole, parts), strict=True):
        if part.data_ptr() == target.data_ptr():
            continue
        if _stream.get() and _suits(part) and _suits(target):
            _copy_channels(part, target, 1)
        else:
            target.copy_(part)
    return whole


def upsample_nearest(x: Tensor, scale: int) -> Tensor:
    """Each pixel repeated down and across."""
    if _stream.get() and _suits(x):
        return _concat_channels([x], scale)
    # Plain "nearest" multiplies by a rounded reciprocal, and so misses the first of some repeats.
    return functional.interpolate(x, scale_factor=scale, mode="nearest-exact")


def pool_square(
    plain: Callable[[Tensor], Tensor], x: Tensor, side: int, stride: int, padding: int, mean: bool
) -> Tensor:
    """The largest or the mean of each square window, as `plain` gives it. A mean has no padding."""
    if not (_stream.get() and _suits(x)):
        return plain(x)
    size = [(extent + 2 * padding - side) // stride + 1 for extent in x.shape[2:]]
    y, numbers = _like(x, *size), map(np.int32, (*x.shape[2:], *size, side, stride, padding, mean))
    _launch("pool", y, address_of(x), _pitch(x), _depth(x), *numbers)
    return y


def mean_of_pixels(x: Tensor) -> Tensor:
    pixels = math.prod(x.shape[2:])
    if not ((stream := _stream.get()) and _suits(x) and pixels <= _MAX_MEAN_PIXELS):
        return x.mean(list(range(2, x.ndim)), keepdim=True)
    y, kernel = _like(x, 1, 1), Kernel("layers", "mean_of_pixels", half=x.dtype == torch.float16)
    arguments = address_of(y), address_of(x), _pitch(x), _depth(x), np.int32(pixels)
    stream.launch(kernel, (y.numel() // GROUP,), (_MEAN_THREADS,), *arguments)
    return y


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Quicker where one has a factor for each channel of each row, as in squeeze-and-excitation."""
    for x, factors in ((a, b), (b, a)) if _stream.get() and a.dtype == b.dtype else ():
        is_dense = factors.is_contiguous() and factors.data_ptr() % _ALIGNMENT == 0
        if factors.shape == (*x.shape[:2], 1, 1) and is_dense and _suits(x):
            y, pixels = _like(x, *x.shape[2:]), np.int32(math.prod(x.shape[2:]))
            source = address_of(x), _pitch(x), _depth(x), pixels
            _launch("scale_channels", y, *source, address_of(factors))
            return y
    return a * b


def empty_pixels(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    """A new tensor with its channels last, in which each pixel has room for whole groups."""
    stored = -(-channels // GROUP) * GROUP
    whole = like.new_empty((len(like), height, width, stored)).permute(0, 3, 1, 2)
    return whole if stored == channels else whole[:, :channels]


def _like(x: Tensor, height: int, width: int) -> Tensor:
    return empty_pixels(x, x.shape[1], height, width)


def pixel_pitch(x: Tensor) -> int | None:
    """The values from each pixel to the next, if all are evenly spaced runs that begin a group."""
    axes = [(x.shape[axis], x.stride(axis)) for axis in (3, 2, 0) if x.shape[axis] > 1]
    pitch = axes[0][1] if axes else -(-x.shape[1] // GROUP) * GROUP
    is_even = all(outer == size * inner for (size, inner), (_, outer) in pairwise(axes))
    is_run = (x.stride(1) == 1 or x.shape[1] == 1) and pitch >= x.shape[1]
    return pitch if is_even and is_run and pitch % GROUP == x.data_ptr() % _ALIGNMENT == 0 else None


def _is_float(x: Tensor) -> bool:
    return x.dtype in (torch.float16, torch.float32) and 0 < x.numel() < 2**31


def _suits(x: Tensor) -> bool:
    """Whether its pixels are evenly spaced runs of whole groups, as in a slice of channels."""
    return x.ndim == 4 and _is_float(x) and x.shape[1] % GROUP == 0 and bool(pixel_pitch(x))


def _is_vector(weight: Tensor | None, beside: Tensor) -> bool:
    if weight is None:
        return True
    is_dense = weight.is_contiguous() and weight.data_ptr() % _ALIGNMENT == 0
    return is_dense and weight.dtype == beside.dtype


def _concat_channels(parts: Sequence[Tensor], scale: int = 1) -> Tensor:
    batch, _, height, width = parts[0].shape
    channels = sum(part.shape[1] for part in parts)
    whole = parts[0].new_empty((batch, height * scale, width * scale, channels))
    whole = whole.permute(0, 3, 1, 2)
    for part, target in zip(parts, _channel_slices(whole, parts), strict=True):
        _copy_channels(part, target, scale)
    return whole


def _channel_slices(whole: Tensor, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return whole.split_with_sizes([part.shape[1] for part in parts], 1)


def _copy_channels(part: Tensor, target: Tensor, scale: int) -> None:
    sizes = _depth(part), np.int32(target.shape[3]), np.int32(scale)
    _launch("copy_channels", target, _pitch(target), address_of(part), _pitch(part), *sizes)


def launch_groups(file: str, function: str, target: Tensor, *arguments: Argument) -> None:
    """With a thread for each of the target's groups. The kernel first gets it and their number."""
    stream, count = _stream.get(), target.numel() // GROUP
    assert stream
    kernel = Kernel(file, function, half=target.dtype == torch.float16)
    grid = (math.ceil(count / _THREADS),)
    stream.launch(kernel, grid, (_THREADS,), address_of(target), np.int32(count), *arguments)


_launch = partial(launch_groups, "layers")


def address_of(x: Tensor | None) -> np.uint64:
    return np.uint64(0 if x is None else x.data_ptr())


def _depth(x: Tensor) -> np.int32:
    return np.int32(x.shape[1] // GROUP)


def _pitch(x: Tensor) -> np.int32:
    return np.int32((pixel_pitch(x) or 0) // GROUP)
