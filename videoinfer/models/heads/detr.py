"""The heads of DETR and of Ultralytics' RT-DETR, whose boxes are fractions of the input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...devices.base import Array, Tensor
from ..probe import ProbeOutputs
from ..settings import HeightWidth, Settings
from .base import (
    BoxHead,
    CandidateBuffers,
    CentredHead,
    ListedHead,
    box_scale,
    centred,
    threshold_logit,
)


class DetrHead(BoxHead):
    """DETR: `[queries, classes + 1]` logits, the last for "no object", and `[queries, 4]` boxes."""

    # Its scores crowd towards 1, so YOLO's threshold would let guesses through.
    defaults = Settings(
        resize="stretch", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), confidence=0.7
    )
    uses = ()
    implies = Settings(normalized_boxes=True, activation="softmax")
    needs_nms = False

    def __init__(self, probe: ProbeOutputs) -> None:
        layout = "[batch, queries, classes + 1] and [batch, queries, 4] of one type"
        pair = probe.outputs[:2]
        probe.require([output.ndim for output in pair] == [2, 2], layout)
        # With three classes both are four wide, but only boxes stay between 0 and 1.
        are_boxes = [item.shape[1] == 4 and item.min() >= 0 and item.max() <= 1 for item in pair]
        self._logits_index = int(not are_boxes[1])
        logits, boxes = pair[self._logits_index], pair[1 - self._logits_index]
        alike = len(logits) == len(boxes) and logits.dtype == boxes.dtype
        probe.require(any(are_boxes) and alike and logits.shape[1] > 1, layout)
        self.class_count = logits.shape[1] - 1

    def misreading(self, probe: ProbeOutputs) -> str | None:
        logits = probe.outputs[self._logits_index]
        if not probe.settings.names and (logits.argmax(axis=1) < self.class_count).all():
            return 'the last logit does not mean "no object". Set names if it does.'
        return None

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
    ) -> None:
        logits, boxes = outputs[self._logits_index], outputs[1 - self._logits_index]
        limit = np.float32(threshold_logit(buffers.confidence))
        buffers.launch("decode_detr", logits, boxes, *box_scale(True, size), limit)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        logits, boxes = outputs[self._logits_index], outputs[1 - self._logits_index]
        best = logits[:, :-1].max(axis=1, keepdims=True)
        scores, scale = 1 / np.exp(logits - best).sum(axis=1), box_scale(True, size)
        return centred(boxes[:, :2] * scale, boxes[:, 2:] * scale, scores, logits[:, :-1].argmax(1))


class _ScoresByClass(CentredHead):
    """RT-DETR's older exports: `[queries, 4 + classes]`."""

    defaults = Settings(resize="stretch")
    needs_nms = False


class _BestClasses(ListedHead):
    """RT-DETR's newer exports: `[objects, 6]`, ending in a score and a class."""

    defaults = Settings(resize="stretch")
    has_centres = True


def rtdetr_head(probe: ProbeOutputs) -> BoxHead:
    # With two classes both layouts are six wide, but only one ends in whole numbers.
    output = probe.outputs[0]
    listed = output.ndim == 2 and output.shape[1] == 6 and not (output[:, 5] % 1).any()
    return _BestClasses(probe) if listed else _ScoresByClass(probe)
