"""Operators that make constants and shapes, or rearrange a whole tensor."""

import math

import numpy as np
import torch

from ..kernels.passes import concat
from .registry import OnnxNode, TorchOp, operator, tensor_of, torch_type


@operator("Constant")
def _constant(node: OnnxNode) -> TorchOp:
    kind = node.proto.attribute[0].name
    node.require(kind == "value" or kind.startswith(("value_float", "value_int")), kind)
    value = node.attribute(kind)
    result = tensor_of(value) if kind == "value" else torch.tensor(value)
    return lambda: result


@operator("Shape")
def _shape(node: OnnxNode) -> TorchOp:
    # Marking the input as resolved makes the result a constant.
    node.resolved.add(0)
    shape = node.example().shape[node.attribute("start", 0) : node.attribute("end")]
    return lambda: torch.tensor(shape, dtype=torch.int64)


@operator("Size")
def _size(node: OnnxNode) -> TorchOp:
    node.resolved.add(0)
    count = node.example().numel()
    return lambda: torch.tensor(count)


@operator("EyeLike")
def _eye_like(node: OnnxNode) -> TorchOp:
    node.resolved.add(0)
    like, wanted = node.example(), node.attribute("dtype")
    ones = np.eye(like.shape[0], like.shape[1], node.attribute("k", 0))
    dtype = torch_type(wanted) if wanted else like.dtype
    return lambda: torch.tensor(ones, dtype=dtype)


@operator("ConstantOfShape")
def _constant_of_shape(node: OnnxNode) -> TorchOp:
    shape, proto = node.constant(0), node.attribute("value")
    value = torch.zeros(1) if proto is None else tensor_of(proto)
    return lambda: torch.full(shape, value.item(), dtype=value.dtype)


@operator("Range")
def _range(node: OnnxNode) -> TorchOp:
    start, stop, step = (node.number(index) for index in range(3))
    dtype = node.example().dtype
    return lambda: torch.from_numpy(np.arange(start, stop, step)).to(dtype)


@operator("Reshape")
def _reshape(node: OnnxNode) -> TorchOp:
    old, literal = node.example().shape, node.attribute("allowzero")
    shape = [size if size or literal else old[axis] for axis, size in enumerate(node.constant(1))]
    return lambda x: x.reshape(shape)


@operator("Flatten")
def _flatten(node: OnnxNode) -> TorchOp:
    shape, axis = node.example().shape, node.attribute("axis", 1)
    rows, columns = math.prod(shape[:axis]), math.prod(shape[axis:])
    return lambda x: x.reshape(rows, columns)


@operator("Squeeze")
def _squeeze(node: OnnxNode) -> TorchOp:
    axes = node.constant(1, "axes")
    return lambda x: x.squeeze(axes) if axes else x.squeeze()


@operator("Unsqueeze")
def _unsqueeze(node: OnnxNode) -> TorchOp:
    axes, shape = np.ravel(node.constant(1, "axes")).tolist(), list(node.example().shape)
    rank = len(shape) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, 1)
    return lambda x: x.reshape(shape)


@operator("Transpose")
def _transpose(node: OnnxNode) -> TorchOp:
    order = node.attribute("perm", list(reversed(range(node.example().ndim))))
    return lambda x: x.permute(order)


@operator("Expand")
def _expand(node: OnnxNode) -> TorchOp:
    shape = np.broadcast_shapes(node.example().shape, node.constant(1))
    return lambda x: x.expand(shape)


@operator("Tile")
def _tile(node: OnnxNode) -> TorchOp:
    repeats = node.constant(1)
    return lambda x: x.repeat(repeats)


@operator("Concat")
def _concatenate(node: OnnxNode) -> TorchOp:
    axis = node.attribute("axis")
    return lambda *parts: concat(parts, axis)


@operator("Split")
def _split(node: OnnxNode) -> TorchOp:
    axis, count = node.attribute("axis", 0), len(node.proto.output)
    length = node.example().shape[axis]
    part = math.ceil(length / count)
    sizes = node.constant(1, "split") or [
        len(range(length)[i * part :][:part]) for i in range(count)
    ]
    return lambda x: x.split(sizes, axis)


@operator("DepthToSpace", "SpaceToDepth")
def _shuffle_pixels(node: OnnxNode) -> TorchOp:
    rows, channels, height, width = node.example().shape
    side, channels_first = node.attribute("blocksize"), node.choice("mode", "DCR", "CRD") == "CRD"
    if node.proto.op_type == "SpaceToDepth":
        split = rows, channels, height // side, side, width // side, side
        order = (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4)
        shape = rows, channels * side**2, height // side, width // side
    else:
        shape = rows, channels // side**2, height * side, width * side
        depth = (shape[1], side, side) if channels_first else (side, side, shape[1])
        split = rows, *depth, height, width
        order = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    return lambda x: x.reshape(split).permute(order).reshape(shape)
