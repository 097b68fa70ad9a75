"""Oriented boxes on the host, as rows of centre x, centre y, width, height and radians.

The width runs along the angle, which turns clockwise on the screen, since y points down.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from .boxes import BoxIndex

Array = NDArray[Any]

QUARTER_TURN = math.pi / 2
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
# PaddleOCR turns a crop that is so much higher than wide.
_TALL = 1.5
_NEARLY_VERTICAL = math.radians(10)
# As `EPSILON` in kernels/oriented.cu. It keeps a box without area from dividing by zero.
_EPSILON = 1e-7
# NMS looks up the neighbours of this many boxes at a time, which bounds its memory.
_NMS_CHUNK = 256


def corners(obb: Array) -> Array:
    """`[n, 4, 2]`, clockwise from the corner that is the top left at an angle of 0."""
    x, y, width, height, angle = obb.T[..., None]
    along, across = _CORNERS[:, 0] * width, _CORNERS[:, 1] * height
    cos, sin = np.cos(angle), np.sin(angle)
    return np.stack([x + along * cos - across * sin, y + along * sin + across * cos], axis=2)


def enclosing(obb: Array) -> Array:
    """The x0, y0, x1 and y1 around each."""
    cos, sin = np.abs(np.cos(obb[..., 4:])), np.abs(np.sin(obb[..., 4:]))
    reach = (obb[..., 2:4] * cos + obb[..., 3:1:-1] * sin) / 2
    return np.concatenate([obb[..., :2] - reach, obb[..., :2] + reach], axis=-1)


def from_corners(xyxy: Array) -> Array:
    """Plain boxes as oriented ones."""
    near, far = xyxy[:, :2], xyxy[:, 2:4]
    return np.column_stack([(near + far) / 2, far - near, np.zeros(len(xyxy))])


def turned(obb: Array, quarters: Any) -> Array:
    """The same rectangles, with so many right angles added to their angles."""
    result = obb.copy()
    result[:, 2:4] = np.where(np.reshape(quarters, (-1, 1)) % 2, obb[:, 3:1:-1], obb[:, 2:4])
    result[:, 4] += quarters * QUARTER_TURN
    return result


def upright(obb: Array) -> Array:
    """The same rectangles, at angles within 45 degrees of 0."""
    return turned(obb, -np.rint(obb[:, 4] / QUARTER_TURN))


def along_text(obb: Array) -> Array:
    """The same rectangles, with their widths along the text in them.

    That is the side nearer to level, unless the other is much longer. Steep text is taken to run
    from left to right, and vertical text downwards, as Chinese and Japanese do.
    """
    level = upright(obb)
    is_tall = level[:, 3] >= _TALL * level[:, 2]
    return turned(level, is_tall * np.where(level[:, 4] > _NEARLY_VERTICAL, -1, 1))


def scaled(obb: Array, scale: Any, offset: Any = 0) -> Array:
    """After x and y have been scaled and moved.

    Unequal scales make a parallelogram of a box. It keeps that one's longer side and its area.
    """
    width, height, angle = obb[..., 2], obb[..., 3], obb[..., 4]
    x, y, cos, sin = scale[..., 0], scale[..., 1], np.cos(angle), np.sin(angle)
    along, across = np.hypot(x * cos, y * sin), np.hypot(x * sin, y * cos)
    is_wide = width * along >= height * across
    along = np.where(is_wide, along, x * y / across)
    # The turn of that side. Adding it keeps the angle in the model's own range.
    dot = np.where(is_wide, x * cos**2 + y * sin**2, y * cos**2 + x * sin**2)
    turn = np.arctan2(np.where(is_wide, y - x, x - y) * sin * cos, dot)
    shape = np.stack([width * along, height * x * y / along, angle + turn], axis=-1)
    return np.concatenate([obb[..., :2] * scale + offset, shape], axis=-1)


def corner_distances(a: Array, b: Array) -> Array:
    """How far the corners of each pair lie apart at most, whichever side is called the width."""
    first, second = corners(a), corners(b)
    gaps = [np.abs(first - np.roll(second, shift, axis=1)).max(axis=(1, 2)) for shift in range(4)]
    nearest: Array = np.min(gaps, axis=0)
    return nearest


def shared_area(a: Array, b: Array) -> Array:
    """Of each pair."""
    pairs = zip(corners(a).astype(np.float32), corners(b).astype(np.float32), strict=True)
    return np.array([cv2.intersectConvexConvex(*pair)[0] for pair in pairs])


def around(points: Array, angle: float) -> Array:
    """The smallest box around some points, at the one of its angles that is nearest to this."""
    centre, sides, degrees = cv2.minAreaRect(points.reshape(-1, 2).astype(np.float32))
    box = np.array([[*centre, *sides, math.radians(degrees)]])
    return np.ravel(turned(box, np.rint((angle - box[:, 4]) / QUARTER_TURN)))


def rotated_nms(obb: Array, groups: Array, iou_limit: float) -> Array:
    """The rows that no earlier one of their group overlaps by more than the limit.

    Note [Rotated NMS]: this is the NMS that Ultralytics validates its oriented models with. Overlap
    is ProbIoU, which takes each box for a Gaussian, and a box that is suppressed still suppresses
    others (Fast NMS). So every box can be judged by itself.
    """
    alive = np.ones(len(obb), bool)
    if iou_limit < 1 and len(obb) > 1:
        limit = -math.log(1 + _EPSILON - (1 - iou_limit) ** 2)
        gaussians = _gaussians(obb.astype(float))
        # Two that lie further apart than this along an axis are past the limit by that alone.
        reach = 2 * np.sqrt(limit * gaussians[:, 2:4])
        bounds = np.hstack([gaussians[:, :2] - reach, gaussians[:, :2] + reach])
        index = BoxIndex(bounds, groups)
        for start in range(0, len(obb), _NMS_CHUNK):
            chunk = slice(start, start + _NMS_CHUNK)
            rows, others = index.overlapping(bounds[chunk], groups[chunk])
            rows, others = (own[others < rows + start] for own in (rows + start, others))
            alive[rows[_bhattacharyya(gaussians[rows], gaussians[others]) < limit]] = False
    return np.flatnonzero(alive)


def _gaussians(obb: Array) -> Array:
    """The mean, the variances of x and y, their covariance, and the root of its determinant."""
    along, across = obb[:, 2:4].T ** 2 / 12
    cos, sin = np.cos(obb[:, 4]), np.sin(obb[:, 4])
    variances = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    covariance = (along - across) * cos * sin
    return np.column_stack([obb[:, :2], *variances, covariance, np.sqrt(along * across)])


def _bhattacharyya(a: Array, b: Array) -> Any:
    (dx, dy), (xx, yy, xy) = (a[:, :2] - b[:, :2]).T, (a[:, 2:5] + b[:, 2:5]).T
    determinant = np.maximum(xx * yy - xy * xy, 0) + _EPSILON
    apart = (yy * dx * dx + xx * dy * dy - 2 * xy * dx * dy) / (4 * determinant)
    return apart + np.log(determinant / (4 * a[:, 5] * b[:, 5] + _EPSILON)) / 2
