"""Cuts off a tail that lists labels, boxes and scores, as torchvision's detectors do."""

import copy
from collections.abc import Sequence
from typing import cast

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, helper, numpy_helper

from ...devices.base import Array
from ..batch_axis import BatchTracker
from ..detections import GraphNotes, ListedOutputs, Tail
from ..onnx_graph import InPlaceEditor, keep_outputs, names_read, set_nodes
from .trials import input_of, iou_limits_in, kept_rows, noise_for, object_limit, run_trial


def cut_list(
    model: onnx.ModelProto, listed: ListedOutputs, notes: GraphNotes
) -> tuple[onnx.ModelProto, GraphNotes]:
    """torchvision's one-stage detectors, which then list every candidate that their NMS could get.

    They pick a fixed number of the best in each class or level. That stays in the graph.
    """
    if not ((image := input_of(model)).height and image.width):
        raise NotImplementedError("its input has no fixed size")
    static = copy.deepcopy(model)
    editor, names = InPlaceEditor(static.graph), [model.graph.output[i].name for i in listed]
    labels, scores = (editor.producers.get(name, NodeProto()) for name in names[::2])
    limit = object_limit(editor, names[2])
    if labels.op_type != "Gather" or labels.input[1:] != scores.input[1:] or not limit:
        raise NotImplementedError("it does not end in the best that NMS leaves")
    kept = scores.input[1]
    before = list(editor.upstream([kept]))
    iou_limits = [limit for node in before for limit in iou_limits_in(editor, node)]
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
    images = noise_for(model, 2)
    table = _as_table(*(output[1] for output in run_trial(cut, images)))
    best = table[kept_rows(table, replace(tail, confidence=0)), 4]
    trial = replace(tail, confidence=float(best[len(best) * 3 // 4]) * 0.9999 if len(best) else 0)
    expected = run_trial(_with_threshold(model, tests, trial.confidence), images[1:])
    theirs = _as_table(*(expected[index] for index in listed))
    ours = table[kept_rows(table, trial)]
    # Rounding may tip a tie, or a pair whose overlap is at the limit.
    alike = cast(Array, np.isclose(ours[:, None], theirs, rtol=1e-3, atol=1e-2).all(axis=2))
    if not alike.any() or min(alike.any(axis=0).mean(), alike.any(axis=1).mean()) < 0.9:
        raise NotImplementedError("its tail does more than NMS")
    return cut, replace(notes, tail=tail)


def _as_table(labels: Array, boxes: Array, scores: Array) -> Array:
    return np.column_stack([boxes, scores, labels])


def one_stage_classes(model: onnx.ModelProto, labels: str) -> int | None:
    """SSD fills in each class's number. The others divide by a count that they read off a shape."""
    behind = list(InPlaceEditor(model.graph).upstream([labels], shapes=False))
    if remainder := next((node for node in behind if node.op_type == "Mod"), None):
        asking = copy.deepcopy(model)
        asking.graph.output.append(helper.make_empty_tensor_value_info(remainder.input[1]))
        keep_outputs(asking.graph, remainder.input[1:])
        return int(run_trial(asking, noise_for(model, 1))[0].max())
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
