"""Heads whose boxes are already decoded into a centre and a size: YOLOv5/7 and YOLOv8/11."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...devices.base import Shape, Tensor
from ...engines.base import Array
from .base import BoxHead, CandidateBuffers, ProbeOutputs, box_scale, centred


class YoloV8Head(BoxHead):
    """`[4 + classes, anchors]`, or its transpose."""

    has_objectness = False

    def __init__(self, trial: ProbeOutputs) -> None:
        other_fields = 4 + self.has_objectness + trial.extra_fields
        output = trial.outputs[0]
        layout = f"[batch, {other_fields} + classes, anchors] or its transpose"
        trial.require(output.ndim == 2 and min(output.shape) > other_fields, layout)
        self._field_count = other_fields + len(trial.settings.names or ())
        if self._field_count not in output.shape:
            self._field_count = min(output.shape)
        self.fields_first = output.shape[0] == self._field_count
        self.class_count = self._field_count - other_fields
        self.normalized = trial.has_normalized(self.by_anchor(output)[:, :2])

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[0][1 if self.fields_first else 0]

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        layout = map(np.int32, (self._field_count, bool(self.fields_first), self.has_objectness))
        buffers.launch("decode_centred", outputs[0], *layout, *box_scale(self.normalized, size))

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        table, first_class = self.by_anchor(outputs[0]), 4 + self.has_objectness
        classes = slice(first_class, first_class + self.class_count)
        bound = table[:, 4] if self.has_objectness else table[:, classes].max(axis=1)
        anchors = np.flatnonzero(bound > confidence)
        table = table[anchors]
        scores = table[:, classes].max(axis=1) * (table[:, 4] if self.has_objectness else 1)
        centres, sizes = np.split(table[:, :4] * np.tile(box_scale(self.normalized, size), 2), 2, 1)
        return centred(centres, sizes, scores, table[:, classes].argmax(axis=1), anchors)


class YoloV5Head(YoloV8Head):
    """`[anchors, 5 + classes]`: a score is the objectness times the class's probability."""

    has_objectness = True
