"""YOLOv5/7 without its decoding: one tensor of logits for each level."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...devices.base import Shape, Tensor
from ...engines.base import Array
from ...errors import ModelError
from .base import BoxHead, CandidateBuffers, ProbeOutputs, centred, sigmoid, threshold_logit


class YoloV5RawHead(BoxHead):
    """A level is `[priors * (5 + classes), rows, columns]`, or has the 5 + classes last."""

    def __init__(self, trial: ProbeOutputs) -> None:
        shapes, anchors = [output.shape for output in trial.outputs], trial.settings.anchors
        layout = "one [batch, anchors * (5 + classes), rows, columns] for each level of anchors"
        trial.require({len(shape) for shape in shapes} in ({3}, {4}), layout)
        if not anchors:
            raise ModelError(
                f"{trial.described}, which look like raw YOLOv5 or YOLOv7 levels. Set anchors: for "
                'each level, finest first, its [width, height] pairs in pixels, such as "anchors": '
                "[[[10, 13], [16, 30], [33, 23]], ...]"
            )
        self._prior_count = len(anchors[0])
        same_counts = self._prior_count and {len(level) for level in anchors} == {self._prior_count}
        trial.require(len(anchors) == len(shapes) and same_counts, layout)
        self._fields_first = len(shapes[0]) == 3
        depths = {math.prod(shape) / math.prod(shape[1:3]) / self._prior_count for shape in shapes}
        depth = depths.pop()
        trial.require(not depths and depth.is_integer() and depth > 5, layout)
        self.class_count = int(depth) - 5
        # Outputs come in any order; anchors are given finest first.
        grids = sorted((shape[1] for shape in shapes), reverse=True)
        self._priors = [np.array(anchors[grids.index(shape[1])], np.float32) for shape in shapes]

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return self._prior_count * sum(shape[1] * shape[2] for shape in shapes)

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> None:
        first_anchor = 0
        for output, priors in zip(outputs, self._priors, strict=True):
            rows, columns = output.shape[2:4]
            buffers.launch(
                "decode_yolov5_raw",
                output,
                buffers.stream.device.constant(priors),
                np.int32(self._prior_count),
                np.int32(columns),
                np.int32(rows),
                np.float32(size[0] / rows),
                np.int32(first_anchor),
                np.int32(self._fields_first),
                np.float32(threshold_logit(buffers.confidence)),
                threads=self._prior_count * rows * columns,
            )
            first_anchor += self._prior_count * rows * columns

    def _decode(self, outputs: Sequence[Array], size: tuple[int, int], confidence: float) -> Array:
        levels = []
        for logits, priors in zip(outputs, self._priors, strict=True):
            rows, columns = logits.shape[1:3]
            if self._fields_first:
                logits = logits.reshape(self._prior_count, -1, rows, columns).transpose(0, 2, 3, 1)
            prior, row, column = np.nonzero(logits[..., 4] > threshold_logit(confidence))
            logits = logits[prior, row, column]
            box = 2 * sigmoid(logits[:, :4])
            levels.append(
                centred(
                    (box[:, :2] - 0.5 + np.column_stack([column, row])) * (size[0] / rows),
                    box[:, 2:] ** 2 * priors[prior],
                    sigmoid(logits[:, 4]) * sigmoid(logits[:, 5:].max(axis=1)),
                    logits[:, 5:].argmax(axis=1),
                )
            )
        return np.concatenate(levels)
