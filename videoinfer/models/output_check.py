"""Refuses a reading of a model's outputs that their values contradict.

Many layouts have one shape: 56 fields are a box and 52 classes, or a box, one class and 17
keypoints. The values for a blank image tell them apart.
"""

from __future__ import annotations

import numpy as np

from ..engines.base import Array
from ..errors import ModelError
from .heads.base import BoxHead, ProbeOutputs, are_levels, grid_strides
from .heads.centred import YoloV8Head
from .heads.detr import DetrHead
from .heads.nms_free import NmsFreeHead
from .heads.yolov5_raw import YoloV5RawHead
from .heads.yolox import YoloxHead
from .tasks.base import Task
from .tasks.boxes import DetectTask
from .tasks.instances import PoseTask
from .tasks.semantic import SemanticTask
from .tasks.vectors import ClassifyTask

# A quantised sigmoid can end a step outside 0 to 1.
_SCORE_SLACK = 0.02
# Heads without NMS list a few hundred objects. A grid has more anchors.
_MAX_QUERIES = 1000
# Fewer boxes than this may all lie one way by chance.
_MIN_BOXES = 50
_OTHER_TASKS = (
    "Set task and keypoint_shape if it finds keypoints, task if it finds masks, and otherwise "
    "head. Oriented boxes cannot be read."
)


def check_outputs(trial: ProbeOutputs, task: Task) -> None:
    """Raises ModelError if the task would misread outputs like those of the trial."""
    problem, reading = None, f"task {task.settings.task!r}"
    if isinstance(task, DetectTask):
        problem = _head_problem(trial, task.head) or _keypoint_problem(trial, task)
        reading += f" and head {task.settings.head!r}"
    elif isinstance(task, SemanticTask) and not trial.settings.names:
        if are_levels([output.shape for output in trial.outputs], trial.size):
            problem = "they look like a detector's levels. Set names if the first holds classes."
    elif isinstance(task, ClassifyTask) and len(task.names) == 1:
        is_guessed = not trial.settings.activation
        if is_guessed and task.settings.activation == "none":
            problem = (
                "its one score may be a logit or a probability. Set activation: to sigmoid for a "
                "logit, and otherwise to none."
            )
    if problem:
        raise ModelError(f"it cannot be read with {reading}: {trial.described}, and {problem}")


def _head_problem(trial: ProbeOutputs, head: BoxHead) -> str | None:
    if isinstance(head, YoloV5RawHead):
        if all(level.min() >= 0 and level.max() <= 1 for level in trial.outputs):
            return "they hold probabilities, not logits. Export it without its last sigmoid."
        return None
    if isinstance(head, DetrHead):
        logits = trial.outputs[head.logits_index]
        if not trial.settings.names and (logits.argmax(axis=1) < head.class_count).all():
            return 'the last logit does not mean "no object". Set names if it does.'
        return None
    table = head.by_anchor(trial.outputs[0]).astype(np.float32)
    is_grid = any(grid_strides(trial.size, len(table) / priors) for priors in (1, 3))
    if is_grid and len(table) > _MAX_QUERIES and not head.needs_nms:
        return "that is a grid of anchors, which needs NMS. Set another head."
    # Exports with NMS fill their unused rows with 0 or -1.
    table = table[np.isfinite(table).all(axis=1) & (table[:, 4] != -1) & table.any(axis=1)]
    if not len(table):
        return None
    return _score_problem(trial, head, table) or _box_problem(head, table[:, :4])


def _score_problem(trial: ProbeOutputs, head: BoxHead, table: Array) -> str | None:
    has_objectness = isinstance(head, YoloV8Head) and head.has_objectness
    count = head.class_count + has_objectness if isinstance(head, YoloV8Head) else 1
    scores = table[:, 4 : 4 + count]
    if not _are_scores(scores):
        return (
            f"its scores would run from {scores.min():.3g} to {scores.max():.3g}, not from 0 to 1. "
            f"If they are logits, export it with its sigmoid. {_OTHER_TASKS}"
        )
    if trial.settings.names:
        # Their number has confirmed the layout.
        return None
    typical = np.median(scores, axis=0)
    if has_objectness:
        # YOLOv8 has neither three anchors in a cell nor offsets.
        if grid_strides(trial.size, len(table) / 3) or _has_offsets(head):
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


def _box_problem(head: BoxHead, boxes: Array) -> str | None:
    if len(boxes) < _MIN_BOXES or _has_offsets(head):
        return None
    if isinstance(head, NmsFreeHead) and not head.has_centres:
        if (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() > 0.5:
            return "its boxes are not pairs of corners. Set another head."
    elif (boxes[:, :2] < 0).mean() > 0.05 and np.abs(boxes).max() < 16:
        return "its boxes are offsets from their cells. Set head to yolox, if it is one."
    elif (boxes[:, 2:] > boxes[:, :2]).all():
        return "its boxes are pairs of corners, not a centre and a size. Set another head."
    return None


def _keypoint_problem(trial: ProbeOutputs, task: DetectTask) -> str | None:
    if not (isinstance(task, PoseTask) and task.settings.keypoint_shape):
        return None
    table = task.head.by_anchor(trial.outputs[0]).astype(np.float32)
    points = table[:, -task.extra_fields :].reshape(len(table), *task.settings.keypoint_shape)
    # Each anchor's keypoints lie around its box.
    if np.abs(points[..., :2]).max() < np.abs(table[:, :2]).max() / 8:
        return "its keypoints would not lie at their boxes. Correct task or keypoint_shape."
    if not _are_scores(points[..., 2:]):
        return "the scores of its keypoints would not be from 0 to 1. Correct keypoint_shape."
    return None


def _has_offsets(head: BoxHead) -> bool:
    return isinstance(head, YoloxHead) and head.adds_cells


def _are_scores(values: Array) -> bool:
    return not ((values < -_SCORE_SLACK) | (values > 1 + _SCORE_SLACK)).any()
