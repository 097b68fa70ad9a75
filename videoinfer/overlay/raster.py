"""Paints shapes on a canvas in host memory: the CPU reference of kernels/overlay.cu.

The kernel takes each pixel through the shapes, and this takes each shape through its rows.
OpenCV's own lines and text would differ from the kernel's, and cost a Python call for each shape.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ..util.compiling import array_type, entry, inner, read_only
from .canvas import Area
from .display_list import DisplayList
from .shapes import (
    DETAIL,
    GLYPH,
    KIND,
    MOSAIC,
    PAINT,
    PLATE,
    RADIUS,
    RUNS,
    SHADING,
    STROKE,
    SUBPIXELS,
)

Ints = NDArray[np.int32]
Bytes = NDArray[np.uint8]
Alphas = NDArray[np.uint16]
# For a mask, each column waits in a linked list for the row at which it next changes, so rows cost
# no search. The first array has each column's next toggle, and the column after it in its list.
# The second has each row's first column.
ColumnLists = tuple[Ints, Ints]
# Of a mosaic: the samples along a cell's side that make its colour.
CELL_SAMPLES = 4


def paint_shapes(display_list: DisplayList, canvas: Bytes) -> None:
    if len(display_list.shapes):
        # Mosaics are made from the bare picture, even where they overlap.
        bare = canvas.copy() if MOSAIC in display_list.shapes[:, KIND].tolist() else canvas
        paint_routine()(
            display_list.shapes, display_list.runs, display_list.atlas.coverage, bare, canvas
        )


@functools.cache
def paint_routine() -> Callable[[Ints, Ints, Bytes, Bytes, Bytes], None]:
    """Compiled on first use."""
    tables = read_only(np.int32, 2), read_only(np.int32, 1), read_only(np.uint8, 1)
    canvas = array_type(np.uint8, 2)
    return entry(_paint, (*tables, canvas, canvas), nogil=True)


def _paint(shapes: Ints, runs: Ints, glyphs: Bytes, bare: Bytes, canvas: Bytes) -> None:
    height, width = len(canvas) * 2 // 3, canvas.shape[1]
    alphas = np.empty((2, width), np.uint16)
    lists = np.empty((2, width), np.int32), np.empty(height, np.int32)
    for shape in shapes:
        kind, reach = shape[KIND], shape[RADIUS] + SUBPIXELS // 2 * (shape[KIND] <= PLATE)
        block = 2 * SUBPIXELS
        left = max((min(shape[0], shape[2]) - reach) // block * 2, 0)
        top = max((min(shape[1], shape[3]) - reach) // block * 2, 0)
        right = min((max(shape[0], shape[2]) + reach + block - 1) // block * 2, width)
        bottom = min((max(shape[1], shape[3]) + reach + block - 1) // block * 2, height)
        if left >= right or top >= bottom:
            continue
        box = left, top, right, bottom
        if kind == MOSAIC:
            _pixelate(shape[DETAIL], box, bare, canvas)
            continue
        if kind == SHADING:
            _shade(runs[shape[DETAIL] :], box, canvas)
            continue
        if kind == RUNS:
            _begin_runs(shape, runs, box, alphas, lists)
        for y in range(top, bottom, 2):
            start, end = _span(shape, y, left, right) if kind == STROKE else (left, right)
            for row in range(2):
                if kind == RUNS:
                    _advance_runs(shape, runs, y + row, start, end, alphas, lists)
                elif kind == GLYPH:
                    _cover_glyph(shape, glyphs, y + row, start, end, alphas)
                else:
                    _cover_round(shape, y + row, start, end, alphas)
            _blend(shape[PAINT], alphas, y, start, end, canvas)


@inner
def _span(shape: Ints, y: int, left: int, right: int) -> tuple[int, int]:
    """The columns in which a slanting stroke can touch two rows."""
    x0, y0 = shape[0] / SUBPIXELS, shape[1] / SUBPIXELS
    across, down = shape[2] / SUBPIXELS - x0, shape[3] / SUBPIXELS - y0
    if abs(down) < 1:
        return left, right
    reach = shape[RADIUS] / SUBPIXELS + 2
    middle, half = x0 + across * (y + 1 - y0) / down, reach * (1 + abs(across / down))
    start = min(max(int(middle - half) // 2 * 2, left), right)
    return start, max(min(int(middle + half) // 2 * 2 + 2, right), start)


@inner
def _cover_round(shape: Ints, y: int, start: int, end: int, alphas: Alphas) -> None:
    x0, y0 = shape[0] / SUBPIXELS, shape[1] / SUBPIXELS
    across, down = shape[2] / SUBPIXELS - x0, shape[3] / SUBPIXELS - y0
    inverse = 1 / max(across * across + down * down, 1e-6)
    reach, opacity = shape[RADIUS] / SUBPIXELS + 0.5, 4 * (shape[PAINT] >> 24)
    is_stroke, v = shape[KIND] == STROKE, y + 0.5 - y0
    for x in range(start, end):
        u = x + 0.5 - x0
        if is_stroke:
            share = min(max((u * across + v * down) * inverse, 0.0), 1.0)
            dx, dy = u - share * across, v - share * down
        else:
            dx, dy = u - min(max(u, 0.0), across), v - min(max(v, 0.0), down)
        covered = min(max(reach - math.sqrt(dx * dx + dy * dy), 0.0), 1.0)
        alphas[y & 1, np.uintp(x)] = np.int32(covered * opacity + 0.5)


@inner
def _cover_glyph(shape: Ints, glyphs: Bytes, y: int, start: int, end: int, alphas: Alphas) -> None:
    x0, y0 = shape[0] // SUBPIXELS, shape[1] // SUBPIXELS
    x1, y1 = shape[2] // SUBPIXELS, shape[3] // SUBPIXELS
    first = shape[DETAIL] + (y - y0) * (x1 - x0) - x0
    for x in range(start, end):
        level = np.int32(glyphs[first + x] if x0 <= x < x1 and y0 <= y < y1 else 0)
        alphas[y & 1, x] = (level + (level >> 7)) * (shape[PAINT] >> 24) >> 6


@inner
def _begin_runs(shape: Ints, runs: Ints, box: Area, alphas: Alphas, lists: ColumnLists) -> None:
    left, top, right, bottom = box
    cursors, waiting = lists
    for y in range(top, bottom):
        waiting[y] = -1
    for x in range(left, right):
        alphas[1, x] = 0
    x0 = shape[0] // SUBPIXELS
    for x in range(max(x0, left), min(shape[2] // SUBPIXELS, right)):
        cursors[0, x], cursors[1, x] = runs[shape[DETAIL] + 2 * (x - x0)], waiting[top]
        waiting[top] = x


@inner
def _advance_runs(
    shape: Ints, runs: Ints, y: int, start: int, end: int, alphas: Alphas, lists: ColumnLists
) -> None:
    cursors, waiting = lists
    row, above = alphas[y & 1, start:end], alphas[1 - (y & 1), start:end]
    for index in range(len(row)):
        row[index] = above[index]
    data, x = runs[shape[DETAIL] :], waiting[y]
    while x >= 0:
        toggle, following = cursors[0, x], cursors[1, x]
        last = data[2 * (x - shape[0] // SUBPIXELS) + 1]
        while toggle < last and data[toggle] <= y:
            toggle += 1
        row[x - start] = (toggle & 1) * 4 * (shape[PAINT] >> 24)
        due = data[toggle] if toggle < last else shape[3] // SUBPIXELS
        if y >= shape[3] // SUBPIXELS:
            row[x - start] = 0
        elif due < len(waiting):
            cursors[0, x], cursors[1, x] = toggle, waiting[due]
            waiting[due] = x
        x = following


@inner
def _blend(paint: int, alphas: Alphas, y: int, start: int, end: int, canvas: Bytes) -> None:
    # Unsigned positions spare Numba the check for negative ones, which rules out vector code.
    chroma_row, first = len(canvas) * 2 // 3 + y // 2, np.uintp(start)
    for row in range(2):
        for index in range(end - start):
            x = first + np.uintp(index)
            canvas[y + row, x] = _mixed(canvas[y + row, x], paint & 255, alphas[row, x])
    for index in range((end - start) // 2):
        x, odd = first + np.uintp(2 * index), first + np.uintp(2 * index + 1)
        alpha = np.uint16(alphas[0, x] + alphas[0, odd] + alphas[1, x] + alphas[1, odd]) >> 2
        canvas[chroma_row, x] = _mixed(canvas[chroma_row, x], paint >> 8 & 255, alpha)
        canvas[chroma_row, odd] = _mixed(canvas[chroma_row, odd], paint >> 16 & 255, alpha)


@inner
def _mixed(under: int, over: int, alpha: int | np.uint16) -> np.uint16:
    weight = np.int32(alpha)
    return np.uint16(np.int32(under) * (256 - weight) + np.int32(over) * weight + 128) >> 8


@inner
def _shade(grid: Ints, box: Area, canvas: Bytes) -> None:
    left, top, right, bottom = box
    columns, paints, levels, chroma_top = grid[0], grid[6:262], grid[262:], len(canvas) * 2 // 3
    for y in range(top, bottom, 2):
        v = max(min(grid[3] + (y - top) // 2 * grid[5], (grid[1] - 1) << 16), 0) >> 8
        below, chroma_row = v & 255, chroma_top + y // 2
        upper, lower = levels[(v >> 8) * columns :], levels[((v + 255) >> 8) * columns :]
        for x in range(left, right, 2):
            u = max(min(grid[2] + (x - left) // 2 * grid[4], (columns - 1) << 16), 0) >> 8
            first, second, share = u >> 8, (u + 255) >> 8, u & 255
            above = upper[first] * (256 - share) + upper[second] * share
            under = lower[first] * (256 - share) + lower[second] * share
            paint = paints[(above * (256 - below) + under * below) >> 16]
            alpha = 4 * (paint >> 24)
            for pixel in range(4):
                row, column = y + pixel // 2, x + pixel % 2
                canvas[row, column] = _mixed(canvas[row, column], paint & 255, alpha)
            canvas[chroma_row, x] = _mixed(canvas[chroma_row, x], paint >> 8 & 255, alpha)
            canvas[chroma_row, x + 1] = _mixed(canvas[chroma_row, x + 1], paint >> 16 & 255, alpha)


@inner
def _pixelate(cells: int, box: Area, bare: Bytes, canvas: Bytes) -> None:
    left, top, right, bottom = box
    across, down, chroma_top = cells & 255, cells >> 8, len(canvas) * 2 // 3
    width, height, count = right - left, bottom - top, CELL_SAMPLES * CELL_SAMPLES
    for cell in range(across * down):
        column, row = cell % across, cell // across
        luma = cb = cr = count // 2
        for sample in range(count):
            i, j = sample % CELL_SAMPLES, sample // CELL_SAMPLES
            x = left + (2 * (column * CELL_SAMPLES + i) + 1) * width // (2 * CELL_SAMPLES * across)
            y = top + (2 * (row * CELL_SAMPLES + j) + 1) * height // (2 * CELL_SAMPLES * down)
            luma += bare[y, x]
            cb += bare[chroma_top + y // 2, x & ~1]
            cr += bare[chroma_top + y // 2, x | 1]
        x0, x1 = _cell_start(column, across, width), _cell_start(column + 1, across, width)
        y0, y1 = _cell_start(row, down, height), _cell_start(row + 1, down, height)
        for y in range(top + y0, top + y1, 2):
            for x in range(left + x0, left + x1):
                canvas[y, x] = canvas[y + 1, x] = luma // count
                canvas[chroma_top + y // 2, x] = (cr if x & 1 else cb) // count


@inner
def _cell_start(cell: int, cells: int, length: int) -> int:
    return (cell * (length // 2) + cells - 1) // cells * 2
