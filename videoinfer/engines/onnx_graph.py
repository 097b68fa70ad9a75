"""What every rewrite asks of an ONNX graph, and the edits that they share."""

import copy
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..devices.base import Array

STANDARD_DOMAINS = "", "ai.onnx"
# Exporters write float32's largest value for a Clip's bound that is not there.
NO_BOUND = 3.4e38


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators."""
    return int(max(item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS))


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def attribute_of(node: NodeProto, name: str, default: Any = None) -> Any:
    found = next((item for item in node.attribute if item.name == name), None)
    value = default if found is None else helper.get_attribute_value(found)
    return value.decode() if isinstance(value, bytes) else value


def names_read(node: NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches and loop bodies read, from around them too."""
    yield from filter(None, node.input)
    yield from names_read_inside(node)


def names_read_inside(node: NodeProto) -> Iterator[str]:
    """What its branches and loop bodies read."""
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (output.name for output in graph.output)
            yield from (name for inner in graph.node for name in names_read(inner))


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Some of them may be the graph's own."""
    copies = [copy.copy(node) for node in nodes]
    del graph.node[:]
    graph.node.extend(copies)


def keep_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Leave only these outputs, in this order, and the nodes and weights that they need."""
    outputs = {output.name: copy.copy(output) for output in graph.output}
    del graph.output[:]
    graph.output.extend(outputs[name] for name in names)
    needed = set(names)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(names_read(graph.node[index]))
    for values in graph.initializer, graph.value_info:
        for index in reversed(range(len(values))):
            if values[index].name not in needed:
                del values[index]


class InPlaceEditor:
    """Finds what feeds a graph's tensors, and adds nodes at its end."""

    def __init__(self, graph: onnx.GraphProto, outer: "InPlaceEditor | None" = None) -> None:
        self.graph = graph
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self._constants: dict[str, TensorProto] = dict(outer._constants) if outer else {}
        self._constants |= {item.name: item for item in graph.initializer}
        # Only branches still have such nodes.
        constants = (node for node in graph.node if node.op_type == "Constant")
        self._constants |= {
            n.output[0]: a.t for n in constants for a in n.attribute if a.t.data_type
        }

    def constant(self, name: str) -> Array | None:
        while name in self.producers and self.producers[name].op_type == "Identity":
            name = self.producers[name].input[0]
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def number(self, name: str) -> float | None:
        value = self.constant(name)
        return None if value is None or value.size != 1 else value.item()

    def upstream(
        self, names: Iterable[str], stop: Collection[str] = (), *, shapes: bool = True
    ) -> Iterator[NodeProto]:
        """The nodes behind some tensors, nearest first. Without `shapes`, only through values."""
        waiting, seen = deque(names), set(stop)
        while waiting:
            if (name := waiting.popleft()) not in seen and (node := self.producers.get(name)):
                seen.update(node.output)
                if shapes or node.op_type != "Shape":
                    yield node
                    waiting.extend(names_read(node))

    def add(self, kind: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"videoinfer/{kind} {len(self.graph.node)}"
        while name in self.producers:
            name += "+"
        names = [item if isinstance(item, str) else f"{name}/{n}" for n, item in enumerate(inputs)]
        for item, own in zip(inputs, names, strict=True):
            if not isinstance(item, str):
                self.graph.initializer.append(numpy_helper.from_array(item, own))
        self.graph.node.append(helper.make_node(kind, names, [name], **attributes))
        self.producers[name] = self.graph.node[-1]
        return name
