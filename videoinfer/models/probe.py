"""What a model's outputs for a blank image show of their layout.

Many layouts have one shape: 56 fields are a box and 52 classes, or a box, one class and 17
keypoints. The values tell them apart, so they name a head, or contradict the one that was set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..devices.base import Array, Shape
from ..engines.detections import GraphNotes, ListedOutputs
from ..errors import ModelError
from ..util.boxes import are_fractions
from .settings import HEADS, HeightWidth, Settings

# The value of every pixel of the probe's input, if that is float. It must not change: text towers'
# files store their image tower's output for it.
GREY = 0.45
# A quantised sigmoid can end a step outside 0 to 1.
_SCORE_SLACK = 0.02
# Heads without NMS list a few hundred objects. A grid has more anchors.
_MAX_QUERIES = 1000
# Fewer boxes than this may all lie one way by chance.
_MIN_BOXES = 50
_FEW_CLASSES = 20
_OTHER_TASKS = (
    "Set task and keypoint_shape if it finds keypoints, task if it finds masks or oriented boxes, "
    "and otherwise head."
)


@dataclass(frozen=True)
class ProbeOutputs:
    """A model's outputs for one grey input of `size`, from which its head is worked out.

    `extra_fields` follow the class scores of each anchor: mask coefficients or keypoints.
    """

    outputs: list[Array]
    size: HeightWidth
    settings: Settings
    output_names: Sequence[str] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    extra_fields: int = 0

    def require(self, fits: object, layout: str) -> None:
        """Unless `fits` is true, raise an error that says that the outputs need this layout."""
        if not fits:
            head = self.settings.head
            who = f"head {head!r}" if head else f"task {self.settings.task!r}"
            raise ModelError(f"{who} needs {layout}, but {self.described}")

    @property
    def described(self) -> str:
        shapes = (f"[batch, {', '.join(map(str, output.shape))}]" for output in self.outputs)
        return f"its outputs are {', '.join(shapes)}"

    @property
    def notes(self) -> GraphNotes:
        return GraphNotes.of(self.metadata)

    @property
    def listed(self) -> ListedOutputs | None:
        """Which outputs are labels, boxes and scores, if they look like those."""
        names = self.output_names or [""] * len(self.outputs)
        ranks = [output.ndim for output in self.outputs]
        are_integers = [output.dtype.kind == "i" for output in self.outputs]
        return ListedOutputs.among(names, ranks, are_integers) if min(ranks) == 1 else None

    def has_normalized(self, boxes: Array) -> bool:
        """Whether boxes are fractions of the input."""
        stated = self.settings.normalized_boxes, self.notes.normalized_boxes, are_fractions(boxes)
        return next(answer for answer in stated if answer is not None)


def grid_strides(size: HeightWidth, cell_count: float) -> tuple[int, ...] | None:
    """The strides of the common detection levels that have this many cells in all."""
    for strides in ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)):
        if sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides) == cell_count:
            return strides
    return None


def are_levels(shapes: Sequence[Shape], size: HeightWidth) -> bool:
    """Whether these outputs are grids at the common strides, one for each."""
    grids = len(shapes) > 1 and all(len(shape) in (3, 4) for shape in shapes)
    return grids and bool(grid_strides(size, sum(shape[1] * shape[2] for shape in shapes)))


def has_cell_offsets(probe: ProbeOutputs) -> bool:
    """Whether boxes are offsets, which scatter around zero. Decoded centres span the input."""
    return bool(np.median(np.abs(probe.outputs[0][:, :2])) < probe.size[0] / 16)


def logits_index(probe: ProbeOutputs) -> int | None:
    """Which of the first two outputs holds a DETR's logits, if the other can be its boxes."""
    pair = probe.outputs[:2]
    if [output.ndim for output in pair] != [2, 2] or len(pair[0]) != len(pair[1]):
        return None
    if is_rf_detr(probe):
        # Its boxes have no sigmoid, so they can reach past the input.
        index = list(probe.output_names).index("labels")
        return index if pair[1 - index].shape[1] == 4 else None
    # With four logits both are four wide, but only boxes stay between 0 and 1.
    are_boxes = [item.shape[1] == 4 and item.min() >= 0 and item.max() <= 1 for item in pair]
    if any(are_boxes):
        return int(not are_boxes[1])
    named = [name in ("pred_boxes", "boxes") for name in probe.output_names[:2]]
    is_named = any(named) and pair[named.index(True)].shape[1] == 4
    return int(named[0]) if is_named and np.abs(pair[named.index(True)]).max() < 4 else None


def is_rf_detr(probe: ProbeOutputs) -> bool:
    """By what its exporter calls the boxes and the logits."""
    return set(probe.output_names[:2]) == {"dets", "labels"}


def ends_in_no_object(logits: Array) -> bool:
    """Whether nearly every query picks its last logit, and by more than a class could be picked.

    A sigmoid's logits are negative on a blank image, and among a few, one may well always lead.
    """
    leads = logits.argmax(axis=1) == logits.shape[1] - 1
    if logits.shape[1] <= _FEW_CLASSES:
        leads &= logits[:, -1] > 0
    return bool(logits.shape[1] > 1 and leads.mean() > 0.8)


