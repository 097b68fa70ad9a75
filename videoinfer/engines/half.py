"""Rewrites a network to fp16 from its first convolution or matrix product to its last.

What comes after stays fp32. That is where detectors turn offsets into pixels, and fp16 steps by
half a pixel between 512 and 1024. TensorRT and PyTorch both run the result exactly as it is typed.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# Powers, exponentials, sums and quotients are absent: they overflow fp16 too easily.
_SAFE = _HEAVY | frozenset(
    "Add AveragePool BatchNormalization Clip Concat Expand Flatten Gather Gelu GlobalAveragePool "
    "HardSigmoid HardSwish Identity LayerNormalization LeakyRelu MaxPool Mish Mul Pad PRelu Relu "
    "Reshape Resize Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)
_LEFT_AS_THEY_ARE = frozenset({"QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"})
_LARGEST_HALF = float(np.finfo(np.float16).max)


def can_halve(model: onnx.ModelProto) -> bool:
    """False for networks that are already fp16 or quantised, or have control flow."""
    operators = {node.op_type for node in model.graph.node}
    is_float = model.graph.input[0].type.tensor_type.elem_type == TensorProto.FLOAT
    return is_float and bool(operators & _HEAVY) and not operators & _LEFT_AS_THEY_ARE


def in_half_precision(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose outputs are still fp32. Its input is fp16 if only fp16 nodes read it."""
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    weights = {
        initializer.name: numpy_helper.to_array(initializer)
        for initializer in graph.initializer
        if initializer.data_type == TensorProto.FLOAT
    }
    floats |= weights.keys()
    too_large = {
        name for name, value in weights.items() if np.abs(value).max(initial=0) > _LARGEST_HALF
    }
    halved = {
        index
        for index in _between_heavy_nodes(graph)
        if (node := graph.node[index]).op_type in _SAFE
        and node.output[0] in floats
        and too_large.isdisjoint(node.input)
    }

    # The name that each float tensor has in each type, filled in as consumers ask.
    names: dict[tuple[str, bool], str] = {(name, False): name for name in floats}
    image = graph.input[0]
    if all(
        index in halved or node.op_type == "Shape"
        for index, node in enumerate(graph.node)
        if image.name in node.input
    ):
        image.type.tensor_type.elem_type = TensorProto.FLOAT16
        names[image.name, True] = names.pop((image.name, False))
    nodes: list[onnx.NodeProto] = []

    def typed(name: str, half: bool) -> str:
        if (name, half) not in names:
            result = names[name, half] = f"{name}/fp16" if half else name
            if name in weights:
                graph.initializer.append(
                    numpy_helper.from_array(weights[name].astype("f2"), result)
                )
            else:
                to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [names[name, not half]], [result], to=to))
        return names[name, half]

    for index, node in enumerate(graph.node):
        for position, name in enumerate(node.input):
            if node.op_type == "Shape":
                node.input[position] = names.get((name, True), name)
            elif name in floats:
                is_scale = node.op_type == "Resize" and position > 0
                node.input[position] = typed(name, index in halved and not is_scale)
        for position, name in enumerate(node.output):
            if index in halved and name in floats:
                del names[name, False]
                node.output[position] = names[name, True] = f"{name}/fp16"
        nodes.append(node)
    for output in graph.output:
        if output.name in floats:
            typed(output.name, False)

    used = {name for node in nodes for name in node.input} | {item.name for item in graph.output}
    kept = [initializer for initializer in graph.initializer if initializer.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model


def _between_heavy_nodes(graph: onnx.GraphProto) -> set[int]:
    """The nodes on a path of values (not shapes) from one heavy node to another, ends included."""
    nodes = [(index, node) for index, node in enumerate(graph.node) if node.op_type != "Shape"]
    after: set[int] = set()
    reached: set[str] = set()
    for index, node in nodes:
        if node.op_type in _HEAVY or not reached.isdisjoint(node.input):
            after.add(index)
            reached.update(filter(None, node.output))
    before: set[int] = set()
    needed: set[str] = set()
    for index, node in reversed(nodes):
        if node.op_type in _HEAVY or not needed.isdisjoint(node.output):
            before.add(index)
            needed.update(filter(None, node.input))
    return after & before
