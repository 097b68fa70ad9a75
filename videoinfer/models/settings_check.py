"""Refuses a model that lacks a setting which it needs, or is given one that it would ignore."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..errors import SettingsError
from ..util.options import not_default
from .heads.detr import DetrHead
from .heads.yolov5_raw import YoloV5RawHead
from .heads.yolox import YoloxHead
from .settings import Settings, is_ultralytics
from .tasks.base import Task
from .tasks.boxes import DetectTask
from .tasks.host import CustomTask
from .tasks.instances import PoseTask, SegmentTask
from .tasks.semantic import SemanticTask
from .tasks.vectors import ClassifyTask, EmbedTask

_USES = {"task", "head", "resize"}


def check_normalization(task: Task, metadata: Mapping[str, str]) -> None:
    """A detector's head tells how it was trained. Nothing in these tasks' outputs does."""
    settings = task.settings
    # Every model of Ultralytics' takes pixels from 0 to 1.
    stated = settings.mean or settings.std or settings.scale or is_ultralytics(metadata)
    if stated or not isinstance(task, ClassifyTask | EmbedTask | SemanticTask):
        return
    raise SettingsError(
        "nothing says how its input is normalised, and a guess would give wrong answers. Set mean "
        "and std as in its training, in the script, vi.model or a .json file of the same name "
        'beside it. For torchvision and most of timm that is "mean": [0.485, 0.456, 0.406], '
        '"std": [0.229, 0.224, 0.225]; for pixels from -1 to 1, 0.5 throughout; and for pixels '
        'from 0 to 1, "std": [1, 1, 1] alone.'
    )


def check_settings_used(task: Task, layers: Sequence[Settings]) -> None:
    """`layers` are the user's own settings, strongest first."""
    final, ignored = task.settings, _ignored_by(task)
    found: dict[str, None] = {}
    for position, layer in enumerate(layers):
        given = not_default(layer)
        # A settings file may describe another use of the model than the script makes of it.
        replaced = any(given[key] != getattr(final, key) for key in given.keys() & _USES)
        if position and (replaced or isinstance(task, CustomTask)):
            break
        found |= {key: None for key in given if key in ignored and given[key] != ignored[key]}
    if not found:
        return
    reader = f"task {final.task!r}"
    if isinstance(task, DetectTask):
        reader += f" with head {final.head!r}"
    elif isinstance(task, CustomTask):
        reader = "a head of your own"
    if found.keys() & {"crop_fraction", "fill"}:
        reader += f" and resize {final.resize!r}"
    raise SettingsError(
        f"{reader} has no use for {', '.join(found)}. Remove that, or correct task or head."
    )


def _ignored_by(task: Task) -> dict[str, object]:
    """Each setting that has no effect, with the value, if any, that only says what happens."""
    head = task.head if isinstance(task, DetectTask) else None
    classifies, is_semantic = isinstance(task, ClassifyTask), isinstance(task, SemanticTask)
    has_classes = task.finds_objects or classifies or is_semantic
    fixed_units = isinstance(head, DetrHead | YoloV5RawHead) or (
        isinstance(head, YoloxHead) and head.adds_cells
    )
    resize = task.settings.resize or ""
    used = {
        "head": head is not None,
        "names": has_classes or isinstance(task, CustomTask),
        "anchors": isinstance(head, YoloV5RawHead),
        "normalized_boxes": head is not None and not fixed_units,
        "keypoint_shape": isinstance(task, PoseTask),
        "activation": classifies or is_semantic,
        "crop_fraction": resize == "center_crop",
        "fill": resize.startswith("letterbox"),
        "confidence": has_classes and not (is_semantic and len(task.names) > 1),
        "labels": has_classes,
        "nms_iou": head.needs_nms if head else task.finds_objects,
        "max_objects": task.finds_objects,
        "top_k": classifies,
        "multi_label": classifies,
        "masks": is_semantic,
    }
    anyway = {
        "normalized_boxes": isinstance(head, DetrHead),
        "activation": "softmax" if isinstance(head, DetrHead) else "none",
        "crop_fraction": 1,
        "multi_label": False,
        "masks": isinstance(task, SegmentTask),
    }
    if isinstance(head, YoloV5RawHead):
        anyway["activation"] = "sigmoid"
    return {key: anyway.get(key) for key, is_used in used.items() if not is_used}
