"""Cuts off a tail that gives one table of objects, as Ultralytics' exports with NMS do."""

import copy
from itertools import product

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, helper

from ...devices.base import Array
from ..detections import GraphNotes, Tail
from ..network import HEAVY_OPERATORS
from ..onnx_graph import InPlaceEditor, attribute_of, keep_outputs
from .trials import MAX_ROWS, NMS, batch_dimension, iou_limits_in, kept_rows, noise_for, run_trial

_TRIAL_ANCHORS = 60


def cut_table(model: onnx.ModelProto, notes: GraphNotes) -> tuple[onnx.ModelProto, GraphNotes]:
    """Ultralytics turns `[batch, fields, anchors]` into `[batch, objects, 6 + extra fields]`."""
    editor, result = InPlaceEditor(model.graph), model.graph.output[0]
    behind = list(editor.upstream([result.name], shapes=False))
    start = next((node.input[0] for node in behind if _swaps_last_axes(node)), "")
    own = {name for n in editor.upstream([result.name], [start], shapes=False) for name in n.output}
    nodes = [node for node in model.graph.node if own.intersection(node.output)]
    limits = [editor.number(node.input[1]) for node in nodes if node.op_type == "Greater"]
    limits += [limit for node in nodes for limit in iou_limits_in(editor, node)]
    if any(node.op_type in HEAVY_OPERATORS for node in nodes) or not start or len(limits) < 2:
        raise NotImplementedError("it does not end in a threshold and NMS")
    if (confidence := limits[0]) is None or (iou_limit := limits[-1]) is None:
        raise NotImplementedError("its thresholds are not constants")

    cut = copy.deepcopy(model)
    kind = result.type.tensor_type.elem_type
    cut.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(start))
    keep_outputs(cut.graph, [output.name for output in cut.graph.output])
    images = np.zeros_like(noise_for(model, batch_dimension(model).dim_value or 1))
    dense = run_trial(cut, images)[0]
    if dense.ndim != 3:
        raise NotImplementedError("it has no table of anchors")
    if (own_kind := helper.np_dtype_to_tensor_dtype(dense.dtype)) != kind:
        cut.graph.output[0].name = InPlaceEditor(cut.graph).add("Cast", start, to=kind)
    shape = batch_dimension(model).dim_value or "batch", dense.shape[1], "anchors"
    cut.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(kind, shape))

    alone = copy.deepcopy(model)
    # Only the values come from outside: sizes may be read off the image or any layer.
    for node in alone.graph.node:
        if own.intersection(node.output):
            node.input[:] = ["trial" if name == start else name for name in node.input]
    alone.graph.input.append(helper.make_tensor_value_info("trial", own_kind, dense.shape))
    keep_outputs(alone.graph, [result.name])
    objects, width = run_trial(alone, images, trial=np.zeros_like(dense))[0].shape[-2:]
    extra_fields = width - 6
    class_count = dense.shape[1] - 4 - extra_fields
    if not (extra_fields >= 0 and class_count > 0 and 0 < objects <= MAX_ROWS):
        raise NotImplementedError("it gives no table of objects")
    is_oriented = all(node.op_type != NMS for node in nodes)

    def passes(tail: Tail, table: Array) -> bool:
        given, expected = _table_trial(tail, table, dense, extra_fields, is_oriented=is_oriented)
        found = run_trial(alone, images, trial=given)[0][0]
        found = found[found[:, 4] > 0]
        return found.shape == expected.shape and np.allclose(found, expected, rtol=2e-3)

    clusters = _clustered_boxes(dense.shape[2], class_count, confidence, is_oriented=is_oriented)
    apart = _separate_boxes(min(dense.shape[2], objects), class_count, confidence)
    for corners, agnostic in product([False] if is_oriented else [True, False], [False, True]):
        tail = Tail(confidence, iou_limit, objects, agnostic, corners)
        if passes(tail, clusters) and passes(tail, apart):
            return cut, replace(notes, tail=tail)
    raise NotImplementedError("its tail does more than NMS")


def _clustered_boxes(most: int, class_count: int, confidence: float, *, is_oriented: bool) -> Array:
    """A table of corners, score and class that shows a tail's threshold and its kind of NMS.

    Oriented boxes lie apart or coincide, where every measure of overlap agrees.
    """
    random, count = np.random.default_rng(0), min(_TRIAL_ANCHORS, most)
    centres = 20 + 40 * random.integers(0, 2, (count, 2))
    centres += 0 if is_oriented else random.integers(-5, 6, (count, 2))
    centres[-2:] = centres[-1]
    scores = np.linspace(max(confidence - 0.1, 0.001), 1, count)
    # One box alone has another class: in fp16, the offset that keeps classes apart blurs boxes.
    classes = np.where(np.arange(count) == count - 2, class_count - 1, 0)
    return np.column_stack([centres - 11, centres + 11, scores, classes])


def _separate_boxes(most: int, class_count: int, confidence: float) -> Array:
    """Such a table that NMS leaves whole, and that so shows a filter by class or by size."""
    rows = np.arange(min(max(class_count, 2), most))
    centres, halves = 20 + 40 * np.column_stack(np.divmod(rows, 16)), 1 + 10 * (rows[:, None] % 2)
    scores = np.linspace(1, confidence, len(rows), endpoint=False)
    return np.column_stack([centres - halves, centres + halves, scores, rows % class_count])


def _table_trial(
    tail: Tail, table: Array, like: Array, extra_fields: int, *, is_oriented: bool
) -> tuple[Array, Array]:
    """The table as a network gives it to its tail, and the objects that this tail makes of it."""
    table, count = table.astype(like.dtype).astype(float), len(table)
    boxes = table[:, :4]
    centred = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    random = np.random.default_rng(0)
    extras = np.full((count, 1), 0.5) if is_oriented else random.random((count, extra_fields))
    by_class = np.zeros((count, like.shape[1] - 4 - extra_fields))
    by_class[np.arange(count), table[:, 5].astype(int)] = table[:, 4]
    given = np.zeros_like(like)
    fields = [boxes if tail.corners else centred, by_class, extras[:, :extra_fields]]
    given[0, :, :count] = np.hstack(fields).T
    objects = np.column_stack([centred if is_oriented else boxes, table[:, 4:], extras])
    return given, objects[kept_rows(table, tail)]


def _swaps_last_axes(node: NodeProto) -> bool:
    return node.op_type == "Transpose" and attribute_of(node, "perm") == [0, 2, 1]
