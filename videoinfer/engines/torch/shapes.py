"""Operators that rearrange tensors or make them from shapes."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .node import Call, Node, operator, tensor_of
from .passes import joined


@operator("Shape")
def _shape(node: Node) -> Call:
    # Marking the input as resolved makes the result a constant.
    node.resolved.add(0)
    shape = node.example().shape[node.attribute("start", 0) : node.attribute("end")]
    return lambda: torch.tensor(shape, dtype=torch.int64)


@operator("ConstantOfShape")
def _constant_of_shape(node: Node) -> Call:
    shape, proto = node.constant(0), node.attribute("value")
    value = torch.zeros(1) if proto is None else tensor_of(proto)
    return lambda: torch.full(shape, value.item(), dtype=value.dtype)


@operator("Range")
def _range(node: Node) -> Call:
    start, stop, step = (node.constant(index) for index in range(3))
    dtype = node.example().dtype
    return lambda: torch.arange(start, stop, step, dtype=dtype)


@operator("Reshape")
def _reshape(node: Node) -> Call:
    old, literal = node.example().shape, node.attribute("allowzero")
    shape = [size if size or literal else old[axis] for axis, size in enumerate(node.constant(1))]
    return lambda x: x.reshape(shape)


@operator("Flatten")
def _flatten(node: Node) -> Call:
    rows = math.prod(node.example().shape[: node.attribute("axis", 1)])
    return lambda x: x.reshape(rows, -1)


@operator("Squeeze")
def _squeeze(node: Node) -> Call:
    axes = node.constant(1, "axes")
    return lambda x: x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def _unsqueeze(node: Node) -> Call:
    axes, shape = np.ravel(node.constant(1, "axes")).tolist(), list(node.example().shape)
    rank = len(shape) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return lambda x: x.reshape(shape)


@operator("Transpose")
def _transpose(node: Node) -> Call:
    order = node.attribute("perm", list(reversed(range(node.example().ndim))))
    return lambda x: x.permute(order)


@operator("Expand")
def _expand(node: Node) -> Call:
    shape = np.broadcast_shapes(node.example().shape, node.constant(1))
    return lambda x: x.expand(shape)


@operator("Tile")
def _tile(node: Node) -> Call:
    repeats = node.constant(1)
    return lambda x: x.repeat(repeats)


@operator("Concat")
def _concatenate(node: Node) -> Call:
    axis = node.attribute("axis")
    return lambda *parts: joined(parts, axis)


@operator("Split")
def _split(node: Node) -> Call:
    axis = node.attribute("axis", 0)
    sizes = node.constant(1, "split") or math.ceil(node.example().shape[axis] / node.output_count)
    return lambda x: x.split(sizes, axis)


@operator("Slice")
def _slice(node: Node) -> Call:
    starts, ends = node.constant(1, "starts"), node.constant(2, "ends")
    axes = node.constant(3, "axes", range(len(starts)))
    steps = node.constant(4, default=[1] * len(starts))
    shape = node.example().shape
    index, backwards = [slice(None)] * len(shape), []
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        picked = range(shape[axis])[start:end:step]
        if step < 0:
            # Torch has no negative steps.
            picked = picked[::-1]
            backwards.append(axis)
        index[axis] = slice(picked.start, picked.stop, picked.step) if picked else slice(0)
    slices = tuple(index)
    return lambda x: x[slices].flip(backwards) if backwards else x[slices]


@operator("Gather")
def _gather(node: Node) -> Call:
    leading = (slice(None),) * (node.attribute("axis", 0) % node.example().ndim)
    # A 0-D index would be read back to the host, which a CUDA graph cannot record.
    if node.example(1).ndim == 0:
        position = node.constant(1)
        return lambda x: x[(*leading, position)]
    return lambda x, indices: x[(*leading, indices)]


@operator("GatherElements")
def _gather_elements(node: Node) -> Call:
    axis = node.attribute("axis", 0)
    return lambda x, indices: x.gather(axis, indices.long() % x.shape[axis])


@operator("Pad")
def _pad(node: Node) -> Call:
    pads, value = node.constant(1, "pads"), node.constant(2, "value", 0)
    rank = node.example().ndim
    axes = [axis % rank for axis in node.constant(3, default=range(rank))]
    widths = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    last_first = [width for axis in reversed(range(rank)) for width in widths.get(axis, (0, 0))]
    mode = node.attribute("mode", "constant")
    if mode == "constant":
        fill = np.ravel(value)[0].item()
        return lambda x: functional.pad(x, last_first, value=fill)
    spatial = rank == 4 and not any(last_first[4:]) and mode in ("edge", "reflect")
    node.require(spatial, f"mode {mode} on these axes")

    def pad(x: Tensor) -> Tensor:
        return functional.pad(x, last_first[:4], "replicate" if mode == "edge" else mode)

    return pad
