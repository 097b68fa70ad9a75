"""The heads of YOLOv5, YOLOv7 and YOLOX, whose scores have an objectness."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ...devices.base import Array, Shape, Tensor
from ...errors import ModelError
from ..probe import ProbeOutputs, grid_strides, has_cell_offsets
from ..settings import HeightWidth, Settings
from .base import BoxHead, CandidateBuffers, CentredHead, centred, sigmoid, threshold_logit


class YoloV5Head(CentredHead):
    """YOLOv5 and v7: `[anchors, 5 + classes]`, scored as objectness times class probability."""

    has_objectness = True


class YoloV5RawHead(BoxHead):
    """YOLOv5 and v7 without their decoding: one tensor of logits for each level.

    A level is `[priors * (5 + classes), rows, columns]`, or has the 5 + classes last.
    """

    uses = ("anchors",)
    implies = Settings(activation="sigmoid")

    def __init__(self, probe: ProbeOutputs) -> None:
        shapes, anchors = [output.shape for output in probe.outputs], probe.settings.anchors
        layout = "one [batch, anchors * (5 + classes), rows, columns] for each level of anchors"
        probe.require({len(shape) for shape in shapes} in ({3}, {4}), layout)
        if not anchors:
            raise ModelError(
                f"{probe.described}, which look like raw YOLOv5 or YOLOv7 levels. Set anchors: for "
                'each level, finest first, its [width, height] pairs in pixels, such as "anchors": '
                "[[[10, 13], [16, 30], [33, 23]], ...]"
            )
        self._prior_count = len(anchors[0])
        same_counts = self._prior_count and {len(level) for level in anchors} == {self._prior_count}
        probe.require(len(anchors) == len(shapes) and same_counts, layout)
        self._fields_first = len(shapes[0]) == 3
        depths = {math.prod(shape) / math.prod(shape[1:3]) / self._prior_count for shape in shapes}
        depth = depths.pop()
        probe.require(not depths and depth.is_integer() and depth > 5, layout)
        self.class_count = int(depth) - 5
        # Outputs come in any order; anchors are given finest first.
        grids = sorted((shape[1] for shape in shapes), reverse=True)
        self._priors = [np.array(anchors[grids.index(shape[1])], np.float32) for shape in shapes]

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if all(level.min() >= 0 and level.max() <= 1 for level in probe.outputs):
            return "they hold probabilities, not logits. Export it without its last sigmoid."
        return None

    def anchor_count(self, shapes: Sequence[Shape]) -> int:
        return self._prior_count * sum(shape[1] * shape[2] for shape in shapes)

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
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

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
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


@functools.cache
def _cells(size: HeightWidth, strides: tuple[int, ...]) -> Array:
    """The column, row and stride of each cell."""
    levels = []
    for stride in strides:
        rows, columns = np.indices((-(-size[0] // stride), -(-size[1] // stride))).reshape(2, -1)
        levels.append(np.column_stack([columns, rows, np.full(len(rows), stride)]))
    return np.concatenate(levels).astype(np.float32)


class YoloxHead(YoloV5Head):
    """YOLOX: `[cells, 5 + classes]`, with boxes relative to their cells or already decoded."""

    defaults = Settings(resize="letterbox_top_left", channels="bgr", scale=1.0)

    def __init__(self, probe: ProbeOutputs) -> None:
        shape = probe.outputs[0].shape
        strides = grid_strides(probe.size, shape[0]) if len(shape) == 2 else None
        probe.require(strides and shape[1] > 5, "[batch, grid cells, 5 + classes]")
        self.class_count = shape[1] - 5
        self._field_count = shape[1]
        self.has_offsets = has_cell_offsets(probe)
        self._strides = strides if self.has_offsets else None
        if self.has_offsets:
            self.uses = ()

    def launch(
        self, buffers: CandidateBuffers, outputs: Sequence[Tensor], size: HeightWidth
    ) -> None:
        if self._strides is None:
            super().launch(buffers, outputs, size)
        else:
            cells = buffers.stream.device.constant(_cells(size, self._strides))
            buffers.launch("decode_yolox", outputs[0], cells)

    def _decode(self, outputs: Sequence[Array], size: HeightWidth, confidence: float) -> Array:
        if self._strides is None:
            return super()._decode(outputs, size, confidence)
        likely = outputs[0][:, 4] > confidence
        table, cells = outputs[0][likely], _cells(size, self._strides)[likely]
        return centred(
            (table[:, :2] + cells[:, :2]) * cells[:, 2:],
            np.exp(table[:, 2:4]) * cells[:, 2:],
            table[:, 4] * table[:, 5:].max(axis=1),
            table[:, 5:].argmax(axis=1),
        )
