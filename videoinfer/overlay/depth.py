"""How depth is shown: a map as a tint from blue (far) to red (near), and a value as text."""

import functools
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..results import Prediction
from .canvas import Viewport
from .shapes import SHADING, Table, faded, paint_of, shapes

_OPACITY = 0.7
# More would only cost time, since a block of 2x2 pixels has one colour.
_MAX_SIDE = 384
_UNITS = {"metric": "{} m", "inverse": "inverse depth {}", "relative": "relative depth {}"}


class DepthShading(NamedTuple):
    """A depth map as it is drawn. Its fields are stored, in this order.

    Attributes:
        levels: From 0 for the frame's farthest point to 255 for its nearest.
        box: The part of the frame that `levels` spans, in fractions of it.
        window: Likewise the part that is tinted.
    """

    levels: NDArray[np.uint8]
    box: list[float]
    window: list[float]


def shading_of(answer: Prediction) -> DepthShading:
    depths, kind = answer["map"], answer.get("kind")
    nearness = depths.values
    if (scale := _MAX_SIDE / max(nearness.shape)) < 1:
        rows, columns = (max(round(side * scale), 1) for side in nearness.shape)
        nearness = cv2.resize(nearness, (columns, rows), interpolation=cv2.INTER_AREA)
    low, high = answer["min"], answer["max"]
    if kind == "metric" and low > 0:
        # Otherwise a distant sky would leave all else in one colour.
        nearness, low, high = np.log(nearness), np.log(low), np.log(high)
    shares = (nearness - low) / (high - low or 1)
    shares = 1 - shares if kind in ("metric", "relative") else shares
    levels = np.rint(np.nan_to_num(shares).clip(0, 1) * 255).astype(np.uint8)
    box, window = np.divide([depths.box, depths._window], depths._shape[::-1] * 2).tolist()
    return DepthShading(levels, box, window)


def depth_text(answer: Prediction) -> str:
    """Empty if it is no depth."""
    median, kind = answer.get("median"), answer.get("kind")
    if not isinstance(median, float) or kind not in (*_UNITS, "unknown"):
        return ""
    return _UNITS.get(kind, "depth {}").format(f"{float(f'{median:.3g}'):g}")


def shading_shape(shading: DepthShading, viewport: Viewport, detail: int) -> tuple[Table, Table]:
    """A SHADING shape, and its data, which must go at `detail` in the runs."""
    corner, end = viewport.points(np.reshape(shading.box, (2, 2)), (1, 1))
    near, far = viewport.points(np.reshape(shading.window, (2, 2)), (1, 1)).round(3)
    near, far = np.floor(near / 2) * 2, np.ceil(far / 2) * 2
    cells = np.array(shading.levels.shape[::-1])
    per_pixel = cells / (end - corner)
    places = np.rint(np.append((near + 1 - corner) * per_pixel - 0.5, 2 * per_pixel) * 2**16)
    parts: list[Any] = [cells, places, _paints(), shading.levels.ravel()]
    data = np.concatenate(parts, dtype=np.int32, casting="unsafe")
    return shapes(SHADING, np.append(near, far), 0, detail=detail), data


@functools.cache
def _paints() -> list[int]:
    [bgr] = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[None], cv2.COLORMAP_TURBO)
    return [faded(paint_of(colour.tobytes().hex()), _OPACITY) for colour in bgr[:, ::-1]]
