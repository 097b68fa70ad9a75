"""ONNX operators as torch calls: the registry, arithmetic and shapes. Other files add the rest.

Note [What a call may do]: a CUDA graph captures it, so it reads no value back, uploads nothing, and
its results' shapes follow from its inputs' shapes. Tables are made while translating, on
`OnnxNode.device`. Any value that decides a shape is read through `OnnxNode.constant`, which refuses
one that depends on the image.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import ModelError
from ..onnx_graph import NO_BOUND, attribute_of
from .kernels import Activation, concat, multiply

TorchOp = Callable[..., Any]
Translation = Callable[["OnnxNode"], TorchOp]
OPERATORS: dict[str, Translation] = {}


def operator(*names: str) -> Callable[[Translation], Translation]:
    """Register a translation. Its result is called with the inputs not read through `constant`."""

    def register(translate: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translate))
        return translate

    return register


def as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A call gives a single output as it is, and several as a tuple."""
    return results if isinstance(results, tuple) else (results,)


def tensor_of(proto: onnx.TensorProto) -> torch.Tensor:
    _torch_type(proto.data_type)
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


def _torch_type(onnx_type: int) -> torch.dtype:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx_type)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        name = onnx.TensorProto.DataType.Name(onnx_type).lower()
        raise ModelError(f"the torch engine does not support the type {name}")
    return torch.from_numpy(np.empty(0, dtype)).dtype


