"""What the cuts share: reading a tail's limits, and trial runs. See Note [A cut is tried]."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import onnx
from onnx import NodeProto

from ...devices.base import Array
from ...util.boxes import greedy_nms
from ..detections import Tail
from ..network import InputSpec
from ..onnx_file import image_input
from ..onnx_graph import InPlaceEditor
from ..onnxruntime import run_once

NMS = "NonMaxSuppression"
# The most objects that a tail may keep.
MAX_ROWS = 10_000
_TRIAL_SIDE = 256


def object_limit(editor: InPlaceEditor, scores: str) -> int | None:
    """Where scores are gathered by the first so many of some indices, how many."""
    gather = editor.producers.get(scores)
    first = editor.producers.get(gather.input[1]) if gather and gather.op_type == "Gather" else None
    if first and first.op_type == "Slice" and len(first.input) > 2:
        start, end = map(editor.number, first.input[1:3])
        return int(end) if start == 0 and end and 0 < end <= MAX_ROWS else None
    return None


def iou_limits_in(editor: InPlaceEditor, node: NodeProto) -> Iterator[float]:
    """Of each NMS in a node or its branches."""
    if node.op_type == NMS:
        if (limit := editor.number("".join(node.input[3:4]))) is None:
            raise NotImplementedError("its NMS has no constant limit")
        yield limit
    for branch in (item.g for item in node.attribute if item.HasField("g")):
        for inner in branch.node:
            yield from iou_limits_in(InPlaceEditor(branch, editor), inner)


def kept_rows(table: Array, tail: Tail) -> Array:
    """The rows that a tail keeps of a table of corners, score and class."""
    rows = np.flatnonzero(table[:, 4] > tail.confidence)
    return rows[greedy_nms(table[rows], tail.iou_limit, tail.limit, agnostic=tail.agnostic)]


def batch_dimension(model: onnx.ModelProto) -> onnx.TensorShapeProto.Dimension:
    return cast(onnx.TensorShapeProto.Dimension, model.graph.input[0].type.tensor_type.shape.dim[0])


def input_of(model: onnx.ModelProto) -> InputSpec:
    name, dtype, dimensions = image_input(model.graph)
    return InputSpec.of(name, np.dtype(dtype), dimensions)


def noise_for(model: onnx.ModelProto, rows: int) -> Array:
    return input_of(model).noise(rows, _TRIAL_SIDE)


def run_trial(model: onnx.ModelProto, images: Array, **others: Array) -> list[Array]:
    return run_once(model, {model.graph.input[0].name: images, **others})
