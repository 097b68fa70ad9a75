"""The first half of `infer`: choose the frames or crops that are due, and ask the model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ...frames import PictureFormat
from ...graph.nodes import InferOptions
from ...models.loaded import LoadedModel
from ...models.roi_table import RoiTable, letterbox, whole_pixels
from ..batching import Batcher, Receiver, Request
from ..burst import Detections, Flags, FrameBatch, Indices
from .carrying import forget_dead_tracks
from .targets import ObjectFilter, Roi


@dataclass(slots=True, eq=False)
class Asked:
    """
    Attributes:
        request: None if nothing was due.
        frames: For each row of the request, its frame.
        ran: For each frame, whether the model was due.
        objects: For crops, each row's object.
        seen: For crops, all the objects that the node was given, due or not.
    """

    request: Request | None
    frames: Indices
    ran: Flags
    objects: Indices | None = None
    seen: Indices | None = None


@dataclass(eq=False)
class _Ask:
    node: int
    model: LoadedModel
    options: InferOptions
    batcher: Batcher

    def _submit(
        self,
        burst: FrameBatch,
        receiver: Receiver,
        frames: Indices,
        rows: RoiTable,
        size: tuple[int, int],
        depth: int,
    ) -> Request:
        pictures = burst.pictures(frames.tolist(), self.model.device)
        request = Request(self.model, size, rows, pictures, depth, receiver)
        self.batcher.add(request)
        return request


@dataclass(eq=False)
class SubmitFrames(_Ask):
    area: Roi
    usual_size: bool
    _placed: tuple[PictureFormat, tuple[int, int], RoiTable] | None = None
    # A camera's bursts are nearly all alike, so the last one's arrays serve again.
    _last: tuple[list[bool], Indices, Flags, RoiTable] | None = None

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        """It follows the source, never its batch-mates."""
        sizes, [region, *_] = self.model.description.sizes, self.area.regions(format)
        return sizes.usual if self.usual_size else sizes.fitting(*(region[2:] - region[:2]))

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        if self._placed is None or self._placed[0] is not burst.format:
            regions, size = self.area.regions(burst.format), self.input_size(burst.format)
            self._last = None
            self._placed = (
                burst.format,
                size,
                letterbox(burst.format, regions, size, self.model.settings),
            )
        _, size, template = self._placed
        due = [number % self.options.every == 0 for number in burst.numbers]
        if self.area.gate is not None:
            due = [a and b for a, b in zip(due, burst.moving[self.area.gate], strict=True)]
        if self._last is None or self._last[0] != due:
            ran = np.array(due)
            rows = np.frombuffer(template.tobytes() * sum(due), template.dtype)
            self._last = due, ran.nonzero()[0].repeat(len(template)), ran, rows
        _, frames, ran, rows = self._last
        request = self._submit(burst, receiver, frames, rows, size, 0) if len(rows) else None
        burst.waiting[self.node] = Asked(request, frames, ran)
        return True


@dataclass(eq=False)
class SubmitCrops(_Ask):
    """
    Attributes:
        last_asked: For each track, the frame on which it was last sent to the model.
        in_step: Count `every` by frames even for tracks, since a tracker of what this model finds
            takes an object that is absent from a frame for lost.
    """

    pick: ObjectFilter
    last_asked: dict[int, int]
    in_step: bool = False

    @property
    def by_track(self) -> bool:
        """Whether each track has its turn on frames of its own."""
        return self.pick.tracker is not None and self.options.every > 1 and not self.in_step

    def input_size(self, format: PictureFormat) -> tuple[int, int]:
        """One size for all, since crops of every shape would never fill a batch."""
        return self.model.description.sizes.largest

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        block, options = burst.blocks[self.pick.node], self.options
        rows = seen = self.pick.rows(burst)
        ran = np.ones(len(burst), bool) if self.pick.predicts else block.ran
        by_track = self.by_track
        if options.every > 1 and not by_track:
            ran = ran & burst.due(options.every)
            rows = rows[ran[block.frames[rows]]]
        if len(rows) > options.max_crops:
            rows = rows[np.lexsort((-block.objects.confidence[rows], block.frames[rows]))]
        if by_track or len(rows) > options.max_crops:
            rows = self._due(burst, block, rows, by_track)

        frames, request = block.frames[rows], None
        if len(rows):
            boxes = whole_pixels(block.objects.xyxy[rows].astype(float), burst.format, options.pad)
            size = self.input_size(burst.format)
            table = letterbox(burst.format, boxes, size, self.model.settings)
            request = self._submit(burst, receiver, frames, table, size, self.pick.depth)
        burst.waiting[self.node] = Asked(request, frames, ran, rows, seen)
        return True

    def _due(self, burst: FrameBatch, block: Detections, rows: Indices, by_track: bool) -> Indices:
        """Those whose turn it is, up to the limit for a frame. The others' turn is not used up."""
        every, most, last_asked = self.options.every, self.options.max_crops, self.last_asked
        ids = block.objects.tracker_id
        tracks = rows.tolist() if ids is None else ids[rows].tolist()
        due, taken = [], Counter[int]()
        for row, frame, track in zip(
            rows.tolist(), block.frames[rows].tolist(), tracks, strict=True
        ):
            number = burst.numbers[frame]
            if by_track and (track < 0 or number - last_asked.get(track, -every) < every):
                continue
            if taken[frame] == most:
                burst.crops_skipped += 1
                continue
            taken[frame] += 1
            due.append((frame, row))
            if by_track:
                last_asked[track] = number
        if by_track and self.pick.tracker is not None:
            forget_dead_tracks(last_asked, block.live_tracks[self.pick.tracker])
        return np.array([row for _, row in sorted(due)], np.int64)
