"""Edits a copy of an ONNX graph, by rules that each look at one node and those before it."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from ....devices.base import Array
from ...onnx_graph import STANDARD_DOMAINS, names_read, opset_of

# It gives the nodes that take this one's place and make its outputs, or None to keep it.
NodeRule = Callable[["GraphEditor", NodeProto], Sequence[NodeProto] | None]
# No larger constant is a shape.
_MAX_SHAPE_VALUES = 64


class GraphEditor:
    """An ONNX graph that is being rewritten. Nodes and constants that lose their readers go.

    Attributes:
        kept: The names that must stay, as outputs or because a subgraph reads them.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, self._model = model.graph, model
        self.opset = opset_of(model)
        self.nodes = [copy.copy(node) for node in graph.node]
        self.constants = {item.name: item for item in graph.initializer}
        self._declared = {item.name: item for item in graph.value_info}
        self.kept = {output.name for output in graph.output}
        branching = [node for node in self.nodes if any(a.HasField("g") for a in node.attribute)]
        self.kept.update(name for node in branching for name in names_read(node))
        self._prune()

    def apply(self, rule: NodeRule) -> None:
        nodes: list[NodeProto] = []
        for node in self.nodes:
            replacement = rule(self, node) if node.domain in STANDARD_DOMAINS else None
            for new in [node] if replacement is None else replacement:
                self._producers.update(dict.fromkeys(new.output, new))
                nodes.append(new)
        self.nodes = nodes
        self._prune()

    def _prune(self) -> None:
        needed, nodes = set(self.kept), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed.update(node.input)
                nodes.append(node)
        self.nodes = nodes[::-1]
        self.constants = {name: item for name, item in self.constants.items() if name in needed}
        self._producers = {name: node for node in nodes for name in node.output}
        self._reads = Counter([*self.kept, *(name for node in nodes for name in node.input)])

    def producer(self, name: str, *operators: str) -> NodeProto | None:
        """The node that makes a value, if it is one of these operators."""
        node = self._producers.get(name)
        is_wanted = node and node.op_type in operators and node.domain in STANDARD_DOMAINS
        return node if is_wanted else None

    def sole_producer(self, name: str, *operators: str) -> NodeProto | None:
        """Likewise, if only one node reads the value."""
        return self.producer(name, *operators) if self._reads[name] == 1 else None

    def array(self, name: str) -> Array | None:
        return numpy_helper.to_array(self.constants[name]) if name in self.constants else None

    def number(self, name: str) -> float | None:
        """A constant that is one float."""
        if name not in self.constants or list(self.constants[name].dims) not in ([], [1]):
            return None
        value = numpy_helper.to_array(self.constants[name])
        return float(value.item()) if value.dtype.kind == "f" else None

    def set_constant(self, name: str, value: Array) -> str:
        self.constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def rank(self, name: str) -> int | None:
        kind = self._types.get(name)
        return len(kind.shape.dim) if kind and kind.HasField("shape") else None

    def declare(self, name: str, like: str) -> None:
        """Give a value the element type of another, where its operator is newer than the opset."""
        if name not in self._declared and (kind := self._types.get(like)):
            self._declared[name] = helper.make_tensor_value_info(name, kind.elem_type, None)

    @cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        # Inference copies the whole model twice, so the weights are given as inputs.
        graph, inputs, small = self._model.graph, [], []
        for item in graph.initializer:
            if np.prod(item.dims) <= _MAX_SHAPE_VALUES:
                small.append(item)
            else:
                inputs.append(helper.make_tensor_value_info(item.name, item.data_type, item.dims))
        bare = helper.make_graph(graph.node, "", [*graph.input, *inputs], [], small)
        model = helper.make_model(bare, opset_imports=self._model.opset_import)
        graph = onnx.shape_inference.infer_shapes(model).graph
        return {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}

    def model(self) -> onnx.ModelProto:
        old = self._model
        model = onnx.ModelProto(ir_version=old.ir_version, opset_import=old.opset_import)
        graph = model.graph
        graph.name = old.graph.name
        graph.input.extend(old.graph.input)
        graph.output.extend(old.graph.output)
        graph.node.extend(self.nodes)
        graph.initializer.extend(self.constants.values())
        graph.value_info.extend(
            item for name, item in self._declared.items() if name in self._producers
        )
        return model