@dataclass
class OnnxNode:
    """An ONNX node, with the values that its inputs have for one input shape."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Tensor | None]
    is_constant: Sequence[bool]
    # The inputs that the translation has read already, and that its call is not given.
    resolved: set[int] = field(default_factory=set)
    # Those of them whose values it has read, and not just their shapes.
    values_read: set[int] = field(default_factory=set)

    @classmethod
    def with_values(
        cls, proto: onnx.NodeProto, opset: int, inputs: Sequence[Tensor | None]
    ) -> Self:
        """A node that may read any input's value, since all are known."""
        return cls(proto, opset, inputs, [True] * len(inputs))

    @property
    def device(self) -> torch.device:
        """Where its call runs. One that reads only constants runs on the CPU."""
        devices = (value.device for value in self.inputs if value is not None)
        return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))

    def has(self, index: int) -> bool:
        """Whether an optional input is given."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute_of(self.proto, name, default)

    def example(self, index: int = 0) -> torch.Tensor:
        """An input whose shape and type, but not content, hold for every run."""
        value = self.inputs[index]
        assert value is not None
        return value

    def constant(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input as Python numbers, or the attribute that older opsets have in its place."""
        if self.has(index):
            return self.constant_tensor(index).tolist()
        self.resolved.add(index)
        return self.attribute(attribute, default)

    def constant_tensor(self, index: int) -> Tensor:
        self.require(self.is_constant[index], f"an input {index} that depends on the image")
        self.resolved.add(index)
        self.values_read.add(index)
        return self.example(index)

    def number(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """As `constant`, for one value, which exporters write with or without an axis."""
        values = np.ravel(self.constant(index, attribute, default)).tolist()
        return values[0] if values else default

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that must have one of these values, of which the first is its default."""
        value = self.attribute(name, allowed[0])
        self.require(value in allowed, f"{name} {value}")
        return value

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            kind, name = self.proto.op_type, self.proto.name or self.proto.output[0]
            raise ModelError(
                f"the torch engine does not support {kind} with {feature} (node {name})"
            )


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
    # formulas.py adds "sigmoid".
    return Activation("gelu " + node.choice("approximate", "none", "tanh", "sigmoid")).__call__


@operator("Cast", "CastLike")
def _cast(node: OnnxNode) -> TorchOp:
    node.resolved.add(1)
    dtype = node.example(1).dtype if node.has(1) else _torch_type(node.attribute("to"))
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


@operator("Shape")
def _shape(node: OnnxNode) -> TorchOp:
    # Marking the input as resolved makes the result a constant.
    node.resolved.add(0)
    shape = node.example().shape[node.attribute("start", 0) : node.attribute("end")]
    return lambda: torch.tensor(shape, dtype=torch.int64)


@operator("Size")
def _size(node: OnnxNode) -> TorchOp:
    node.resolved.add(0)
    count = node.example().numel()
    return lambda: torch.tensor(count)


@operator("EyeLike")
def _eye_like(node: OnnxNode) -> TorchOp:
    node.resolved.add(0)
    like, wanted = node.example(), node.attribute("dtype")
    ones = np.eye(like.shape[0], like.shape[1], node.attribute("k", 0))
    dtype = _torch_type(wanted) if wanted else like.dtype
    return lambda: torch.tensor(ones, dtype=dtype)


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> TorchOp:
    shape, proto = node.constant(0), node.attribute("value")
    value = torch.zeros(1) if proto is None else tensor_of(proto)
    return lambda: torch.full(shape, value.item(), dtype=value.dtype)


@operator("Range")
def _range(node: OnnxNode) -> TorchOp:
    start, stop, step = (node.number(index) for index in range(3))
    dtype = node.example().dtype
    return lambda: torch.from_numpy(np.arange(start, stop, step)).to(dtype)


@operator("Reshape")
def _reshape(node: OnnxNode) -> TorchOp:
    old, literal = node.example().shape, node.attribute("allowzero")
    shape = [size if size or literal else old[axis] for axis, size in enumerate(node.constant(1))]
    return lambda x: x.reshape(shape)


@operator("Flatten")
def _flatten(node: OnnxNode) -> TorchOp:
    shape, axis = node.example().shape, node.attribute("axis", 1)
    rows, columns = math.prod(shape[:axis]), math.prod(shape[axis:])
    return lambda x: x.reshape(rows, columns)


@operator("Squeeze")
def _squeeze(node: OnnxNode) -> TorchOp:
    axes = node.constant(1, "axes")
    return lambda x: x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> TorchOp:
    axes, shape = np.ravel(node.constant(1, "axes")).tolist(), list(node.example().shape)
    rank = len(shape) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return lambda x: x.reshape(shape)


@operator("Transpose")
def _transpose(node: OnnxNode) -> TorchOp:
    order = node.attribute("perm", list(reversed(range(node.example().ndim))))
    return lambda x: x.permute(order)


@operator("Expand")
def _expand(node: OnnxNode) -> TorchOp:
    shape = np.broadcast_shapes(node.example().shape, node.constant(1))
    return lambda x: x.expand(shape)


@operator("Tile")
def _tile(node: OnnxNode) -> TorchOp:
    repeats = node.constant(1)
    return lambda x: x.repeat(repeats)


@operator("Concat")
def _concatenate(node: OnnxNode) -> TorchOp:
    axis = node.attribute("axis")
    return lambda *parts: concat(parts, axis)


@operator("Split")
def _split(node: OnnxNode) -> TorchOp:
    axis, count = node.attribute("axis", 0), len(node.proto.output)
    length = node.example().shape[axis]
    part = math.ceil(length / count)
    sizes = node.constant(1, "split") or [
        len(range(length)[i * part :][:part]) for i in range(count)
    ]
    return lambda x: x.split(sizes, axis)


@operator("DepthToSpace", "SpaceToDepth")
def _shuffle_pixels(node: OnnxNode) -> TorchOp:
    rows, channels, height, width = node.example().shape
    side, channels_first = node.attribute("blocksize"), node.choice("mode", "DCR", "CRD") == "CRD"
    if node.proto.op_type == "SpaceToDepth":
        split = rows, channels, height // side, side, width // side, side
        order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
        shape = rows, channels * side**2, height // side, width // side
    else:
        shape = rows, channels // side**2, height * side, width * side
        depth = (shape[1], side, side) if channels_first else (side, side, shape[1])
        split = rows, *depth, height, width
        order = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    return lambda x: x.reshape(split).permute(order).reshape(shape)
