"""Recognises layer norm and GELU where an exporter has spelled them out in arithmetic.

Exporters order and group the terms in many ways. So the arithmetic is multiplied out, and compared
with the formula as a polynomial.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from onnx import NodeProto, TensorProto
from onnx.helper import make_node

from ...onnx_graph import attribute_of
from .editor import GraphEditor

# The coefficient of each product of values, whose names are sorted.
Polynomial = dict[tuple[str, ...], float]

_ARITHMETIC = "Add", "Sub", "Mul", "Div", "Pow"
_MAX_DEPTH = 5
_ROOT = math.sqrt(2 / math.pi)
# For each function f: Gelu's `approximate`, and the coefficients by power of p in x * (a + b f(p)).
_GELUS: dict[str, tuple[str, dict[int, float], float, float]] = {
    "Erf": ("none", {1: math.sqrt(0.5)}, 0.5, 0.5),
    "Tanh": ("tanh", {1: _ROOT, 3: 0.044715 * _ROOT}, 0.5, 0.5),
    # CLIP's "quick GELU", for which ONNX has no name.
    "Sigmoid": ("sigmoid", {1: 1.702}, 0, 1),
}


def gelu(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    if node.op_type not in _ARITHMETIC:
        return None
    for curve in _terms(graph, node.output[0], 3):
        if not (function := graph.producer(curve, *_GELUS)):
            continue
        approximate, powers, a, b = _GELUS[function.op_type]
        for x in _terms(graph, function.input[0], _MAX_DEPTH):
            inner = {(x,) * power: factor for power, factor in powers.items()}
            outer = {(x,): a, (x, curve): b}
            if _equals(graph, function.input[0], inner) and _equals(graph, node.output[0], outer):
                graph.declare(node.output[0], like=x)
                return [make_node("Gelu", [x], node.output, node.name, approximate=approximate)]
    return None


def layer_norm(graph: GraphEditor, node: NodeProto) -> list[NodeProto] | None:
    """(x - mean) / sqrt(variance + epsilon) along one axis. Its scale and bias are folded later."""
    for centred, radicand in _quotients_by_roots(graph, node):
        difference, total = graph.producer(centred, "Sub"), graph.producer(radicand, "Add")
        if not (difference and total):
            continue
        x, mean = difference.input
        variance, epsilon = sorted(total.input, key=graph.constants.__contains__)
        first, second = graph.producer(mean, "ReduceMean"), graph.producer(variance, "ReduceMean")
        if not (first and second and first.input[0] == x) or graph.number(epsilon) is None:
            continue
        axis = _reduced_axis(graph, first)
        square: Polynomial = {(x, x): 1, (x, mean): -2, (mean, mean): 1}
        if axis is None or axis != _reduced_axis(graph, second):
            continue
        if _equals(graph, second.input[0], square, tolerance=0):
            return _normalised(graph, x, axis, graph.number(epsilon), node.output[0])
    return None


def _normalised(
    graph: GraphEditor, x: str, axis: int, epsilon: float | None, y: str
) -> list[NodeProto] | None:
    graph.declare(y, like=x)
    if axis == -1:
        return [make_node("LayerNormalization", [x], [y], epsilon=epsilon)]
    if not (rank := graph.rank(x)):
        return None
    order = list(range(rank))
    order.append(order.pop(axis))
    before, after = f"{y}/moved", f"{y}/normalised"
    graph.declare(after, like=x)
    return [
        make_node("Transpose", [x], [before], perm=order),
        make_node("LayerNormalization", [before], [after], epsilon=epsilon),
        make_node("Transpose", [after], [y], perm=[order.index(i) for i in range(rank)]),
    ]


def _quotients_by_roots(graph: GraphEditor, node: NodeProto) -> Iterator[tuple[str, str]]:
    """The a and b for which it gives a / sqrt(b)."""
    if node.op_type == "Div" and (root := graph.producer(node.input[1], "Sqrt")):
        yield node.input[0], root.input[0]
    for a, factor in (node.input, node.input[::-1]) if node.op_type == "Mul" else ():
        inverse = graph.producer(factor, "Reciprocal", "Div")
        if not inverse or (inverse.op_type == "Div" and graph.number(inverse.input[0]) != 1):
            continue
        if root := graph.producer(inverse.input[-1], "Sqrt"):
            yield a, root.input[0]


def _reduced_axis(graph: GraphEditor, mean: NodeProto) -> int | None:
    """If it is one, and is kept. It counts from the end wherever the rank is known."""
    axes = graph.array(mean.input[1]) if len(mean.input) > 1 else attribute_of(mean, "axes")
    if axes is None or len(axes) != 1 or not attribute_of(mean, "keepdims", 1):
        return None
    axis = int(axes[0])
    return axis if axis < 0 else axis - (graph.rank(mean.input[0]) or 0)


def _terms(graph: GraphEditor, name: str, depth: int) -> list[str]:
    """Itself, and the values from which arithmetic makes it in so many steps."""
    node = graph.producer(name, *_ARITHMETIC) if depth else None
    earlier = [t for part in (node.input if node else ()) for t in _terms(graph, part, depth - 1)]
    return [term for term in dict.fromkeys([name, *earlier]) if term not in graph.constants]


def _equals(graph: GraphEditor, name: str, wanted: Polynomial, tolerance: float = 2e-5) -> bool:
    """To within the rounding of its constants, which people write with five digits or more."""
    wanted = {tuple(sorted(term)): factor for term, factor in wanted.items() if factor}
    found = _expanded(graph, name, {value for term in wanted for value in term}, _MAX_DEPTH)
    if found is None or found.keys() != wanted.keys():
        return False
    if tolerance and any(c.data_type == TensorProto.FLOAT16 for c in graph.constants.values()):
        tolerance = 1e-3
    return all(math.isclose(found[term], wanted[term], rel_tol=tolerance) for term in wanted)


def _expanded(
    graph: GraphEditor, name: str, variables: Collection[str], depth: int
) -> Polynomial | None:
    """None if it is no polynomial in these values."""
    if name in variables:
        return {(name,): 1}
    if (number := graph.number(name)) is not None:
        return {(): number}
    if not (depth and (node := graph.producer(name, *_ARITHMETIC))):
        return None
    a, b = (_expanded(graph, part, variables, depth - 1) for part in node.input)
    if a and node.op_type == "Pow":
        # It may be an integer.
        power = graph.array(node.input[1])
        if power is None or power.shape not in ((), (1,)) or power.item() not in (2, 3):
            return None
        return _product(a, a if power.item() == 2 else _product(a, a))
    if not (a and b):
        return None
    if node.op_type == "Div":
        return _product(a, {(): 1 / b[()]}) if b.keys() == {()} and b[()] else None
    if node.op_type == "Mul":
        return _product(a, b)
    sign = 1 if node.op_type == "Add" else -1
    return {term: a.get(term, 0) + sign * b.get(term, 0) for term in a | b}


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    product = defaultdict[tuple[str, ...], float](float)
    for left, first in a.items():
        for right, second in b.items():
            product[tuple(sorted(left + right))] += first * second
    return product
