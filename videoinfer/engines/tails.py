"""Gives a detector outputs of a fixed shape, by cutting off the threshold and NMS that it ends in.

Note [A cut is tried]: a tail is found by its outline, which many graphs that mean something else
could share. So it is cut off only if a trial shows that our NMS gives what it gave. Otherwise it
stays, which is right too, but slower.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import cast

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ..devices.base import Array
from ..errors import ModelError
from ..util.boxes import are_fractions, greedy_nms
from .batch_axis import BatchTracker
from .detections import GraphNotes, ListedOutputs, Tail
from .detector_graph import InPlaceEditor, extra_output, listed_outputs, set_notes
from .network import HEAVY_OPERATORS, InputSpec
from .onnx_file import image_input
from .onnx_graph import attribute_of, keep_outputs, metadata_of, names_read, set_nodes
from .onnxruntime import run_once

log = logging.getLogger(__name__)

_NMS = "NonMaxSuppression"
# Before opset 12, >= is the negation of Less.
_THRESHOLD_INPUTS = {"Greater": 1, "GreaterOrEqual": 1, "Less": 1, _NMS: 4}
# The rows of a list whose graph shows no limit, and the most that any may have.
_DEFAULT_ROWS, _MAX_ROWS = 1000, 10_000
_TRIAL_SIDE, _TRIAL_ANCHORS = 256, 60


def without_tail(model: onnx.ModelProto, task: str) -> None:
    """Edit a graph for a task that finds boxes. Its notes then say what was done."""
    notes = GraphNotes.of(metadata_of(model))
    listed = listed_outputs(model.graph)
    if listed and _batch(model).dim_value > 1:
        return
    if listed:
        last_steps = _last_steps(model.graph, listed)
        if all(node.op_type not in (_NMS, "NonZero") for node in last_steps):
            return
        # Its list is of one image, whatever its input declares.
        _batch(model).dim_value = 1
        count = notes.class_count or _one_stage_classes(model, model.graph.output[listed[0]].name)
        editor = InPlaceEditor(model.graph)
        has_threshold = any(_threshold_index(editor, node) for node in last_steps)
        notes = replace(notes, has_threshold=has_threshold, class_count=count)
    try:
        if not listed:
            cut, notes = _cut_table(model, notes)
        elif task == "detect":
            cut, notes = _cut_list(model, listed, notes)
        else:
            raise NotImplementedError("its tail has layers")
        model.CopyFrom(cut)
    except (NotImplementedError, ModelError) as error:
        log.debug("The graph keeps its tail: %s", error)
        if listed and not notes.normalized_boxes:
            # A model with a free size may not take the trial's.
            with suppress(ModelError):
                notes = replace(notes, normalized_boxes=_has_normalized_boxes(model, listed))
        if listed:
            _pad_list(model, listed, task)
    set_notes(model, notes)


def _last_steps(graph: onnx.GraphProto, listed: ListedOutputs) -> list[NodeProto]:
    """The nodes between its last layers and its scores."""
    layers = {node.output[0] for node in graph.node if node.op_type in HEAVY_OPERATORS}
    return list(InPlaceEditor(graph).upstream([graph.output[listed.scores].name], layers))


def _threshold_index(editor: InPlaceEditor, node: NodeProto) -> int | None:
    """Which of a node's inputs is a threshold for scores, if any is."""
    index = _THRESHOLD_INPUTS.get(node.op_type)
    threshold = editor.number("".join(node.input[index : index + 1])) if index else None
    return index if isinstance(threshold, float) and 0 <= threshold < 1 else None


def _has_normalized_boxes(model: onnx.ModelProto, listed: ListedOutputs) -> bool | None:
    """Shown by the boxes that it gives without its thresholds."""
    if any(node.op_type == "RoiAlign" for node in model.graph.node):
        # An R-CNN works in pixels, and would take long over all its candidates.
        return False
    changed = copy.deepcopy(model)
    editor = InPlaceEditor(changed.graph)
    for number, node in enumerate(_last_steps(changed.graph, listed)):
        if index := _threshold_index(editor, node):
            zero, name = np.zeros_like(editor.constant(node.input[index])), f"trial {number}"
            changed.graph.initializer.append(numpy_helper.from_array(zero, name))
            node.input[index] = name
    boxes = _run(changed, _noise(model, 1))[listed.boxes]
    return are_fractions(boxes) if boxes.any() else None


