"""Detectors that add keypoints or a mask to each object, from extra fields of its anchor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import cv2
import numpy as np

from ...devices.base import Tensor
from ...devices.gpu import Argument, Kernel
from ...engines.base import Array
from ...errors import ModelError
from ...results import Mask, mask_from_window
from ..heads.base import ProbeOutputs, box_scale
from ..roi_table import RoiTable
from .base import BatchObjects, GpuBatch, Task, require_floats
from .boxes import DetectTask


class InstanceTask(DetectTask):
    extra_fields: int

    def _launch_instances(
        self, function: str, threads: int, batch: GpuBatch, tables: Tensor, *arguments: Argument
    ) -> None:
        output, most = batch.outputs[0], self.selector.max_objects
        _, rows, columns = output.shape
        layout = (1, columns, rows) if self.head.fields_first else (columns, 1, columns)
        batch.stream.launch(
            Kernel("instances", function, half=batch.half),
            (most, len(batch.rows)),
            (threads,),
            batch.table,
            tables,
            np.int32(most),
            output,
            *map(np.int32, (rows * columns, layout[0], layout[1], layout[2] - self.extra_fields)),
            *arguments,
        )

    def _read_instances(
        self, rows: RoiTable, outputs: Sequence[Array], size: tuple[int, int]
    ) -> tuple[BatchObjects, Array, Array]:
        """The objects, and the row and extra fields of each."""
        tables = self._read_tables(rows, outputs, size)
        found, (row, place) = self.selector.found(tables)
        by_anchor = outputs[0].transpose(0, 2, 1) if self.head.fields_first else outputs[0]
        extras = by_anchor[row, tables[row, 1 + place, 6].astype(int), -self.extra_fields :]
        return found, row, extras.astype(np.float32)


class PoseTask(InstanceTask):
    def __init__(self, trial: ProbeOutputs, metadata: Mapping[str, str]) -> None:
        if not trial.settings.keypoint_shape:
            raise ModelError("set keypoint_shape, such as [17, 3] for 17 of x, y and score")
        self._count, self._depth = trial.settings.keypoint_shape
        self.extra_fields = self._count * self._depth
        super().__init__(replace(trial, extra_fields=self.extra_fields), metadata)

    def launch(self, batch: GpuBatch) -> Callable[[], BatchObjects]:
        tables, staged_tables = self._launch_tables(batch)
        shape = (len(batch.rows), self.selector.max_objects, self._count, 3)
        keypoints, staged = batch.result("keypoints", shape, np.float32)
        counts = np.int32(self._count), np.int32(self._depth)
        scale = box_scale(self.head.normalized, batch.size)
        self._launch_instances("gather_keypoints", 32, batch, tables, *counts, *scale, keypoints)
        batch.stream.download(keypoints, staged, "results")

        def finish() -> BatchObjects:
            found, places = self.selector.found(staged_tables)
            found.objects.keypoints = staged[places]
            return found

        return finish

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: tuple[int, int]) -> BatchObjects:
        found, row, extras = self._read_instances(rows, outputs, size)
        keypoints = found.objects.keypoints = np.ones((len(row), self._count, 3), np.float32)
        keypoints[..., : self._depth] = extras.reshape(-1, self._count, self._depth)
        to_frame = rows["to_frame"][row]
        keypoints[..., :2] *= box_scale(self.head.normalized, size) * to_frame[:, None, 0]
        keypoints[..., :2] += to_frame[:, None, 1]
        return found


class SegmentTask(InstanceTask):
    """A mask is its object's mix of the second output's prototypes, above zero, within its box."""

    def __init__(self, trial: ProbeOutputs, metadata: Mapping[str, str]) -> None:
        pair = trial.outputs[:2]
        layout = "boxes, then up to 256 prototypes as [batch, prototypes, rows, columns]"
        trial.require(len(pair) == 2 and pair[1].ndim == 3 and len(pair[1]) <= 256, layout)
        require_floats(trial, pair)
        self.extra_fields = len(pair[1])
        super().__init__(replace(trial, extra_fields=self.extra_fields), metadata)
        self._toggles_a_row = 4096

    def launch(self, batch: GpuBatch) -> Callable[[], BatchObjects]:
        tables, staged_tables = self._launch_tables(batch)
        traced = self._trace(batch, tables, self._toggles_a_row)

        def finish() -> BatchObjects:
            spans, toggles = traced
            total, row_count = int(spans[0, 0]), len(batch.rows)
            needed = math.ceil(total / row_count)
            self._toggles_a_row = max(4096, 2 * needed)
            if total > len(toggles):
                spans, toggles = self._trace(batch, tables, needed)
                batch.stream.wait()
            found, places = self.selector.found(staged_tables)
            toggles, shapes = toggles[:total].copy(), batch.rows["frame_size"][places[0], ::-1]
            spans = spans[1:].reshape(row_count, -1, 2)[places]
            masks = (
                Mask(toggles[start : start + count], (height, width))
                for (start, count), (height, width) in zip(
                    spans.tolist(), shapes.tolist(), strict=True
                )
            )
            found.objects.masks = np.fromiter(masks, object, len(spans))
            return found

        return finish

    def _trace(self, batch: GpuBatch, tables: Tensor, toggles_a_row: int) -> tuple[Array, Array]:
        stream, prototypes, row_count = batch.stream, batch.outputs[1], len(batch.rows)
        depth, height, width = prototypes.shape[1:]
        shape = (1 + row_count * self.selector.max_objects, 2)
        spans, staged_spans = batch.result("spans", shape, np.int32)
        # Powers of two, so that the scratch views are few.
        capacity = 1 << (row_count * toggles_a_row - 1).bit_length()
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

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: tuple[int, int]) -> BatchObjects:
        found, row_numbers, mixes = self._read_instances(rows, outputs, size)
        masks = found.objects.masks = np.empty(len(mixes), object)
        for index, (number, mix) in enumerate(zip(row_numbers, mixes, strict=True)):
            row, prototypes = rows[number], outputs[1][number].astype(np.float32, copy=False)
            x0, y0, x1, y1 = np.rint(found.objects.xyxy[index]).astype(int).tolist()
            window = np.zeros((y1 - y0, x1 - x0), bool)
            if window.size:
                logits = np.einsum("p,pyx->yx", mix, prototypes)
                window = (
                    resample_to_frame(logits, row, size, (x0, y0, x1, y1), cv2.INTER_LINEAR) > 0
                )
            masks[index] = mask_from_window(window, x0, y0, tuple(row["frame_size"][::-1].tolist()))
        return found

    def disagreement(
        self, found: Sequence[Array], expected: Sequence[Array], size: tuple[int, int]
    ) -> str | None:
        boxes = super().disagreement(found, expected, size)
        return boxes or Task.disagreement(self, found[1:2], expected[1:2], size)


def resample_to_frame(
    grid: Array, row: np.void, size: tuple[int, int], window: Sequence[int], interpolation: int
) -> Array:
    """A grid that covers the model's input, at each frame pixel of a window."""
    x0, y0, x1, y1 = window
    scale = np.divide(grid.shape[::-1], size[::-1]) / row["to_frame"][0]
    offset = (np.array([x0, y0]) + 0.5 - row["to_frame"][1]) * scale - 0.5
    return cv2.warpAffine(
        grid,
        np.column_stack([np.diag(scale), offset]),
        (x1 - x0, y1 - y0),
        flags=interpolation | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
