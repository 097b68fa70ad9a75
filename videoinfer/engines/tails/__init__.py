"""Gives a detector outputs of a fixed shape, by cutting off the threshold and NMS that it ends in.

Note [A cut is tried]: a tail is found by its outline, which many graphs that mean something else
could share. So it is cut off only if a trial shows that our NMS gives what it gave. Otherwise it
stays, which is right too, but slower.
"""

import copy
import logging
from contextlib import suppress

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import NodeProto, numpy_helper

from ...errors import ModelError
from ...util.boxes import are_fractions
from ..detections import GraphNotes, ListedOutputs
from ..detector_graph import listed_outputs, set_notes
from ..network import HEAVY_OPERATORS
from ..onnx_graph import InPlaceEditor, metadata_of
from .lists import cut_list, one_stage_classes
from .padding import pad_list
from .tables import cut_table
from .trials import NMS, batch_dimension, noise_for, run_trial

log = logging.getLogger(__name__)

# Before opset 12, >= is the negation of Less.
_THRESHOLD_INPUTS = {"Greater": 1, "GreaterOrEqual": 1, "Less": 1, NMS: 4}


def without_tail(model: onnx.ModelProto, task: str) -> None:
    """Edit a graph for a task that finds boxes. Its notes then say what was done."""
    notes = GraphNotes.of(metadata_of(model))
    listed = listed_outputs(model.graph)
    if listed and batch_dimension(model).dim_value > 1:
        return
    if listed:
        last_steps = _last_steps(model.graph, listed)
        if all(node.op_type not in (NMS, "NonZero") for node in last_steps):
            return
        # Its list is of one image, whatever its input declares.
        batch_dimension(model).dim_value = 1
        count = notes.class_count or one_stage_classes(model, model.graph.output[listed[0]].name)
        editor = InPlaceEditor(model.graph)
        has_threshold = any(_threshold_index(editor, node) for node in last_steps)
        notes = replace(notes, has_threshold=has_threshold, class_count=count)
    try:
        if not listed:
            cut, notes = cut_table(model, notes)
        elif task == "detect":
            cut, notes = cut_list(model, listed, notes)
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
            pad_list(model, listed, task)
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
    boxes = run_trial(changed, noise_for(model, 1))[listed.boxes]
    return are_fractions(boxes) if boxes.any() else None
