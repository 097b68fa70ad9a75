"""Looks into a detector's graph as it is read, and gives it the one input that engines take."""

import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper

from ..devices.base import Array
from .detections import NOTES_KEY, GraphNotes, ListedOutputs
from .onnx_graph import InPlaceEditor, metadata_of, names_read

_BOUND_INPUTS = "orig_target_sizes", "pixel_mask"
# What `orig_target_sizes` is filled with. A power of two is divided out again without any error.
_TARGET_SIDE = 2048
_SELECTING = "ArgMax", "If", "NonMaxSuppression", "NonZero", "TopK"
# They give values of their first input.
_PICKING = "Cast Gather GatherElements GatherND Identity Reshape Slice Squeeze Unsqueeze".split()
_INTEGERS = TensorProto.INT32, TensorProto.INT64


def prepare_detector(model: onnx.ModelProto) -> None:
    """Nodes that this adds are out of order."""
    editor, graph = InPlaceEditor(model.graph), model.graph
    # Exporters name nodes or weights after their modules.
    names = " ".join(str(item.name) for item in (*graph.node, *graph.initializer))
    is_hybrid = "fpn_blocks" in names and "pan_blocks" in names
    has_dino = is_hybrid and "dinov" in names
    listed = listed_outputs(graph)
    is_scaled = bool(listed and _divide_boxes(editor, graph.output[listed.boxes]))
    _bind_second_input(editor, _TARGET_SIDE if is_scaled else 1)
    notes = GraphNotes(is_hybrid, has_dino, normalized_boxes=is_scaled or None)
    if listed:
        _add_batch_axis(editor)
        _note_task(model, editor)
        count = _class_count(
            editor, *(graph.output[i].name for i in (listed.labels, listed.scores))
        )
        notes = msgspec.structs.replace(notes, class_count=count)
    set_notes(model, notes)


def listed_outputs(graph: onnx.GraphProto) -> ListedOutputs | None:
    types = [output.type.tensor_type for output in graph.output]
    names, ranks = [str(output.name) for output in graph.output], [len(t.shape.dim) for t in types]
    if min(ranks, default=0) not in (1, 2):
        return None
    return ListedOutputs.among(names, ranks, [item.elem_type in _INTEGERS for item in types])


def extra_output(graph: onnx.GraphProto, rank: int, other_than: int = -1) -> str | None:
    """torchvision gives masks in 4 dimensions, keypoints in 3, and their scores in 2."""
    ranks = [len(output.type.tensor_type.shape.dim) for output in graph.output]
    found = [index for index, own in enumerate(ranks) if own == rank and index != other_than]
    return graph.output[found[0]].name if found and min(ranks) == 1 else None


def set_notes(model: onnx.ModelProto, notes: GraphNotes) -> None:
    for index in reversed(range(len(model.metadata_props))):
        if model.metadata_props[index].key == NOTES_KEY:
            del model.metadata_props[index]
    if notes != GraphNotes():
        model.metadata_props.add(key=NOTES_KEY, value=msgspec.json.encode(notes).decode())


def _divide_boxes(editor: InPlaceEditor, boxes: onnx.ValueInfoProto) -> bool:
    """Turn boxes that `orig_target_sizes` scales into fractions. False if it does not scale them.

    Sizes of 1 would do that too, but not in a graph that rounds its boxes or drops small ones.
    """
    graph, kind = editor.graph, boxes.type.tensor_type.elem_type
    behind = editor.upstream([boxes.name], shapes=False)
    is_scaled = any("orig_target_sizes" in names_read(node) for node in behind)
    if not is_scaled or len(graph.input) != 2 or kind in _INTEGERS:
        return False
    producer, scaled = editor.producers.pop(boxes.name), f"{boxes.name}/scaled"
    for names in (producer.output, *(node.input for node in graph.node)):
        names[:] = [scaled if name == boxes.name else name for name in names]
    editor.producers[scaled] = producer
    editor.add("Mul", scaled, np.array(1 / _TARGET_SIDE, helper.tensor_dtype_to_np_dtype(kind)))
    graph.node[-1].output[0] = boxes.name
    return True


