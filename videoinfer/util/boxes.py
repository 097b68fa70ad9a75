"""Overlap and suppression of boxes on the host. Rows start with x0, y0, x1, y1, score and class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

_FANOUT = 8
# NMS compares this many boxes with each other at a time, and finds the rest through an index.
_NMS_CHUNK = 128


def areas(boxes: NDArray[Any]) -> Any:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def shared_areas(a: NDArray[Any], b: NDArray[Any]) -> Any:
    """The areas of the intersections. The two are broadcast against each other."""
    across = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    down = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(across, 0) * np.maximum(down, 0)


class BoxIndex:
    """Finds overlapping boxes without comparing every pair: a packed R-tree.

    Args:
        groups: A number for each box, such as its class. Only boxes of one group overlap.
    """

    def __init__(self, boxes: NDArray[Any], groups: NDArray[Any]) -> None:
        bounds = _bounds(boxes, groups)
        # Neighbours end up in one node: by group, then in vertical strips, then downwards.
        across = np.lexsort((boxes[:, 0] + boxes[:, 2], groups)).argsort()
        strips = across // (1 + int(np.sqrt(_FANOUT * len(boxes))))
        self._order = np.lexsort((boxes[:, 1] + boxes[:, 3], strips, groups))
        self._levels = [bounds[:, self._order]]
        while (count := self._levels[0].shape[1]) > 1:
            starts = np.arange(0, count, _FANOUT)
            self._levels.insert(0, np.minimum.reduceat(self._levels[0], starts, axis=1))

    def overlapping(self, boxes: NDArray[Any], groups: NDArray[Any]) -> tuple[Indices, Indices]:
        """Each pair that overlaps, as a row of `boxes` and a row of the indexed boxes."""
        limits = -np.roll(_bounds(boxes, groups), 3, axis=0)
        rows, nodes = np.arange(len(boxes)), np.zeros(len(boxes), np.intp)
        for level in self._levels:
            children = nodes[:, None] * _FANOUT + np.arange(_FANOUT)
            hits = children < level.shape[1]
            if hits.any():
                for side, limit in zip(level, limits, strict=True):
                    hits &= side.take(children, mode="clip") < limit[rows, None]
            rows, nodes = rows[hits.nonzero()[0]], children[hits]
        return rows, self._order[nodes]


def _bounds(boxes: NDArray[Any], groups: NDArray[Any]) -> NDArray[Any]:
    """`[6, n]`, with the group as a third axis. Far sides are negated, so a minimum encloses."""
    return np.vstack([boxes[:, :2].T, groups, -boxes[:, 2:4].T, -1 - groups])


def greedy_nms(
    boxes: NDArray[Any], iou_limit: float, max_count: int, *, agnostic: bool = False
) -> list[int]:
    """The rows that survive in their class, or among all, best first. Ties go to the earlier."""
    order = np.argsort(-boxes[:, 4], kind="stable")
    boxes, alive = boxes[order], np.ones(len(order), bool)
    if agnostic:
        boxes[:, 5] = 0
    index = BoxIndex(boxes, boxes[:, 5]) if len(boxes) > _NMS_CHUNK else None
    kept: list[int] = []
    for start in range(0, len(boxes), _NMS_CHUNK):
        rows = start + np.flatnonzero(alive[start : start + _NMS_CHUNK])
        beats = np.triu(_suppresses(boxes[rows, None], boxes[rows], iou_limit), 1)
        for position in np.flatnonzero(beats.any(axis=1)).tolist():
            if alive[rows[position]]:
                alive[rows[beats[position]]] = False
        rows = rows[alive[rows]]
        kept += order[rows].tolist()
        if len(kept) >= max_count:
            break
        if index and len(rows):
            winners, others = index.overlapping(boxes[rows], boxes[rows, 5])
            alive[others[_suppresses(boxes[rows[winners]], boxes[others], iou_limit)]] = False
    return kept[:max_count]


def _suppresses(a: NDArray[Any], b: NDArray[Any], iou_limit: float) -> Any:
    shared = shared_areas(a, b)
    overlaps = (shared > 0) & (shared > iou_limit * (areas(a) + areas(b) - shared))
    return overlaps & (a[..., 5] == b[..., 5])


def are_fractions(boxes: NDArray[Any]) -> bool:
    """Whether a model's boxes are in fractions of its input. In pixels, some would lie further."""
    return bool(0 < np.abs(boxes).max() < 4)
