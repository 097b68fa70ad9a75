"""What every rewrite asks of an ONNX graph, and the edits that they share."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

STANDARD_DOMAINS = "", "ai.onnx"
# Exporters write float32's largest value for a Clip's bound that is not there.
NO_BOUND = 3.4e38


def opset_of(model: onnx.ModelProto) -> int:
    """The version of the standard operators."""
    return int(max(item.version for item in model.opset_import if item.domain in STANDARD_DOMAINS))


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def attribute_of(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    found = next((item for item in node.attribute if item.name == name), None)
    value = default if found is None else onnx.helper.get_attribute_value(found)
    return value.decode() if isinstance(value, bytes) else value


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches and loop bodies read, from around them too."""
    yield from filter(None, node.input)
    yield from names_read_inside(node)


def names_read_inside(node: onnx.NodeProto) -> Iterator[str]:
    """What its branches and loop bodies read."""
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            yield from (output.name for output in graph.output)
            yield from (name for inner in graph.node for name in names_read(inner))


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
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
