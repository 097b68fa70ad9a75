"""Heads whose boxes are already decoded into a centre and a size: YOLOv5/7 and YOLOv8/11."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...devices.base import Shape, Tensor
from ...engines.base import Array
from .base import CandidateBuffers, Head, Trial, box_scale, centred


class YoloV8Head(Head):
    """`[4 + classes, anchors]`, or its transpose."""

    has_objectness = False

    def __init__(self, trial: Trial) -> None:
        box_fields = 4 + self.has_objectness
        output = trial.outputs[0]
        layout = f"[batch, {box_fields} + classes, anchors] or its transpose"
        trial.require(output.ndim == 2 and min(output.shape) > box_fields, layout)
        field_count = box_fields + len(trial.settings.names or ())
        if field_count not in output.shape:
            field_count = min(output.shape)
        self._fields_first = output.shape[0] == field_count
        self.class_count = field_count - box_fields
        self._normalized = trial.has_normalized(self._by_anchor(output)[:, :2])

    def _by_anchor(self, output: Array) -> Array:
        return output.T if self._fields_first else output

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return shapes[0][1 if self._fields_first else 0]

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        layout = np.int32(self._fields_first), np.int32(self.has_objectness)
        buffers.launch("decode_centred", outputs[0], *layout, *box_scale(self._normalized, size))

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        table = self._by_anchor(outputs[0])
        bound = table[:, 4] if self.has_objectness else table[:, 4:].max(axis=1)
        table = table[bound > confidence]
        probabilities = table[:, 4 + self.has_objectness :]
        scores = probabilities.max(axis=1) * (table[:, 4] if self.has_objectness else 1)
        scale = box_scale(self._normalized, size)
        return centred(table[:, :2] * scale, table[:, 2:4] * scale, scores, probabilities.argmax(1))


class YoloV5Head(YoloV8Head):
    """`[anchors, 5 + classes]`: a score is the objectness times the class's probability."""

    has_objectness = True