def _recognise_detr(probe: ProbeOutputs, logits: Array) -> str:
    """Name the softmax or the sigmoid head. Sigmoid DETRs also need a known normalisation."""
    settings, spare_logits = probe.settings, logits.shape[1] - len(probe.settings.names or ())
    if is_rf_detr(probe) or probe.notes.has_hybrid_encoder:
        return "sigmoid_detr"
    if not settings.names and ends_in_no_object(logits):
        return "detr"
    last_leads = (logits.argmax(axis=1) == logits.shape[1] - 1).mean() > 0.2
    finds_little = np.median(logits.max(axis=1)) < 0
    if settings.names and spare_logits == 1 and (last_leads or not finds_little):
        return "detr"
    is_sigmoid = finds_little and (spare_logits == 0 if settings.names else not last_leads)
    if is_sigmoid and settings.states_normalization:
        return "sigmoid_detr"
    raise ModelError(
        f"cannot tell which kind of DETR it is: {probe.described}. Set head to detr for DETR and "
        "YOLOS, or to sigmoid_detr for RT-DETR and D-FINE. Deformable, Conditional and other "
        "DETRs are sigmoid_detr too, but also need the mean and std of their training."
    )


def recognise_head(probe: ProbeOutputs) -> str:
    """Name the head only where its layout leaves no doubt: a wrong guess gives wrong boxes."""
    # The outputs behind the first belong to the extra fields, if there are any.
    shapes = [output.shape for output in probe.outputs[: 1 if probe.extra_fields else None]]
    class_count, metadata = len(probe.settings.names or ()), probe.metadata
    if probe.notes.has_threshold or (len(shapes) == 3 and probe.listed):
        return "labels_boxes_scores"
    if probe.notes.tail:
        return "yolov8"
    if are_levels(shapes, probe.size):
        return "yolov5_raw"
    if len(shapes[0]) == 2:
        rows, columns = shapes[0]
        # YOLOv5 and v7 can export their raw levels behind the decoded tensor.
        alone = all(len(shape) == 4 for shape in shapes[1:])
        listed = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
        listed |= "YOLOv10" in metadata.get("description", "")
        if alone and listed and columns == 6 + probe.extra_fields:
            return "yolo_nms_free"
        if alone and grid_strides(probe.size, columns) and (rows < columns or class_count):
            return "yolov8"
        if alone and grid_strides(probe.size, rows / 3):
            return "yolov5"
        if alone and grid_strides(probe.size, rows):
            if class_count and columns == 4 + class_count + probe.extra_fields:
                return "yolov8"
            # Boxes in fractions of the input are as small as offsets, but seldom negative.
            if has_cell_offsets(probe) and (probe.outputs[0][:, :2] < 0).mean() > 0.02:
                return "yolox"
        if (index := logits_index(probe)) is not None and not probe.extra_fields:
            return _recognise_detr(probe, probe.outputs[index])
    raise ModelError(
        f"cannot tell its kind of head: {probe.described}. Set head to one of {', '.join(HEADS)}, "
        'for example with {"head": "yolov8"} in a .json file of the same name beside the '
        "model. If it finds no boxes, set task."
    )


def table_problem(
    probe: ProbeOutputs,
    table: Array,
    *,
    needs_nms: bool,
    score_count: int = 1,
    has_objectness: bool = False,
    boxes: Literal["centres", "corners", "offsets"] = "centres",
) -> str | None:
    """What contradicts this reading of a table with a box and then scores for each anchor."""
    table = table.astype(np.float32)
    is_grid = any(grid_strides(probe.size, len(table) / priors) for priors in (1, 3))
    if is_grid and len(table) > _MAX_QUERIES and not needs_nms:
        return "that is a grid of anchors, which needs NMS. Set another head."
    # Exports with NMS fill their unused rows with 0 or -1.
    table = table[np.isfinite(table).all(axis=1) & (table[:, 4] != -1) & table.any(axis=1)]
    if not len(table):
        return None
    scores = table[:, 4 : 4 + score_count]
    problem = _score_problem(probe, scores, has_objectness, boxes == "offsets")
    if problem or len(table) < _MIN_BOXES or boxes == "offsets":
        return problem
    return _box_problem(table[:, :4], boxes == "corners")


def _score_problem(
    probe: ProbeOutputs, scores: Array, has_objectness: bool, has_offsets: bool
) -> str | None:
    if not are_scores(scores):
        return (
            f"its scores would run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1. "
            f"If they are logits, export it with its sigmoid. {_OTHER_TASKS}"
        )
    if probe.settings.names:
        # Their number has confirmed the layout.
        return None
    typical = np.median(scores, axis=0)
    if has_objectness:
        # YOLOv8 has neither three anchors in a cell nor offsets.
        if grid_strides(probe.size, len(scores) / 3) or has_offsets:
            return None
        # Given an object, its classes add up to about 1, unless the export has left some out.
        if typical[0] < 0.01 and np.median(scores[:, 1:].sum(axis=1)) < 0.1:
            return "its first score is a class's. Set head to yolov8, or names if it is not."
    elif typical.min() < 0.01 and typical.max() > 0.1:
        return (
            f"class {typical.argmax()} would be found all over a blank image, so that field is no "
            f"score. {_OTHER_TASKS} If it is a score, set names."
        )
    elif typical[0] < 1e-3 and np.median(scores.sum(axis=1)) > 0.25:
        return "its first score is an objectness. Set head, or names if it is a class's."
    return None


def _box_problem(boxes: Array, has_corners: bool) -> str | None:
    if has_corners:
        if (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() > 0.5:
            return "its boxes are not pairs of corners. Set another head."
    elif (boxes[:, :2] < 0).mean() > 0.05 and np.abs(boxes).max() < 16:
        return "its boxes are offsets from their cells. Set head to yolox, if it is one."
    elif (boxes[:, 2:] > boxes[:, :2]).all():
        return "its boxes are pairs of corners, not a centre and a size. Set another head."
    return None


def are_scores(values: Array) -> bool:
    return not ((values < -_SCORE_SLACK) | (values > 1 + _SCORE_SLACK)).any()
