"""Operators that pick or place values by position: slices, gathers, scatters and padding."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .registry import OnnxNode, TorchOp, operator

_REDUCTIONS = {"none": "", "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@operator("Slice")
def _slice(node: OnnxNode) -> TorchOp:
    starts, ends = node.constant(1, "starts"), node.constant(2, "ends")
    axes = node.constant(3, "axes", range(len(starts)))
    steps = node.constant(4, default=[1] * len(starts))
    shape = node.example().shape
    index, backwards = [slice(None)] * len(shape), []
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        picked = range(shape[axis])[max(start, -shape[axis]) : end : step]
        if step < 0:
            # Torch has no negative steps.
            picked = picked[::-1]
            backwards.append(axis)
        index[axis] = slice(picked.start, picked.stop, picked.step) if picked else slice(0)
    slices = tuple(index)
    return lambda x: x[slices].flip(backwards) if backwards else x[slices]


@operator("Gather")
def _gather(node: OnnxNode) -> TorchOp:
    axis = node.attribute("axis", 0) % node.example().ndim
    leading = (slice(None),) * axis
    if node.example(1).ndim:
        return lambda x, indices: x[(*leading, indices)]
    # Torch would read an index with no axis back to the host.
    if not node.is_constant[1]:
        return lambda x, index: x[(*leading, index[None])].squeeze(axis)
    position = node.constant(1)
    return lambda x: x.select(axis, position)


@operator("GatherElements")
def _gather_elements(node: OnnxNode) -> TorchOp:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x.gather(axis, indices.long() % x.shape[axis])


@operator("GatherND")
def _gather_nd(node: OnnxNode) -> TorchOp:
    shared, shape, places = node.attribute("batch_dims", 0), node.example().shape, node.example(1)
    end = shared + places.shape[-1]
    rows, result = math.prod(shape[:shared]), (*places.shape[:-1], *shape[end:])
    table = rows, math.prod(shape[shared:end]), math.prod(shape[end:])
    count = math.prod(places.shape[shared:-1])

    def gather(x: Tensor, indices: Tensor) -> Tensor:
        flat = _flat_indices(indices, shape[shared:end]).reshape(rows, count, 1)
        return x.reshape(table).gather(1, flat.expand(-1, -1, table[2])).reshape(result)

    return gather


@operator("ScatterElements", "Scatter")
def _scatter_elements(node: OnnxNode) -> TorchOp:
    axis, scatter = node.attribute("axis", 0), _scattering(node)
    return lambda x, indices, updates: scatter(x, axis, indices.long() % x.shape[axis], updates)


@operator("ScatterND")
def _scatter_nd(node: OnnxNode) -> TorchOp:
    shape, depth, scatter = node.example().shape, node.example(1).shape[-1], _scattering(node)
    table = math.prod(shape[:depth]), math.prod(shape[depth:])

    def place(x: Tensor, flat: Tensor, updates: Tensor) -> Tensor:
        rows = flat.reshape(-1, 1).expand(-1, table[1])
        placed: Tensor = scatter(x.reshape(table), 0, rows, updates.reshape(rows.shape))
        return placed.reshape(shape)

    if not node.is_constant[1]:
        return lambda x, indices, updates: place(x, _flat_indices(indices, shape[:depth]), updates)
    # An assignment to a slice is exported so.
    fixed = _flat_indices(node.constant_tensor(1), shape[:depth]).to(node.device)
    return lambda x, updates: place(x, fixed, updates)


def _scattering(node: OnnxNode) -> TorchOp:
    if reduction := _REDUCTIONS[node.choice("reduction", *_REDUCTIONS)]:
        return lambda x, axis, places, updates: x.scatter_reduce(axis, places, updates, reduction)
    return torch.scatter


def _flat_indices(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """From coordinates along the last axis, which may count from the end."""
    flat = indices[..., 0].long() % sizes[0]
    for axis, size in enumerate(sizes[1:], 1):
        flat = flat * size + indices[..., axis] % size
    return flat


@operator("OneHot")
def _one_hot(node: OnnxNode) -> TorchOp:
    depth, axis = int(node.number(1)), node.attribute("axis", -1)
    classes = torch.arange(depth, device=node.device)

    def one_hot(indices: Tensor, values: Tensor) -> Tensor:
        whole = indices.long()[..., None]
        is_on = (whole == classes) | (whole == classes - depth)
        return torch.where(is_on, values[1], values[0]).movedim(-1, axis)

    return one_hot


@operator("Trilu")
def _triangle(node: OnnxNode) -> TorchOp:
    keep = torch.triu if node.attribute("upper", 1) else torch.tril
    diagonal = node.number(1, default=0)
    return lambda x: keep(x, diagonal)


@operator("Pad")
def _pad(node: OnnxNode) -> TorchOp:
    pads, value = node.constant(1, "pads"), node.number(2, "value", 0)
    shape, rank = node.example().shape, node.example().ndim
    axes = [axis % rank for axis in node.constant(3, default=range(rank))]
    widths = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    last_first = [width for axis in reversed(range(rank)) for width in widths.get(axis, (0, 0))]
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        return lambda x: functional.pad(x, last_first, value=value)
    node.require(min(last_first) >= 0, f"mode {mode} and negative pads")
    is_narrow = all(max(pair) < shape[axis] for axis, pair in widths.items())
    if rank == 4 and not any(last_first[4:]) and is_narrow and node.example().is_floating_point():
        name = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        return lambda x: functional.pad(x, last_first[:4], name)
    sources = {
        axis: torch.tensor(np.pad(np.arange(shape[axis]), pair, mode), device=node.device)
        for axis, pair in widths.items()
        if any(pair)
    }
    return lambda x: selected(x, sources)


def selected(x: Tensor, positions: dict[int, Tensor]) -> Tensor:
    """These positions along each of these axes."""
    for axis, indices in positions.items():
        x = x.index_select(axis, indices)
    return x