def _bind_second_input(editor: InPlaceEditor, level: int) -> None:
    """Fill it with one value. A mask of ones hides no pixel, and equal sizes serve whether the
    graph expects the width or the height first."""
    graph = editor.graph
    bound = [index for index, item in enumerate(graph.input) if item.name in _BOUND_INPUTS]
    if len(graph.input) != 2 or len(bound) != 1:
        return
    second, image = graph.input[bound[0]], graph.input[1 - bound[0]]
    tensor, shape = second.type.tensor_type, editor.add("Shape", image.name)
    lengths: list[str | Array] = [editor.add("Gather", shape, np.array([0]))]
    if second.name == "orig_target_sizes":
        lengths[len(tensor.shape.dim) != 1 :] = [np.array([2])]
    else:
        for axis, own in enumerate(tensor.shape.dim[1:], 2):
            fixed = np.array([own.dim_value])
            lengths.append(
                fixed if own.dim_value else editor.add("Gather", shape, np.array([axis]))
            )
    value = np.full(1, level, helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    editor.add("Expand", value, editor.add("Concat", *lengths, axis=0))
    graph.node[-1].output[0] = second.name
    del graph.input[bound[0]]


def _add_batch_axis(editor: InPlaceEditor) -> None:
    """torchvision's detectors, exported with a list of one image, take `[3, height, width]`."""
    graph = editor.graph
    if len(graph.input) != 1 or len(graph.input[0].type.tensor_type.shape.dim) != 3:
        return
    image = graph.input[0]
    name, image.name = image.name, f"{image.name}/batch"
    image.type.tensor_type.shape.dim.insert(0, onnx.TensorShapeProto.Dimension(dim_value=1))
    editor.add("Gather", image.name, np.array(0))
    graph.node[-1].output[0] = name


def _note_task(model: onnx.ModelProto, editor: InPlaceEditor) -> None:
    """For Mask and Keypoint R-CNN, in the words of Ultralytics' metadata."""
    if "task" in metadata_of(model):
        return
    if extra_output(model.graph, 4):
        model.metadata_props.add(key="task", value="segment")
    elif keypoints := extra_output(model.graph, 3):
        layers = (node for node in editor.upstream([keypoints]) if node.op_type == "ConvTranspose")
        if (last := next(layers, None)) and (weights := editor.constant(last.input[1])) is not None:
            model.metadata_props.add(key="task", value="pose")
            model.metadata_props.add(key="kpt_shape", value=f"[{weights.shape[1]}, 3]")


def _class_count(editor: InPlaceEditor, labels: str, scores: str) -> int | None:
    """Labels are from a table, are remainders of a division by it, or count a layer's outputs."""
    source = labels
    while (producer := editor.producers.get(source)) and producer.op_type in _PICKING:
        source = producer.input[0]
    if (table := editor.constant(source)) is not None and table.size:
        return int(table.max()) + 1
    indices = [name for name, node in editor.producers.items() if node.op_type in _SELECTING]
    first_label = 0
    for node in editor.upstream([labels], indices, shapes=False):
        if node.op_type == "Add" and 1 in map(editor.number, node.input):
            first_label = 1
        count = editor.number(node.input[1]) if node.op_type in ("Mod", "Div") else None
        # What is divided must be an index, and not pixels, say.
        if count and any(own.op_type in _SELECTING for own in editor.upstream(node.input[:1])):
            return int(count) + first_label
        if node.op_type == "Sub" and node.input[0] == node.input[1]:
            # What a simplifier leaves of a remainder by 1.
            return 1 + first_label
    for node in editor.upstream([scores], shapes=False):
        if node.op_type == "Softmax" and (layer := editor.producers.get(node.input[0])):
            bias = editor.constant(layer.input[-1]) if layer.op_type == "Gemm" else None
            return len(bias) if bias is not None and bias.ndim == 1 else None
    return None
