"""Gives each convolution and matrix product its bias and activation, once the types are settled."""

import math

import onnx
from onnx import NodeProto
from onnx.helper import make_attribute, make_node

from ...onnx_graph import attribute_of
from ..kernels.epilogue import Activation
from ..operators.arithmetic import clip_bounds
from ..operators.registry import OnnxNode, tensor_of
from .editor import GraphEditor


def with_epilogues(model: onnx.ModelProto) -> onnx.ModelProto:
    """Afterwards a Conv or Gemm may have the fields of `Activation` as attributes.

    A Gemm may also be given more than two axes, as a MatMul can be.
    """
    graph = GraphEditor(model)
    for rule in _silu, _linear, _biased, _activated:
        graph.apply(rule)
    return graph.model()


def _silu(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    """x * sigmoid(x), which follows nearly every YOLO convolution."""
    for x, gate in (node.input, node.input[::-1]) if node.op_type == "Mul" else ():
        if (sigmoid := graph.sole_producer(gate, "Sigmoid")) and sigmoid.input[0] == x:
            return [make_node("Silu", [x], node.output)]
    return None


def _linear(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    weight = graph.constants.get(node.input[1]) if node.op_type == "MatMul" else None
    floats = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
    if not weight or len(weight.dims) != 2 or weight.data_type not in floats:
        return None
    return [make_node("Gemm", node.input, node.output, node.name)]


def _biased(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    for x, bias in (node.input, node.input[::-1]) if node.op_type == "Add" else ():
        layer = graph.sole_producer(x, "Gemm")
        if not layer or len(layer.input) > 2 or attribute_of(layer, "beta", 1) != 1:
            continue
        if graph.constants.keys() >= {bias, layer.input[1]}:
            outputs = graph.constants[layer.input[1]].dims[1 - attribute_of(layer, "transB", 0)]
            if graph.constants[bias].dims == [outputs]:
                return [_in_place_of(node, layer, [*layer.input, bias])]
    return None


def _activated(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    activation = _activation(graph, node)
    layer = activation and graph.sole_producer(node.input[0], "Conv", "Gemm")
    if not (activation and layer) or attribute_of(layer, "low") is not None:
        return None
    return [_in_place_of(node, layer, list(layer.input), **activation._asdict())]


def _in_place_of(
    node: NodeProto, layer: NodeProto, inputs: list[str], **attributes: str | float
) -> NodeProto:
    joined = make_node(layer.op_type, inputs, node.output, layer.name)
    joined.attribute.extend(make_attribute(*item) for item in attributes.items())
    joined.attribute.extend(layer.attribute)
    return joined


def _activation(graph: GraphEditor, node: NodeProto) -> Activation | None:
    if node.op_type == "Silu":
        return Activation("silu")
    if node.op_type == "Gelu":
        return Activation(f"gelu {attribute_of(node, 'approximate', 'none')}")
    if node.op_type == "Relu":
        return Activation(low=0.0)
    if node.op_type != "Clip" or any(n and n not in graph.constants for n in node.input[1:]):
        return None
    inputs = [None, *[tensor_of(graph.constants[n]) if n else None for n in node.input[1:]]]
    low, high = clip_bounds(OnnxNode.with_values(node, graph.opset, inputs))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return Activation(low=float(min(low, high)), high=float(high))
