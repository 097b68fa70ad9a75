"""Convolutions and matrix products through `kernels/convolution.cu`, with each row's weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...devices.gpu import Argument, GpuDevice, GpuStream, Kernel
from .kernels.epilogue import EPILOGUE, Activation, Epilogue
from .kernels.hopper import has_warp_groups
from .kernels.launch import GROUP, SlidingWindow, address_of, empty_pixels
from .kernels.products import as_pixels, from_pixels
from .operators.layers import activation_of, window_of
from .operators.registry import OnnxNode
from .weights import WeightSlot

# `struct Layer` of the kernels.
_LAYER = np.dtype(
    [
        ("addresses", "u8", 4),
        ("offsets", "i8", 2),
        ("width_reciprocal", "u8"),
        ("integers", "i4", 23),
        ("epilogue", EPILOGUE),
    ]
)
_THREADS, _DEPTHWISE_LINES, _SQUARE = 128, 2, 7
# The pixels and output channels that a block can take.
TILES = (64, 32), (64, 64), (64, 128), (128, 16), (128, 32), (128, 64), (128, 96), (128, 128)
# Products for each value that is read or written. Beyond it, cuDNN's arithmetic gains more than
# its separate passes for the bias and the activation cost.
_MAX_LIGHT_INTENSITY = 200
# `kernels/hopper.cu` takes input channels 64 at a time, so for 32 it is twice as slow as these.
_MAX_NARROW_CHANNELS = 32


def has_tensor_cores(device: GpuDevice) -> bool:
    """Whether it has the instructions of `kernels/tensor_cores.cuh`."""
    return device.platform == "cuda" and float(device.architecture) >= 8


class WeightTable(NamedTuple):
    """The address of each row's block of weights, in device memory at `pointer`."""

    stream: GpuStream
    pointer: int
    rows: int

    def launch(
        self, function: str, blocks: int, *arguments: Argument, file: str = "convolution"
    ) -> None:
        """Run so many blocks of threads for each row."""
        kernel = Kernel(file, function, half=True)
        self.stream.launch(kernel, (blocks, 1, self.rows), (_THREADS,), *arguments)

    def gathered(self, slot: WeightSlot, beside: Tensor) -> Tensor:
        """A copy of each row's weight, with the rows as a new first axis."""
        count = math.ceil(slot.nbytes / 16)
        copies = beside.new_empty((self.rows, count * 16), dtype=torch.uint8)
        source = np.uint64(self.pointer), np.uint64(slot.start)
        blocks = math.ceil(count / _THREADS)
        self.launch(
            "gather_weights", blocks, np.uint64(copies.data_ptr()), np.int32(count), *source
        )
        values = copies.view(getattr(torch, slot.dtype))
        return values.as_strided((self.rows, *slot.shape), (values.stride(0), *slot.strides))


