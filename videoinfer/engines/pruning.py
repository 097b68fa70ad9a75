"""What a graph's nodes read, and dropping those that no output needs."""

import copy
from collections.abc import Iterator, Sequence

import onnx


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
