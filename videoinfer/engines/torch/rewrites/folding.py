"""Works into a layer's weights what would be a pass over memory: batch norms, scales, branches."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import NodeProto
from onnx.helper import make_node

from ....devices.base import Array
from ...network import HEAVY_OPERATORS
from ...onnx_graph import attribute_of
from ..operators.registry import OPERATORS, OnnxNode, as_tuple, tensor_of
from .editor import GraphEditor
from .formulas import gelu, layer_norm

# What exporters leave between a weight and its layer.
_ON_WEIGHTS = frozenset(
    "Add BatchNormalization Cast Concat Div Mul Pow Reciprocal ReduceMean Reshape Slice Split "
    "Sqrt Squeeze Sub Transpose Unsqueeze".split()
)


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function in fewer nodes, which only the torch engine can run."""
    graph = GraphEditor(model)
    for rule in _without_identity, _evaluated, layer_norm, gelu:
        graph.apply(rule)
    # What follows the last layer stays apart from it, so that it stays in fp32.
    inner: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op_type in HEAVY_OPERATORS or not inner.isdisjoint(node.output):
            inner.update(node.input if node.op_type != "Shape" else ())
    graph.apply(lambda graph, node: _folded(graph, node) if node.output[0] in inner else None)
    for rule in _without_identity, _joined_branches:
        graph.apply(rule)
    return graph.model()


def _without_identity(graph: GraphEditor, node: NodeProto) -> None:
    for position, name in enumerate(node.input):
        if copy := graph.producer(name, "Identity"):
            node.input[position] = copy.input[0]


