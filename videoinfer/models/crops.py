"""The rows of the ROI table that cut objects out of their frame, upright or along a turned box."""

import numpy as np

from ..devices.base import Array
from ..frames import PictureFormat
from .preprocess import OBLIQUE, RoiTable, is_affine, letterbox, limit_reading, whole_pixels
from .settings import HeightWidth, Settings


def crop_rows(
    format: PictureFormat,
    xyxy: Array,
    size: HeightWidth,
    settings: Settings,
    pad: float = 0,
    obb: Array | None = None,
) -> RoiTable:
    """A row for each box, widened on each side by `pad` of its size.

    An object with an `obb` that is not NaN is cut along that, with the input's x along its width.
    `to_frame` cannot turn, so that suits only models which give no positions.
    """
    boxes = xyxy.astype(float)
    if is_affine(settings):
        # It resamples anyway, and rounding would make keypoints jitter.
        boxes += np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-pad, -pad, pad, pad]
        sides = np.array([format.width, format.height])
        near = np.clip(boxes[:, :2], 0, sides - 1)
        regions = np.hstack([near, np.clip(boxes[:, 2:], near + 1, sides)])
        return letterbox(format, regions, size, settings)
    rows = letterbox(format, whole_pixels(boxes, format, pad), size, settings)
    if obb is not None and (turned := np.isfinite(obb).all(axis=1)).any():
        rows[turned] = _turned_rows(format, obb[turned].astype(float), size, settings, pad)
    return rows


def _turned_rows(
    format: PictureFormat, obb: Array, size: HeightWidth, settings: Settings, pad: float
) -> RoiTable:
    centres, extent = obb[:, :2], np.maximum(obb[:, 2:4] * (1 + 2 * pad), 1)
    cos, sin = np.cos(obb[:, 4]), np.sin(obb[:, 4])
    turn = np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)
    # Fitted as if upright about the origin, and then moved to its place.
    rows = letterbox(format, np.hstack([-extent / 2, extent / 2]), size, settings)
    step, origin = rows["to_frame"].transpose(1, 0, 2)
    linear, shift = format.to_stored[:2, :2], format.to_stored[:2, 2]
    first = centres + np.einsum("nij,nj->ni", turn, origin)
    rows["to_stored"][..., :2] = linear @ turn * step[:, None]
    rows["to_stored"][..., 2] = first @ linear.T + shift
    reach = np.einsum("nij,nj->ni", np.abs(turn), extent / 2) + 1
    rows["region"] = enclosing = whole_pixels(np.hstack([centres - reach, centres + reach]), format)
    limit_reading(rows, format, enclosing)
    if settings.interpolation not in (None, "bilinear"):
        # Pillow's filters run along the stored axes.
        rows["effects"] |= OBLIQUE
    return rows
