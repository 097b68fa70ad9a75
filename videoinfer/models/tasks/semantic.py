"""Semantic segmentation: each label's share of the pixels, and on request its mask."""

from collections.abc import Sequence

import cv2
import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...results import Prediction, mask_from_window
from ..heads import threshold_logit
from ..preprocess import RoiTable
from ..probe import ProbeOutputs, are_levels
from ..settings import HeightWidth, Settings
from .base import (
    Collect,
    GpuBatch,
    RowPredictions,
    Selection,
    SharedTask,
    class_names,
    require_floats,
    wanted_classes,
)
from .instances import resample_to_frame

_PADDING, _STRIP, _THREADS = 0xFFFF, 16, 64


class SemanticTask(SharedTask):
    """Labels pixels by `[classes, rows, columns]` scores; a lone class, by the confidence."""

    needs_normalization = True

    def __init__(self, probe: ProbeOutputs) -> None:
        output = probe.outputs[0]
        # The aspect rules out a channels-last output, which would read as nonsense.
        aspect = probe.size[1] / probe.size[0]
        fits = output.ndim == 3 and 0.5 < output.shape[1] / output.shape[2] * aspect < 2
        probe.require(fits and len(output) < _PADDING, "[batch, classes, rows, columns]")
        require_floats(probe, [output])
        self.settings = settings = probe.settings.over(Settings(resize="stretch"))
        self.names = class_names(settings, len(output))
        self.uses = ("names", "activation", "labels", "masks") + ("confidence",) * (len(output) < 2)
        self._wanted = np.flatnonzero(wanted_classes(self.names, settings.labels))
        self._threshold = 0.5 if settings.confidence is None else settings.confidence
        probabilities = output.min() >= 0 and output.max() <= 1
        if settings.activation == "sigmoid" or not (settings.activation or probabilities):
            self._threshold = threshold_logit(self._threshold)
        self.key, self.selection = bool(settings.masks), Selection(threshold=self._threshold)

    def misreading(self, probe: ProbeOutputs) -> str | None:
        shapes = [output.shape for output in probe.outputs]
        if not probe.settings.names and are_levels(shapes, probe.size):
            return "they look like a detector's levels. Set names if the first holds classes."
        return None

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        stream, scores, row_count = batch.stream, batch.outputs[0], len(batch.rows)
        class_count, height, width = scores.shape[1:]
        counts, staged_counts = batch.result("counts", (row_count, class_count + 1), np.int32)
        labels, staged_labels = batch.result("labels", (row_count, height, width), np.uint16)
        stream.clear(counts)
        stream.launch(
            Kernel("semantic", "label_pixels", half=batch.half),
            (-(-width // _THREADS), -(-height // _STRIP), row_count),
            (_THREADS,),
            batch.table,
            scores,
            *map(np.int32, (class_count, width, height)),
            *map(np.float32, (batch.size[1] / width, batch.size[0] / height)),
            selections,
            labels,
            counts,
        )
        stream.download(counts, staged_counts, "results")
        if self.settings.masks:
            stream.download(labels, staged_labels, "results")
        return lambda rows, tasks: [
            task._answer(*row, batch.size)
            for task, *row in zip(tasks, rows, staged_labels, staged_counts, strict=False)
        ]

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> RowPredictions:
        predictions: RowPredictions = []
        for row, scores in zip(rows, outputs[0], strict=False):
            best = scores.argmax(axis=0) if len(scores) > 1 else ~(scores[0] > self._threshold)
            labels = best.astype(np.uint16)
            for axis, view in enumerate([labels.T, labels]):
                centres = (np.arange(len(view)) + 0.5) * size[1 - axis] / len(view)
                start, end = row["content"][axis::2]
                view[(centres < start) | (centres >= end)] = _PADDING
            counts = np.bincount(labels[labels != _PADDING], minlength=len(scores) + 1)
            predictions.append(self._answer(row, labels, counts, size))
        return predictions

    def _answer(self, row: np.void, labels: Array, counts: Array, size: HeightWidth) -> Prediction:
        pixels = counts.tolist()
        present = [index for index in self._wanted.tolist() if pixels[index]]
        total = sum(pixels)
        shares = {self.names[i]: round(pixels[i] / total, 6) for i in present}
        answer: Prediction = {"shares": shares}
        if self.settings.masks:
            # What the model saw of the frame, which after a centre crop is less than the region.
            seen = row["content"].reshape(2, 2) * row["to_frame"][0] + row["to_frame"][1]
            x0, y0, x1, y1 = np.rint(seen).astype(int).ravel().tolist()
            window = x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)
            large = resample_to_frame(labels, row, size, window, cv2.INTER_NEAREST)
            shape = tuple(row["frame_size"][::-1].tolist())
            answer["masks"] = {
                self.names[i]: mask_from_window(large == i, x0, y0, shape) for i in present
            }
        return answer
