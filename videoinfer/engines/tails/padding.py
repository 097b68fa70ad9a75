"""Gives a fixed length to the lists of a tail that cannot be cut off."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..detections import ListedOutputs
from ..detector_graph import extra_output
from ..onnx_graph import InPlaceEditor, keep_outputs, metadata_of
from .trials import object_limit

# The rows of a list whose graph shows no limit.
_DEFAULT_ROWS = 1000


def pad_list(model: onnx.ModelProto, listed: ListedOutputs, task: str) -> None:
    """Fill a list up with objects that score 0. With masks or keypoints it becomes one table."""
    graph, editor = model.graph, InPlaceEditor(model.graph)
    labels, boxes, scores = (graph.output[index].name for index in listed)
    rows = object_limit(editor, scores) or _DEFAULT_ROWS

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
