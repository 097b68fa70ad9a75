"""Overlap and suppression of boxes on the host. Rows start with x0, y0, x1, y1, score and class."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def areas(boxes: NDArray[Any]) -> Any:
    return (boxes[..., 2:4] - boxes[..., :2]).prod(axis=-1)


def shared_areas(box: NDArray[Any], boxes: NDArray[Any]) -> Any:
    sides = np.minimum(box[2:4], boxes[:, 2:4]) - np.maximum(box[:2], boxes[:, :2])
    return sides.clip(0).prod(axis=1)


def greedy_nms(boxes: NDArray[Any], iou_limit: float, most: int) -> list[int]:
    """The rows that survive within their class, best first. Ties go to the earlier row."""
    left = np.argsort(-boxes[:, 4], kind="stable")
    kept: list[int] = []
    while len(left) and len(kept) < most:
        kept.append(left[0])
        winner, left = boxes[left[0]], left[1:]
        others = boxes[left]
        shared = shared_areas(winner, others)
        overlaps = (shared > 0) & (shared > iou_limit * (areas(winner) + areas(others) - shared))
        left = left[~overlaps | (others[:, 5] != winner[5])]
    return kept
