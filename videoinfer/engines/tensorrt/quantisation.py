"""TensorRT takes only symmetric int8. This writes other quantisation out in floats, exactly."""

import copy
import logging
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...devices.base import Array
from ..network import Network
from ..onnx_graph import attribute_of, keep_outputs, opset_of, set_nodes

log = logging.getLogger(__name__)

_INTEGERS = "int8", "uint8", "int16", "uint16", "int32"
# For Round, and for Clip's bounds as inputs.
_MIN_OPSET = 11


def with_supported_quantisation(network: Network) -> Network:
    """Replaces all of it if some is asymmetric, and otherwise only the int32 biases.

    What cannot be replaced is left for TensorRT to take or refuse.
    """
    model = network.model
    if "DequantizeLinear" not in network.operators or opset_of(model) < _MIN_OPSET:
        return network
    model = copy.deepcopy(model)
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    quantisers = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}
    found = {
        node.output[0]: each
        for node in graph.node
        if node.op_type == "DequantizeLinear"
        and (each := _Dequantiser(node, quantisers.get(node.input[0]), constants)).is_known
    }
    if any(each.is_asymmetric for each in found.values()):
        log.warning(
            "%s is not quantised to symmetric int8, so TensorRT runs it in floats with the same "
            "rounding. For speed, quantise it symmetrically or give the float model.",
            network.name,
        )
    else:
        found = {name: each for name, each in found.items() if each.dtype == np.int32}

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        nodes += found[node.output[0]].in_floats(graph) if node.output[0] in found else [node]
    set_nodes(graph, nodes)
    del graph.value_info[:]
    # Even a quantiser that nothing reads would be refused.
    keep_outputs(graph, list(network.outputs))
    return Network(model, network.name)


class _Dequantiser:
    """A DequantizeLinear node, and the QuantizeLinear that feeds it unless a constant does."""

    def __init__(
        self,
        node: onnx.NodeProto,
        quantiser: onnx.NodeProto | None,
        constants: dict[str, onnx.TensorProto],
    ) -> None:
        self.node, self._quantiser, self._constants = node, quantiser, constants
        first = quantiser or node
        self._source = constants.get(first.input[0])
        typed = constants.get([*first.input, ""][2]) if quantiser else self._source
        self.dtype = np.dtype(helper.tensor_dtype_to_np_dtype(typed.data_type) if typed else "u1")
        self.is_known = (
            bool(quantiser or self._source)
            and self.dtype.name in _INTEGERS
            and all(map(self._is_plain, (first, node)))
        )

    def _is_plain(self, node: onnx.NodeProto) -> bool:
        """Its scale and zero point are constants, with one value for each channel at most."""
        if any(name not in self._constants for name in node.input[1:] if name):
            return False
        if attribute_of(node, "block_size") or attribute_of(node, "output_dtype"):
            return False
        # An activation's rank is not known, so neither is the shape of its channels.
        return bool(self._source) or np.prod(self._constants[node.input[1]].dims) == 1

    @property
    def is_asymmetric(self) -> bool:
        zeros = (self._scale_and_zero(node)[1] for node in (self._quantiser, self.node) if node)
        return self.dtype not in (np.int8, np.int32) or any(zero.any() for zero in zeros)

    def _scale_and_zero(self, node: onnx.NodeProto) -> tuple[Array, Array]:
        """Both as floats, shaped to go with the node's input."""
        scale, *given = (numpy_helper.to_array(self._constants[n]) for n in node.input[1:] if n)
        zero, shape = given[0].astype(scale.dtype) if given else np.zeros_like(scale), []
        if self._source and scale.size > 1:
            shape = [1] * len(self._source.dims)
            shape[attribute_of(node, "axis", 1)] = -1
        return scale.reshape(shape), zero.reshape(shape)

    def in_floats(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        """The nodes that replace it. Their constants are added to the graph."""
        result, (scale, zero) = self.node.output[0], self._scale_and_zero(self.node)

        def constant(value: Any, name: str) -> str:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value, scale.dtype), name))
            return name

        if not self._quantiser:
            assert self._source
            constant((numpy_helper.to_array(self._source) - zero) * scale, result)
            return []
        first_scale, first_zero = self._scale_and_zero(self._quantiser)
        limits, value, nodes = np.iinfo(self.dtype), self._quantiser.input[0], []
        steps: dict[str, list[Any]] = {
            "Div": [first_scale],
            "Round": [],
            "Add": [first_zero],
            "Clip": [limits.min, limits.max],
            "Sub": [zero],
            "Mul": [scale],
        }
        for operator, operands in steps.items():
            name = result if operator == "Mul" else f"{result}/{operator}"
            given = [constant(each, f"{result}/{operator} {i}") for i, each in enumerate(operands)]
            nodes.append(helper.make_node(operator, [value, *given], [name]))
            value = name
        return nodes
