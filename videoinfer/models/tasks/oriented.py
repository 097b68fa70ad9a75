"""Oriented boxes: rotated NMS, and the way back to the frame.

Both the GPU and the CPU give the tables that kernels/oriented.cuh describes, in input pixels.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...devices.base import Array, Tensor
from ...devices.gpu import Kernel
from ...util.oriented import enclosing, from_corners, rotated_nms, scaled
from ..preprocess import RoiTable
from ..probe import ProbeOutputs
from ..settings import HeightWidth
from .base import BatchObjects, Collect, GpuBatch
from .detect import DetectTask, Nms

# The columns of a table's line: centre, size, score, class and angle.
LINE = 7
# Where a line has its box and angle.
_OBB = [0, 1, 2, 3, 6]
_THREADS = 128


def table_of(lines: Array, max_objects: int) -> Array:
    """The table of one row, from all its lines, best first."""
    table, count = np.zeros((1 + max_objects, LINE), np.float32), min(len(lines), max_objects)
    table[0, :2], table[1 : 1 + count] = (count, len(lines) > count), lines[:count]
    return table


def filled(tables: Array, row_count: int) -> Array:
    """A copy of the first tables, as long as the longest, with zeros for what was not written."""
    counts = tables[:row_count, :1, :1]
    lines = tables[:row_count, : 1 + int(counts.max())]
    return np.where(np.arange(lines.shape[1])[:, None] <= counts, lines, 0)


def oriented_objects(tables: Array, rows: RoiTable, by_row: Sequence[Nms]) -> BatchObjects:
    """The objects of `filled` tables, which it overwrites. `by_row` has each row's `Nms`."""
    to_frame, region = rows["to_frame"][:, None], rows["region"][:, None]
    obb = scaled(tables[:, 1:, _OBB], to_frame[..., 0, :], to_frame[..., 1, :])
    near, far = np.tile(region[..., :2], 2), np.tile(region[..., 2:], 2)
    tables[:, 1:, :4] = enclosing(obb).clip(near, far)
    found, places = by_row[0].found(tables, by_row)
    found.objects.obb = obb[places]
    return found


class ObbTask(DetectTask):
    """Finds oriented boxes: those of a detector, each with an angle behind its scores."""

    def __init__(self, probe: ProbeOutputs) -> None:
        super().__init__(replace(probe, extra_fields=1))

    def misreading(self, probe: ProbeOutputs) -> str | None:
        if problem := super().misreading(probe):
            return problem
        angles = self.head.by_anchor(probe.outputs[0])[:, -1].astype(np.float32)
        if np.abs(angles).max() > 2 * math.pi:
            return "its last field is no angle in radians. Correct task."
        # The number of names would have shown whether it is a class's.
        if not probe.settings.names and angles.min() >= 0 and np.median(angles) < 0.01:
            return "its last field is a score, not an angle. Correct task, or set names."
        return None

    def queue(self, batch: GpuBatch, selections: Tensor) -> Collect:
        stream, output, max_objects = batch.stream, batch.outputs[0], self.nms.max_objects
        buffers = self._launch_candidates(batch, selections)
        count, anchors = buffers.keys.shape
        _, height, width = output.shape
        # The step from anchor to anchor, and the place of the first one's angle.
        steps = (1, (height - 1) * width) if self.head.fields_first else (width, width - 1)
        layout = np.int32(height * width), np.int32(steps[0]), np.int32(steps[1])
        common = batch.table, buffers.candidates, np.int32(anchors), output, *layout
        kept = stream.scratch("kept keys", (count, anchors), np.uint64)
        tables, staged = batch.result("tables", (count, 1 + max_objects, LINE), np.float32)
        shape = (-(-anchors // _THREADS), count), (_THREADS,)
        suppress = Kernel("oriented", "suppress_rotated", half=batch.half)
        stream.launch(suppress, *shape, *common, selections, buffers.keys, kept)
        listing = Kernel("oriented", "list_rotated", half=batch.half)
        stream.launch(listing, *shape, *common, kept, np.int32(max_objects), tables)
        stream.download(tables, staged, "results")
        return lambda rows, tasks: oriented_objects(
            filled(staged, len(rows)), rows, [task.nms for task in tasks]
        )

    def read(self, rows: RoiTable, outputs: Sequence[Array], size: HeightWidth) -> BatchObjects:
        tables = [self._table([item[row] for item in outputs], size) for row in range(len(rows))]
        return oriented_objects(filled(np.stack(tables), len(rows)), rows, [self.nms] * len(rows))

    def _table(self, outputs: Sequence[Array], size: HeightWidth) -> Array:
        """The CPU reference of kernels/oriented.cu."""
        nms = self.nms
        lines = self.head.candidates(outputs, size, nms.confidence)
        lines[:, :4] = from_corners(lines)[:, :4]
        lines[:, 6] = self.head.by_anchor(outputs[0])[lines[:, 6].astype(int), -1]
        lines = lines[(nms.wanted[lines[:, 5].astype(int)] > 0) & np.isfinite(lines[:, 6])]
        lines = lines[np.argsort(-lines[:, 4], kind="stable")]
        kept = rotated_nms(lines[:, _OBB], lines[:, 5] * (not nms.agnostic), nms.iou_limit)
        return table_of(lines[kept], nms.max_objects)
