"""Convolutions and matrix products through `kernels/hopper.cu`, on the H100 and its kin.

It is about as fast as cuDNN and cuBLAS at the sums alone, and saves their passes over memory for
the bias, the activation, the residual and a concatenation.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ....devices.gpu import GpuDevice, Kernel, TensorMap
from .epilogue import EPILOGUE, Epilogue
from .launch import GROUP, SlidingWindow, address_of, current_stream, empty_pixels, pixel_pitch

# `struct Product` of the kernel.
_PRODUCT = np.dtype(
    {
        "names": ["maps", "biases", "integers", "epilogue"],
        "formats": ["V512", "u8", ("i4", 16), EPILOGUE],
        "itemsize": 640,
    }
)
_THREADS, _SHARED_BYTES = 288, 227 * 1024
# The pixels and output channels that a warpgroup can take.
TILES = (128, 128), (256, 64), (64, 128)
# The limits of TMA, which loads the tiles.
_MAX_STRIDE, _MAX_REACH = 8, 127


def has_warp_groups(device: GpuDevice) -> bool:
    """Whether it has the instructions of `kernels/hopper.cuh`, which later GPUs have dropped."""
    return device.platform == "cuda" and device.architecture == "9.0"


def is_available() -> bool:
    stream = current_stream()
    return stream is not None and has_warp_groups(stream.device)


def convolve(x: Tensor, weight: Tensor, window: SlidingWindow, epilogue: Epilogue) -> Tensor | None:
    """The convolution, or None if the kernel cannot take it."""
    stream, bias = current_stream(), epilogue.bias
    if not (stream and has_warp_groups(stream.device) and x.dtype == weight.dtype == torch.float16):
        return None
    channels, size, tap_values = len(weight), window.result_size(x.shape[2:]), pixel_pitch(weight)
    pixels, reaches = len(x) * math.prod(size), (*window.reach, *window.before, *window.after)
    if not (tap_values and x.shape[1] == weight.shape[1] and min(size) > 0 and 0 < pixels < 2**30):
        return None
    if max(window.stride) > _MAX_STRIDE or max(reaches) > _MAX_REACH:
        return None

    x = _with_even_pitch(x)
    residual = None if epilogue.residual is None else _with_even_pitch(epilogue.residual)
    if bias is not None and (not bias.is_contiguous() or bias.data_ptr() % 4):
        bias = bias.clone()
    if (y := epilogue.out) is None or not pixel_pitch(y):
        y = empty_pixels(x, channels, *size)
    tall, wide = best_tile(pixels, channels, stream.device.processor_count)
    has_windows = any(reaches) or max(window.stride) > 1
    length = math.prod(window.kernel) * tap_values
    maps = [
        _windows(x, window, tall) if has_windows else _lines(x, tall),
        TensorMap(
            weight.data_ptr(), (length - tap_values + x.shape[1], channels), (2 * length,), wide
        ),
        _lines(y if residual is None else residual, tall),
        _lines(y, tall),
    ]
    sizes = pixels, *size, channels, x.shape[1], tap_values
    integers = has_windows, residual is not None, *sizes, *window.packed
    fields = b"".join(map(stream.device.encoded, maps)), address_of(bias), integers, epilogue.packed
    tiles = math.ceil(pixels / tall) * math.ceil(channels / wide)
    stream.launch(
        Kernel("hopper", f"product_{tall}x{wide}", half=True, hopper_bytes=_SHARED_BYTES),
        (min(tiles, stream.device.processor_count),),
        (_THREADS,),
        np.array(fields, _PRODUCT),
    )
    return y


def best_tile(pixels: int, channels: int, processors: int) -> tuple[int, int]:
    """A step takes as long as its loads do. Small tiles need more, but share out more evenly."""

    def cost(tile: tuple[int, int]) -> int:
        tiles = math.ceil(pixels / tile[0]) * math.ceil(channels / tile[1])
        return math.ceil(tiles / processors) * sum(tile)

    return min(TILES, key=cost)


def _with_even_pitch(x: Tensor) -> Tensor:
    return x if pixel_pitch(x) else empty_pixels(x, *x.shape[1:]).copy_(x)


def _pitch_bytes(x: Tensor) -> int:
    return 2 * (pixel_pitch(x) or GROUP)


def _lines(x: Tensor, count: int) -> TensorMap:
    sizes = x.shape[1], x.numel() // x.shape[1]
    return TensorMap(x.data_ptr(), sizes, (_pitch_bytes(x),), count)


def _windows(x: Tensor, window: SlidingWindow, count: int) -> TensorMap:
    (rows, channels, height, width), pitch = x.shape, _pitch_bytes(x)
    first = tuple(-pad for pad in window.before[::-1])
    last = tuple(pad - reach for pad, reach in zip(window.after, window.reach, strict=True))[::-1]
    sizes, pitches = (channels, width, height, rows), (pitch, width * pitch, height * width * pitch)
    return TensorMap(x.data_ptr(), sizes, pitches, count, (first, last, tuple(window.stride[::-1])))
