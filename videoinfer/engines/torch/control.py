"""Branches and loops, and which networks a CUDA graph cannot capture.

`Translator` takes a branch on a constant. Other branches, and all loops, are for `EagerRunner`.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import GraphProto, NodeProto, helper
from torch import Tensor

from ...errors import ModelError
from ..network import Network
from ..onnx_graph import STANDARD_DOMAINS, names_read
from .operators.registry import OPERATORS, OnnxNode

# The inputs whose values decide what is run, or a result's shape.
_DECIDING = {
    "Compress": [1],
    "If": [0],
    "NonMaxSuppression": [0, 1],
    "NonZero": [0],
    "RoiAlign": [1],
}
_TRUE = helper.make_tensor("", onnx.TensorProto.BOOL, [], [True])


def require_supported(graph: GraphProto) -> None:
    unknown = {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in _nested_nodes(graph)
        if node.op_type not in (*OPERATORS, "If", "Loop") or node.domain not in STANDARD_DOMAINS
    }
    if unknown:
        raise ModelError(
            f"the torch engine does not support the operator {', '.join(sorted(unknown))}; "
            "use the tensorrt or onnxruntime engine"
        )


def needs_eager_runner(network: Network) -> bool:
    """Whether it loops, or the pixels decide a branch or a shape: no CUDA graph captures that."""
    if network.operators.isdisjoint([*_DECIDING, "Loop"]):
        return False
    live = {network.input.name}
    for node in _nested_nodes(network.model.graph):
        if node.op_type == "Loop":
            return True
        if node.op_type in ("Shape", "Size") or live.isdisjoint(names_read(node)):
            continue
        has_ratio = any(item.name == "sampling_ratio" and item.i > 0 for item in node.attribute)
        deciding = [] if has_ratio else _DECIDING.get(node.op_type, [])
        if any(node.input[index] in live for index in deciding):
            return True
        live.update(filter(None, node.output))
    return False


def _nested_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nested_nodes(attribute.g)
        yield node


def nodes_taken(
    nodes: Iterable[NodeProto], known: Mapping[str, Tensor | None]
) -> Iterator[NodeProto]:
    """With each If and Loop replaced by the nodes that `known`, which grows meanwhile, chooses."""
    for node in nodes:
        if node.op_type == "If":
            condition = known.get(node.input[0])
            OnnxNode(node, 0, [], []).require(condition is not None, "a condition on the image")
            wanted = "then_branch" if condition else "else_branch"
            [branch] = (item.g for item in node.attribute if item.name == wanted)
            branch = _renamed(branch, f"{node.output[0]}/{wanted}")
            yield from nodes_taken(branch.node, known)
            yield from _copies([value.name for value in branch.output], node.output)
        elif node.op_type == "Loop":
            yield from _unrolled(node, known)
        elif all(node.output):
            yield node
        else:
            # The empty name stands for an input that is left out, so no result may have it.
            named = copy.copy(node)
            while not named.output[-1]:
                del named.output[-1]
            last = named.output[-1]
            named.output[:] = [name or f"{last}/{i}" for i, name in enumerate(named.output)]
            yield named


def _unrolled(node: NodeProto, known: Mapping[str, Tensor | None]) -> Iterator[NodeProto]:
    """Each round makes the same names again."""
    body = _renamed(node.attribute[0].g, node.output[0])
    counter, *state = (value.name for value in body.input)
    results, (trips, condition, *carried) = [value.name for value in body.output], node.input
    OnnxNode(node, 0, [], []).require(len(results) == len(state), "scan outputs")
    # The body may give one of its inputs as another, so the results wait under other names.
    waiting = [f"{name}/next" for name in state]
    yield helper.make_node("Constant", [], [true := f"{counter}/true"], value=_TRUE)
    yield from _copies([condition or true, *carried], waiting)
    limit = known[trips]
    for index in itertools.count() if limit is None else range(int(limit)):
        if condition and not known[waiting[0]]:
            break
        yield helper.make_node("Constant", [], [f"{counter}/{index}"], value_int=index)
        yield from _copies([f"{counter}/{index}", *waiting], [counter, *state])
        yield from nodes_taken(body.node, known)
        yield from _copies(results, waiting)
    yield from _copies(waiting[1:], node.output)


def _copies(sources: Iterable[str], targets: Iterable[str]) -> Iterator[NodeProto]:
    for source, target in zip(sources, targets, strict=True):
        yield helper.make_node("Identity", [source], [target])


def _renamed(graph: GraphProto, prefix: str) -> GraphProto:
    """A copy whose values have new names, since another branch or body may use the same."""
    nodes = [helper.make_node("Constant", [], [c.name], value=c) for c in graph.initializer]
    graph = helper.make_graph([*nodes, *graph.node], "", graph.input, graph.output)
    own = [*(value.name for value in graph.input), *(n for node in graph.node for n in node.output)]
    _rename(graph, {name: f"{prefix}/{name}" for name in own if name})
    return graph


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        for values in node.input, node.output:
            values[:] = [names.get(name, name) for name in values]
        for attribute in node.attribute:
            _rename(attribute.g, names)
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
