"""How zones and lines look."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ..results import Mask, mask_from_window
from .placement import Placement
from .scene import Figure
from .shapes import DARK, LIGHT, STROKE, Table, faded, paint_of, shapes

_ZONE_PAINTS = [paint_of(colour) for colour in ("ffe45e", "7fe7ff", "ffa8d8", "b6f58c")]


@dataclass(frozen=True)
class Outline:
    """All of a figure that its counts do not change. `anchor` and `align` place its label."""

    strokes: Table
    paint: int
    inside: Mask | None
    anchor: NDArray[np.float64]
    align: NDArray[np.float64]


def figure_text(figure: Figure) -> str:
    # The counts must not be what a long name pushes out.
    name = figure.name if len(figure.name) <= 30 else figure.name[:29] + "…"
    if figure.kind == "zone":
        return f"{name}: {figure.counts[0]}"
    return f"{name}: {figure.counts[0]} in, {figure.counts[1]} out"


def outline_of(figure: Figure, number: int, placement: Placement) -> Outline:
    points = placement.points(np.array(figure.points, float), (1, 1))
    if figure.kind == "line":
        return _line(points, placement)
    paint = _ZONE_PAINTS[number % len(_ZONE_PAINTS)]
    strokes = _edged(np.hstack([points, np.roll(points, -1, axis=0)]), paint, placement)
    inside = np.zeros((placement.height, placement.width), np.uint8)
    cv2.fillPoly(
        inside, [np.rint((points - placement.area[:2] - 0.5) * 16).astype("i4")], 1, shift=4
    )
    mask = mask_from_window(inside.view(bool), 0, 0, (placement.height, placement.width))
    # On its lowest edge, since the labels of the objects in it are above them.
    middles = (points + np.roll(points, -1, axis=0)) / 2
    return Outline(strokes, paint, mask, middles[middles[:, 1].argmax()], np.array([0.5, 0.5]))


def _line(points: NDArray[np.float64], placement: Placement) -> Outline:
    start, end = points[len(points) // 2 - 1 :][:2]
    along = (end - start) / max(float(np.hypot(*(end - start))), 1e-6)
    inwards, middle, size = along[::-1] * (-1, 1), (start + end) / 2, placement.text_size
    tip = middle + inwards * size * 1.4
    barbs = [[*(tip + (side * along - inwards) * size * 0.45), *tip] for side in (-1, 1)]
    ends = np.vstack([np.hstack([points[:-1], points[1:]]), [*middle, *tip], *barbs])
    # On the other side from the arrow, touching the line's middle with its edge or corner.
    align = 0.5 + 0.5 * np.sign(inwards) * (np.abs(inwards) > 0.05)
    return Outline(_edged(ends, LIGHT, placement), LIGHT, None, middle - inwards * size / 3, align)


def _edged(ends: NDArray[np.float64], paint: int, placement: Placement) -> Table:
    """With a dark edge, so as to show on a picture of its own colour."""
    radius = placement.line_width / 2
    edge = shapes(STROKE, ends, faded(DARK, 0.55), radius * 1.7)
    return np.concatenate([edge, shapes(STROKE, ends, paint, radius)])
