"""ONNX operators as torch calls: arithmetic, reductions and shapes. layers.py adds the rest."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from ...errors import ModelError
from .kernels import joined, multiplied

TorchOp = Callable[..., Any]
Translation = Callable[["OnnxNode"], TorchOp]
OPERATORS: dict[str, Translation] = {}


def operator(*names: str) -> Callable[[Translation], Translation]:
    """Register a translation. Its result is called with the inputs not read through `constant`."""

    def register(translate: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translate))
        return translate

    return register


def tensor_of(proto: onnx.TensorProto) -> torch.Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


@dataclass
class OnnxNode:
    """An ONNX node, with the values that its inputs have for one input shape."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Tensor | None]
    is_constant: Sequence[bool]
    # The inputs that the translation has read already, and that its call is not given.
    resolved: set[int] = field(default_factory=set)

    def attribute(self, name: str, default: Any = None) -> Any:
        found = next((item for item in self.proto.attribute if item.name == name), None)
        value = default if found is None else onnx.helper.get_attribute_value(found)
        return value.decode() if isinstance(value, bytes) else value

    def example(self, index: int = 0) -> torch.Tensor:
        """An input whose shape and type, but not content, hold for every run."""
        value = self.inputs[index]
        assert value is not None
        return value

    def constant(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input as Python numbers, or the attribute that older opsets have in its place."""
        self.resolved.add(index)
        value = self.inputs[index] if index < len(self.inputs) else None
        if value is None:
            return self.attribute(attribute, default)
        self.require(self.is_constant[index], f"an input {index} that depends on the image")
        return value.tolist()

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            kind, name = self.proto.op_type, self.proto.name or self.proto.output[0]
            raise ModelError(
                f"the torch engine does not support {kind} with {feature} (node {name})"
            )


_DIRECT: dict[str, TorchOp] = {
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
    "Mul": multiplied,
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
OPERATORS.update(dict.fromkeys(_DIRECT, lambda node: _DIRECT[node.proto.op_type]))


@operator("Div")
def _divide(node: OnnxNode) -> TorchOp:
    rounding = None if node.example().is_floating_point() else "trunc"
    return lambda a, b: torch.div(a, b, rounding_mode=rounding)


@operator("Mod")
def _remainder(node: OnnxNode) -> TorchOp:
    return torch.fmod if node.attribute("fmod") else torch.remainder


def clip_bounds(node: OnnxNode) -> list[Any]:
    """They are attributes before opset 11, and inputs since. None is no bound."""
    bounds = node.constant(1, "min"), node.constant(2, "max")
    return [None if bound is None else np.ravel(bound)[0].item() for bound in bounds]


@operator("Clip")
def _clip(node: OnnxNode) -> TorchOp:
    low, high = clip_bounds(node)
    return lambda x: x if low is None and high is None else x.clamp(low, high)


@operator("LeakyRelu")
def _leaky_relu(node: OnnxNode) -> TorchOp:
    slope = node.attribute("alpha", 0.01)
    return lambda x: functional.leaky_relu(x, slope)


@operator("HardSigmoid")
def _hard_sigmoid(node: OnnxNode) -> TorchOp:
    alpha, beta = node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    return lambda x: (x * alpha + beta).clamp(0, 1)


@operator("Gelu")
def _gelu(node: OnnxNode) -> TorchOp:
    approximate = node.attribute("approximate", "none")
    return lambda x: functional.gelu(x, approximate=approximate)


@operator("Cast")
def _cast(node: OnnxNode) -> TorchOp:
    numpy_type = onnx.helper.tensor_dtype_to_np_dtype(node.attribute("to"))
    dtype = torch.from_numpy(np.empty(0, numpy_type)).dtype
    return lambda x: x.to(dtype)


@operator("Softmax")
def _softmax(node: OnnxNode) -> TorchOp:
    if node.opset >= 13:
        axis = node.attribute("axis", -1)
        return lambda x: x.softmax(axis)
    first_axis = node.attribute("axis", 1)
    return lambda x: x.flatten(first_axis).softmax(-1).reshape(x.shape)


@operator("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceL2")
def _reduce(node: OnnxNode) -> TorchOp:
    reductions: dict[str, TorchOp] = {
        "ReduceL2": torch.linalg.vector_norm,
        "ReduceMax": torch.amax,
        "ReduceMean": torch.mean,
        "ReduceMin": torch.amin,
        "ReduceSum": torch.sum,
    }
    reduce, axes = reductions[node.proto.op_type], node.constant(1, "axes")
    node.require(axes or not node.attribute("noop_with_empty_axes"), "noop_with_empty_axes")
    axes, keep = axes or list(range(node.example().ndim)), bool(node.attribute("keepdims", 1))
    return lambda x: reduce(x, dim=axes, keepdim=keep).to(x.dtype)


@operator("ArgMax")
def _arg_max(node: OnnxNode) -> TorchOp:
    node.require(not node.attribute("select_last_index"), "select_last_index")
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    return lambda x: x.argmax(axis, keep)


@operator("TopK")
def _top_k(node: OnnxNode) -> TorchOp:
    count = int(np.ravel(node.constant(1, "k"))[0])
    axis, largest = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    return lambda x: tuple(x.topk(count, axis, largest))


@operator("CumSum")
def _cumulative_sum(node: OnnxNode) -> TorchOp:
    node.require(not (node.attribute("exclusive") or node.attribute("reverse")), "these options")
    axis = int(np.ravel(node.constant(1))[0])
    return lambda x: x.cumsum(axis, dtype=x.dtype)


@operator("Einsum")
def _einsum(node: OnnxNode) -> TorchOp:
    equation = node.attribute("equation")
    return lambda *values: torch.einsum(equation, *values)


@operator("QuantizeLinear", "DequantizeLinear")
def _quantise(node: OnnxNode) -> TorchOp:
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

    return quantise if node.proto.op_type == "QuantizeLinear" else dequantise


@operator("Shape")
def _shape(node: OnnxNode) -> TorchOp:
    # Marking the input as resolved makes the result a constant.
    node.resolved.add(0)
    shape = node.example().shape[node.attribute("start", 0) : node.attribute("end")]
    return lambda: torch.tensor(shape, dtype=torch.int64)


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> TorchOp:
    shape, proto = node.constant(0), node.attribute("value")
    value = torch.zeros(1) if proto is None else tensor_of(proto)
    return lambda: torch.full(shape, value.item(), dtype=value.dtype)


@operator("Range")
def _range(node: OnnxNode) -> TorchOp:
    start, stop, step = (node.constant(index) for index in range(3))
    dtype = node.example().dtype
    return lambda: torch.arange(start, stop, step, dtype=dtype)


@operator("Reshape")
def _reshape(node: OnnxNode) -> TorchOp:
    old, literal = node.example().shape, node.attribute("allowzero")
    shape = [size if size or literal else old[axis] for axis, size in enumerate(node.constant(1))]
    return lambda x: x.reshape(shape)


@operator("Flatten")
def _flatten(node: OnnxNode) -> TorchOp:
    rows = math.prod(node.example().shape[: node.attribute("axis", 1)])
    return lambda x: x.reshape(rows, -1)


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
    return lambda *parts: joined(parts, axis)


@operator("Split")
def _split(node: OnnxNode) -> TorchOp:
    axis, count = node.attribute("axis", 0), len(node.proto.output)
    sizes = node.constant(1, "split") or math.ceil(node.example().shape[axis] / count)
    return lambda x: x.split(sizes, axis)


@operator("Slice")
def _slice(node: OnnxNode) -> TorchOp:
    starts, ends = node.constant(1, "starts"), node.constant(2, "ends")
    axes = node.constant(3, "axes", range(len(starts)))
    steps = node.constant(4, default=[1] * len(starts))
    shape = node.example().shape
    index, backwards = [slice(None)] * len(shape), []
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        picked = range(shape[axis])[start:end:step]
        if step < 0:
            # Torch has no negative steps.
            picked = picked[::-1]
            backwards.append(axis)
        index[axis] = slice(picked.start, picked.stop, picked.step) if picked else slice(0)
    slices = tuple(index)
    return lambda x: x[slices].flip(backwards) if backwards else x[slices]


@operator("Gather")
def _gather(node: OnnxNode) -> TorchOp:
    leading = (slice(None),) * (node.attribute("axis", 0) % node.example().ndim)
    # A 0-D index would be read back to the host, which a CUDA graph cannot capture.
    if node.example(1).ndim == 0:
        position = node.constant(1)
        return lambda x: x[(*leading, position)]
    return lambda x, indices: x[(*leading, indices)]


@operator("GatherElements")
def _gather_elements(node: OnnxNode) -> TorchOp:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x.gather(axis, indices.long() % x.shape[axis])


@operator("Pad")
def _pad(node: OnnxNode) -> TorchOp:
    pads, value = node.constant(1, "pads"), node.constant(2, "value", 0)
    rank = node.example().ndim
    axes = [axis % rank for axis in node.constant(3, default=range(rank))]
    widths = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    last_first = [width for axis in reversed(range(rank)) for width in widths.get(axis, (0, 0))]
    mode = node.attribute("mode", "constant")
    if mode == "constant":
        fill = np.ravel(value)[0].item()
        return lambda x: functional.pad(x, last_first, value=fill)
    spatial = rank == 4 and not any(last_first[4:]) and mode in ("edge", "reflect")
    node.require(spatial, f"mode {mode} on these axes")
    return lambda x: functional.pad(x, last_first[:4], "replicate" if mode == "edge" else mode)
