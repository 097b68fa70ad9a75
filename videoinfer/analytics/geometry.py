"""Boxes in compiled code."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ..util.compiling import inner

Floats = NDArray[np.float32]
# Centre x, centre y, width, height.
Box = tuple[float, float, float, float]

# Gives a box without area something to overlap with.
_SMALLEST_SIDE = 1e-3


@inner
def box_at(xyxy: Floats, row: int) -> Box:
    left, top = np.float64(xyxy[row, 0]), np.float64(xyxy[row, 1])
    width, height = xyxy[row, 2] - left, xyxy[row, 3] - top
    x, y = left + width / 2, top + height / 2
    return x, y, max(width, _SMALLEST_SIDE), max(height, _SMALLEST_SIDE)


@inner
def is_finite(box: Box) -> bool:
    return math.isfinite(box[0] + box[1])


@inner
def shared_area(a: Box, b: Box) -> float:
    width = (a[2] + b[2]) / 2 - abs(a[0] - b[0])
    height = (a[3] + b[3]) / 2 - abs(a[1] - b[1])
    if not (width > 0 and height > 0):
        return 0.0
    return min(width, min(a[2], b[2])) * min(height, min(a[3], b[3]))


@inner
def iou(a: Box, b: Box) -> float:
    shared = shared_area(a, b)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


@inner
def size_ratio(a: Box, b: Box) -> float:
    """At least 1: by how much the widths or the heights differ."""
    return max(max(a[2] / b[2], b[2] / a[2]), max(a[3] / b[3], b[3] / a[3]))
