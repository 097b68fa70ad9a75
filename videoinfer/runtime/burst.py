"""A run of one source's frames on its way through a graph, and all that has been found in them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analytics.figures import CountTotals
from ..analytics.track_state import track_infos_of
from ..devices.base import Device
from ..frames import Picture, PictureFormat
from ..overlay.regions import Regions
from ..results import Objects, join_objects, no_objects
from ..sinks.base import ResultBatch

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
# Each frame's time, whether it was searched, and where its rows start.
Spans = tuple[NDArray[np.float64], Flags, Indices]


@dataclass(slots=True, eq=False)
class Detections:
    """The objects that one node found. Rows never move, so other nodes can refer to them.

    Attributes:
        frames: Each object's frame, as a position in the burst. Ascending, except that a tracker's
            predictions follow at the end.
        ran: For each frame, whether the model was run on it.
        parents: The node, and for each object the row, of what it was found in.
        dropped: None until a rule drops something.
        live_tracks: For each tracker's node, the ids that can still appear after this burst.
        track_infos: For each tracker's node, the TRACK_INFO of the rows, if a later node counts.
        spans: Of all its rows, kept for the next node that takes them all.
    """

    objects: Objects
    frames: Indices
    ran: Flags
    parents: tuple[int, Indices] | None = None
    dropped: Flags | None = None
    live_tracks: dict[int, Indices] = field(default_factory=dict)
    track_infos: dict[int, NDArray[Any]] = field(default_factory=dict)
    spans: Spans | None = None

    def set_answers(self, name: str, rows: Sequence[int], answers: Sequence[Any]) -> None:
        column = self.objects.attributes.get(name)
        if column is None:
            column = self.objects.attributes[name] = np.empty(len(self.objects), object)
        column[rows] = np.fromiter(answers, object, len(answers))

    def extend(self, objects: Objects, frames: Indices) -> None:
        self.objects = join_objects([self.objects, objects])
        self.frames, self.spans = np.concatenate([self.frames, frames]), None
        for node, infos in self.track_infos.items():
            self.track_infos[node] = np.append(infos, track_infos_of(objects.class_id))
        if self.parents:
            self.parents = self.parents[0], np.append(self.parents[1], np.full(len(frames), -1))
        if self.dropped is not None:
            self.dropped = np.append(self.dropped, np.zeros(len(frames), bool))


class FrameBatch:
    """Frames of one format. Python works on bursts, so that its cost is shared among the frames.

    Attributes:
        blocks: By the node that found them, in the order of the graph.
        extras: By position, the further fields of a frame's `Result`.
        waiting: By node, what was asked of a model and has yet to be collected.
        follows_outage: The camera was lost just before it, or it `follows_cut`.
        follows_cut: A looping file has just begun again, so no object is the one it was.
        given_times: Of all the frames that it was made of, as are `given_numbers`,
            `given_pictures` and a live source's `given_wall_times`. Some may not enter the graph,
            and it may be left empty.
        places: Where among those the frames are that enter.
        still: How many are left out by `motion` nodes alone.
        moving: By `motion` node, whether each frame has passed it.
        rests: Likewise, the still seconds just before each frame, if there were any.
        finders: For each object of `records`, the node that found it, unless there is only one.
        notices: What the user should know about the source's results.
        keeps_pictures: They are needed after the models.
        regions: For each given frame, what must be pixelated. Empty unless the graph does that.
    """

    def __init__(
        self,
        source: str,
        numbers: list[int],
        times: list[float],
        pictures: list[Picture],
        device: Device,
    ) -> None:
        self.source = source
        self.numbers = self.given_numbers = numbers
        self.times = self.given_times = times
        self.given_pictures = pictures
        self.given_wall_times: list[float] | None = None
        self.places: Sequence[int] = range(len(numbers))
        self.still = 0
        self.moving: dict[int | None, list[bool]] = {}
        self.rests: dict[int | None, NDArray[np.float64]] = {}
        self.finders: Indices | None = None
        self.keeps_pictures = False
        self.regions: list[Regions] = []
        self.tallies: list[CountTotals] = []
        self.notices: list[str] = []
        self.format: PictureFormat = pictures[0].format
        self.blocks: dict[int, Detections] = {}
        self.extras: dict[int, dict[str, Any]] = {}
        self.waiting: dict[int, Any] = {}
        self.crops_skipped = 0
        self.at_max_objects = 0
        self.follows_outage = self.follows_cut = False
        self._device = device
        self._pictures = pictures
        self._moved: dict[tuple[Device, int], Picture] = {}

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def left_out(self) -> int:
        return len(self.given_times) - len(self.numbers)

    def keep_only(self, places: list[int]) -> None:
        """Before the first step."""
        self.places = places
        self.numbers = [self.numbers[place] for place in places]
        self.times = [self.times[place] for place in places]
        self._pictures = [self._pictures[place] for place in places]

    def due(self, every: int) -> Flags:
        return np.array([number % every == 0 for number in self.numbers])

    def ends(self, frames: Indices) -> list[int]:
        """Where each frame's entries end in an ascending array of frames."""
        if len(self.numbers) == 1:
            return [len(frames)]
        # NumPy's searches give up the GIL however small the array is.
        listed = frames.tolist()
        return [bisect_right(listed, frame) for frame in range(len(self))]

    def spans(self, frames: Indices, searched: Flags) -> Spans:
        return np.array(self.times), searched, np.array([0, *self.ends(frames)])

    def pictures(self, frames: list[int], device: Device) -> list[Picture]:
        if device is self._device:
            return [self._pictures[frame] for frame in frames]
        for frame in frames:
            if (device, frame) not in self._moved:
                self._moved[device, frame] = device.adopt(self._device.fetch(self._pictures[frame]))
        return [self._moved[device, frame] for frame in frames]

    def release_pictures(self) -> None:
        self._pictures, self._moved = [], {}
        if not self.keeps_pictures:
            self.given_pictures = []

    def field(self, frame: int, name: str, empty: Callable[[], Any] = dict) -> Any:
        """A frame's attributes, segmentation or events, to add to."""
        return self.extras.setdefault(frame, {}).setdefault(name, empty())

    def fail(self, frame: int, message: str) -> None:
        """The frame's record will hold the first such message, and nothing else."""
        self.extras.setdefault(frame, {}).setdefault("error", message)

    def failed_frames(self) -> list[int]:
        return [frame for frame, extra in self.extras.items() if "error" in extra]

    def present(self, node: int) -> Flags | None:
        """Which of a block's objects are still in the results, or None if plainly all are."""
        block = self.blocks[node]
        present = None if block.dropped is None else ~block.dropped
        if self.extras and (failed := self.failed_frames()):
            present = ~np.isin(block.frames, failed) & (True if present is None else present)
        if block.parents and (above := self.present(block.parents[0])) is not None:
            rows = block.parents[1]
            present = np.append(above, True)[rows] & (True if present is None else present)
        return present

    def records(self, revision: int) -> ResultBatch:
        objects, frames = self._all_objects()
        for frame in self.failed_frames() if self.extras else ():
            self.extras[frame] = {"error": self.extras[frame]["error"]}
        ends = self.ends(frames)
        size = self.format.width, self.format.height
        records = ResultBatch(
            self.source, self.numbers, self.times, *size, objects, ends, self.extras, revision
        )
        records.tallies = self.tallies
        if walls := self.given_wall_times:
            records.wall_times = [walls[place] for place in self.places] if self.left_out else walls
        return records

    def _all_objects(self) -> tuple[Objects, Indices]:
        """By frame, then by node, then as each model gave them."""
        blocks = self.blocks
        if not blocks:
            return no_objects(), np.zeros(0, np.int64)
        if len(blocks) == 1:
            [(node, only)] = blocks.items()
            if only.objects.predicted is None and self.present(node) is None:
                return only.objects, only.frames

        present = [self.present(node) for node in blocks]
        lengths = [len(block.frames) for block in blocks.values()]
        starts = dict(zip(blocks, np.cumsum([0, *lengths]).tolist(), strict=False))
        for block in blocks.values():
            if block.parents:
                node, rows = block.parents
                block.objects.parent = np.where(rows < 0, -1, rows + starts[node])
        frames = np.concatenate([block.frames for block in blocks.values()])
        kept = [
            np.ones(n, bool) if flags is None else flags
            for flags, n in zip(present, lengths, strict=True)
        ]
        order = np.flatnonzero(np.concatenate(kept))
        order = order[np.argsort(frames[order], kind="stable")]
        objects, frames = (
            join_objects([block.objects for block in blocks.values()])[order],
            frames[order],
        )
        if self.keeps_pictures and len(blocks) > 1:
            self.finders = np.repeat(list(blocks), lengths)[order]
        if objects.parent is not None:
            # The last entry is where a parent of -1 leads.
            ids = np.full(sum(lengths) + 1, -1)
            ids[order] = np.arange(len(order)) - np.searchsorted(frames, frames)
            objects.parent = ids[objects.parent]
        return objects, frames
