"""Convolution, pooling and normalisation."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.epilogue import Activation, Epilogue
from ..kernels.launch import SlidingWindow
from ..kernels.passes import fused_layer_norm, mean_of_pixels, pool_square
from ..kernels.products import convolve, linear, linear_epilogue
from .registry import OnnxNode, TorchOp, Translation, operator


def window_padding(node: OnnxNode, kernel: list[int]) -> tuple[list[int], list[int]]:
    """The padding before and after the height and the width."""
    node.require(node.example().ndim == 4, "over two spatial dimensions")
    mode = node.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = node.attribute("pads", [0] * 4)
        return pads[:2], pads[2:]
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    totals = [
        max(0, (size - 1) // stride * stride + (extent - 1) * dilation + 1 - size)
        for size, stride, extent, dilation in zip(
            node.example().shape[2:], strides, kernel, dilations, strict=True
        )
    ]
    return _halves(totals, mode)


def _halves(totals: list[int], mode: str) -> tuple[list[int], list[int]]:
    smaller, larger = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)


def _also_in_one_dimension(translate: Translation) -> Translation:
    """Runs a window along a line as one over a picture that is one pixel high."""

    def raised(value: Any) -> Any:
        return value[:, :, None] if isinstance(value, Tensor) and value.ndim == 3 else value

    def either(node: OnnxNode) -> TorchOp:
        if node.example().ndim != 3:
            return translate(node)
        proto = copy.copy(node.proto)
        for item in proto.attribute:
            height = int(item.name not in ("pads", "output_padding"))
            item.ints[:] = [each for width in item.ints for each in (height, width)]
        call = translate(replace(node, proto=proto, inputs=[*map(raised, node.inputs)]))
        return lambda *inputs, **rest: call(
            *map(raised, inputs), **{name: raised(value) for name, value in rest.items()}
        ).squeeze(2)

    return either


def _padded(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    return functional.pad(x, (before[1], after[1], before[0], after[0]), value=value)


def window_of(node: OnnxNode) -> SlidingWindow:
    kernel = list(node.example(1).shape[2:])
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    return SlidingWindow(kernel, strides, dilations, *window_padding(node, kernel))


def activation_of(node: OnnxNode) -> Activation:
    """The one that `with_epilogues` has given a Conv or a Gemm."""
    return Activation(*map(node.attribute, Activation._fields, Activation()))


@operator("Conv")
@_also_in_one_dimension
def _convolution(node: OnnxNode) -> TorchOp:
    """Its call may be given the rest of an `Epilogue` by keyword, as may a Gemm's."""
    window, groups, activation = window_of(node), node.attribute("group", 1), activation_of(node)
    return lambda x, weight, bias=None, **rest: convolve(
        x, weight, window, groups, Epilogue(bias, activation, **rest)
    )


