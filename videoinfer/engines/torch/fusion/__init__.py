"""Saves passes over memory, by making one call of several in a translated program."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..kernels.launch import GROUP
from ..kernels.passes import concat_into, fused_layer_norm
from ..mixing import is_mixed
from .attention import attention
from .deformable import deformable_attention
from .steps import VIEWS, Origin, StepGraph, TorchCall
from .views import ViewStep


def fuse(graph: StepGraph, device: torch.device) -> list[TorchCall]:
    graph.apply(attention, "MatMul")
    graph.apply(deformable_attention, "ReduceSum")
    graph.apply(_without_round_trip, "Cast")
    graph.apply(_joined_views, *VIEWS)
    graph.apply(_with_residual, "Add")
    graph.apply(_norm_of_sum, "LayerNormalization")
    graph.apply(_with_final_relu, "Relu")
    return _with_concats_in_place(graph, device)


def _without_round_trip(graph: StepGraph, step: TorchCall) -> list[TorchCall] | None:
    """A cast to a wider float and back changes nothing, whatever views lie between."""
    origin = graph.origin(result := step.outputs[0])
    if origin.name == result or graph.types[origin.name].dtype != graph.types[result].dtype:
        return None
    return [graph.view_call(origin, output=result)]


def _joined_views(graph: StepGraph, step: TorchCall) -> list[TorchCall] | None:
    if len(step.outputs) > 1 or not graph.sole_producer(step.inputs[0], *VIEWS):
        return None
    if not ((last := graph.views_to(step.outputs[0])) and (first := graph.views_to(last[0]))):
        return None
    views: tuple[ViewStep, ...] = *first[1], *last[1]
    return [graph.view_call(Origin(first[0], views), output=step.outputs[0])]


def _is_plain_sum(graph: StepGraph, total: TorchCall) -> bool:
    """Whether it neither broadcasts nor has to read each row's weights."""
    kinds = {graph.types[name] for name in (*total.inputs, *total.outputs)}
    return len(kinds) == 1 and graph.can_absorb(total)


def _norm_of_sum(graph: StepGraph, norm: TorchCall) -> list[TorchCall] | None:
    """A layer norm makes the sum that it reads, and gives that too if others need it."""
    x, node = norm.inputs[0], graph.node(norm)
    total, rank = graph.producer(x, "Add"), len(graph.shape(x))
    if not (total and _is_plain_sum(graph, total)) or len(norm.inputs) < 2:
        return None
    if node.attribute("axis", -1) % rank != rank - 1 or graph.first_reader(x) is not norm:
        return None
    epsilon, keeps_sum = node.attribute("epsilon", 1e-5), not graph.sole_producer(x, "Add")

    def normalise(a: Tensor, b: Tensor, scale: Tensor, bias: Tensor | None = None) -> Any:
        if results := not is_mixed() and fused_layer_norm(a, scale, bias, epsilon, b, keeps_sum):
            return results
        return norm.call(a := a + b, *[scale, bias][: len(norm.inputs) - 1]), a

    return [TorchCall("AddNorm", normalise, [*total.inputs, *norm.inputs[1:]], [*norm.outputs, x])]


def _with_residual(graph: StepGraph, total: TorchCall) -> list[TorchCall] | None:
    """A convolution or matrix product takes the place of the Add that alone reads it."""
    for x, other in (total.inputs, total.inputs[::-1]) if _is_plain_sum(graph, total) else ():
        layer = graph.sole_producer(x, "Conv", "Gemm")
        if layer and not layer.keywords:
            return [replace(layer, outputs=total.outputs, keywords={"residual": other})]
        # ConvNeXt's products have their channels last, and its residuals have them second.
        transpose = graph.sole_producer(x, "Transpose")
        layer = transpose and graph.sole_producer(transpose.inputs[0], "Conv", "Gemm")
        if not (transpose and layer) or layer.keywords:
            continue
        if order := graph.node(transpose).attribute("perm"):
            back = partial(torch.permute, dims=[order.index(axis) for axis in range(len(order))])
            summed = graph.new_value(*graph.types[layer.outputs[0]])
            residual = {"residual": graph.viewed(Origin(other), back)}
            return [
                replace(layer, outputs=[summed], keywords=residual),
                replace(transpose, inputs=[summed], outputs=total.outputs),
            ]
    return None


def _with_final_relu(graph: StepGraph, relu: TorchCall) -> list[TorchCall] | None:
    layer = graph.sole_producer(relu.inputs[0], "Conv", "Gemm")
    if not layer or "residual" not in layer.keywords:
        return None
    return [replace(layer, outputs=relu.outputs, options={"final_relu": True})]


def _with_concats_in_place(graph: StepGraph, device: torch.device) -> list[TorchCall]:
    """A Concat of channels gets its memory before the convolutions that fill parts of it."""
    ordered = list(graph.steps)
    shapes = {
        name: shape
        for name, (shape, dtype) in graph.types.items()
        if len(shape) == 4 and dtype == torch.float16
    }
    for concat in graph.steps:
        parts, [result] = concat.inputs, concat.outputs[:1]
        if concat.operator != "Concat" or not shapes.keys() >= {*parts, result}:
            continue
        starts = [0, *accumulate(shapes[name][1] for name in parts)]
        if starts[-1] != shapes[result][1] or any(start % GROUP for start in starts):
            continue
        writers = []
        for index, name in enumerate(parts):
            writer, count = graph.producer(name, "Conv", "Split"), 1
            # The Split's parts are views, so they lie in place if what it splits does.
            if writer and writer.operator == "Split":
                count = len(writer.outputs)
                is_whole = parts[index : index + count] == writer.outputs
                writer = graph.producer(writer.inputs[0], "Conv") if is_whole else None
            if not writer or "out" in writer.keywords:
                continue
            channels = slice(starts[index], starts[index + count])
            if shapes[writer.outputs[0]][1] == channels.stop - channels.start:
                writer.keywords["out"] = f"{result} from {channels.start}"
                writers.append((writer, channels))
        if writers:
            whole = concat.keywords["whole"] = f"{result} unfilled"
            names = [whole, *[writer.keywords["out"] for writer, _ in writers]]
            allocate: Callable[[], Any] = partial(
                _allocate, shapes[result], [channels for _, channels in writers], device
            )
            first = min(ordered.index(writer) for writer, _ in writers)
            ordered.insert(first, TorchCall("", allocate, [], names))
            concat.call = concat_into
    return ordered


def _allocate(
    shape: tuple[int, ...], parts: list[slice], device: torch.device
) -> tuple[Tensor, ...]:
    layout = torch.channels_last
    whole = torch.empty(shape, dtype=torch.float16, device=device, memory_format=layout)
    return whole, *[whole[:, channels] for channels in parts]
