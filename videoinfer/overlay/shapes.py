"""The shapes that every drawing is made of, as a table that the kernel and its CPU twin both read.

Each row is a `struct Shape` of kernels/overlay.cu, which describes the kinds and fields.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..frames import yuv_to_rgb
from ..results import Mask
from .placement import Placement
from .regions import mosaic_cells

if TYPE_CHECKING:
    from .tables import Tables

Table = NDArray[np.int32]

STROKE, PLATE, GLYPH, RUNS, MOSAIC = range(5)
FIELDS = 8
RADIUS, KIND, PAINT, DETAIL = range(4, FIELDS)
SUBPIXELS = 16
# Of a mosaic: the samples along a cell's side that make its colour.
CELL_SAMPLES = 4

FROM_RGB = np.linalg.inv(np.vstack([yuv_to_rgb("bt709", full_range=False), [0, 0, 0, 1]]))[:3]
# Well outside any frame, yet small enough for the kernel's integers.
FAR = 2.0**16


@functools.cache
def tables() -> Tables:
    """Loaded on first use, so that a run without video does not wait for Numba."""
    from .tables import compile_tables

    return compile_tables()


def paint_of(colour: str) -> int:
    """Y, Cb, Cr and full opacity in a shape's one field, from `rrggbb`."""
    y, cb, cr = (round(float(level)) for level in FROM_RGB @ [*bytes.fromhex(colour), 1])
    return faded(y | cb << 8 | cr << 16, 1)


def faded(paint: int, opacity: float) -> int:
    return paint & 0xFFFFFF | round(opacity * 64) << 24


# All light, so that dark text can be read on each.
_COLOURS = "3ddc97 ffc233 55b2ff ff7d92 bd93ff 35d9e6 ff9447 b8e043 f98ae6 9fb0ff"
PALETTE = np.array([paint_of(colour) for colour in _COLOURS.split()], np.int32)
DARK, LIGHT = paint_of("0b0d10"), paint_of("ffffff")


def shapes(
    kind: int, corners: ArrayLike, paint: ArrayLike, radius: ArrayLike = 0, detail: ArrayLike = 0
) -> Table:
    """From x0, y0, x1 and y1 of each, which are not NaN, in pixels."""
    limited = np.minimum(np.maximum(corners, -FAR), FAR).reshape(-1, 4)
    table = np.empty((len(limited), FIELDS), np.int32)
    table[:, :4] = np.rint(limited * SUBPIXELS)
    table[:, RADIUS] = np.multiply(radius, SUBPIXELS)
    table[:, KIND], table[:, PAINT], table[:, DETAIL] = kind, paint, detail
    return table


def mosaics(boxes: NDArray[np.float64]) -> Table:
    corners = np.hstack([np.floor(boxes[:, :2] / 2), np.ceil(boxes[:, 2:] / 2)]) * 2
    across, down = mosaic_cells(corners[:, 2:] - corners[:, :2]).T
    return shapes(MOSAIC, corners, 0, detail=across | down << 8)


def mask_runs(mask: Mask, placement: Placement) -> tuple[tuple[int, ...], Table] | None:
    """The corners and the data of a RUNS shape, or None if it would be empty."""
    toggles, (height, width) = mask._toggles, mask._shape
    if not len(toggles):
        return None
    left, top = placement.area[:2]
    # A pixel of the canvas shows the mask's pixel that lies under its centre.
    across, down = placement.width / width, placement.height / height
    first = int(int(toggles[0]) // height * across)
    last = int((int(toggles[-1]) // height + 1) * across) + 1
    last = placement.width if len(toggles) % 2 else min(last, placement.width)
    if first >= last:
        return None
    column_starts = (np.arange(first + 0.5, last) / across).astype(np.int32) * height
    spans = toggles.searchsorted(column_starts[:, None] + np.array([0, height], np.int32))
    rows = np.ceil(toggles % height * down + (top - 0.5))
    # A run that reaches the bottom is turned off at the top of the next column.
    y0, y1 = (top, top + placement.height) if (spans & 1).any() else (rows.min(), rows.max())
    data = np.concatenate([spans.ravel() + spans.size, rows], dtype=np.int32, casting="unsafe")
    return (left + first, int(y0), left + last, int(y1)), data