def _cut_table(model: onnx.ModelProto, notes: GraphNotes) -> tuple[onnx.ModelProto, GraphNotes]:
    """Ultralytics turns `[batch, fields, anchors]` into `[batch, objects, 6 + extra fields]`."""
    editor, result = InPlaceEditor(model.graph), model.graph.output[0]
    behind = list(editor.upstream([result.name], shapes=False))
    start = next((node.input[0] for node in behind if _swaps_last_axes(node)), "")
    own = {name for n in editor.upstream([result.name], [start], shapes=False) for name in n.output}
    nodes = [node for node in model.graph.node if own.intersection(node.output)]
    limits = [editor.number(node.input[1]) for node in nodes if node.op_type == "Greater"]
    limits += [limit for node in nodes for limit in _iou_limits(editor, node)]
    if any(node.op_type in HEAVY_OPERATORS for node in nodes) or not start or len(limits) < 2:
        raise NotImplementedError("it does not end in a threshold and NMS")
    if (confidence := limits[0]) is None or (iou_limit := limits[-1]) is None:
        raise NotImplementedError("its thresholds are not constants")

    cut = copy.deepcopy(model)
    kind = result.type.tensor_type.elem_type
    cut.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(start))
    keep_outputs(cut.graph, [output.name for output in cut.graph.output])
    images = np.zeros_like(_noise(model, _batch(model).dim_value or 1))
    dense = _run(cut, images)[0]
    if dense.ndim != 3:
        raise NotImplementedError("it has no table of anchors")
    if (own_kind := helper.np_dtype_to_tensor_dtype(dense.dtype)) != kind:
        cut.graph.output[0].name = InPlaceEditor(cut.graph).add("Cast", start, to=kind)
    shape = _batch(model).dim_value or "batch", dense.shape[1], "anchors"
    cut.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(kind, shape))

    alone = copy.deepcopy(model)
    # Only the values come from outside: sizes may be read off the image or any layer.
    for node in alone.graph.node:
        if own.intersection(node.output):
            node.input[:] = ["trial" if name == start else name for name in node.input]
    alone.graph.input.append(helper.make_tensor_value_info("trial", own_kind, dense.shape))
    keep_outputs(alone.graph, [result.name])
    objects, width = _run(alone, images, trial=np.zeros_like(dense))[0].shape[-2:]
    extra_fields = width - 6
    class_count = dense.shape[1] - 4 - extra_fields
    if not (extra_fields >= 0 and class_count > 0 and 0 < objects <= _MAX_ROWS):
        raise NotImplementedError("it gives no table of objects")
    is_oriented = all(node.op_type != _NMS for node in nodes)

    def passes(tail: Tail, table: Array) -> bool:
        given, expected = _table_trial(tail, table, dense, extra_fields, is_oriented=is_oriented)
        found = _run(alone, images, trial=given)[0][0]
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
    return given, objects[_selected(table, tail)]


