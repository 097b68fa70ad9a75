"""Output heads, and telling which one a model has."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ...errors import ModelError
from ..settings import HeadName
from .base import BoxHead, ProbeOutputs, are_levels, grid_strides
from .centred import YoloV5Head, YoloV8Head
from .detr import DetrHead
from .nms_free import NmsFreeHead
from .rtdetr import rtdetr_head
from .yolov5_raw import YoloV5RawHead
from .yolox import YoloxHead, has_cell_offsets

HEADS: dict[HeadName, Callable[[ProbeOutputs], BoxHead]] = {
    "yolov5": YoloV5Head,
    "yolov5_raw": YoloV5RawHead,
    "yolov8": YoloV8Head,
    "yolo_nms_free": NmsFreeHead,
    "yolox": YoloxHead,
    "detr": DetrHead,
    "rtdetr": rtdetr_head,
}


def recognise_head(trial: ProbeOutputs, metadata: Mapping[str, str]) -> HeadName:
    """Name the head only where its layout leaves no doubt: a wrong guess gives wrong boxes."""
    # The outputs behind the first belong to the extra fields, if there are any.
    shapes = [output.shape for output in trial.outputs[: 1 if trial.extra_fields else None]]
    class_count = len(trial.settings.names or ())
    if are_levels(shapes, trial.size):
        return "yolov5_raw"
    if len(shapes[0]) == 2:
        rows, columns = shapes[0]
        # YOLOv5 and v7 can export their raw levels behind the decoded tensor.
        alone = all(len(shape) == 4 for shape in shapes[1:])
        listed = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
        if (
            alone
            and columns == 6 + trial.extra_fields
            and (listed or "YOLOv10" in metadata.get("description", ""))
        ):
            return "yolo_nms_free"
        if alone and grid_strides(trial.size, columns) and (rows < columns or class_count):
            return "yolov8"
        if alone and grid_strides(trial.size, rows / 3):
            return "yolov5"
        if alone and grid_strides(trial.size, rows):
            if class_count and columns == 4 + class_count + trial.extra_fields:
                return "yolov8"
            # Boxes in fractions of the input are as small as offsets, but seldom negative.
            if has_cell_offsets(trial) and (trial.outputs[0][:, :2] < 0).mean() > 0.02:
                return "yolox"
        if class_count and sorted(shapes[:2]) == sorted([(rows, 4), (rows, class_count + 1)]):
            return "detr"
    raise ModelError(
        f"cannot tell its kind of head: {trial.described}. Set head to one of {', '.join(HEADS)}, "
        'for example with {"head": "yolov8"} in a .json file of the same name beside the '
        "model. If it finds no boxes, set task."
    )
