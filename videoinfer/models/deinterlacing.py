"""Deinterlacing on the CPU: the twin of `deinterlaced_level` in kernels/sampling.cuh."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray


def deinterlaced(plane: NDArray[Any], top: int, bottom: int) -> NDArray[Any]:
    """A copy of these rows of a `[rows, columns, components]` plane, without combing."""
    result = plane[top:bottom].copy()
    first = top | 1
    rows, last = np.arange(first, bottom, 2), len(plane) - 1
    if not len(rows):
        return result

    def neighbours(offset: int) -> NDArray[Any]:
        """Past the edge, the nearest row of the same field."""
        wanted = rows + offset
        wanted += 2 * (wanted < 0) - 2 * (wanted > last)
        return plane[wanted].reshape(len(rows), -1)

    far_above, above, own, below, far_below = map(neighbours, range(-2, 3))
    # OpenCV's arithmetic saturates, so a difference is 0 where it would be negative.
    minus = cv2.subtract
    brighter = np.minimum(
        minus(own, np.maximum(above, below)),
        np.maximum(minus(far_above, above), minus(far_below, below)),
    )
    darker = np.minimum(
        minus(np.minimum(above, below), own),
        np.maximum(minus(above, far_above), minus(below, far_below)),
    )
    reach = cv2.add(comb := np.maximum(brighter, darker), comb)
    mean = (above | below) - ((above ^ below) >> 1)
    rebuilt = np.minimum(np.maximum(mean, minus(own, reach)), cv2.add(own, reach))
    result[first - top :: 2] = rebuilt.reshape(len(rows), *plane.shape[1:])
    return result
