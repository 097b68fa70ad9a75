"""From a scene to shapes, in the order in which they are painted."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..results import Mask, Objects
from .figures import Outline, figure_text, outline_of
from .glyphs import Atlas, current_atlas
from .labels import Lettering
from .placement import Placement
from .regions import Box, is_hidden
from .scene import CAPTION, Scene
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
    shapes,
    tables,
)

Part = TypeVar("Part")

MIN_KEYPOINT_SCORE = 0.5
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


@dataclass(frozen=True, eq=False)
class Drawing:
    """Shapes, with the data that those of the kinds RUNS and GLYPH point into."""

    shapes: Table
    runs: Table
    atlas: Atlas


def drawing_of(scene: Scene, placement: Placement) -> Drawing:
    """Made anew only if something has changed."""
    atlas = current_atlas()
    covered = scene.pixelated.boxes(scene.options.pixelate)
    key = scene.options, placement, atlas, covered
    if scene.drawn is None or scene.drawn[0] != key:
        scene.drawn = key, _Composer(scene, placement, atlas, covered).drawing()
    drawing: Drawing = scene.drawn[1]
    return drawing


class _Composer:
    def __init__(
        self, scene: Scene, placement: Placement, atlas: Atlas, covered: list[Box]
    ) -> None:
        self._scene, self._placement, self._atlas, self._covered = scene, placement, atlas, covered
        self._lettering = Lettering(atlas, scene.options.font, placement)
        self._shapes: list[Any] = []
        self._runs: list[Any] = []
        self._runs_length = 0
        self._old_parts, scene.parts = scene.parts, {}

    def drawing(self) -> Drawing:
        scene, options = self._scene, self._scene.options
        objects, boxes = self._visible(scene.objects)
        numbers = objects.class_id
        if objects.tracker_id is not None:
            numbers = np.where(objects.tracker_id >= 0, objects.tracker_id, numbers)
        paints = PALETTE[numbers % len(PALETTE)]

        if self._covered:
            self._pixelate()
        legend = self._regions() if options.masks else {}
        outlines = self._figures() if options.zones else []
        if options.masks and objects.masks is not None:
            for mask, paint in zip(objects.masks, paints.tolist(), strict=True):
                self._tint(mask, faded(paint, _MASK_OPACITY))
        if options.trail_seconds and objects.tracker_id is not None:
            self._trails(objects, paints)
        if options.boxes:
            edges = tables().edges(boxes, paints, self._placement.line_width / 2)
            self._shapes.append(edges)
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
        return Drawing(table.reshape(-1, FIELDS), runs, self._atlas)

    def _part(self, key: object, make: Callable[[], Part]) -> Part:
        key = key, self._placement
        part: Part = self._old_parts[key] if key in self._old_parts else make()
        self._scene.parts[key] = part
        return part

    def _visible(self, objects: Objects) -> tuple[Objects, NDArray[np.float64]]:
        """Those that are in the picture, and their boxes on the canvas, cut off at its edge."""
        placement, xyxy = self._placement, np.ascontiguousarray(objects.xyxy, np.float32)
        scale = placement.scale(self._scene.size)
        boxes, all_show = tables().boxes(xyxy, scale, placement.area)
        if all_show:
            return objects, boxes
        inside = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        return objects[inside], boxes[inside]

    def _pixelate(self) -> None:
        hidden = self._placement.points(np.reshape(self._covered, (-1, 2)), (1, 1)).reshape(-1, 4)
        # The coarsest last, or a small box would show finer detail inside a large one.
        self._shapes.append(mosaics(hidden[(hidden[:, 2:] - hidden[:, :2]).max(axis=1).argsort()]))

    def _tint(self, mask: Mask | None, paint: int) -> None:
        if mask and (runs := self._part(mask, lambda: mask_runs(mask, self._placement))):
            shape = *(edge * SUBPIXELS for edge in runs[0]), 0, RUNS, paint, self._runs_length
            self._shapes.append(np.array([shape], np.int32))
            self._runs.append(runs[1])
            self._runs_length += len(runs[1])

    def _regions(self) -> dict[str, int]:
        """Gives the paint of each label."""
        legend = {}
        for _, masks in sorted(self._scene.regions.items()):
            for label, mask in masks.items():
                if label not in _BACKGROUND:
                    legend[label] = int(PALETTE[self._scene.region_colours[label] % len(PALETTE)])
                    self._tint(mask, faded(legend[label], _MASK_OPACITY))
        return legend

    def _figures(self) -> list[Outline]:
        outlines = []
        for number, figure in enumerate(self._scene.figures):
            key = figure.kind, figure.points, number
            outline = self._part(
                key, functools.partial(outline_of, figure, number, self._placement)
            )
            self._tint(outline.inside, faded(outline.paint, _ZONE_OPACITY))
            outlines.append(outline)
        self._shapes += [outline.strokes for outline in outlines]
        return outlines

    def _trails(self, objects: Objects, paints: Table) -> None:
        scene, placement = self._scene, self._placement
        tracks, points, rows = scene.trails.leading_to(objects)
        past = tracks, points, scene.trails.times
        timing = scene.time, scene.options.trail_seconds
        sizes = placement.scale(scene.size), placement.area, placement.line_width
        self._shapes.append(tables().trails(*past, paints[rows], *timing, *sizes))

    def _skeletons(self, keypoints: NDArray[np.float32], paints: Table) -> None:
        width = self._placement.line_width
        points = self._placement.points(keypoints[..., :2], self._scene.size)
        seen = (keypoints[..., 2] >= MIN_KEYPOINT_SCORE) & np.isfinite(points).all(axis=2)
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
        def listed(column: NDArray[Any] | None, missing: object) -> list[Any]:
            return [missing] * len(objects) if column is None else list(column.tolist())

        def text(label: str, track: int, score: float, caption: str | None) -> str:
            plain = f"{label}{f' #{track}' if track >= 0 else ''} {score:.2f}"
            return f"{plain} {caption}" if caption else plain

        scene, captions = self._scene, objects.attributes.get(CAPTION)
        if captions is not None and scene.options.pixelate:
            hidden = is_hidden(objects, scene.size, scene.options.pixelate, self._covered)
            captions = np.where(hidden, "", captions)
        texts = [
            text(*parts)
            for parts in zip(
                objects.labels.tolist(),
                listed(objects.tracker_id, -1),
                objects.confidence.tolist(),
                listed(captions, None),
                strict=True,
            )
        ]
        # It sits on the top edge and covers it, which hides the plate's round corners there.
        anchors = np.rint(boxes[:, :2]) + np.array([0, self._placement.line_width])
        self._shapes.append(self._lettering.labels(texts, anchors, paints, (0, 1)))

    def _counts(self, outlines: list[Outline]) -> None:
        def labels() -> Table:
            texts = [figure_text(figure) for figure in self._scene.figures]
            anchors, aligns = [item.anchor for item in outlines], [item.align for item in outlines]
            return self._lettering.labels(texts, anchors, [item.paint for item in outlines], aligns)

        key = self._scene.figures, self._scene.options.font, self._atlas
        self._shapes.append(self._part(key, labels))

    def _corner(self, legend: dict[str, int]) -> None:
        notes = sorted(self._scene.notes.items())
        lines = [(f"{name}: {text}", faded(DARK, 0.8)) for name, text in notes] + [*legend.items()]
        left, top, _, bottom = self._placement.area
        gap = self._placement.line_width
        step = self._lettering.height + gap
        if lines := lines[: max((bottom - top - 2 * gap) // step, 1)]:
            texts, paints = zip(*lines, strict=True)
            anchors = [(left + 2 * gap, top + 2 * gap + step * row) for row in range(len(lines))]
            self._shapes.append(self._lettering.labels(texts, anchors, paints))
