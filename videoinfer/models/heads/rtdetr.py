"""Ultralytics' RT-DETR, whose boxes are a centre and a size in fractions of a stretched input."""

from __future__ import annotations

from ..settings import Settings
from .base import BoxHead, ProbeOutputs
from .centred import YoloV8Head
from .nms_free import NmsFreeHead


class _ScoresByClass(YoloV8Head):
    """Older exports: `[queries, 4 + classes]`."""

    defaults = Settings(resize="stretch")
    needs_nms = False


class _BestClasses(NmsFreeHead):
    """Newer exports: `[objects, 6]`, ending in a score and a class."""

    defaults = Settings(resize="stretch")
    has_centres = True


def rtdetr_head(trial: ProbeOutputs) -> BoxHead:
    # With two classes both layouts are six wide, but only one ends in whole numbers.
    output = trial.outputs[0]
    listed = output.ndim == 2 and output.shape[1] == 6 and not (output[:, 5] % 1).any()
    return _BestClasses(trial) if listed else _ScoresByClass(trial)
