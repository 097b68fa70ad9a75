"""The passes over memory between convolutions, which cost PyTorch more than the convolutions do.

PyTorch pools, and copies a slice of channels, one element at a time. So tensors that suit
`kernels/layers.cu` and `kernels/norms.cu` go through those instead.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ....devices.gpu import Kernel
from .launch import (
    ALIGNMENT,
    GROUP,
    THREADS,
    address_of,
    current_stream,
    depth_in_groups,
    empty_pixels,
    has_whole_groups,
    is_dense_like,
    is_float,
    is_queued,
    launch_groups,
    pitch_in_groups,
    pixel_pitch,
)

_MEAN_THREADS = 128
# A larger image is better shared out among blocks, as torch does.
_MAX_MEAN_PIXELS = 128 * 128
# The groups that a thread of `layer_norm` holds.
_HELD = 4


def dense_channels(x: Tensor) -> Tensor:
    """A slice of channels as a tensor of its own, which torch would make more slowly."""
    has_gaps = is_queued() and has_whole_groups(x) and pixel_pitch(x) != x.shape[1]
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
    stream, channels = current_stream(), x.shape[-1]
    if not (
        stream and is_float(x) and channels % GROUP == 0 and channels <= GROUP * _HELD * THREADS
    ):
        return None
    if not all(
        is_dense_like(each, x) and each.shape == (channels,)
        for each in (scale, bias)
        if each is not None
    ):
        return None
    x, residual = x.contiguous(), residual if residual is None else residual.contiguous()
    if (address_of(x) | address_of(residual)) % ALIGNMENT:
        return None
    y, total = torch.empty_like(x), torch.empty_like(x) if keeps_sum else None
    lines, depth = x.numel() // channels, channels // GROUP
    lanes = math.ceil(depth / _HELD)
    stream.launch(
        Kernel("norms", "layer_norm", half=x.dtype == torch.float16),
        (math.ceil(lines / (THREADS // lanes)),),
        (THREADS,),
        address_of(y),
        *map(np.int32, (lines, depth, lanes)),
        *map(address_of, (x, residual, total, scale, bias)),
        np.float32(epsilon),
    )
    return y, y if total is None else total


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    is_alike = len({part.dtype for part in parts}) == 1
    if is_queued() and axis in (1, -3) and is_alike and all(map(has_whole_groups, parts)):
        return _concat_channels(parts)
    return torch.cat(list(parts), axis)


def concat_into(*parts: Tensor, whole: Tensor) -> Tensor:
    """Copy them into the channels of `whole`, but for those that a layer has written there."""
    for part, target in zip(parts, _channel_slices(whole, parts), strict=True):
        if part.data_ptr() == target.data_ptr():
            continue
        if is_queued() and has_whole_groups(part) and has_whole_groups(target):
            _copy_channels(part, target, 1)
        else:
            target.copy_(part)
    return whole


def upsample_nearest(x: Tensor, scale: int) -> Tensor:
    """Each pixel repeated down and across."""
    if is_queued() and has_whole_groups(x):
        return _concat_channels([x], scale)
    # Plain "nearest" multiplies by a rounded reciprocal, and so misses the first of some repeats.
    return functional.interpolate(x, scale_factor=scale, mode="nearest-exact")


def pool_square(
    plain: Callable[[Tensor], Tensor], x: Tensor, side: int, stride: int, padding: int, mean: bool
) -> Tensor:
    """The largest or the mean of each square window, as `plain` gives it. A mean has no padding."""
    if not (is_queued() and has_whole_groups(x)):
        return plain(x)
    size = [(extent + 2 * padding - side) // stride + 1 for extent in x.shape[2:]]
    y, numbers = _like(x, *size), map(np.int32, (*x.shape[2:], *size, side, stride, padding, mean))
    launch_groups(
        "layers", "pool", y, address_of(x), pitch_in_groups(x), depth_in_groups(x), *numbers
    )
    return y


def mean_of_pixels(x: Tensor) -> Tensor:
    pixels = math.prod(x.shape[2:])
    if not ((stream := current_stream()) and has_whole_groups(x) and pixels <= _MAX_MEAN_PIXELS):
        return x.mean(list(range(2, x.ndim)), keepdim=True)
    y, kernel = _like(x, 1, 1), Kernel("layers", "mean_of_pixels", half=x.dtype == torch.float16)
    arguments = (
        address_of(y),
        address_of(x),
        pitch_in_groups(x),
        depth_in_groups(x),
        np.int32(pixels),
    )
    stream.launch(kernel, (y.numel() // GROUP,), (_MEAN_THREADS,), *arguments)
    return y


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Quicker where one has a factor for each channel of each row, as in squeeze-and-excitation."""
    for x, factors in ((a, b), (b, a)) if is_queued() and a.dtype == b.dtype else ():
        is_dense = factors.is_contiguous() and factors.data_ptr() % ALIGNMENT == 0
        if factors.shape == (*x.shape[:2], 1, 1) and is_dense and has_whole_groups(x):
            y, pixels = _like(x, *x.shape[2:]), np.int32(math.prod(x.shape[2:]))
            source = address_of(x), pitch_in_groups(x), depth_in_groups(x), pixels
            launch_groups("layers", "scale_channels", y, *source, address_of(factors))
            return y
    return a * b


def _like(x: Tensor, height: int, width: int) -> Tensor:
    return empty_pixels(x, x.shape[1], height, width)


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
    sizes = depth_in_groups(part), np.int32(target.shape[3]), np.int32(scale)
    launch_groups(
        "layers",
        "copy_channels",
        target,
        pitch_in_groups(target),
        address_of(part),
        pitch_in_groups(part),
        *sizes,
    )
