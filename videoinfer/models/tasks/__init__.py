"""The kinds of model, each with kernels for a GPU and their twin for the CPU."""

from __future__ import annotations

from .base import Task
from .boxes import DetectTask
from .host import RawTask
from .instances import PoseTask, SegmentTask
from .semantic import SemanticTask
from .vectors import ClassifyTask, EmbedTask

TASKS: dict[str, type[Task]] = {
    "detect": DetectTask,
    "segment": SegmentTask,
    "pose": PoseTask,
    "semantic": SemanticTask,
    "classify": ClassifyTask,
    "embed": EmbedTask,
    "raw": RawTask,
}
