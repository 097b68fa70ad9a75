"""Joins nodes that can share one pass over memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

import onnx
from torch import Tensor

from .passes import Activation

Nodes = list[onnx.NodeProto]


def fused(nodes: Nodes, outputs: list[str], constants: Mapping[str, Tensor]) -> Nodes:
    """The given nodes are left as they are."""
    return _with_activations(_with_silu(nodes, outputs), outputs, constants)


def _reads(nodes: Nodes, outputs: list[str]) -> Counter[str]:
    return Counter([*outputs, *(name for node in nodes for name in node.input)])


def _with_silu(nodes: Nodes, outputs: list[str]) -> Nodes:
    """x * sigmoid(x), which follows nearly every YOLO convolution."""
    reads = _reads(nodes, outputs)
    sigmoid_of = {
        node.input[0]: node.output[0]
        for node in nodes
        if node.op_type == "Sigmoid" and reads[node.output[0]] == 1
    }
    joined, absorbed = [], set()
    for node in nodes:
        if node.op_type == "Mul" and sigmoid_of.get(node.input[0]) == node.input[1]:
            absorbed.add(node.input[1])
            node = onnx.helper.make_node("Silu", node.input[:1], node.output)
        joined.append(node)
    return [node for node in joined if node.output[0] not in absorbed]


def _with_activations(nodes: Nodes, outputs: list[str], constants: Mapping[str, Tensor]) -> Nodes:
    """A convolution takes on, as attributes, the activation that alone reads it."""
    reads = _reads(nodes, outputs)
    convolutions = {
        node.output[0]: node
        for node in nodes
        if node.op_type == "Conv" and reads[node.output[0]] == 1
    }
    joined, absorbed = [], set()
    for node in nodes:
        if (activation := _activation(node, constants)) and node.input[0] in convolutions:
            absorbed.add(node.input[0])
            plain = convolutions[node.input[0]]
            node = onnx.helper.make_node(
                "Conv", plain.input, node.output, plain.name, **activation._asdict()
            )
            node.attribute.extend(plain.attribute)
        joined.append(node)
    return [node for node in joined if node.output[0] not in absorbed]


def _activation(node: onnx.NodeProto, constants: Mapping[str, Tensor]) -> Activation | None:
    if node.op_type == "Silu":
        return Activation(silu=True)
    if node.op_type == "Relu":
        return Activation(low=0.0)
    if node.op_type != "Clip" or any(name and name not in constants for name in node.input[1:]):
        return None
    # Attributes before opset 11, and inputs since.
    bounds = {item.name: item.f for item in node.attribute}
    for bound, name in zip(("min", "max"), node.input[1:], strict=False):
        if name:
            bounds[bound] = float(constants[name])
    low, high = bounds.get("min", -math.inf), bounds.get("max", math.inf)
    return Activation(low=min(low, high), high=high)
