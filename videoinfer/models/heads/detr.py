"""DETR: `[queries, classes + 1]` logits, the last for "no object", and `[queries, 4]` boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...devices.base import Tensor
from ...engines.base import Array
from ..settings import Settings
from .base import BoxHead, CandidateBuffers, ProbeOutputs, box_scale, centred, threshold_logit


class DetrHead(BoxHead):
    # Its scores crowd towards 1, so YOLO's threshold would let guesses through.
    defaults = Settings(
        resize="stretch", mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), confidence=0.7
    )
    needs_nms = False

    def __init__(self, trial: ProbeOutputs) -> None:
        layout = "[batch, queries, classes + 1] and [batch, queries, 4] of one type"
        pair = trial.outputs[:2]
        trial.require([output.ndim for output in pair] == [2, 2], layout)
        # With three classes both are four wide, but only boxes stay between 0 and 1.
        are_boxes = [item.shape[1] == 4 and item.min() >= 0 and item.max() <= 1 for item in pair]
        self.logits_index = int(not are_boxes[1])
        logits, boxes = pair[self.logits_index], pair[1 - self.logits_index]
        alike = len(logits) == len(boxes) and logits.dtype == boxes.dtype
        trial.require(any(are_boxes) and alike and logits.shape[1] > 1, layout)
        self.class_count = logits.shape[1] - 1

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        logits, boxes = outputs[self.logits_index], outputs[1 - self.logits_index]
        limit = np.float32(threshold_logit(buffers.confidence))
        buffers.launch("decode_detr", logits, boxes, *box_scale(True, size), limit)

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        logits, boxes = outputs[self.logits_index], outputs[1 - self.logits_index]
        best = logits[:, :-1].max(axis=1, keepdims=True)
        scores, scale = 1 / np.exp(logits - best).sum(axis=1), box_scale(True, size)
        return centred(boxes[:, :2] * scale, boxes[:, 2:] * scale, scores, logits[:, :-1].argmax(1))
