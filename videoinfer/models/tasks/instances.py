"""Detectors that add keypoints or a mask to each object, from extra fields of its anchor."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Argument, Kernel
from ...errors import ModelError
from ...results import Mask, mask_from_window
from ..heads import box_scale
from ..preprocess import RoiTable, warped
from ..probe import ProbeOutputs, are_scores
from ..settings import HeightWidth, Settings
from .base import BatchObjects, Collect, GpuBatch, Task, require_floats
from .detect import DetectTask, found_by

# A toggle is where a run of a mask's RLE begins or ends. This is room for a crowd at 1080p, and a
# batch that needs more is traced again.
_TOGGLES_PER_ROW = 16_384


class InstanceTask(DetectTask):
    """A detector whose anchors have `extra_fields` behind their scores."""

    extra_fields: int

    def _launch_instances(
        self, function: str, threads: int, batch: GpuBatch, tables: Tensor, *arguments: Argument
    ) -> None:
        output, max_objects = batch.outputs[0], self.nms.max_objects
        _, rows, columns = output.shape
        # The steps from anchor to anchor and from field to field, and the number of fields.
        *steps, fields = (1, columns, rows) if self.head.fields_first else (columns, 1, columns)
        batch.stream.launch(
            Kernel("instances", function, half=batch.half),
            (max_objects, len(batch.rows)),
            (threads,),
            batch.table,
            tables,
            np.int32(max_objects),
            output,
            *map(np.int32, (rows * columns, *steps, fields - self.extra_fields)),
            *arguments,
        )

    def _read_instances(
        self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth
    ) -> tuple[BatchObjects, Array, Array]:
        """The objects, and the row and extra fields of each."""
        tables = self._read_tables(rows, outputs, size)
        found, (row, place) = self.nms.found(tables)
        by_anchor = outputs[0].transpose(0, 2, 1) if self.head.fields_first else outputs[0]
        extras = by_anchor[row, tables[row, 1 + place, 6].astype(int), -self.extra_fields :]
        return found, row, extras.astype(np.float32)


class PoseTask(InstanceTask):
    """Adds keypoints to each object."""

    uses = (*DetectTask.uses, "keypoint_shape")

    @classmethod
    def for_outputs(cls, probe: ProbeOutputs) -> type[Task]:
        from .top_down import recognise

        return cls if probe.settings.head else recognise(probe) or cls

    def __init__(self, probe: ProbeOutputs) -> None:
        if not probe.settings.keypoint_shape:
            raise ModelError("set keypoint_shape, such as [17, 3] for 17 of x, y and score")
        self._count, self._depth = probe.settings.keypoint_shape
        self.extra_fields = self._count * self._depth
        super().__init__(replace(probe, extra_fields=self.extra_fields))
        self.key = self.key, self._count, self._depth

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if problem := super().misreading(probe):
            return problem
        table = self.head.by_anchor(probe.outputs[0]).astype(np.float32)
        points = table[:, -self.extra_fields :].reshape(len(table), self._count, self._depth)
        # Each anchor's keypoints lie around its box.
        if np.abs(points[..., :2]).max() < np.abs(table[:, :2]).max() / 8:
            return "its keypoints would not lie at their boxes. Correct task or keypoint_shape."
        if not are_scores(points[..., 2:]):
            return "the scores of its keypoints would not be from 0 to 1. Correct keypoint_shape."
        return None

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        tables, staged_tables = self._launch_tables(batch, selections)
        shape = (len(batch.rows), self.nms.max_objects, self._count, 3)
        keypoints, staged = batch.result("keypoints", shape, np.float32)
        counts = np.int32(self._count), np.int32(self._depth)
        scale = box_scale(self.head.normalized, batch.size)
        self._launch_instances("gather_keypoints", 32, batch, tables, *counts, *scale, keypoints)
        batch.stream.download(keypoints, staged, "results")

        def collect(_: RoiTable, tasks: Sequence[PoseTask]) -> BatchObjects:
            found, places = found_by(tasks, staged_tables)
            found.objects.keypoints = staged[places]
            return found

        return collect

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        found, row, extras = self._read_instances(rows, outputs, size)
        keypoints = found.objects.keypoints = np.ones((len(row), self._count, 3), np.float32)
        keypoints[..., : self._depth] = extras.reshape(-1, self._count, self._depth)
        to_frame = rows["to_frame"][row]
        keypoints[..., :2] *= box_scale(self.head.normalized, size) * to_frame[:, None, 0]
        keypoints[..., :2] += to_frame[:, None, 1]
        return found


class SegmentTask(InstanceTask):
    """Adds a mask to each object: its mix of the prototypes, above zero, within its box."""

    implies = Settings(masks=True)

    def __init__(self, probe: ProbeOutputs) -> None:
        pair = probe.outputs[:2]
        layout = "boxes, then up to 256 prototypes as [batch, prototypes, rows, columns]"
        probe.require(len(pair) == 2 and pair[1].ndim == 3 and len(pair[1]) <= 256, layout)
        require_floats(probe, pair)
        self.extra_fields = len(pair[1])
        super().__init__(replace(probe, extra_fields=self.extra_fields))

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        tables, staged_tables = self._launch_tables(batch, selections)
        traced, row_count = self._trace(batch, tables, _TOGGLES_PER_ROW), len(batch.rows)

        def collect(rows: RoiTable, tasks: Sequence[SegmentTask]) -> BatchObjects:
            spans, toggles = traced
            total = int(spans[0, 0])
            if total > len(toggles):
                spans, toggles = self._trace(batch, tables, math.ceil(total / row_count))
                batch.stream.wait()
            found, places = found_by(tasks, staged_tables)
            toggles, shapes = toggles[:total].copy(), rows["frame_size"][places[0], ::-1]
            spans = spans[1:].reshape(row_count, -1, 2)[places]
            masks = (
                Mask(toggles[start : start + count], tuple(shape))
                for (start, count), shape in zip(spans.tolist(), shapes.tolist(), strict=True)
            )
            found.objects.masks = np.fromiter(masks, object, len(spans))
            return found

        return collect

    def _trace(self, batch: GpuBatch, tables: Tensor, toggles_per_row: int) -> tuple[Array, Array]:
        stream, prototypes, row_count = batch.stream, batch.outputs[1], len(batch.rows)
        depth, height, width = prototypes.shape[1:]
        shape = (1 + row_count * self.nms.max_objects, 2)
        spans, staged_spans = batch.result("spans", shape, np.int32)
        # Powers of two, so that the scratch views are few.
        capacity = 1 << (row_count * toggles_per_row - 1).bit_length()
        toggles, staged_toggles = batch.result("toggles", (capacity,), np.int32)
        stream.clear(spans)
        self._launch_instances(
            "trace_masks",
            128,
            batch,
            tables,
            prototypes,
            *map(np.int32, (depth, width, height)),
            np.float32(width / batch.size[1]),
            np.float32(height / batch.size[0]),
            spans,
            toggles,
            np.int32(capacity),
        )
        stream.download(spans, staged_spans, "results")
        stream.download(toggles, staged_toggles, "results")
        return staged_spans, staged_toggles

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        found, row_numbers, mixes = self._read_instances(rows, outputs, size)
        masks = found.objects.masks = np.empty(len(mixes), object)
        for index, (number, mix) in enumerate(zip(row_numbers, mixes, strict=True)):
            row, prototypes = rows[number], outputs[1][number].astype(np.float32, copy=False)
            x0, y0, x1, y1 = np.rint(found.objects.xyxy[index]).astype(int).tolist()
            window = np.zeros((y1 - y0, x1 - x0), bool)
            if window.size:
                logits = np.einsum("p,pyx->yx", mix, prototypes)
                large = resample_to_frame(logits, row, size, (x0, y0, x1, y1), cv2.INTER_LINEAR)
                window = large > 0
            masks[index] = mask_from_window(window, x0, y0, tuple(row["frame_size"][::-1].tolist()))
        return found

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: HeightWidth
    ) -> str | None:
        boxes = super().disagreement(found, expected, size)
        return boxes or Task.disagreement(self, found[1:2], expected[1:2], size)


def resample_to_frame(
    grid: Array, row: np.void, size: HeightWidth, window: Sequence[int], interpolation: int
) -> Array:
    """A grid that covers the model's input, at each frame pixel of a window."""
    x0, y0, x1, y1 = window
    scale = np.divide(grid.shape[::-1], size[::-1]) / row["to_frame"][0]
    offset = (np.array([x0, y0]) + 0.5 - row["to_frame"][1]) * scale - 0.5
    warp = np.column_stack([np.diag(scale), offset])
    return warped(grid, warp, (x1 - x0, y1 - y0), interpolation)
