"""What a node works on: parts of the frame, or some of the objects that a model has found."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...frames import PictureFormat
from ...graph.nodes import RegionOptions, TilesOptions, WhereOptions
from ...models.loaded import LoadedModel
from ...models.roi_table import whole_pixels
from ..burst import FrameBatch, Indices, Spans


@dataclass(frozen=True)
class Roi:
    """A box in fractions of the frame, perhaps cut into tiles, or behind a `motion` node."""

    box: tuple[float, ...] = (0, 0, 1, 1)
    tiles: TilesOptions | None = None
    gate: int | None = None

    def within(self, region: RegionOptions) -> Roi:
        corner, extent = np.array(self.box[:2]), np.subtract(self.box[2:], self.box[:2])
        box = np.reshape(region.box, (2, 2)) * extent + corner
        return replace(self, box=tuple(box.ravel().tolist()))

    def regions(self, format: PictureFormat) -> NDArray[Any]:
        boxes = np.array([self.box]) * ([format.width, format.height] * 2)
        if self.tiles:
            counts = np.array([self.tiles.columns, self.tiles.rows])
            size = (boxes[0, 2:] - boxes[0, :2]) / (counts - (counts - 1) * self.tiles.overlap)
            cells = np.indices(counts[::-1].tolist()).reshape(2, -1).T[:, ::-1]
            corners = boxes[0, :2] + cells * size * (1 - self.tiles.overlap)
            tiles = np.hstack([corners, corners + size])
            boxes = np.vstack([tiles, boxes]) if self.tiles.whole else tiles
        return whole_pixels(boxes, format)


@dataclass(frozen=True)
class ObjectFilter:
    """The objects of one node's block that pass some filters.

    Attributes:
        model: The one that finds them.
        depth: How many models have led to them.
        gate: The `motion` node that they are behind.
        tracker: The node that has tracked them.
        predicts: Whether it fills in the frames that the model skips.
        embedding: The attribute that holds their embeddings.
        embedder: The fingerprint of the model that gives those.
    """

    node: int
    model: LoadedModel
    depth: int
    gate: int | None = None
    filters: tuple[tuple[WhereOptions, NDArray[np.bool_] | None], ...] = ()
    tracker: int | None = None
    predicts: bool = False
    embedding: str | None = None
    embedding_length: int = 0
    embedder: str | None = None

    def where(self, options: WhereOptions) -> ObjectFilter:
        wanted = np.isin(self.model.task.names, options.label) if options.label else None
        return replace(self, filters=(*self.filters, (options, wanted)))

    @property
    def classes(self) -> NDArray[np.bool_]:
        """For each of the model's classes, whether it can pass the filters."""
        everything = np.ones(len(self.model.task.names), bool)
        tests = [wanted for _, wanted in self.filters if wanted is not None]
        return functools.reduce(np.logical_and, tests, everything)

    def without_label_filters(self) -> ObjectFilter:
        """For a node that goes by the class of an object's track, and not of its box."""
        rest = [msgspec.structs.replace(options, label=None) for options, _ in self.filters]
        return replace(self, filters=tuple((item, None) for item in rest if item != WhereOptions()))

    def takes_all(self, burst: FrameBatch) -> bool:
        """True if `rows` would plainly give every row, in its place."""
        block = burst.blocks[self.node]
        return not (self.filters or block.parents or burst.failed_frames()) and (
            block.dropped is None and block.objects.predicted is None
        )

    def by_frame(self, burst: FrameBatch) -> tuple[Indices | slice, Spans]:
        block = burst.blocks[self.node]
        if self.takes_all(burst):
            block.spans = block.spans or burst.spans(block.frames, block.ran)
            return slice(None), block.spans
        rows, detected = self.rows(burst), block.ran
        if failed := burst.failed_frames():
            detected = detected.copy()
            detected[failed] = False
        return rows, burst.spans(block.frames[rows], detected)

    def rows(self, burst: FrameBatch) -> Indices:
        """In the order of their frames."""
        block = burst.blocks[self.node]
        objects, present = block.objects, burst.present(self.node)
        tests = [np.ones(len(objects), bool) if present is None else present]
        if objects.predicted is not None and self.tracker is None:
            tests.append(~objects.predicted)
        for options, wanted in self.filters:
            if wanted is not None:
                tests.append(wanted[objects.class_id])
            if options.zone is not None:
                tests.append(objects.dwell_seconds[options.zone] >= 0)
            limits = [
                (options.min_score, options.max_score),
                (options.min_width, options.max_width),
                (options.min_height, options.max_height),
            ]
            for index, (least, most) in enumerate(limits):
                if least is not None or most is not None:
                    xyxy = objects.xyxy
                    values = (
                        xyxy[:, index + 1] - xyxy[:, index - 1] if index else objects.confidence
                    )
                    tests.append(
                        (values >= (least or 0)) & (values <= (np.inf if most is None else most))
                    )
        rows = functools.reduce(np.logical_and, tests).nonzero()[0]
        if objects.predicted is not None:
            rows = rows[np.argsort(block.frames[rows], kind="stable")]
        return rows