@operator("ConvTranspose")
@_also_in_one_dimension
def _transposed_convolution(node: OnnxNode) -> TorchOp:
    kernel = list(node.example(1).shape[2:])
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    extra, groups = node.attribute("output_padding", [0, 0]), node.attribute("group", 1)
    before, after = window_padding(node, kernel)
    sides, mode = np.array(node.example().shape[2:]), node.attribute("auto_pad", "NOTSET")
    if (wanted := node.attribute("output_shape")) or mode.startswith("SAME"):
        whole = (sides - 1) * strides + (np.array(kernel) - 1) * dilations + 1 + extra
        totals = whole - (wanted[-2:] if wanted else sides * strides)
        node.require(min(totals) >= 0, "an output that is larger than its windows cover")
        before, after = _halves(totals.tolist(), mode)
    # Torch takes as much from each side, so what one side loses beyond that is cut off afterwards.
    even = np.minimum(before, after)
    cuts = (even - before).tolist(), (even - after).tolist()
    options = strides, even.tolist(), extra, groups, dilations

    def convolve_transposed(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        y = functional.conv_transpose2d(x, weight, bias, *options)
        return y if before == after else _padded(y, *cuts)

    return convolve_transposed


@operator("MaxPool")
@_also_in_one_dimension
def _max_pool(node: OnnxNode) -> TorchOp:
    node.require(len(node.proto.output) == 1, "an output of indices")
    kernel, strides = node.attribute("kernel_shape"), node.attribute("strides", [1, 1])
    dilations, ceil = node.attribute("dilations", [1, 1]), bool(node.attribute("ceil_mode"))
    before, after = window_padding(node, kernel)
    if _suits_torch(before, after, kernel):
        return _pooling(
            node, lambda x: functional.max_pool2d(x, kernel, strides, before, dilations, ceil)
        )
    return lambda x: functional.max_pool2d(
        _padded(x, before, after, float("-inf")), kernel, strides, 0, dilations, ceil
    )


@operator("AveragePool")
@_also_in_one_dimension
def _average_pool(node: OnnxNode) -> TorchOp:
    kernel, strides = node.attribute("kernel_shape"), node.attribute("strides", [1, 1])
    before, after = window_padding(node, kernel)
    node.require(node.attribute("dilations", [1, 1]) == [1, 1], "dilation")
    ceil = bool(node.attribute("ceil_mode"))
    count_padding = bool(node.attribute("count_include_pad"))
    if _suits_torch(before, after, kernel):
        return _pooling(
            node, lambda x: functional.avg_pool2d(x, kernel, strides, before, ceil, count_padding)
        )
    node.require(not ceil, "both uneven padding and ceil_mode")

    def mean(x: Tensor, padding: float = 0) -> Tensor:
        return functional.avg_pool2d(_padded(x, before, after, padding), kernel, strides)

    shares = mean(torch.ones(1, *node.example().shape[2:]), count_padding)
    shares = shares.to(node.device, node.example().dtype)
    return lambda x: mean(x) / shares


def _suits_torch(before: list[int], after: list[int], kernel: list[int]) -> bool:
    """Whether its pooling takes this padding."""
    return before == after and all(2 * p <= side for p, side in zip(before, kernel, strict=True))


def _pooling(node: OnnxNode, plain: TorchOp) -> TorchOp:
    """Through a custom kernel, if the window is a plain square."""
    kernel, strides = node.attribute("kernel_shape"), node.attribute("strides", [1, 1])
    pads, is_mean = window_padding(node, kernel)[0], node.proto.op_type == "AveragePool"
    is_square = all(first == second for first, second in (kernel, strides, pads))
    is_ragged = any(
        (side + 2 * pads[0] - kernel[0]) % strides[0] for side in node.example().shape[2:]
    )
    is_plain = node.attribute("dilations", [1, 1]) == [1, 1]
    is_plain &= not (is_ragged and node.attribute("ceil_mode"))
    if not (is_square and is_plain) or (is_mean and pads[0]):
        return plain
    return lambda x: pool_square(plain, x, kernel[0], strides[0], pads[0], is_mean)


@operator("GlobalAveragePool")
def _global_average_pool(node: OnnxNode) -> TorchOp:
    return mean_of_pixels


@operator("Col2Im")
def _fold(node: OnnxNode) -> TorchOp:
    size, kernel, pads = node.constant(1), node.constant(2), node.attribute("pads", [0] * 4)
    node.require(len(size) == 2, "other than two spatial dimensions")
    node.require(pads[:2] == pads[2:], "uneven padding")
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    return lambda x: functional.fold(x, size, kernel, dilations, pads[:2], strides)


@operator("Gemm")
def _gemm(node: OnnxNode) -> TorchOp:
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    transpose_a, transpose_b = node.attribute("transA"), node.attribute("transB")
    activation = activation_of(node)

    def multiply(a: Tensor, b: Tensor, c: Tensor | None = None, **rest: Any) -> Tensor:
        a, b = a.T if transpose_a else a, b if transpose_b else b.T
        if alpha == beta == 1 and (c is None or c.shape == b.shape[:1]):
            return linear(a, b, Epilogue(c, activation, **rest))
        y = a @ b.T * alpha if c is None else torch.addmm(c, a, b.T, beta=beta, alpha=alpha)
        return linear_epilogue(y, Epilogue(None, activation, **rest))

    return multiply


@operator("BatchNormalization")
def _batch_norm(node: OnnxNode) -> TorchOp:
    epsilon, count = node.attribute("epsilon", 1e-5), len(node.proto.output)
    if count == 1 and not node.attribute("training_mode"):
        return lambda x, scale, bias, mean, variance: functional.batch_norm(
            x, mean, variance, scale, bias, eps=epsilon
        )
    # Weight standardisation, as in BiT and NFNet, is exported so. On images it would mix them.
    node.require(node.is_constant[0], "training_mode")
    momentum, axes = node.attribute("momentum", 0.9), [0, *range(2, node.example().ndim)]

    def standardise(x: Tensor, scale: Tensor, bias: Tensor, *earlier: Tensor) -> tuple[Tensor, ...]:
        own = x.mean(axes), x.var(axes, correction=0)
        running = (new.lerp(old, momentum) for new, old in zip(own, earlier, strict=True))
        return (functional.batch_norm(x, *own, scale, bias, eps=epsilon), *running, *own)[:count]

    return standardise


@operator("InstanceNormalization")
def _instance_norm(node: OnnxNode) -> TorchOp:
    epsilon = node.attribute("epsilon", 1e-5)
    return lambda x, scale, bias: functional.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(node: OnnxNode) -> TorchOp:
    node.require(len(node.proto.output) == 1, "outputs of statistics")
    shape = node.example().shape[node.attribute("axis", -1) :]
    epsilon = node.attribute("epsilon", 1e-5)

    def normalise(x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        results = None
        if len(shape) == 1 and scale is not None:
            results = fused_layer_norm(x, scale, bias, epsilon, None, keeps_sum=False)
        return results[0] if results else functional.layer_norm(x, shape, scale, bias, epsilon)

    return normalise