def _evaluated(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    if node.op_type not in _ON_WEIGHTS or not graph.kept.isdisjoint(node.output):
        return None
    if not all(name in graph.constants for name in node.input):
        return None
    inputs = [tensor_of(graph.constants[name]) for name in node.input]
    read = OnnxNode.with_values(node, graph.opset, inputs)
    call = OPERATORS[node.op_type](read)
    results = call(*[value for index, value in enumerate(inputs) if index not in read.resolved])
    for name, result in zip(node.output, as_tuple(results), strict=True):
        graph.set_constant(name, result.numpy())
    return []


class _Layer(NamedTuple):
    """A node whose weights give each channel of its result a factor.

    Attributes:
        weight_axis: The axis of its weights that has those channels.
        bias_at: The node and the input at which it takes a bias, if it can.
        axis: That of the channels in the value that was asked about, counted from the end.
        rank: That value has at least so many axes.
    """

    node: NodeProto
    weight_axis: int
    bias_at: tuple[NodeProto, int] | None
    axis: int
    rank: int


def _layer_of(graph: GraphEditor, name: str) -> _Layer | None:
    """The layer that makes this value, if nothing else sees its result."""
    if (node := graph.sole_producer(name, "Identity", "Transpose")) is not None:
        layer, order = _layer_of(graph, node.input[0]), attribute_of(node, "perm")
        if not layer or node.op_type == "Identity":
            return layer
        axis = order and order.index(layer.axis + len(order)) - len(order)
        return layer._replace(axis=axis, rank=len(order)) if order else None
    if total := graph.sole_producer(name, "Add"):
        position = int(total.input[1] in graph.constants)
        layer = _layer_of(graph, total.input[1 - position])
        is_bias = layer and not layer.bias_at and layer.node.output[0] in total.input
        return layer._replace(bias_at=(total, position)) if layer and is_bias else None
    node = graph.sole_producer(name, "Conv", "Gemm", "MatMul", "LayerNormalization")
    if not node or (len(node.input) > 1 and node.input[1] not in graph.constants):
        return None
    if node.op_type == "LayerNormalization":
        is_plain = attribute_of(node, "axis", -1) == -1 and len(node.output) == 1
        return _Layer(node, 0, (node, 2), -1, 1) if is_plain else None
    rank = len(graph.constants[node.input[1]].dims)
    if node.op_type == "Conv":
        return _Layer(node, 0, (node, 2), 1 - rank, rank)
    if node.op_type == "MatMul":
        return _Layer(node, 1, None, -1, 1) if rank == 2 else None
    is_plain = attribute_of(node, "beta", 1) == 1
    return _Layer(node, 1 - attribute_of(node, "transB", 0), (node, 2), -1, 2) if is_plain else None


def _folded(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    """A scale or shift of each channel, into the layer before it."""
    variables = [name for name in node.input if name not in graph.constants]
    if node.op_type not in ("Add", "Sub", "Mul", "Div", "BatchNormalization"):
        return None
    if len(variables) != 1 or not (layer := _layer_of(graph, variables[0])):
        return None
    if not (affine := _affine(graph, node, variables[0], layer)):
        return None
    scale, shift = affine
    # A layer norm that was just recognised has no scale yet.
    weight = graph.array(layer.node.input[1]) if len(layer.node.input) > 1 else np.ones_like(scale)
    assert weight is not None
    channels = weight.shape[layer.weight_axis] if weight.ndim else 0
    is_norm = layer.node.op_type == "LayerNormalization"
    if scale.size not in (1, channels) or (is_norm and (weight.ndim > 1 or channels < 2)):
        return None
    reader, position = layer.bias_at or (layer.node, 2)
    has_bias = any(reader.input[position:][:1])
    bias = graph.array(reader.input[position]) if has_bias else np.zeros(channels)
    if bias is None or bias.shape != (channels,) or (node.op_type != "Mul" and not layer.bias_at):
        return None
    with np.errstate(all="ignore"):
        by_channel = scale.reshape(-1, *[1] * (weight.ndim - 1 - layer.weight_axis))
        bias = (bias * scale + shift).astype(weight.dtype)
        weight = (weight * by_channel).astype(weight.dtype)
    if weight.dtype.kind != "f" or not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return None
    _set_input(layer.node, 1, graph.set_constant(f"{node.output[0]}/weight", weight))
    if layer.bias_at:
        _set_input(reader, position, graph.set_constant(f"{node.output[0]}/bias", bias))
    return [make_node("Identity", variables, node.output)]


def _affine(
    graph: GraphEditor, node: NodeProto, x: str, layer: _Layer
) -> tuple[Array, Array] | None:
    """The scale and shift that it gives each of the layer's channels, if that is all it does."""
    constants = [array for name in node.input if (array := graph.array(name)) is not None]
    if node.op_type not in ("Add", "Mul") and node.input[0] != x:
        return None
    if node.op_type == "BatchNormalization":
        is_plain = len(node.output) == 1 and not attribute_of(node, "training_mode")
        # Its channels are the second axis. A product's rank is only a lower bound.
        if not is_plain or layer.axis != 1 - layer.rank or layer.rank < 2:
            return None
        gain, bias, mean, variance = (array.astype("f4").ravel() for array in constants)
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + attribute_of(node, "epsilon", 1e-5))
        return scale, bias - mean * scale
    [constant] = constants
    if constant.ndim > layer.rank and constant.ndim > (graph.rank(x) or 0):
        return None
    along = constant.shape[layer.axis] if constant.ndim >= -layer.axis else 1
    if constant.size != along:
        return None
    values = constant.ravel()
    if node.op_type in ("Add", "Sub"):
        return np.ones_like(values), values if node.op_type == "Add" else -values
    with np.errstate(all="ignore"):
        return values if node.op_type == "Mul" else 1 / values, np.zeros_like(values)


def _set_input(node: NodeProto, position: int, name: str) -> None:
    node.input[position : position + 1] = [name]


def _joined_branches(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    """The sum of two convolutions of one value, if one's window lies in the other's: RepVGG."""
    if node.op_type != "Add":
        return None
    branches = [branch for name in node.input if (branch := graph.sole_producer(name, "Conv"))]
    if len(branches) < 2 or not all(n in graph.constants for b in branches for n in b.input[1:]):
        return None
    large, small = sorted(branches, key=lambda b: -np.prod(graph.constants[b.input[1]].dims))
    settings = {
        (
            branch.input[0],
            *graph.constants[branch.input[1]].dims[:-2],
            attribute_of(branch, "group", 1),
            *attribute_of(branch, "strides", [1, 1]),
            *attribute_of(branch, "dilations", [1, 1]),
            attribute_of(branch, "auto_pad", "NOTSET"),
        )
        for branch in branches
    }
    if len(settings) > 1 or settings.pop()[-3:] != (1, 1, "NOTSET"):
        return None
    (weight, *biases), (added, *more) = (
        [array for name in branch.input[1:] if (array := graph.array(name)) is not None]
        for branch in (large, small)
    )
    if weight.ndim != 4:
        return None
    margins = np.subtract(*(attribute_of(branch, "pads", [0] * 4) for branch in (large, small)))
    if margins.min() < 0 or any(margins[:2] + added.shape[2:] + margins[2:] != weight.shape[2:]):
        return None
    weight = weight + np.pad(added, [(0, 0), (0, 0), margins[::2], margins[1::2]])
    bias = sum([*biases, *more], np.zeros(len(weight), weight.dtype))
    _set_input(large, 1, graph.set_constant(f"{node.output[0]}/weight", weight))
    _set_input(large, 2, graph.set_constant(f"{node.output[0]}/bias", bias))
    whole = make_node("Conv", large.input, node.output, large.name)
    whole.attribute.extend(large.attribute)
    return [whole]
