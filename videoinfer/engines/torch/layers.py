"""Convolution, pooling and normalisation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .hopper import Window
from .kernels import Activation, Epilogue, mean_of_pixels, normalised, pooled
from .operators import OnnxNode, TorchOp, operator
from .products import convolved, linear, linear_epilogue


def window_padding(node: OnnxNode, kernel: list[int]) -> tuple[list[int], list[int]]:
    """The padding before and after the height and the width."""
    node.require(node.example().ndim == 4, "other than two spatial dimensions")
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
    smaller, larger = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return (smaller, larger) if mode == "SAME_UPPER" else (larger, smaller)


def _padded(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    return functional.pad(x, (before[1], after[1], before[0], after[0]), value=value)


def window_of(node: OnnxNode) -> Window:
    kernel = list(node.example(1).shape[2:])
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    return Window(kernel, strides, dilations, *window_padding(node, kernel))


def activation_of(node: OnnxNode) -> Activation:
    """That which epilogues.py has given a Conv or a Gemm."""
    return Activation(*map(node.attribute, Activation._fields, Activation()))


@operator("Conv")
def _convolution(node: OnnxNode) -> TorchOp:
    """Its call may be given the rest of an `Epilogue` by keyword, as may a Gemm's."""
    window, groups, activation = window_of(node), node.attribute("group", 1), activation_of(node)
    return lambda x, weight, bias=None, **rest: convolved(
        x, weight, window, groups, Epilogue(bias, activation, **rest)
    )


@operator("ConvTranspose")
def _transposed_convolution(node: OnnxNode) -> TorchOp:
    implicit = node.attribute("output_shape") or node.attribute("auto_pad", "").startswith("SAME")
    before, after = window_padding(node, list(node.example(1).shape[2:]))
    node.require(before == after and not implicit, "uneven or implicit padding")
    strides, dilations = node.attribute("strides", [1, 1]), node.attribute("dilations", [1, 1])
    extra, groups = node.attribute("output_padding", [0, 0]), node.attribute("group", 1)
    return lambda x, weight, bias=None: functional.conv_transpose2d(
        x, weight, bias, strides, before, extra, groups, dilations
    )


@operator("MaxPool")
def _max_pool(node: OnnxNode) -> TorchOp:
    node.require(len(node.proto.output) == 1, "an output of indices")
    kernel, strides = node.attribute("kernel_shape"), node.attribute("strides", [1, 1])
    dilations, ceil = node.attribute("dilations", [1, 1]), bool(node.attribute("ceil_mode"))
    before, after = window_padding(node, kernel)
    if before == after and all(2 * pad <= side for pad, side in zip(before, kernel, strict=True)):
        return _pooling(
            node, lambda x: functional.max_pool2d(x, kernel, strides, before, dilations, ceil)
        )
    return lambda x: functional.max_pool2d(
        _padded(x, before, after, float("-inf")), kernel, strides, 0, dilations, ceil
    )


@operator("AveragePool")
def _average_pool(node: OnnxNode) -> TorchOp:
    kernel, strides = node.attribute("kernel_shape"), node.attribute("strides", [1, 1])
    before, after = window_padding(node, kernel)
    node.require(before == after, "uneven padding")
    node.require(node.attribute("dilations", [1, 1]) == [1, 1], "dilation")
    ceil = bool(node.attribute("ceil_mode"))
    count_padding = bool(node.attribute("count_include_pad"))
    return _pooling(
        node, lambda x: functional.avg_pool2d(x, kernel, strides, before, ceil, count_padding)
    )


def _pooling(node: OnnxNode, plain: TorchOp) -> TorchOp:
    """Through our own kernel, if the window is a plain square."""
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
    return lambda x: pooled(plain, x, kernel[0], strides[0], pads[0], is_mean)


@operator("GlobalAveragePool")
def _global_average_pool(node: OnnxNode) -> TorchOp:
    return mean_of_pixels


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
    node.require(not node.attribute("training_mode"), "training_mode")
    epsilon = node.attribute("epsilon", 1e-5)
    return lambda x, scale, bias, mean, variance: functional.batch_norm(
        x, mean, variance, scale, bias, eps=epsilon
    )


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
            results = normalised(x, scale, bias, epsilon, None, keeps_sum=False)
        return results[0] if results else functional.layer_norm(x, shape, scale, bias, epsilon)

    return normalise
