"""Elementwise operators, activations, casts, quantisation and plain products."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...onnx_graph import NO_BOUND
from ..kernels.epilogue import Activation
from ..kernels.passes import multiply
from .registry import OPERATORS, OnnxNode, TorchOp, operator, torch_type

_DIRECT: dict[str, TorchOp] = {
    **{
        name: getattr(torch, name.lower())
        for name in "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor "
        "IsNaN Log Log1p MatMul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh "
        "Where".split()
    },
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": lambda *values: functools.reduce(torch.maximum, values),
    "Mean": lambda *values: functools.reduce(torch.add, values) / len(values),
    "Min": lambda *values: functools.reduce(torch.minimum, values),
    "Mish": functional.mish,
    "Mul": multiply,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Silu": functional.silu,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sum": lambda *values: functools.reduce(torch.add, values),
    "Xor": torch.logical_xor,
}
OPERATORS.update(dict.fromkeys(_DIRECT, lambda node: _DIRECT[node.proto.op_type]))


@operator("Div")
def _divide(node: OnnxNode) -> TorchOp:
    rounding = None if node.example().is_floating_point() else "trunc"
    return lambda a, b: torch.div(a, b, rounding_mode=rounding)


@operator("Mod")
def _remainder(node: OnnxNode) -> TorchOp:
    return torch.fmod if node.attribute("fmod") else torch.remainder


@operator("IsInf")
def _is_infinite(node: OnnxNode) -> TorchOp:
    below, above = node.attribute("detect_negative", 1), node.attribute("detect_positive", 1)
    return lambda x: x.isneginf() & bool(below) | x.isposinf() & bool(above)


def clip_bounds(node: OnnxNode) -> list[Any]:
    """They are attributes before opset 11, and inputs since. None is no bound."""
    bounds = node.number(1, "min"), node.number(2, "max")
    # Torch refuses so large a bound in fp16.
    return [None if bound is None or abs(bound) >= NO_BOUND else bound for bound in bounds]


@operator("Clip")
def _clip(node: OnnxNode) -> TorchOp:
    if not all(node.is_constant[1:]):
        return torch.clamp
    low, high = clip_bounds(node)
    return lambda x: x if low is None and high is None else x.clamp(low, high)


@operator("LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "Swish")
def _activation_with_alpha(node: OnnxNode) -> TorchOp:
    activations: dict[str, TorchOp] = {
        "Celu": functional.celu,
        "Elu": functional.elu,
        "LeakyRelu": functional.leaky_relu,
        "Swish": lambda x, alpha: functional.silu(x) if alpha == 1 else x * (x * alpha).sigmoid(),
        "ThresholdedRelu": lambda x, alpha: functional.threshold(x, alpha, 0),
    }
    kind = node.proto.op_type
    alpha = node.attribute("alpha", 0.01 if kind == "LeakyRelu" else 1.0)
    return lambda x: activations[kind](x, alpha)


@operator("Selu")
def _selu(node: OnnxNode) -> TorchOp:
    alpha, gamma = node.attribute("alpha", 1.67326319), node.attribute("gamma", 1.05070102)
    return lambda x: functional.elu(x, alpha) * gamma


@operator("HardSigmoid")
def _hard_sigmoid(node: OnnxNode) -> TorchOp:
    alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    if math.isclose(alpha, 1 / 6, rel_tol=1e-5) and beta == 0.5:
        return functional.hardsigmoid
    return lambda x: (x * alpha + beta).clamp(0, 1)


@operator("Gelu")
def _gelu(node: OnnxNode) -> TorchOp:
    # rewrites/formulas.py adds "sigmoid".
    return Activation("gelu " + node.choice("approximate", "none", "tanh", "sigmoid")).__call__


@operator("Cast", "CastLike")
def _cast(node: OnnxNode) -> TorchOp:
    node.resolved.add(1)
    dtype = node.example(1).dtype if node.has(1) else torch_type(node.attribute("to"))
    return lambda x: x.to(dtype)


@operator("Dropout")
def _dropout(node: OnnxNode) -> TorchOp:
    node.resolved.add(1)
    node.require(not node.number(2), "training_mode")
    if len(node.proto.output) == 1:
        return lambda x: x
    return lambda x: (x, torch.ones_like(x, dtype=torch.bool))


@operator("Einsum")
def _einsum(node: OnnxNode) -> TorchOp:
    equation = node.attribute("equation")
    return lambda *values: torch.einsum(equation, *values)


@operator("QuantizeLinear", "DequantizeLinear")
def _quantise(node: OnnxNode) -> TorchOp:
    for option in ("block_size", "output_dtype", "precision"):
        node.choice(option, 0)
    shape = [1] * node.example().ndim
    if (count := math.prod(node.example(1).shape)) > 1:
        shape[node.attribute("axis", 1)] = count

    def quantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        limits = torch.iinfo(dtype := torch.uint8 if zero is None else zero.dtype)
        steps: Tensor = torch.round(x / scale.reshape(shape)).float() + offset(zero)
        return steps.clamp(limits.min, limits.max).to(dtype)

    def dequantise(x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
        result: Tensor = (x.float() - offset(zero)) * scale.reshape(shape)
        return result.to(scale.dtype)

    def offset(zero: Tensor | None) -> Any:
        return 0 if zero is None else zero.reshape(shape).float()

    return quantise if node.proto.op_type == "QuantizeLinear" else dequantise