@dataclass(frozen=True)
class CustomLayer:
    """A Conv, ConvTranspose or Gemm as the custom kernels run it, for one shape of input.

    Attributes:
        in_values: The size of one row of its input.
        out_size: The height and width of a convolution's result.
    """

    weight: WeightSlot
    bias: WeightSlot | None
    in_values: int
    out_channels: int
    out_size: Sequence[int]
    window: SlidingWindow = SlidingWindow()  # noqa: RUF009
    activation: Activation = Activation()  # noqa: RUF009

    @classmethod
    def of(cls, node: OnnxNode, weight: WeightSlot, bias: WeightSlot | None) -> "CustomLayer":
        shape, kernel = node.example().shape, weight.shape[2:]
        channels = weight.shape[weight.kind in ("transposed", "columns")]
        # The kernels would read past the weights.
        inputs = weight.shape[weight.kind in ("dense", "rows")]
        given = shape[1] if kernel else shape[-1]
        node.require(given == inputs, f"{given} values for weights that take {inputs}")
        values = math.prod(shape[1:])
        window, size = SlidingWindow(), (1, math.prod(shape[1:-1]))
        if weight.kind == "transposed":
            size = shape[2], shape[3]
        elif kernel:
            window = window_of(node)
            size = window.result_size(shape[2:])
            node.require(min(size) > 0, "an input that is smaller than its kernel")
        return cls(weight, bias, values, channels, size, window, activation_of(node))

    @property
    def products(self) -> int:
        """The multiplications for one row, with those that fill up its last tile."""
        tile = TILES[0][0]
        return math.prod(self.weight.shape) * math.ceil(math.prod(self.out_size) / tile) * tile

    @property
    def values(self) -> int:
        """How many it reads and writes for one row, apart from its weights."""
        return self.in_values + self.out_channels * math.prod(self.out_size)

    def is_fastest(self, device: GpuDevice) -> bool:
        """Whether these kernels beat the others even on a batch with one set of weights."""
        if has_warp_groups(device) and self.weight.kind in ("dense", "rows", "columns"):
            return self.weight.shape[self.weight.kind != "columns"] <= _MAX_NARROW_CHANNELS
        is_light = self.products <= _MAX_LIGHT_INTENSITY * self.values
        return is_light and (self.weight.kind == "depthwise" or not self.activation.is_gelu)

    def __call__(self, x: Tensor, table: WeightTable | None, **rest: Any) -> Tensor:
        """Without a table it only makes a result of the right shape. `rest` is of an `Epilogue`."""
        epilogue = Epilogue(None, self.activation, **rest)
        if len(self.weight.shape) == 4:
            return self._with_epilogue(x, table, epilogue)
        residual = None if epilogue.residual is None else as_pixels(epilogue.residual, len(x))
        y = self._with_epilogue(as_pixels(x, len(x)), table, epilogue._replace(residual=residual))
        return from_pixels(y, x)

    def _with_epilogue(self, x: Tensor, table: WeightTable | None, epilogue: Epilogue) -> Tensor:
        """An epilogue that the kernel lacks gets a pass of its own."""
        adds_to_depthwise = self.weight.kind == "depthwise" and epilogue.residual is not None
        if adds_to_depthwise or self.activation.is_gelu:
            return epilogue(self._convolved(x, table, Epilogue()))
        return self._convolved(x, table, epilogue)

    def _convolved(self, x: Tensor, table: WeightTable | None, epilogue: Epilogue) -> Tensor:
        down, across = self.weight.shape[2:] if self.weight.kind == "transposed" else (1, 1)
        height, width = self.out_size
        if (y := epilogue.out) is None:
            y = empty_pixels(x, self.out_channels, height * down, width * across)
        if table is None:
            return y.zero_()
        x = _in_groups(x, table)
        if down == across == 1:
            self._launch(x, y, table, epilogue)
            return y
        # Each of its taps is a 1x1 convolution that fills a lattice of the output.
        for line, column in np.ndindex(down, across):
            taps = line * self.weight.strides[2] + column * self.weight.strides[3]
            self._launch(
                x, y[:, :, line::down, column::across], table, epilogue, taps * x.element_size()
            )
        return y

    def _launch(
        self, x: Tensor, y: Tensor, table: WeightTable, epilogue: Epilogue, skipped_bytes: int = 0
    ) -> None:
        height, width = self.out_size
        residual = None if epilogue.residual is None else _in_groups(epilogue.residual, table)
        pitches = _pitches(x) + _pitches(y) + _pitches(y if residual is None else residual)
        layer = np.array(
            (
                (table.pointer, x.data_ptr(), y.data_ptr(), address_of(residual)),
                (self.weight.start + skipped_bytes, self.bias.start if self.bias else -1),
                -(-(1 << 40) // width),
                (*pitches, *x.shape[1:], *y.shape[1:], *self.window.packed),
                epilogue.packed,
            ),
            _LAYER,
        )
        is_depthwise = self.weight.kind == "depthwise"
        is_plain = {*self.window.stride, *self.window.dilation} == {1}
        if is_depthwise and is_plain and self.weight.shape[2:] == (7, 7):
            threads = math.ceil(height / _SQUARE) * math.ceil(width / _SQUARE) * self.out_channels
            table.launch("depthwise_7x7", math.ceil(threads / _THREADS), layer, file="depthwise")
        elif is_depthwise:
            function = "depthwise_3x3" if self.weight.shape[2:] == (3, 3) else "depthwise"
            threads = math.ceil(height / _DEPTHWISE_LINES) * width * _groups(self.out_channels)
            table.launch(function, math.ceil(threads / _THREADS), layer)
        else:
            pixels, channels = best_tile(table, height * width, self.out_channels)
            blocks = math.ceil(height * width / pixels) * math.ceil(self.out_channels / channels)
            table.launch(f"convolve_{pixels}x{channels}", blocks, layer)


def best_tile(table: WeightTable, pixels: int, channels: int) -> tuple[int, int]:
    """Large tiles load less for each product, and small ones waste less and fill the GPU sooner.

    The costs are fitted to the times of layers on an H100, and lose 3% to the best choice there.
    """

    def cost(tile: tuple[int, int]) -> float:
        blocks = table.rows * math.ceil(pixels / tile[0]) * math.ceil(channels / tile[1])
        waves = math.ceil(blocks / table.stream.device.processor_count)
        return (waves + 1) * (tile[0] * tile[1] / 128 + tile[0] + tile[1] / 2 + 64)

    return min(TILES, key=cost)


def _groups(channels: int) -> int:
    return -(-channels // GROUP)


def _pitches(x: Tensor) -> list[int]:
    return [x.stride(axis) // GROUP for axis in (0, 2, 3)]


def _in_groups(x: Tensor, table: WeightTable) -> Tensor:
    """Itself if each pixel's channels lie together from the start of a group, and else a copy."""
    (_, channels, height, width), steps = x.shape, x.stride()
    is_aligned = all(steps[axis] % GROUP == 0 or x.shape[axis] == 1 for axis in (0, 2, 3))
    if is_aligned and (steps[1] == 1 or channels == 1) and x.data_ptr() % 16 == 0:
        return x
    packed, count = empty_pixels(x, channels, height, width), height * width * _groups(channels)
    table.launch(
        "pack_channels",
        math.ceil(count / _THREADS),
        np.uint64(packed.data_ptr()),
        np.int32(count),
        np.uint64(x.data_ptr()),
        np.int32(channels),
        np.int32(width),
        np.uint64(steps[0]),
        *map(np.int32, steps[1:]),
    )
    return packed
