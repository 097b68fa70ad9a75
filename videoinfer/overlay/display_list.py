"""From a scene to shapes, in the order in which they are painted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from ..results import Mask, Objects, mask_from_window
from ..util.oriented import corners, upright
from .canvas import Viewport
from .depth import shading_shape
from .regions import Box, is_hidden
from .scene import CAPTION, HAS_TEXT, LineOrZone, Scene, track_ids
from .shapes import (
    DARK,
    FIELDS,
    LIGHT,
    PALETTE,
    RUNS,
    STROKE,
    SUBPIXELS,
    Table,
    faded,
    mask_runs,
    mosaics,
    paint_of,
    shape_routines,
    shapes,
)
from .text import Atlas, TextLayout, current_atlas

T = TypeVar("T")

_MIN_KEYPOINT_SCORE = 0.5
_COCO_KEYPOINTS = 17
_BONES = np.array(
    [
        *[(3, 1), (1, 0), (0, 2), (2, 4)],
        *[(9, 7), (7, 5), (5, 6), (6, 8), (8, 10)],
        *[(5, 11), (6, 12), (15, 13), (13, 11), (11, 12), (12, 14), (14, 16)],
    ]
)
_BACKGROUND = frozenset({"background", "__background__"})
_MASK_OPACITY, _ZONE_OPACITY = 0.42, 0.16
_ZONE_PAINTS = [paint_of(colour) for colour in ("ffe45e", "7fe7ff", "ffa8d8", "b6f58c")]


@dataclass(frozen=True, eq=False)
class DisplayList:
    """The shapes to paint, in order, with the data that the kinds RUNS and GLYPH point into."""

    shapes: Table
    runs: Table
    atlas: Atlas


@dataclass(frozen=True)
class _Outline:
    """A line or a zone without its counts. `anchor` and `align` place its label."""

    strokes: Table
    paint: int
    inside: Mask | None
    anchor: NDArray[np.float64]
    align: NDArray[np.float64]


def display_list_of(scene: Scene, viewport: Viewport) -> DisplayList:
    """Built anew only if something has changed."""
    atlas = current_atlas()
    covered = scene.pixelated.boxes(scene.options.pixelate)
    key = scene.options, viewport, atlas, covered
    if scene.display_list is None or scene.display_list[0] != key:
        scene.display_list = key, _Builder(scene, viewport, atlas, covered).build()
    built: DisplayList = scene.display_list[1]
    return built


class _Builder:
    """Builds one frame's display list, and reuses the parts of the last that are unchanged."""

    def __init__(self, scene: Scene, viewport: Viewport, atlas: Atlas, covered: list[Box]) -> None:
        self._scene, self._viewport, self._atlas, self._covered = scene, viewport, atlas, covered
        self._text = TextLayout(atlas, scene.options.font, viewport)
        self._shapes: list[Any] = []
        self._runs: list[Any] = []
        self._runs_length = 0
        self._old_cache, scene.cache = scene.cache, {}

    def build(self) -> DisplayList:
        scene, options = self._scene, self._scene.options
        objects, boxes = self._visible(scene.objects)
        numbers = objects.class_id
        if objects.tracker_id is not None:
            numbers = np.where(objects.tracker_id >= 0, objects.tracker_id, numbers)
        paints = PALETTE[numbers % len(PALETTE)]

        if options.masks:
            # Under the mosaics, since a face shows in its depths.
            self._depths()
        if self._covered:
            self._pixelate()
        legend = self._segmentation() if options.masks else {}
        outlines = self._outlines() if options.zones else []
        if options.masks and objects.masks is not None:
            for mask, paint in zip(objects.masks, paints.tolist(), strict=True):
                self._tint(mask, faded(paint, _MASK_OPACITY))
        if options.trail_seconds and objects.tracker_id is not None:
            self._trails(objects, paints)
        if options.boxes:
            self._boxes(objects, boxes, paints)
        if options.skeletons and objects.keypoints is not None:
            self._skeletons(objects.keypoints, paints)
        if options.labels and len(objects):
            self._labels(objects, boxes, paints)
        if outlines:
            self._counts(outlines)
        if options.labels:
            self._corner(legend)
        # Joining bytes keeps the GIL, which NumPy's own concatenation gives up.
        table, runs = (np.frombuffer(b"".join(x), np.int32) for x in (self._shapes, self._runs))
        return DisplayList(table.reshape(-1, FIELDS), runs, self._atlas)

    def _cached(self, key: object, make: Callable[[], T]) -> T:
        key = key, self._viewport
        value: T = self._old_cache[key] if key in self._old_cache else make()
        self._scene.cache[key] = value
        return value

    def _visible(self, objects: Objects) -> tuple[Objects, NDArray[np.float64]]:
        """Those that are in the picture, and their boxes on the canvas, cut off at its edge."""
        viewport, xyxy = self._viewport, np.ascontiguousarray(objects.xyxy, np.float32)
        scale = viewport.scale(self._scene.size)
        boxes, all_show = shape_routines().boxes(xyxy, scale, viewport.area)
        if all_show:
            return objects, boxes
        inside = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        return objects[inside], boxes[inside]

    def _depths(self) -> None:
        for _, shading in sorted(self._scene.depths.items()):
            shape, data = shading_shape(shading, self._viewport, self._runs_length)
            self._shapes.append(shape)
            self._runs.append(data)
            self._runs_length += len(data)

    def _pixelate(self) -> None:
        hidden = self._viewport.points(np.reshape(self._covered, (-1, 2)), (1, 1)).reshape(-1, 4)
        # The coarsest last, or a small box would show finer detail inside a large one.
        self._shapes.append(mosaics(hidden[(hidden[:, 2:] - hidden[:, :2]).max(axis=1).argsort()]))

    def _tint(self, mask: Mask | None, paint: int) -> None:
        if mask and (runs := self._cached(mask, lambda: mask_runs(mask, self._viewport))):
            shape = *(edge * SUBPIXELS for edge in runs[0]), 0, RUNS, paint, self._runs_length
            self._shapes.append(np.array([shape], np.int32))
            self._runs.append(runs[1])
            self._runs_length += len(runs[1])

    def _segmentation(self) -> dict[str, int]:
        """Tint the semantic masks, and give the paint of each label."""
        legend = {}
        for _, masks in sorted(self._scene.segmentation.items()):
            for label, mask in masks.items():
                if label not in _BACKGROUND:
                    legend[label] = int(PALETTE[self._scene.label_colours[label] % len(PALETTE)])
                    self._tint(mask, faded(legend[label], _MASK_OPACITY))
        return legend

    def _outlines(self) -> list[_Outline]:
        outlines = []
        for number, item in enumerate(self._scene.lines_and_zones):
            key = item.kind, item.points, number
            outline = self._cached(key, partial(_outline_of, item, number, self._viewport))
            self._tint(outline.inside, faded(outline.paint, _ZONE_OPACITY))
            outlines.append(outline)
        self._shapes += [outline.strokes for outline in outlines]
        return outlines

    def _trails(self, objects: Objects, paints: Table) -> None:
        scene, viewport = self._scene, self._viewport
        tracks, points, rows = scene.trails.leading_to(objects)
        past = tracks, points, scene.trails.times
        timing = scene.time, scene.options.trail_seconds
        sizes = viewport.scale(scene.size), viewport.area, viewport.line_width
        self._shapes.append(shape_routines().trails(*past, paints[rows], *timing, *sizes))

    def _boxes(self, objects: Objects, boxes: NDArray[np.float64], paints: Table) -> None:
        """An object that has an oriented box shows that in place of the one around it."""
        radius = self._viewport.line_width / 2
        if objects.obb is not None:
            rows, points = self._corners(objects.obb)
            ends = np.dstack([points, np.roll(points, -1, axis=1)])
            self._shapes.append(shapes(STROKE, ends, paints[rows].repeat(4), radius))
            boxes, paints = boxes[~rows], paints[~rows]
        self._shapes.append(shape_routines().edges(boxes, paints, radius))

    def _corners(self, obb: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Which objects have an oriented box, and its corners on the canvas."""
        rows = np.isfinite(obb.sum(axis=1))
        return rows, self._viewport.points(corners(obb[rows]), self._scene.size)

    def _skeletons(self, keypoints: NDArray[np.float32], paints: Table) -> None:
        width = self._viewport.line_width
        points = self._viewport.points(keypoints[..., :2], self._scene.size)
        seen = (keypoints[..., 2] >= _MIN_KEYPOINT_SCORE) & np.isfinite(points).all(axis=2)
        if keypoints.shape[1] >= _COCO_KEYPOINTS:
            # Objects with fewer keypoints than others are padded with NaN.
            present = np.isfinite(keypoints[:, _COCO_KEYPOINTS - 1 :]).sum(axis=2) > 0
            is_body = present[:, :1] & ~present[:, 1:].any(axis=1, keepdims=True)
            rows, bones = np.nonzero(seen[:, _BONES].all(axis=2) & is_body)
            ends = points[rows[:, None], _BONES[bones]]
            self._shapes.append(shapes(STROKE, ends, paints[rows], width * 0.45))
        dots = np.tile(points[seen], 2)
        self._shapes.append(shapes(STROKE, dots, paints[np.nonzero(seen)[0]], width * 1.1))
        self._shapes.append(shapes(STROKE, dots, LIGHT, width * 0.6))

    def _labels(self, objects: Objects, boxes: NDArray[np.float64], paints: Table) -> None:
        scene, captions = self._scene, objects.attributes.get(CAPTION)
        if captions is not None and scene.options.pixelate:
            with_text = objects.attributes[HAS_TEXT]
            hidden = is_hidden(
                objects, with_text, scene.size, scene.options.pixelate, self._covered
            )
            captions = np.where(hidden, "", captions)
        columns = objects.labels.tolist(), track_ids(objects), objects.confidence.tolist()
        texts = [
            f"{label} #{track} {score:.2f}" if track >= 0 else f"{label} {score:.2f}"
            for label, track, score in zip(*columns, strict=True)
        ]
        speeds = [] if objects.speed_kmh is None else objects.speed_kmh.tolist()
        for row, speed in enumerate(speeds):
            if speed >= 0:
                texts[row] += f" {speed:.0f} km/h"
        for row, caption in enumerate([] if captions is None else captions.tolist()):
            if caption:
                texts[row] += f" {caption}"
        # It sits on the top edge and covers it, which hides the plate's round corners there.
        anchors = np.rint(boxes[:, :2]) + np.array([0, self._viewport.line_width])
        if objects.obb is not None:
            # A slanted box may be far from the corner of the one around it.
            rows, points = self._corners(upright(objects.obb))
            is_steep = points[:, 0, 1] - points[:, 1, 1] > 2 * self._text.height
            anchors[rows, 0] = np.rint(np.where(is_steep, points[:, 1, 0], points[:, 0, 0]))
        self._shapes.append(self._text.labels(texts, anchors, paints, (0, 1)))

    def _counts(self, outlines: list[_Outline]) -> None:
        def labels() -> Table:
            texts = [_count_text(item) for item in self._scene.lines_and_zones]
            anchors, aligns = [item.anchor for item in outlines], [item.align for item in outlines]
            return self._text.labels(texts, anchors, [item.paint for item in outlines], aligns)

        key = self._scene.lines_and_zones, self._scene.options.font, self._atlas
        self._shapes.append(self._cached(key, labels))

    def _corner(self, legend: dict[str, int]) -> None:
        # A frame's text may have been read under a mosaic.
        hidden = self._scene.text_notes if self._covered else ()
        notes = sorted(note for note in self._scene.notes.items() if note[0] not in hidden)
        lines = [(f"{name}: {text}", faded(DARK, 0.8)) for name, text in notes] + [*legend.items()]
        left, top, _, bottom = self._viewport.area
        gap = self._viewport.line_width
        step = self._text.height + gap
        if lines := lines[: max((bottom - top - 2 * gap) // step, 1)]:
            texts, paints = zip(*lines, strict=True)
            anchors = [(left + 2 * gap, top + 2 * gap + step * row) for row in range(len(lines))]
            self._shapes.append(self._text.labels(texts, anchors, paints))


def _count_text(item: LineOrZone) -> str:
    # The counts must not be what a long name pushes out.
    name = item.name if len(item.name) <= 30 else item.name[:29] + "…"
    if item.kind == "zone":
        return f"{name}: {item.counts[0]}"
    return f"{name}: {item.counts[0]} in, {item.counts[1]} out"


def _outline_of(item: LineOrZone, number: int, viewport: Viewport) -> _Outline:
    points = viewport.points(np.array(item.points, float), (1, 1))
    if item.kind == "line":
        return _line(points, viewport)
    paint = _ZONE_PAINTS[number % len(_ZONE_PAINTS)]
    strokes = _edged(np.hstack([points, np.roll(points, -1, axis=0)]), paint, viewport)
    inside = np.zeros((viewport.height, viewport.width), np.uint8)
    cv2.fillPoly(
        inside, [np.rint((points - viewport.area[:2] - 0.5) * 16).astype("i4")], 1, shift=4
    )
    mask = mask_from_window(inside.view(bool), 0, 0, (viewport.height, viewport.width))
    # On its lowest edge, since the labels of the objects in it are above them.
    middles = (points + np.roll(points, -1, axis=0)) / 2
    return _Outline(strokes, paint, mask, middles[middles[:, 1].argmax()], np.array([0.5, 0.5]))


def _line(points: NDArray[np.float64], viewport: Viewport) -> _Outline:
    start, end = points[len(points) // 2 - 1 :][:2]
    along = (end - start) / max(float(np.hypot(*(end - start))), 1e-6)
    inwards, middle, size = along[::-1] * (-1, 1), (start + end) / 2, viewport.text_size
    tip = middle + inwards * size * 1.4
    barbs = [[*(tip + (side * along - inwards) * size * 0.45), *tip] for side in (-1, 1)]
    ends = np.vstack([np.hstack([points[:-1], points[1:]]), [*middle, *tip], *barbs])
    # On the other side from the arrow, touching the line's middle with its edge or corner.
    align = 0.5 + 0.5 * np.sign(inwards) * (np.abs(inwards) > 0.05)
    return _Outline(_edged(ends, LIGHT, viewport), LIGHT, None, middle - inwards * size / 3, align)


def _edged(ends: NDArray[np.float64], paint: int, viewport: Viewport) -> Table:
    """With a dark edge, so as to show on a picture of its own colour."""
    radius = viewport.line_width / 2
    edge = shapes(STROKE, ends, faded(DARK, 0.55), radius * 1.7)
    return np.concatenate([edge, shapes(STROKE, ends, paint, radius)])