def _cut_list(
    model: onnx.ModelProto, listed: ListedOutputs, notes: GraphNotes
) -> tuple[onnx.ModelProto, GraphNotes]:
    """torchvision's one-stage detectors, which then list every candidate that their NMS could get.

    They pick a fixed number of the best in each class or level. That stays in the graph.
    """
    if not ((image := _image(model)).height and image.width):
        raise NotImplementedError("its input has no fixed size")
    static = copy.deepcopy(model)
    editor, names = InPlaceEditor(static.graph), [model.graph.output[i].name for i in listed]
    labels, scores = (editor.producers.get(name, NodeProto()) for name in names[::2])
    limit = _limit(editor, names[2])
    if labels.op_type != "Gather" or labels.input[1:] != scores.input[1:] or not limit:
        raise NotImplementedError("it does not end in the best that NMS leaves")
    kept = scores.input[1]
    before = list(editor.upstream([kept]))
    iou_limits = [limit for node in before for limit in _iou_limits(editor, node)]
    agnostic = all(labels.input[0] not in names_read(node) for node in before)
    tests = [editor.producers[node.input[0]] for node in before if node.op_type == "NonZero"]
    limits = {editor.number(node.input[1]) if node.op_type == "Greater" else None for node in tests}
    if len(iou_limits) != 1 or len(limits) != 1 or (confidence := limits.pop()) is None:
        raise NotImplementedError("it selects more than once")
    tail = Tail(confidence, iou_limits[0], limit, agnostic)

    # Picking by a mask is exported as GatherND of the transposed NonZero.
    masked = {node.output[0] for node in before if node.op_type == "NonZero"}
    turned = [node for node in static.graph.node if node.op_type == "Transpose"]
    all_rows = {"Gather": {kept}, "GatherND": {n.output[0] for n in turned if n.input[0] in masked}}
    nodes = []
    for node in static.graph.node:
        if node.op_type in all_rows and node.input[1] in all_rows[node.op_type]:
            nodes.append(helper.make_node("Identity", node.input[:1], node.output))
        else:
            nodes += _every_index(node) if node.op_type == "NonZero" else [node]
    set_nodes(static.graph, nodes)
    for name, value in {"zero": 0, "one": 1, "one row": [1, -1]}.items():
        static.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    keep_outputs(static.graph, names)
    editor = InPlaceEditor(static.graph)
    for output, fields in zip(static.graph.output, ([], [4], []), strict=True):
        output.name = editor.add("Reshape", output.name, np.array([1, -1, *fields]))
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(helper.make_tensor_type_proto(kind, [1, None, *fields]))
    cut = BatchTracker(static, image).rewritten()

    # The trial's threshold drops some objects and leaves some, whatever the model sees in noise.
    images = _noise(model, 2)
    table = _as_table(*(output[1] for output in _run(cut, images)))
    best = table[_selected(table, replace(tail, confidence=0)), 4]
    trial = replace(tail, confidence=float(best[len(best) * 3 // 4]) * 0.9999 if len(best) else 0)
    expected = _run(_with_threshold(model, tests, trial.confidence), images[1:])
    theirs = _as_table(*(expected[index] for index in listed))
    ours = table[_selected(table, trial)]
    # Rounding may tip a tie, or a pair whose overlap is at the limit.
    alike = cast(Array, np.isclose(ours[:, None], theirs, rtol=1e-3, atol=1e-2).all(axis=2))
    if not alike.any() or min(alike.any(axis=0).mean(), alike.any(axis=1).mean()) < 0.9:
        raise NotImplementedError("its tail does more than NMS")
    return cut, replace(notes, tail=tail)


def _as_table(labels: Array, boxes: Array, scores: Array) -> Array:
    return np.column_stack([boxes, scores, labels])


def _one_stage_classes(model: onnx.ModelProto, labels: str) -> int | None:
    """SSD fills in each class's number. The others divide by a count that they read off a shape."""
    behind = list(InPlaceEditor(model.graph).upstream([labels], shapes=False))
    if remainder := next((node for node in behind if node.op_type == "Mod"), None):
        asking = copy.deepcopy(model)
        asking.graph.output.append(helper.make_empty_tensor_value_info(remainder.input[1]))
        keep_outputs(asking.graph, remainder.input[1:])
        return int(_run(asking, _noise(model, 1))[0].max())
    fills = [item.t for n in behind if n.op_type == "ConstantOfShape" for item in n.attribute]
    numbers = sorted({numpy_helper.to_array(fill).item() for fill in fills} - {0})
    return len(numbers) + 1 if numbers and numbers == list(range(1, len(numbers) + 1)) else None


def _every_index(node: NodeProto) -> list[NodeProto]:
    """What a NonZero gives for a vector that is true throughout."""
    [result] = node.output
    return [
        helper.make_node("Size", node.input, [f"{result}/size"]),
        helper.make_node("Range", ["zero", f"{result}/size", "one"], [f"{result}/range"]),
        helper.make_node("Reshape", [f"{result}/range", "one row"], [result]),
    ]


def _with_threshold(
    model: onnx.ModelProto, tests: Sequence[NodeProto], threshold: float
) -> onnx.ModelProto:
    changed, results = copy.deepcopy(model), {node.output[0] for node in tests}
    old = InPlaceEditor(model.graph).constant(tests[0].input[1])
    changed.graph.initializer.append(numpy_helper.from_array(np.full_like(old, threshold), "trial"))
    for node in changed.graph.node:
        if results.intersection(node.output):
            node.input[1] = "trial"
    return changed


def _pad_list(model: onnx.ModelProto, listed: ListedOutputs, task: str) -> None:
    """Fill a list up with objects that score 0. With masks or keypoints it becomes one table."""
    graph, editor = model.graph, InPlaceEditor(model.graph)
    labels, boxes, scores = (graph.output[index].name for index in listed)
    rows = _limit(editor, scores) or _DEFAULT_ROWS

    def floats(name: str, *shape: int) -> str:
        return editor.add(
            "Reshape", editor.add("Cast", name, to=TensorProto.FLOAT), np.array(shape)
        )

    def padded(name: str, *shape: int) -> str:
        # Flat, since a length of 0 leaves Reshape nothing to work out another from.
        size = rows * np.prod(shape, dtype=int, keepdims=True).reshape(1)
        zeros = editor.add("Expand", np.zeros(1, np.float32), size)
        joined = editor.add("Concat", floats(name, -1), zeros, axis=0)
        whole = editor.add("Slice", joined, np.array([0]), size)
        return editor.add("Reshape", whole, np.array([1, rows, *shape]))

    masks, keypoints = extra_output(graph, 4), extra_output(graph, 3)
    keypoint_scores = extra_output(graph, 2, listed.boxes)
    columns = [padded(boxes, 4), padded(scores, 1), padded(labels, 1)]
    metadata = metadata_of(model)
    if task == "segment" and masks:
        # Each mask is a prototype, of which its object takes all, and the others nothing.
        table = editor.add("Concat", *columns, np.eye(rows, dtype=np.float32)[None], axis=2)
        outputs = {table: 3, _padded_masks(editor, masks, rows): 4}
    elif task == "pose" and keypoints and keypoint_scores and "kpt_shape" in metadata:
        count = int(metadata["kpt_shape"].strip("[]").partition(",")[0])
        places = editor.add("Gather", padded(keypoints, count, 3), np.array([0, 1]), axis=3)
        points = editor.add(
            "Concat", places, padded(editor.add("Sigmoid", keypoint_scores), count, 1), axis=3
        )
        outputs = {editor.add("Concat", *columns, floats(points, 1, rows, -1), axis=2): 3}
    else:
        numbers = editor.add("Cast", floats(columns[2], 1, rows), to=TensorProto.INT64)
        outputs = {numbers: 2, columns[0]: 3, floats(columns[1], 1, rows): 2}
    del graph.output[:]
    for name, rank in outputs.items():
        is_labels = editor.producers[name].op_type == "Cast"
        kind = TensorProto.INT64 if is_labels else TensorProto.FLOAT
        shape = [1, rows, *[None] * (rank - 2)]
        graph.output.append(helper.make_tensor_value_info(name, kind, shape))
    keep_outputs(graph, list(outputs))


def _padded_masks(editor: InPlaceEditor, masks: str, rows: int) -> str:
    """From `[objects, 1, height, width]` probabilities to `[1, rows, height, width]` around 0."""
    sides = editor.add("Gather", editor.add("Shape", editor.graph.input[0].name), np.array([2, 3]))
    shape = editor.add("Concat", np.array([1, rows]), sides, axis=0)
    size = editor.add("ReduceProd", shape)
    flat = editor.add("Reshape", editor.add("Cast", masks, to=TensorProto.FLOAT), np.array([-1]))
    missing = editor.add("Sub", size, editor.add("Shape", flat))
    whole = editor.add("Pad", flat, editor.add("Concat", np.array([0]), missing, axis=0))
    return editor.add("Sub", editor.add("Reshape", whole, shape), np.array(0.5, np.float32))


def _limit(editor: InPlaceEditor, scores: str) -> int | None:
    """Where scores are gathered by the first so many of some indices, how many."""
    gather = editor.producers.get(scores)
    first = editor.producers.get(gather.input[1]) if gather and gather.op_type == "Gather" else None
    if first and first.op_type == "Slice" and len(first.input) > 2:
        start, end = map(editor.number, first.input[1:3])
        return int(end) if start == 0 and end and 0 < end <= _MAX_ROWS else None
    return None


def _iou_limits(editor: InPlaceEditor, node: NodeProto) -> Iterator[float]:
    """Of each NMS in a node or its branches."""
    if node.op_type == _NMS:
        if (limit := editor.number("".join(node.input[3:4]))) is None:
            raise NotImplementedError("its NMS has no constant limit")
        yield limit
    for branch in (item.g for item in node.attribute if item.HasField("g")):
        for inner in branch.node:
            yield from _iou_limits(InPlaceEditor(branch, editor), inner)


def _selected(table: Array, tail: Tail) -> Array:
    """The rows that a tail keeps of a table of corners, score and class."""
    rows = np.flatnonzero(table[:, 4] > tail.confidence)
    return rows[greedy_nms(table[rows], tail.iou_limit, tail.limit, agnostic=tail.agnostic)]


def _swaps_last_axes(node: NodeProto) -> bool:
    return node.op_type == "Transpose" and attribute_of(node, "perm") == [0, 2, 1]


def _batch(model: onnx.ModelProto) -> onnx.TensorShapeProto.Dimension:
    return cast(onnx.TensorShapeProto.Dimension, model.graph.input[0].type.tensor_type.shape.dim[0])


def _image(model: onnx.ModelProto) -> InputSpec:
    name, dtype, dimensions = image_input(model.graph)
    return InputSpec.of(name, np.dtype(dtype), dimensions)


def _noise(model: onnx.ModelProto, rows: int) -> Array:
    return _image(model).noise(rows, _TRIAL_SIDE)


def _run(model: onnx.ModelProto, images: Array, **others: Array) -> list[Array]:
    return run_once(model, {model.graph.input[0].name: images, **others})
