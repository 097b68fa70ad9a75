"""Moved."""

from .detect import DEFAULT_MAX_OBJECTS as DEFAULT_MAX_OBJECTS  # fmt: skip  # SHIM
from .detect import Nms as Nms  # fmt: skip  # SHIM
from .detect import nms_iou as nms_iou  # fmt: skip  # SHIM
