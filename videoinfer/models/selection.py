"""Outputs to objects: threshold, NMS and the way back to the frame, on a GPU and on the CPU.

Both give a table for each row of the batch: a line of (count, whether more were left out), then
(x0, y0, x1, y1, score, class) for each object, best first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..devices.base import Tensor
from ..devices.gpu import GpuStream, Kernel
from ..engines.base import Array
from .geometry import Placement
from .heads.base import CandidateBuffers, Head

Tables = NDArray[np.float32]
# No pair of boxes overlaps by this much, whatever the rounding.
_NO_SUPPRESSION = 2.0


@dataclass(frozen=True, eq=False)
class Selector:
    """`wanted` has a 1 for each class to keep."""

    head: Head
    confidence: float
    nms_iou: float
    max_objects: int
    wanted: NDArray[np.uint8]

    @property
    def _iou_limit(self) -> float:
        return self.nms_iou if self.head.needs_nms else _NO_SUPPRESSION

    def launch(
        self, stream: GpuStream, rows: Tensor, outputs: Sequence[Tensor], size: tuple[int, int]
    ) -> Tables:
        """Queue the kernels. The tables are valid from the stream's next wait to its next batch."""
        count, anchors = rows.shape[0], self.head.anchor_count([item.shape[1:] for item in outputs])
        buffers = CandidateBuffers(
            stream,
            rows,
            keys=stream.scratch("keys", (count, anchors), np.uint64),
            candidates=stream.scratch("candidates", (count, anchors, 6), np.float32),
            wanted=stream.device.constant(self.wanted),
            confidence=self.confidence,
        )
        self.head.launch(buffers, outputs, size)
        shape = (count, 1 + self.max_objects, 6)
        tables = stream.scratch("tables", shape, np.float32)
        stream.launch(
            Kernel("select", "select_objects"),
            (count,),
            (256,),
            rows,
            buffers.keys,
            buffers.candidates,
            np.int32(anchors),
            np.float32(self._iou_limit),
            np.int32(self.max_objects),
            tables,
        )
        staged = stream.pinned("tables", shape, np.float32)
        stream.download(tables, staged, "results")
        return staged

    def select(self, outputs: Sequence[Array], placements: Sequence[Placement]) -> Tables:
        """The same on the CPU."""
        tables = np.zeros((len(placements), 1 + self.max_objects, 6), np.float32)
        for row, (table, placement) in enumerate(zip(tables, placements, strict=True)):
            found = self.head.candidates(
                [item[row] for item in outputs], placement.size, self.confidence
            )
            found = found[self.wanted[found[:, 5].astype(int)] > 0]
            kept = _greedy_nms(found, self._iou_limit, self.max_objects + 1)
            count = min(len(kept), self.max_objects)
            table[0, :2] = count, len(kept) > count
            lines = table[1 : 1 + count]
            lines[:] = found[kept[:count]]
            corners = lines[:, :4].reshape(-1, 2) * placement.to_frame.diagonal()[:2]
            corners += placement.to_frame[:2, 2]
            lines[:, :4] = corners.clip(placement.region[:2], placement.region[2:]).reshape(-1, 4)
        return tables


def box_iou(box: Array, boxes: Array) -> Array:
    sides = np.minimum(box[2:4], boxes[:, 2:4]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(axis=1)
    both = (box[2:4] - box[:2]).prod() + (boxes[:, 2:4] - boxes[:, :2]).prod(axis=1) - shared
    iou: Array = np.divide(shared, both, out=np.zeros_like(shared), where=shared > 0)
    return iou


def _greedy_nms(found: Array, iou_limit: float, limit: int) -> list[int]:
    left = np.argsort(-found[:, 4], kind="stable")
    kept: list[int] = []
    while len(left) and len(kept) < limit:
        kept.append(left[0])
        winner, left = found[left[0]], left[1:]
        others = found[left]
        left = left[(others[:, 5] != winner[5]) | (box_iou(winner, others) <= iou_limit)]
    return kept
