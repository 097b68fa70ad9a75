"""Rewrites a network to fp16, but for what would overflow or lose its coordinates' precision.

Note [What stays fp32]: fp16 ends at 65504, and steps by half a pixel between 512 and 1024. So:

- All that comes after the last convolution or matrix product, where detectors make pixels.
- Coordinates inside the network, such as the boxes that a DETR's decoder refines. They are what
  reaches a sampling grid, a sine or a logarithm, back to the layer that predicted them.
- Wide values: squares, sums, exponentials, and what is mixed with a constant that fp16 cannot hold.
  They stay wide until a root, a quotient or the like brings them back. An attention mask is
  narrowed instead, since softmax makes nothing of any large negative number.
- Branches, with what they read and give.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..devices.base import Array
from .network import HEAVY_OPERATORS
from .onnx_graph import NO_BOUND, names_read, names_read_inside


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVES = _names(
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape "
    "ScatterND Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Where"
)
_NORMS = _names("GroupNormalization InstanceNormalization LayerNormalization RMSNormalization")
# Whose results are features or shares, never coordinates.
_LAYERS = HEAVY_OPERATORS | _NORMS | _names("Attention BatchNormalization Einsum Softmax")
_HALVED = (_LAYERS | _MOVES) | _names(
    "Abs Add AveragePool Clip Div Elu Erf Gelu GlobalAveragePool GlobalMaxPool HardSigmoid "
    "HardSwish LeakyRelu Max MaxPool Min Mish Mul Neg PRelu ReduceMax ReduceMean ReduceMin Relu "
    "Resize RotaryEmbedding Sigmoid Sub Sum Swish Tanh"
)
_WIDENING = _names(
    "CumSum Exp Pow Reciprocal ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare"
)
_NARROWING = _LAYERS | _names("Cos Div Erf GridSample HardSigmoid Log Sigmoid Sin Sqrt Tanh")
# The position of the input that holds coordinates.
_COORDINATES = {"GridSample": 1, "RoiAlign": 1, **dict.fromkeys(_names("Cos Floor Log Sin"), 0)}
_READ_ONLY_SHAPES = _names("Shape Size")
_TAKE_EITHER_TYPE = _READ_ONLY_SHAPES | _names("ArgMax ArgMin IsNaN")
_HALF = np.finfo(np.float16)
# It leaves room for the score that it is added to.
_MASKED = np.float32(-30_000)


def in_half_precision(model: onnx.ModelProto, *, fp32_norms: bool = False) -> onnx.ModelProto:
    """A copy in fp16 from its first convolution or matrix product to its last.

    See Note [What stays fp32]. The input is fp16 if only fp16 nodes read it. TensorRT and PyTorch
    both run the result exactly as it is typed.

    Args:
        fp32_norms: For an engine that would sum the norms and means of fp16 values in fp16.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    types = {
        value.name: value.type.tensor_type.elem_type
        for value in (*graph.input, *graph.value_info, *graph.output)
    } | {item.name: item.data_type for item in graph.initializer}
    floats = {name for name, kind in types.items() if kind == TensorProto.FLOAT}
    weights = {
        item.name: numpy_helper.to_array(item) for item in graph.initializer if item.name in floats
    }
    image, outputs = graph.input[0], [output.name for output in graph.output]
    named = {*outputs, *(name for node in graph.node for name in names_read_inside(node))}
    plain = _without_copies(graph.node, floats, named)
    allowed = _HALVED - _NORMS - {"ReduceMean"} if fp32_norms else _HALVED
    halved, masks = _Flow(plain, image.name, types, weights).halved(allowed)

    # The name that each float tensor has in each type, filled in as consumers ask.
    names: dict[tuple[str, bool], str] = {(name, False): name for name in floats}
    if image.name in floats and all(
        index in halved or node.op_type in _READ_ONLY_SHAPES
        for index, node in enumerate(plain)
        if image.name in names_read(node)
    ):
        image.type.tensor_type.elem_type = TensorProto.FLOAT16
        names[image.name, True] = names.pop((image.name, False))
    nodes: list[NodeProto] = []

    def constant(name: str, value: Array) -> str:
        graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def typed(name: str, half: bool) -> str:
        if (name, half) not in names:
            result = names[name, half] = f"{name}/fp16" if half else name
            if name in weights:
                value = np.maximum(weights[name], _MASKED) if name in masks else weights[name]
                with np.errstate(over="ignore"):
                    return constant(result, np.asarray(value, np.float16))
            source = names[name, not half]
            if name in masks:
                floor = constant(f"{name}/floor", np.asarray(_MASKED))
                nodes.append(helper.make_node("Max", [source, floor], [source := f"{name}/mask"]))
            to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
            nodes.append(helper.make_node("Cast", [source], [result], to=to))
        return names[name, half]

    for index, node in enumerate(plain):
        for name in filter(floats.__contains__, names_read_inside(node)):
            typed(name, False)
        for position, name in enumerate(node.input):
            if node.op_type in _TAKE_EITHER_TYPE:
                node.input[position] = names.get((name, False)) or names.get((name, True), name)
            elif name in floats:
                is_scale = node.op_type == "Resize" and position > 0
                node.input[position] = typed(name, index in halved and not is_scale)
        for position, name in enumerate(node.output):
            if index in halved and name in floats:
                del names[name, False]
                node.output[position] = names[name, True] = f"{name}/fp16"
        nodes.append(node)
    for name in outputs:
        if name in floats:
            typed(name, False)

    used = {name for node in nodes for name in names_read(node)} | {*outputs}
    kept = [initializer for initializer in graph.initializer if initializer.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model


def _without_copies(
    nodes: Iterable[NodeProto], floats: set[str], named: set[str]
) -> list[NodeProto]:
    """Exporters write Identity for a shared weight, and Cast where the type was right already."""
    sources: dict[str, str] = {}
    kept = []
    for node in nodes:
        node.input[:] = [sources.get(name, name) for name in node.input]
        copies = node.op_type in ("Identity", "Cast") and floats >= {*node.input, *node.output}
        if copies and node.output[0] not in named:
            sources[node.output[0]] = node.input[0]
        else:
            kept.append(node)
    return kept


class _Flow:
    """Follows values through a graph, to choose the nodes that may be fp16."""

    def __init__(
        self,
        nodes: Sequence[NodeProto],
        image: str,
        types: Mapping[str, int],
        weights: Mapping[str, Array],
    ) -> None:
        self._nodes = {i: n for i, n in enumerate(nodes) if n.op_type not in _READ_ONLY_SHAPES}
        self._image, self._types, self._weights = image, types, weights
        self._producers = {name: node for node in nodes for name in node.output}
        self._readers = defaultdict[str, list[NodeProto]](list)
        # The values that depend on the pixels.
        self._live = {image}
        for node in self._nodes.values():
            for name in names_read(node):
                self._readers[name].append(node)
            if not self._live.isdisjoint(names_read(node)):
                self._live.update(filter(None, node.output))

    def halved(self, allowed: frozenset[str]) -> tuple[set[int], set[str]]:
        """The indices of those nodes, and the masks that they need narrowed."""
        candidates = self._between_heavy_nodes() - self._making_coordinates()
        too_large = {name for name, value in self._weights.items() if _is_too_large(value)}
        wide = too_large | {name for name, value in self._weights.items() if _is_tiny(value)}
        halved, masks = set[int](), set[str]()
        for index, node in self._nodes.items():
            kind, wide_inputs = node.op_type, wide.intersection(names_read(node))
            if kind == "Clip":
                wide_inputs -= {name for name in node.input[1:] if self._is_no_bound(name)}
            is_masking = wide_inputs.isdisjoint(self._live) and self._adds_mask(node)
            is_wide = self._widens(node) or (bool(wide_inputs) and not is_masking)
            fits = too_large.isdisjoint(node.input) if kind in HEAVY_OPERATORS else not is_wide
            if index in candidates and kind in allowed and fits and self._can_be_halved(node):
                halved.add(index)
                masks.update(wide_inputs if is_masking else ())
            elif (is_wide or wide_inputs) and kind not in _NARROWING:
                wide.update(filter(self._is_float, node.output))
        return halved, masks

    def _is_float(self, name: str) -> bool:
        return self._types.get(name) == TensorProto.FLOAT

    def _is_no_bound(self, name: str) -> bool:
        return name in self._weights and bool(abs(self._weights[name]) >= NO_BOUND)

    def _can_be_halved(self, node: NodeProto) -> bool:
        if node.op_type == "Div":
            # Only a divisor that is known not to be near zero.
            divisor = self._weights.get(node.input[1])
            if divisor is None or np.abs(divisor).min(initial=1) < 0.1:
                return False
        is_typed = all(self._types.get(name) for name in node.input if name)
        return is_typed and self._is_float(node.output[0])

    def _widens(self, node: NodeProto) -> bool:
        if node.op_type == "ConstantOfShape":
            return any(_is_too_large(numpy_helper.to_array(item.t)) for item in node.attribute)
        if node.op_type == "Clip":
            bounds = [np.array(item.f) for item in node.attribute if abs(item.f) < NO_BOUND]
            return any(_is_too_large(bound) or _is_tiny(bound) for bound in bounds)
        squares = node.op_type == "Mul" and node.input[0] == node.input[1]
        return node.output[0] in self._live and (squares or node.op_type in _WIDENING)

    def _adds_mask(self, node: NodeProto) -> bool:
        def only_softmax_reads(name: str) -> bool:
            return all(
                reader.op_type == "Softmax"
                or (reader.op_type == "Reshape" and only_softmax_reads(reader.output[0]))
                for reader in self._readers[name]
            )

        if node.op_type in ("Add", "Where"):
            return only_softmax_reads(node.output[0])
        return node.op_type == "Attention"

    def _between_heavy_nodes(self) -> set[int]:
        """The nodes on a path of values from one heavy node to another, ends included.

        Those that only rearrange the image count too, so that it can arrive in fp16.
        """
        after: set[int] = set()
        reached: set[str] = set()
        pixels = {self._image}
        for index, node in self._nodes.items():
            if node.op_type in HEAVY_OPERATORS or not reached.isdisjoint(names_read(node)):
                after.add(index)
                reached.update(filter(None, node.output))
            elif node.op_type in _MOVES and node.input[0] in pixels and self._feeds_layers(node):
                after.add(index)
                pixels.update(node.output)
        before: set[int] = set()
        needed: set[str] = set()
        for index, node in reversed(self._nodes.items()):
            if node.op_type in HEAVY_OPERATORS or not needed.isdisjoint(node.output):
                before.add(index)
                needed.update(names_read(node))
        return after & before

    def _feeds_layers(self, node: NodeProto) -> bool:
        """Whether its results are only rearranged until heavy nodes read them."""
        return all(
            reader.op_type in HEAVY_OPERATORS
            or (reader.op_type in _MOVES and self._feeds_layers(reader))
            for name in node.output
            for reader in self._readers[name]
        )

    def _making_coordinates(self) -> set[int]:
        found: set[int] = set()
        coordinates: set[str] = set()
        for index, node in reversed(self._nodes.items()):
            if not coordinates.isdisjoint(node.output) and not self._predicts(node):
                found.add(index)
                coordinates.update(filter(self._is_float, names_read(node)))
            elif node.op_type in _COORDINATES:
                coordinates.add(node.input[_COORDINATES[node.op_type]])
        return found

    def _predicts(self, node: NodeProto) -> bool:
        """Whether it is a layer that reads the image's features, or that layer's bias."""
        if node.op_type == "Add" and any(name in self._weights for name in node.input):
            producers = [self._producers[name] for name in node.input if name in self._producers]
            return any(each.op_type == "MatMul" and self._predicts(each) for each in producers)
        return node.op_type in _LAYERS and node.output[0] in self._live


def _is_too_large(value: Array) -> bool:
    """Infinity is not: fp16 has it too."""
    sizes = np.abs(value)
    return bool(sizes.max(initial=0, where=np.isfinite(sizes)) > float(_HALF.max))


def _is_tiny(value: Array) -> bool:
    """As an epsilon is, which must not become zero."""
    return value.size == 1 and bool(0 < abs(value.item()) < float(_HALF.smallest_normal))
