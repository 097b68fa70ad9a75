"""The drawing primitives, as a table of shapes that the kernel and its CPU reference both read.

Each row is a `struct Shape` of kernels/overlay.cu, which describes the kinds and fields.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..results import Mask
from ..util.compiling import entry, inner, read_only
from .canvas import FROM_RGB, Area, Viewport
from .regions import mosaic_cells

Table = NDArray[np.int32]
Array = NDArray[Any]
Pair = tuple[float, float]

STROKE, PLATE, GLYPH, RUNS, MOSAIC, SHADING = range(6)
FIELDS = 8
RADIUS, KIND, PAINT, DETAIL = range(4, FIELDS)
SUBPIXELS = 16

# Well outside any frame, yet small enough for the kernel's integers.
FAR = 2.0**16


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


def mask_runs(mask: Mask, viewport: Viewport) -> tuple[tuple[int, ...], Table] | None:
    """The corners and the data of a RUNS shape, or None if it would be empty."""
    toggles, (height, width) = mask._toggles, mask._shape
    if not len(toggles):
        return None
    left, top = viewport.area[:2]
    # A pixel of the canvas shows the mask's pixel that lies under its centre.
    across, down = viewport.width / width, viewport.height / height
    first = int(int(toggles[0]) // height * across)
    last = int((int(toggles[-1]) // height + 1) * across) + 1
    last = viewport.width if len(toggles) % 2 else min(last, viewport.width)
    if first >= last:
        return None
    column_starts = (np.arange(first + 0.5, last) / across).astype(np.int32) * height
    spans = toggles.searchsorted(column_starts[:, None] + np.array([0, height], np.int32))
    rows = np.ceil(toggles % height * down + (top - 0.5))
    # A run that reaches the bottom is turned off at the top of the next column.
    y0, y1 = (top, top + viewport.height) if (spans & 1).any() else (rows.min(), rows.max())
    data = np.concatenate([spans.ravel() + spans.size, rows], dtype=np.int32, casting="unsafe")
    return (left + first, int(y0), left + last, int(y1)), data


@inner
def _set(shape: Table, kind: int, start: Pair, end: Pair, paint: int, radius: float) -> None:
    for field, value in enumerate((*start, *end)):
        shape[field] = np.rint(min(max(value, -FAR), FAR) * SUBPIXELS)
    shape[RADIUS], shape[KIND], shape[PAINT], shape[DETAIL] = radius * SUBPIXELS, kind, paint, 0


def _boxes(xyxy: Array, scale: Pair, area: Area) -> tuple[Array, bool]:
    """On the canvas and cut off at its edge, and whether something is left of every one."""
    boxes, all_show = np.empty((len(xyxy), 4)), True
    for row in range(len(xyxy)):
        for field in range(4):
            low, high = area[field % 2], area[2 + field % 2]
            boxes[row, field] = min(max(xyxy[row, field] * scale[field % 2] + low, low), high)
        all_show &= boxes[row, 2] > boxes[row, 0] and boxes[row, 3] > boxes[row, 1]
    return boxes, all_show


def _edges(boxes: Array, paints: Table, radius: float) -> Table:
    """Inside each box and on whole pixels, so that they are sharp and none leaves the picture."""
    table = np.empty((4 * len(boxes), FIELDS), np.int32)
    for row in range(len(boxes)):
        left, top = np.rint(boxes[row, 0]) + radius, np.rint(boxes[row, 1]) + radius
        right = max(np.rint(boxes[row, 2]) - radius, left)
        bottom = max(np.rint(boxes[row, 3]) - radius, top)
        starts = (left, top), (left, bottom), (left, top), (right, top)
        ends = (right, top), (right, bottom), (left, bottom), (right, bottom)
        for edge in range(4):
            _set(table[4 * row + edge], PLATE, starts[edge], ends[edge], paints[row], radius)
    return table


def _trails(
    tracks: Array,
    points: Array,
    times: Array,
    paints: Table,
    now: float,
    seconds: float,
    scale: Pair,
    area: Area,
    line_width: int,
) -> Table:
    """Past points, with `times`, precede the objects', with `paints`."""
    table, count, first = np.empty((len(times), FIELDS), np.int32), 0, 0
    order = np.argsort(tracks, kind="mergesort")
    for last in range(len(order)):
        if last + 1 < len(order) and tracks[order[last + 1]] == tracks[order[last]]:
            continue
        # A track has a trail only if it ends in one of the objects.
        head = order[last] - len(times)
        for place in range(first, last if head >= 0 else first):
            a, b = order[place], order[place + 1]
            if a < len(times) and (points[a, 0] != points[b, 0] or points[a, 1] != points[b, 1]):
                start = points[a, 0] * scale[0] + area[0], points[a, 1] * scale[1] + area[1]
                end = points[b, 0] * scale[0] + area[0], points[b, 1] * scale[1] + area[1]
                # They thin out, since fading would show where the steps overlap.
                youth = max(1 - (now - times[a]) / seconds, 0)
                radius = line_width * (0.15 + 0.55 * youth)
                _set(table[count], STROKE, start, end, paints[head], radius)
                count += 1
        first = last + 1
    return table[:count]


def _labels(
    shapes: Table, anchors: Array, aligns: Array, paints: Table, height: int, area: Area
) -> Table:
    """Moves and paints labels that lie end to end, each a plate and then its glyphs."""
    table, label, x, y = np.empty((len(shapes), FIELDS), np.int32), -1, 0, 0
    for row in range(len(shapes)):
        is_plate = shapes[row, KIND] == PLATE
        if is_plate:
            label += 1
            width = (shapes[row, 2] + shapes[row, RADIUS]) // SUBPIXELS
            across, down = aligns[label % len(aligns), 0], aligns[label % len(aligns), 1]
            x = max(min(np.rint(anchors[label, 0] - width * across), area[2] - width), area[0])
            y = max(min(np.rint(anchors[label, 1] - height * down), area[3] - height), area[1])
        for field in range(FIELDS):
            shift = 0 if field >= 4 else y if field % 2 else x
            table[row, field] = shapes[row, field] + shift * SUBPIXELS
        ink = LIGHT if paints[label] & 0xFF < 128 else DARK
        table[row, PAINT] = paints[label] if is_plate else ink
    return table


class ShapeRoutines(NamedTuple):
    """Compiled routines, which keep the GIL, for the shapes that change on every frame.

    In NumPy they take a hundred calls, dozens of which release the GIL. Beside encoders that fill
    every core, getting it back takes far longer than the work.
    """

    boxes: Callable[..., tuple[Array, bool]]
    edges: Callable[..., Table]
    trails: Callable[..., Table]
    labels: Callable[..., Table]


@functools.cache
def shape_routines() -> ShapeRoutines:
    """Compiled on first use, so that a run without video does not wait for Numba."""
    import numba

    real, whole, pair, area = map(numba.typeof, (0.0, 0, (0.0, 0.0), (0, 0, 0, 0)))
    table, singles, doubles = (read_only(dtype, 2) for dtype in (np.int32, np.float32, np.float64))
    numbers, paints = read_only(np.int64, 1), read_only(np.int32, 1)
    past = numbers, singles, read_only(np.float64, 1)
    return ShapeRoutines(
        entry(_boxes, (singles, pair, area), nogil=False),
        entry(_edges, (doubles, paints, real), nogil=False),
        entry(_trails, (*past, paints, real, real, pair, area, whole), nogil=False),
        entry(_labels, (table, doubles, doubles, paints, whole, area), nogil=False),
    )
