"""Semantic segmentation: each label's share of the pixels, and on request its mask."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Argument, Kernel
from ...errors import ModelError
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
    Task,
    class_names,
    require_floats,
    wanted_classes,
)
from .instances import resample_to_frame
from .maps import MapLayout, seen_window

_PADDING, _STRIP, _THREADS = 0xFFFF, 16, 64
# For a label map without names.
_MAX_UNNAMED_CLASSES = 4096
# By common convention, a pixel that has no label.
_IGNORED = 255


def _are_whole(output: Array) -> bool:
    return bool((output == np.rint(output)).all())


class SemanticTask(SharedTask):
    """Labels pixels by `[classes, rows, columns]` scores; a lone class, by the confidence."""

    needs_normalization = True

    @classmethod
    def for_outputs(cls, probe: ProbeOutputs) -> type[Task]:
        output, settings = probe.outputs[0], probe.settings
        if output.dtype.kind != "f":
            return LabelMapTask
        layout = MapLayout.of(output.shape, probe.size)
        is_lone = layout and layout.channels == 1 and settings.activation in (None, "none")
        has_classes = len(settings.names) > 1 if settings.names else output.max() > 1
        return LabelMapTask if is_lone and has_classes and _are_whole(output) else cls

    def __init__(self, probe: ProbeOutputs) -> None:
        output, layout = probe.outputs[0], MapLayout.of(probe.outputs[0].shape, probe.size)
        probe.require(layout and layout.channels < _PADDING, "[batch, classes, rows, columns]")
        require_floats(probe, [output])
        assert layout
        self._describe(probe, layout, layout.channels)
        settings, is_lone = self.settings, layout.channels == 1
        self.uses += ("activation",) + ("confidence",) * is_lone
        self._threshold = 0.5 if settings.confidence is None else settings.confidence
        probabilities = output.min() >= 0 and output.max() <= 1
        if settings.activation == "sigmoid" or not (settings.activation or probabilities):
            self._threshold = threshold_logit(self._threshold)
        # A grey image may show nothing but 0 of a label map, as of a probability.
        is_doubtful = probabilities and not (settings.names or settings.activation)
        self._ceiling = 1.5 if is_lone and is_doubtful and _are_whole(output) else math.inf
        self.key = bool(settings.masks), self._ceiling
        self.selection = Selection(threshold=self._threshold)

    def _describe(self, probe: ProbeOutputs, layout: MapLayout, class_count: int) -> None:
        self._layout, self.uses = layout, ("names", "labels", "masks")
        self.settings = settings = probe.settings.over(Settings(resize="stretch"))
        self.names = class_names(settings, class_count)
        self._wanted = np.flatnonzero(wanted_classes(self.names, settings.labels))

    def misreading(self, probe: ProbeOutputs) -> str | None:
        shapes = [output.shape for output in probe.outputs]
        if not probe.settings.names and are_levels(shapes, probe.size):
            return "they look like a detector's levels. Set names if the first holds classes."
        return None

    def _kernel(self, batch: GpuBatch, selections: Tensor) -> tuple[str, list[Argument]]:
        """The function that labels the pixels, and its last arguments."""
        layout, ceiling = np.int32(self._layout.channels_last), np.float32(self._ceiling)
        return "label_pixels", [selections, layout, ceiling]

    def _labels(self, maps: Array) -> Array:
        """The same on the CPU."""
        if len(maps) > 1:
            return np.asarray(maps.argmax(axis=0))
        return np.where(maps[0] > self._ceiling, 2, ~(maps[0] > self._threshold))

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        stream, output, row_count = batch.stream, batch.outputs[0], len(batch.rows)
        class_count, (height, width) = len(self.names), self._layout.sides(output.shape[1:])
        counts, staged_counts = batch.result("counts", (row_count, class_count + 2), np.int32)
        labels, staged_labels = batch.result("labels", (row_count, height, width), np.uint16)
        function, arguments = self._kernel(batch, selections)
        stream.clear(counts)
        stream.launch(
            Kernel("semantic", function, half=batch.half),
            (-(-width // _THREADS), -(-height // _STRIP), row_count),
            (_THREADS,),
            batch.table,
            output,
            *map(np.int32, (class_count, width, height)),
            *map(np.float32, (batch.size[1] / width, batch.size[0] / height)),
            labels,
            counts,
            *arguments,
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
        for row, output in zip(rows, outputs[0], strict=False):
            labels = self._labels(self._layout.planar(output)).astype(np.uint16)
            for axis, view in enumerate([labels.T, labels]):
                centres = (np.arange(len(view)) + 0.5) * size[1 - axis] / len(view)
                start, end = row["content"][axis::2]
                view[(centres < start) | (centres >= end)] = _PADDING
            counts = np.bincount(labels[labels != _PADDING], minlength=len(self.names) + 2)
            predictions.append(self._answer(row, labels, counts, size))
        return predictions

    def _answer(
        self, row: np.void, labels: Array, counts: Array, size: HeightWidth
    ) -> Prediction | Exception:
        if counts[-1]:
            return ModelError(
                f"{self.settings.name} was read as one class's probability, but gives values "
                "above 1. If they are class numbers, set names; if logits, set activation."
            )
        present, total = self._wanted[counts[self._wanted] > 0].tolist(), int(counts.sum())
        # Several classes may have one name.
        classes: dict[str, list[int]] = {}
        for number in present:
            classes.setdefault(self.names[number], []).append(number)
        shares = {name: round(int(counts[own].sum()) / total, 6) for name, own in classes.items()}
        answer: Prediction = {"shares": shares}
        if self.settings.masks:
            x0, y0, _, _ = window = seen_window(row)
            large = resample_to_frame(labels, row, size, window, cv2.INTER_NEAREST)
            shape = tuple(row["frame_size"][::-1].tolist())
            answer["masks"] = {
                name: mask_from_window(np.isin(large, own, kind="sort"), x0, y0, shape)
                for name, own in classes.items()
            }
        return answer


class LabelMapTask(SemanticTask):
    """Reads `[rows, columns]` of class numbers. A lone class is wherever they are not 0."""

    def __init__(self, probe: ProbeOutputs) -> None:
        output, layout = probe.outputs[0], MapLayout.of(probe.outputs[0].shape, probe.size)
        fits = layout and layout.channels == 1 and output.dtype not in (np.float64, np.int8)
        probe.require(
            fits, "[batch, classes, rows, columns] of scores, or one map of class numbers"
        )
        assert layout
        unnamed = 256 if output.itemsize == 1 else _MAX_UNNAMED_CLASSES
        self._describe(probe, layout, len(probe.settings.names or ()) or unnamed)
        self.key = bool(self.settings.masks), len(self.names)

    def misreading(self, probe: ProbeOutputs) -> str | None:
        output, count = probe.outputs[0], len(self.names)
        if 1 < count <= (largest := int(output[output != _IGNORED].max(initial=0))):
            return f"it gives the class number {largest}, but has {count} classes. Correct names."
        return None

    def _kernel(self, batch: GpuBatch, selections: Tensor) -> tuple[str, list[Argument]]:
        dtype = batch.outputs[0].dtype
        return "count_labels", [np.int32(0 if dtype.kind == "f" else dtype.itemsize)]

    def _labels(self, maps: Array) -> Array:
        numbers, count = np.rint(maps[0].astype(np.float32)), len(self.names)
        if count == 1:
            return np.asarray(~(numbers > 0))
        return np.where((numbers >= 0) & (numbers < count), numbers, count)

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        share = differing_share(found[0], expected[0])
        return f"{share:.0%} of its pixels have another class" if share > 0.2 else None


def differing_share(found: Array, expected: Array) -> float:
    """Of two label maps, whose numbers are no measure of how far apart classes are."""
    return float(np.mean(found != expected))
