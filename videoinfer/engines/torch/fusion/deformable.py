"""Deformable attention: a weighted sum of points that are sampled from several feature maps.

Exporters write a GridSample for each map, a Concat, a Mul and a ReduceSum. Those store every
sample, after copying each head's map. `kernels/deformable.cu` reads the maps where they lie.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.launch import GROUP, address_of, is_queued, launch_groups
from .steps import Origin, StepGraph, TorchCall

_MAX_LEVELS = 4
# `struct Level` and `struct Sampling` of the kernel.
_LEVEL = np.dtype([("addresses", "u8", 2), ("steps", "i4", 9), ("sizes", "i4", 3)])
_SAMPLING = np.dtype([("levels", _LEVEL, _MAX_LEVELS), ("weights", "u8"), ("integers", "i4", 8)])


def deformable_attention(graph: StepGraph, step: TorchCall) -> list[TorchCall] | None:
    """For the ReduceSum over the points."""
    [result], product = step.outputs, graph.producer(graph.uncast(step.inputs[0]), "Mul")
    if not product or np.ravel(graph.node(step).constant(1, "axes")).tolist() not in ([-1], [3]):
        return None
    shape = graph.shape(product.outputs[0])
    for samples, weights in product.inputs, product.inputs[::-1]:
        fits = len(shape) == 4 and graph.shape(weights) == (shape[0], 1, *shape[2:])
        if fits and graph.shape(samples) == shape and (levels := _levels(graph, samples)):
            break
    else:
        return None
    options = {_options(graph, level) for level in levels}
    if options not in ({("linear", "zeros", 0)}, {("linear", "zeros", 1)}):
        return None

    rows = math.gcd(shape[0], graph.rows)
    in_heads = partial(torch.unflatten, dim=0, sizes=(rows, -1))
    names = [weights, *(name for level in levels for name in level.inputs)]
    inputs = [graph.viewed(graph.origin(name), in_heads) for name in names]
    fused = graph.new_value((rows, shape[0] // rows, *shape[1:3]), graph.types[inputs[1]].dtype)
    calls = [TorchCall("Deformable", partial(_sampled, corners=options.pop()[2]), inputs, [fused])]
    calls.append(graph.view_call(Origin(fused), partial(torch.reshape, shape=graph.shape(result))))
    # Where a cast back follows, both are dropped later.
    widen = partial(Tensor.to, dtype=graph.types[result].dtype)
    return [*calls, TorchCall("Cast", widen, calls[-1].outputs, [result])]


def _options(graph: StepGraph, level: TorchCall) -> tuple[str, str, int]:
    attribute = graph.node(level).attribute
    mode = attribute("mode", "linear").removeprefix("bi")
    return mode, attribute("padding_mode", "zeros"), attribute("align_corners", 0)


def _levels(graph: StepGraph, name: str) -> list[TorchCall] | None:
    """The GridSamples whose results it has side by side along its last axis."""
    leading = graph.shape(name)[:3]

    def parts(name: str) -> list[TorchCall | None]:
        shape = graph.shape(name := graph.uncast(name))
        if shape[:3] != leading:
            return [None]
        if reshape := graph.producer(name, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
            return parts(reshape.inputs[0])
        concat = graph.producer(name, "Concat")
        if concat and graph.node(concat).attribute("axis") % len(shape) == 3:
            return [level for part in concat.inputs for level in parts(part)]
        return [graph.producer(name, "GridSample") if len(shape) == 4 else None]

    levels = parts(name)
    return list(filter(None, levels)) if all(levels) else None


def _sampled(weights: Tensor, *tensors: Tensor, corners: int) -> Tensor:
    """Every tensor begins with an axis of rows and one of heads.

    Args:
        weights: Then [1, queries, points of all levels].
        tensors: Each level's map, [channels, height, width], and its grid, [queries, points, 2].
        corners: GridSample's `align_corners`.
    """
    maps, grids = tensors[::2], [grid.float() for grid in tensors[1::2]]
    rows, heads, channels = maps[0].shape[:3]
    dtype, queries = maps[0].dtype, weights.shape[3]
    is_ours = is_queued() and dtype in (torch.float16, torch.float32) and channels % GROUP == 0
    if is_ours and len(maps) <= _MAX_LEVELS:
        y = maps[0].new_empty((rows, queries, heads, channels))
        _launch(y, weights.to(dtype), [_in_groups(each.to(dtype)) for each in maps], grids, corners)
        return y.permute(0, 2, 3, 1)
    samples = [
        functional.grid_sample(
            x.flatten(0, 1).float(), grid.flatten(0, 1), align_corners=bool(corners)
        )
        for x, grid in zip(maps, grids, strict=True)
    ]
    return (torch.unflatten(torch.cat(samples, -1), 0, (rows, heads)) * weights).sum(-1).to(dtype)


def _in_groups(x: Tensor) -> Tensor:
    """Itself if each pixel's channels lie together from the start of a group, and else a copy."""
    is_aligned = all(x.stride(axis) % GROUP == 0 or x.shape[axis] == 1 for axis in (0, 1, 3, 4))
    if is_aligned and x.stride(2) == 1 and x.data_ptr() % 16 == 0:
        return x
    return x.movedim(2, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 2)


def _launch(
    y: Tensor, weights: Tensor, maps: Sequence[Tensor], grids: Sequence[Tensor], corners: int
) -> None:
    sampling = np.zeros((), _SAMPLING)
    for index, (x, grid) in enumerate(zip(maps, grids, strict=True)):
        steps = *(x.stride(axis) // GROUP for axis in (0, 1, 3, 4)), *grid.stride()
        sizes = *x.shape[3:], grid.shape[3]
        sampling["levels"][index] = (address_of(x), address_of(grid)), steps, sizes
    _, queries, heads, channels = y.shape
    steps = tuple(weights.stride(axis) for axis in (0, 1, 3, 4))
    sampling["weights"] = address_of(weights)
    sampling["integers"] = *steps, queries, heads, channels // GROUP, corners
    launch_groups("deformable", "sum_samples", y, sampling)
