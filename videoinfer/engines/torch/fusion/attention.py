"""Recognises softmax(scale q k' + mask) v, which then runs without its scores ever being stored."""

import math
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .steps import Origin, StepGraph, TorchCall

_RESHAPES = "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"


class _Scores(NamedTuple):
    """What a softmax is given.

    Attributes:
        masks: Each with the shape of the scores where it is added to them.
    """

    queries: str
    keys: str
    scale: float = 1
    masks: tuple[tuple[str, tuple[int, ...]], ...] = ()


def attention(graph: StepGraph, step: TorchCall) -> list[TorchCall] | None:
    """For the MatMul that weighs the values. YOLO's has its whole product transposed."""
    (weights, values), [result] = step.inputs, step.outputs
    transpose = graph.producer(graph.uncast(values), "Transpose")
    is_transposed = bool(
        transpose and not _softmax_input(graph, weights) and _swaps_last(graph, transpose)
    )
    if transpose and is_transposed:
        weights, values = transpose.inputs[0], weights
    logits = _softmax_input(graph, weights)
    if not (logits and graph.can_absorb(step) and (scores := _scores(graph, logits))):
        return None
    *leading, length, _ = graph.shape(weights)
    operands, dtype = (scores.queries, scores.keys, values), graph.types[result].dtype
    # A product that broadcasts is left alone.
    if not leading or list(graph.shape(values)[:-2]) != leading or 0 in graph.shape(weights):
        return None
    if len({graph.shape(name)[:-2] for name in operands[:2]}) > 1:
        return None
    if any(graph.types[mask].dtype != dtype for mask, _ in scores.masks):
        return None

    # Heads that were merged with the batch lie apart in memory, so they get their axis back.
    total = math.prod(leading)
    heads = leading[-1] if len(leading) > 1 else total // math.gcd(total, graph.rows)

    def in_heads(x: Tensor) -> Tensor:
        return x.reshape(-1, heads, *x.shape[-2:])

    q, k = (graph.origin(name, through_scales=True) for name in operands[:2])
    inputs = [
        graph.viewed(q, in_heads),
        graph.viewed(k, in_heads, _transposed),
        graph.viewed(graph.origin(values), in_heads, *[_transposed] * is_transposed),
        *(
            graph.viewed(Origin(mask), partial(Tensor.expand, size=shape), in_heads)
            for mask, shape in scores.masks
        ),
    ]
    fused = graph.new_value((total // heads, heads, length, graph.shape(inputs[2])[-1]), dtype)
    call = partial(_attended, scale=scores.scale * q.scale * k.scale, dtype=dtype)
    restore = partial(torch.reshape, shape=graph.shape(result))
    return [
        TorchCall("Attention", call, inputs, [fused]),
        graph.view_call(Origin(fused), *[_transposed] * is_transposed, restore, output=result),
    ]


def _attended(
    q: Tensor, k: Tensor, v: Tensor, *masks: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    q, k, v = (_aligned(x.to(dtype)) for x in (q, k, v))
    mask = _aligned(reduce(torch.add, masks)) if masks else None
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _aligned(x: Tensor) -> Tensor:
    """The fused kernels read lines of 16 bytes, and a slice may begin anywhere."""
    is_even = x.shape[-1] % 8 or all(n % 8 == 0 for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if x.stride(-1) == 1 and is_even else x.clone(memory_format=torch.contiguous_format)


def _transposed(x: Tensor) -> Tensor:
    return x.mT


def _swaps_last(graph: StepGraph, transpose: TorchCall) -> bool:
    rank = len(graph.shape(transpose.inputs[0]))
    return bool(graph.node(transpose).attribute("perm") == [*range(rank - 2), rank - 1, rank - 2])


def _unwrapped(graph: StepGraph, name: str) -> str:
    """Back through casts, and through reshapes that leave each matrix whole."""
    while step := graph.producer(name := graph.uncast(name), *_RESHAPES):
        if graph.shape(step.inputs[0])[-2:] != graph.shape(name)[-2:]:
            break
        name = step.inputs[0]
    return name


def _softmax_input(graph: StepGraph, weights: str) -> str | None:
    """If they are a softmax along the last axis."""
    name = _unwrapped(graph, weights)
    # PyTorch's exporter zeroes the lines that are wholly masked, as the fused kernels do.
    if guard := graph.producer(name, "Where"):
        condition, fill, kept = guard.inputs
        test, name = graph.producer(condition, "IsNaN"), graph.uncast(kept)
        if not test or graph.uncast(test.inputs[0]) != name or graph.number(fill) != 0:
            return None
    softmax, rank = graph.producer(name, "Softmax"), len(graph.shape(name))
    if not softmax or graph.shape(name)[-2:] != graph.shape(weights)[-2:] or rank < 2:
        return None
    axis = graph.node(softmax).attribute("axis", -1 if graph.opset >= 13 else 1)
    return softmax.inputs[0] if axis % rank == rank - 1 else None


def _scores(graph: StepGraph, name: str, depth: int = 6) -> _Scores | None:
    name = _unwrapped(graph, name)
    if product := graph.producer(name, "MatMul"):
        is_plain = all(len(graph.shape(operand)) > 2 for operand in product.inputs)
        queries, keys = product.inputs
        return _Scores(queries, keys) if is_plain and graph.can_absorb(product) else None
    if depth and (scaled := graph.unscaled(name)):
        scores = _scores(graph, scaled[0], depth - 1)
        # It would scale a mask too.
        if not scores or scores.masks:
            return None
        return scores._replace(scale=scores.scale * scaled[1])
    total = graph.producer(name, "Add")
    if not (depth and total and graph.can_absorb(total)):
        return None
    for x, mask in total.inputs, total.inputs[::-1]:
        if graph.shape(x) == graph.shape(name) and (scores := _scores(graph, x, depth - 1)):
            if (constant := graph.known.get(mask)) is not None and not constant.any():
                return scores
            return scores._replace(masks=(*scores.masks, (mask, graph.shape(name))))
    return None
