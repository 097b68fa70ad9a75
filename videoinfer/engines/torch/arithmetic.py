"""Operators that work element by element, and reductions."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from .node import OPERATORS, Call, Node, operator

_DIRECT: dict[str, Call] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *values: functools.reduce(torch.maximum, values),
    "Min": lambda *values: functools.reduce(torch.minimum, values),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Silu": functional.silu,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
OPERATORS.update(dict.fromkeys(_DIRECT, lambda node: _DIRECT[node.kind]))


@operator("Div")
def _divide(node: Node) -> Call:
    rounding = None if node.example().is_floating_point() else "trunc"
    return lambda a, b: torch.div(a, b, rounding_mode=rounding)


@operator("Mod")
def _remainder(node: Node) -> Call:
    return torch.fmod if node.attribute("fmod") else torch.remainder


@operator("Clip")
def _clip(node: Node) -> Call:
    low, high = node.constant(1, "min"), node.constant(2, "max")
    return lambda x: x if low is None and high is None else x.clamp(low, high)


@operator("LeakyRelu")
def _leaky_relu(node: Node) -> Call:
    slope = node.attribute("alpha", 0.01)
    return lambda x: functional.leaky_relu(x, slope)


@operator("HardSigmoid")
def _hard_sigmoid(node: Node) -> Call:
    alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    return lambda x: (x * alpha + beta).clamp(0, 1)


@operator("Gelu")
def _gelu(node: Node) -> Call:
    approximate = node.attribute("approximate", "none")
    return lambda x: functional.gelu(x, approximate=approximate)


@operator("Cast")
def _cast(node: Node) -> Call:
    numpy_type = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    dtype = torch.from_numpy(np.empty(0, numpy_type)).dtype
    return lambda x: x.to(dtype)


@operator("Softmax")
def _softmax(node: Node) -> Call:
    if node.opset >= 13:
        axis = node.attribute("axis", -1)
        return lambda x: x.softmax(axis)
    first_axis = node.attribute("axis", 1)
    return lambda x: x.flatten(first_axis).softmax(-1).reshape(x.shape)


@operator("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceL2")
def _reduce(node: Node) -> Call:
    reductions: dict[str, Call] = {
        "ReduceL2": torch.linalg.vector_norm,
        "ReduceMax": torch.amax,
        "ReduceMean": torch.mean,
        "ReduceMin": torch.amin,
        "ReduceSum": torch.sum,
    }
    reduce, axes = reductions[node.kind], node.constant(1, "axes")
    node.require(axes or not node.attribute("noop_with_empty_axes"), "noop_with_empty_axes")
    axes, keep = axes or list(range(node.example().ndim)), bool(node.attribute("keepdims", 1))
    return lambda x: reduce(x, dim=axes, keepdim=keep).to(x.dtype)


@operator("ArgMax")
def _arg_max(node: Node) -> Call:
    node.require(not node.attribute("select_last_index"), "select_last_index")
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    return lambda x: x.argmax(axis, keep)


@operator("TopK")
def _top_k(node: Node) -> Call:
    count = int(np.ravel(node.constant(1, "k"))[0])
    axis, largest = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    return lambda x: tuple(x.topk(count, axis, largest))


@operator("CumSum")
def _cumulative_sum(node: Node) -> Call:
    node.require(not (node.attribute("exclusive") or node.attribute("reverse")), "these options")
    axis = int(np.ravel(node.constant(1))[0])
    return lambda x: x.cumsum(axis, dtype=x.dtype)


@operator("Einsum")
def _einsum(node: Node) -> Call:
    equation = node.attribute("equation")
    return lambda *values: torch.einsum(equation, *values)


@operator("QuantizeLinear", "DequantizeLinear")
def _quantise(node: Node) -> Call:
    node.require(not (node.attribute("block_size") or node.attribute("output_dtype")), "blocks")
    shape = [1] * node.example().ndim
    if (count := math.prod(node.example(1).shape)) > 1:
        shape[node.attribute("axis", 1)] = count

    def quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        limits = torch.iinfo(dtype := torch.uint8 if zero is None else zero.dtype)
        steps: Tensor = torch.round(x / scale.reshape(shape)) + offset(zero)
        return steps.clamp(limits.min, limits.max).to(dtype)

    def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        result: Tensor = (x.to(scale.dtype) - offset(zero)) * scale.reshape(shape)
        return result

    def offset(zero: Tensor | None) -> Any:
        return 0 if zero is None else zero.reshape(shape)

    return quantise if node.kind == "QuantizeLinear" else dequantise
