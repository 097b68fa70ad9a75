"""The verb `tiles`, and merging what a detector finds in them into one box for each object.

Two tiles show the same pixels where they overlap, so two boxes are of one object if they agree
there. Boxes are matched best first, and an object takes at most one from each tile. That keeps
neighbours apart, as the detector did within each tile.
"""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ...results import Mask, Objects
from ...util import oriented
from ...util.boxes import BoxIndex, Indices, areas, shared_areas
from .base import Op, Planner, Roi, Target

_Count = Annotated[int, Meta(ge=1, le=16)]

# A box may have been cut if it ends this near a seam: in pixels, or as a share of its tile.
_EDGE_PIXELS, _EDGE_SHARE = 2, 0.015
# Boxes that are cut towards each other are lengthened by this, to meet where tiles only touch.
_REACH_PIXELS = 4
# A box lies within another if this share of it does.
_MIN_COVER = 0.7
# Part of an object is easily taken for another class, so a cut box may match one at this IoU.
_MIN_IOU_ACROSS_CLASSES = 0.7
# Two boxes of one object differ by up to this share of its size.
_BOX_NOISE = 0.1
_OUTWARDS = np.array([-1, -1, 1, 1])


class TilesOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `tiles`."""

    columns: _Count = 2
    rows: _Count = 2
    overlap: Annotated[float, Meta(ge=0, le=0.9)] = 0.2
    whole: bool = False

    def split(self, box: NDArray[Any]) -> NDArray[Any]:
        counts = np.array([self.columns, self.rows])
        size = (box[2:] - box[:2]) / (counts - (counts - 1) * self.overlap)
        cells = np.indices(counts[::-1].tolist()).reshape(2, -1).T[:, ::-1]
        corners = box[:2] + cells * size * (1 - self.overlap)
        tiles = np.hstack([corners, corners + size])
        return np.vstack([tiles, box]) if self.whole else tiles


class Tiles(Op[TilesOptions]):
    """A grid of overlapping parts of the frame, whose objects are merged."""

    verb, schema = "tiles", TilesOptions

    def plan(self, planner: Planner, target: Target) -> Roi:
        planner.distinguish(self.options)
        return replace(self.roi(target), tiles=self.options.split)


def merge_tiles(
    objects: Objects,
    counts: Indices,
    regions: NDArray[Any],
    frames: Indices,
    iou_limit: float,
    *,
    agnostic: bool = False,
) -> tuple[Objects, Indices]:
    """The merged objects, by frame and best first, and the frame of each.

    Args:
        objects: Those of all the tiles, end to end.
        counts: How many each tile has.
        regions: Each tile's corners. Every frame has the same tiles.
        frames: Each tile's frame.
        iou_limit: Boxes of one class that overlap by more than this are one object.
        agnostic: Boxes of any classes are.
    """
    classes = objects.class_id * (not agnostic)
    parts = _Parts(replace(objects, class_id=classes), counts, regions, frames)
    groups = _group(parts.tiles.tolist(), *parts.matches(iou_limit))
    leaders, used = parts.choose(groups)
    merged = objects[leaders]
    np.maximum.at(merged.confidence, groups, objects.confidence)
    np.minimum.at(merged.xyxy[:, :2], groups[used], objects.xyxy[used, :2])
    np.maximum.at(merged.xyxy[:, 2:], groups[used], objects.xyxy[used, 2:])
    if objects.keypoints is not None:
        merged.keypoints = _best_keypoints(objects.keypoints[used], parts.uncut[used], groups[used])
    if objects.masks is not None and merged.masks is not None:
        for row in np.setdiff1d(used, leaders).tolist():
            merged.masks[groups[row]] = _union(merged.masks[groups[row]], objects.masks[row])
    if objects.obb is not None and merged.obb is not None:
        for group in np.flatnonzero(np.bincount(groups[used]) > 1).tolist():
            corners = oriented.corners(objects.obb[used[groups[used] == group]])
            merged.obb[group] = oriented.around(corners, merged.obb[group, 4])
    frames = parts.frames[leaders]
    order = np.lexsort((-merged.confidence, frames))
    order = order[~parts.are_fragments(merged, leaders, groups)[order]]
    if merged.obb is not None:
        near, far = np.tile(regions[:, :2].min(axis=0), 2), np.tile(regions[:, 2:].max(axis=0), 2)
        merged.xyxy = oriented.enclosing(merged.obb).clip(near, far)
    return merged[order], frames[order]


class _Parts:
    """The boxes of all the tiles, with where their tiles have cut them.

    Attributes:
        uncut: For each box, the part of its tile that is clear of the seams.
        cut: For each side of each box, whether it is at a seam.
    """

    def __init__(
        self, objects: Objects, counts: Indices, regions: NDArray[Any], frames: Indices
    ) -> None:
        self._objects, self.tiles = objects, np.arange(len(counts)).repeat(counts)
        self.frames = frames[self.tiles]
        edges = regions * _OUTWARDS
        margins = np.maximum(_EDGE_PIXELS, _EDGE_SHARE * np.tile(edges[:, :2] + edges[:, 2:], 2))
        uncut = np.where(edges < edges.max(axis=0), edges - margins, np.inf)
        self.uncut = (uncut * _OUTWARDS)[self.tiles]
        self.cut = objects.xyxy * _OUTWARDS > uncut[self.tiles]
        self._is_cut = self.cut.any(axis=1)
        self._regions = regions[self.tiles]

    def matches(self, iou_limit: float) -> tuple[Indices, Indices]:
        """The pairs that may be one object, likeliest first."""
        xyxy, classes = self._objects.xyxy, self._objects.class_id
        reach = _REACH_PIXELS * _OUTWARDS
        longer = xyxy + self.cut * reach
        a, b = BoxIndex(longer, self.frames).overlapping(longer, self.frames)
        a, b = (rows[self.tiles[a] < self.tiles[b]] for rows in (a, b))
        facing = (self.cut[a] & np.roll(self.cut[b], 2, axis=1)).any(axis=1)
        box_a, box_b = (np.where(facing[:, None], longer[rows], xyxy[rows]) for rows in (a, b))
        tile_a, tile_b = (self._regions[rows] + facing[:, None] * reach for rows in (a, b))
        if (obb := self._objects.obb) is None:
            shared = shared_areas(box_a, box_b)
            seen_a, seen_b = shared_areas(box_a, tile_b), shared_areas(box_b, tile_a)
        else:
            # Slanted objects side by side have nearly the same box around them.
            box_a, box_b = (_lengthened(obb[rows], self.cut[rows], facing) for rows in (a, b))
            shared = oriented.shared_area(box_a, box_b)
            seen_a = oriented.shared_area(box_a, oriented.from_corners(tile_b))
            seen_b = oriented.shared_area(box_b, oriented.from_corners(tile_a))
        iou = shared / np.maximum(seen_a + seen_b - shared, 1e-9)
        # An object that is no rectangle has boxes of different extents on the two sides of a seam.
        continues = facing & (shared > _MIN_COVER * np.minimum(seen_a, seen_b))
        alike = classes[a] == classes[b]
        accepted = np.where(
            alike,
            (iou > iou_limit) | continues,
            (iou > _MIN_IOU_ACROSS_CLASSES) & (self._is_cut[a] | self._is_cut[b]),
        )
        # Tiles that share only a corner see too little in common to tell two objects apart.
        diagonal = (tile_a != tile_b).all(axis=1)
        order = np.lexsort((-iou, diagonal, ~alike))
        return a[order[accepted[order]]], b[order[accepted[order]]]

    def choose(self, groups: Indices) -> tuple[Indices, Indices]:
        """Each group's leader, which gives its class, and all the rows that make up the groups.

        The best uncut box is the whole object, unless a cut one shows more of it.
        """
        xyxy, is_cut = self._objects.xyxy, self._is_cut
        weights = self._objects.confidence * np.where(is_cut, areas(xyxy), 1)
        order = np.lexsort((-weights, is_cut, groups))
        leaders = order[np.unique(groups[order], return_index=True)[1]]
        leader = leaders[groups]
        slack = _BOX_NOISE * np.tile(xyxy[leader, 2:] - xyxy[leader, :2], 2)
        beyond = (xyxy - xyxy[leader]) * _OUTWARDS > slack
        used = is_cut & (is_cut[leader] | beyond.any(axis=1))
        used[leaders] = True
        return leaders, np.flatnonzero(used)

    def are_fragments(self, merged: Objects, leaders: Indices, groups: Indices) -> Any:
        """Which objects still end at a seam, within a larger one that another tile has shown."""
        xyxy, frames = merged.xyxy, self.frames[leaders]
        ends_cut = self.cut & (self._objects.xyxy == xyxy[groups])
        cut = np.unique(groups[ends_cut.any(axis=1)])
        small, large = BoxIndex(xyxy, frames).overlapping(xyxy[cut], frames[cut])
        small, tiles, sizes = cut[small], self.tiles[leaders], areas(xyxy)
        shared, classes = shared_areas(xyxy[small], xyxy[large]), self._objects.class_id[leaders]
        if (obb := merged.obb) is not None:
            shared, sizes = oriented.shared_area(obb[small], obb[large]), obb[:, 2] * obb[:, 3]
        covered = (
            (shared > _MIN_COVER * sizes[small])
            & (sizes[large] > sizes[small])
            & (classes[large] == classes[small])
            & ((tiles[large] != tiles[small]) | (np.bincount(groups)[large] > 1))
        )
        return np.isin(np.arange(len(xyxy)), small[covered])


def _lengthened(obb: NDArray[Any], cut: NDArray[Any], facing: NDArray[Any]) -> Any:
    """Those that are cut towards another, longer by the reach across their seams."""
    level, longer = oriented.upright(obb), (cut[:, :2] | cut[:, 2:]) & facing[:, None]
    level[:, 2:4] += 2 * _REACH_PIXELS * longer
    return level


def _group(tiles: list[int], firsts: Indices, seconds: Indices) -> Indices:
    """Joins the pairs in turn, unless a group would hold two boxes of one tile. Numbers from 0."""
    group_of = list(range(len(tiles)))
    members = [{tile: row} for row, tile in enumerate(tiles)]
    for first, second in zip(firsts.tolist(), seconds.tolist(), strict=True):
        a, b = group_of[first], group_of[second]
        if len(members[a]) < len(members[b]):
            a, b = b, a
        if a != b and members[a].keys().isdisjoint(members[b]):
            members[a] |= members[b]
            for row in members[b].values():
                group_of[row] = a
    return np.unique(np.array(group_of, np.intp), return_inverse=True)[1]


def _best_keypoints(keypoints: NDArray[Any], uncut: NDArray[Any], groups: Indices) -> Any:
    """Each point from the box that is surest of it. One at or past a seam is only a guess."""
    depths = ((uncut[:, None] - np.tile(keypoints[..., :2], 2)) * _OUTWARDS).min(axis=2)
    by_group = np.broadcast_to(groups[:, None], depths.shape)
    order = np.lexsort((-depths, -keypoints[..., 2], depths < 0, by_group), axis=0)
    firsts = np.unique(np.sort(groups), return_index=True)[1]
    return np.take_along_axis(keypoints, order[firsts, :, None], axis=0)


def _union(a: Mask, b: Mask) -> Mask:
    toggles = np.concatenate([a._toggles, b._toggles])
    order = np.argsort(toggles, kind="stable")
    # A mask's even toggles turn it on, and its odd ones off.
    steps = np.concatenate([np.resize([1, -1], len(mask._toggles)) for mask in (a, b)])
    is_on = np.cumsum(steps[order]) > 0
    return Mask(toggles[order][np.diff(is_on, prepend=False)], a._shape)
