"""A batch of one source's frames on its way through a graph, and all that is found in them."""

import functools
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..analytics.counting import CountTotals
from ..analytics.tracker.state import track_infos_of
from ..analytics.views import Sightings, ViewChooser
from ..devices.base import Device
from ..frames import Picture, PictureFormat
from ..media.decode.packet_tap import ClipPacket
from ..media.decode.watched import Span
from ..models.loaded import LoadedModel
from ..models.preprocess import RoiTable
from ..models.tasks.base import Output
from ..overlay.regions import ANYWHERE, Regions
from ..results import Objects, join_objects, no_objects
from ..sinks.base import ResultBatch, SinkFrame
from ..sinks.checkpoint import Checkpoint
from .text_lines import TextLines

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]
# Each frame's time, whether it was searched, and where its rows start.
Spans = tuple[NDArray[np.float64], Flags, Indices]


class Receiver(Protocol):
    """Is told, on an inference thread, that its requests have outputs, or why they have none."""

    def collect(self) -> None:
        """Take them, but run no step that may be slow. A camera's next turn can run those."""

    def resume(self) -> None: ...

    def fail(self, error: BaseException, /) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    """Rows for one model, each with its picture. They may be spread over several batches.

    Attributes:
        receiver: Is told when its outputs have come.
        depth: How many models come before this one. Deeper requests are served first, so that
            frames which have entered leave before more come in.
        is_background: No frame waits for it. See Note [Background requests].
        outputs: What has come back, by first row.
        gather_seconds: How long it waited for a fuller batch, and `run_seconds` how long that ran.
    """

    model: LoadedModel
    size: tuple[int, int]
    rows: RoiTable
    pictures: Sequence[Picture]
    depth: int
    receiver: Receiver
    is_live: bool = False
    is_background: bool = False
    outputs: dict[int, Output] = field(default_factory=dict)
    rows_taken: int = 0
    queued_at: float = 0.0
    deadline: float = 0.0
    gather_seconds: float = 0.0
    run_seconds: float = 0.0

    @property
    def is_done(self) -> bool:
        return bool(self.outputs) and sum(map(len, self.outputs.copy().values())) == len(self.rows)

    @property
    def parts(self) -> list[Any]:
        """The outputs, in the order of the rows."""
        return [self.outputs[first] for first in sorted(self.outputs)]


@dataclass(slots=True, eq=False)
class Submission:
    """What one `infer` node has sent to its model for a batch.

    Attributes:
        request: None if nothing was due.
        frames: For each row of the request, its frame.
        ran: For each frame, whether the model was due.
        objects: For crops, each row's object.
        seen: For crops, all the objects that the node was given, due or not.
        lines: For text, of which a frame or an object may take several rows. `frames` and
            `objects` then have one for each of its answers.
    """

    request: Request | None
    frames: Indices
    ran: Flags
    objects: Indices | None = None
    seen: Indices | None = None
    lines: TextLines | None = None


@dataclass(slots=True, eq=False)
class Detections:
    """The objects that one node found. Rows never move, so other nodes can refer to them.

    Attributes:
        frames: Each object's frame, as a position in the batch. Ascending, except that a tracker's
            predictions follow at the end.
        ran: For each frame, whether the model was run on it.
        parents: The node, and for each object the row, of what it was found in.
        dropped: None until a rule drops something.
        track_infos: For each tracker's node, the TRACK_INFO of the rows, if a later node counts.
        spans: Of all its rows, kept for the next node that takes them all.
    """

    objects: Objects
    frames: Indices
    ran: Flags
    parents: tuple[int, Indices] | None = None
    dropped: Flags | None = None
    track_infos: dict[int, NDArray[Any]] = field(default_factory=dict)
    spans: Spans | None = None

    def set_attribute(self, name: str, rows: Sequence[int], predictions: Sequence[Any]) -> None:
        column = self.objects.attributes.get(name)
        if column is None:
            column = self.objects.attributes[name] = np.empty(len(self.objects), object)
        column[rows] = np.fromiter(predictions, object, len(predictions))

    def extend(self, objects: Objects, frames: Indices) -> None:
        self.objects = join_objects([self.objects, objects])
        self.frames, self.spans = np.concatenate([self.frames, frames]), None
        for node, infos in self.track_infos.items():
            self.track_infos[node] = np.append(infos, track_infos_of(objects.class_id))
        if self.parents:
            self.parents = self.parents[0], np.append(self.parents[1], np.full(len(frames), -1))
        if self.dropped is not None:
            self.dropped = np.append(self.dropped, np.zeros(len(frames), bool))


def ends_before(frames: Indices, limits: Iterable[int]) -> list[int]:
    """For each limit, how many of the ascending frames are below it."""
    # NumPy's searches give up the GIL however small the array is.
    listed = frames.tolist()
    return [bisect_left(listed, limit) for limit in limits]


class FrameBatch:
    """Frames of one format. Python works on batches, so that its cost is shared among the frames.

    Attributes:
        detections: By the node that found them, in the order of the graph.
        extras: By position, the further fields of a frame's `Result`.
        submissions: By node, what was sent to a model and has yet to be gathered.
        live_tracks: For each tracker's node, the ids that can still appear after this batch.
        at_max_objects: A frame's position, for each time that a model found its most in it.
        fixed_seconds: By depth, the part of its wait for models that was no queueing.
        follows_outage: The camera was lost just before it, or it `follows_cut`.
        follows_cut: A file has looped, or joined files have a gap, so no object is the one it was.
        decoded_times: Of all the frames that it was made of, as are `decoded_numbers`,
            `decoded_pictures` and a live source's `decoded_wall_times`. Some may not enter the
            graph, and it may be left empty.
        places: Where among those the frames are that enter.
        still: How many are left out by `motion` nodes alone.
        moving: By `motion` node, whether each frame has passed it.
        still_seconds: Likewise, the still seconds just before each frame, if there were any.
        notices: What the user should know about the source's results.
        keeps_pictures: They are needed after the models.
        regions: For each given frame, what must be pixelated. Empty unless the graph does that.
        packets: As in `ResultBatch`, as are `sightings`.
        watched: By position, that of the records which need one.
        receiver: The executor that it is in.
        entered_at: When it entered that, and `done_at` when it came out, by `time.monotonic`.
        results: From then on, what the sinks and the consumer get.
        checkpoint: From where a file goes on once these results, and all before them, are stored.
    """

    receiver: Receiver
    results: ResultBatch
    packets: Sequence[ClipPacket] | None = ()
    watched: dict[int, list[Span]] | None = None
    sightings: dict[ViewChooser, Sightings] | None = None
    is_live = False

    def __init__(
        self,
        source: str,
        numbers: list[int],
        times: list[float],
        pictures: list[Picture],
        device: Device,
    ) -> None:
        self.source = source
        self.numbers = self.decoded_numbers = numbers
        self.times = self.decoded_times = times
        self.decoded_pictures = pictures
        self.decoded_wall_times: list[float] | None = None
        self.places: Sequence[int] = range(len(numbers))
        self.still = self.crops_skipped = 0
        self.at_max_objects: list[int] = []
        self.live_tracks: dict[int, Indices] = {}
        self.fixed_seconds: dict[int, float] = {}
        self.moving: dict[int | None, list[bool]] = {}
        self.still_seconds: dict[int | None, NDArray[np.float64]] = {}
        self.entered_at = self.done_at = time.monotonic()
        self.checkpoint: Checkpoint | None = None
        self._detectors: Indices | None = None
        self.keeps_pictures = False
        self.regions: list[Regions] = []
        self.totals: list[CountTotals] = []
        self.notices: list[str] = []
        self.format: PictureFormat = pictures[0].format
        self.detections: dict[int, Detections] = {}
        self.extras: dict[int, dict[str, Any]] = {}
        self.submissions: dict[int, Submission] = {}
        self.follows_outage = self.follows_cut = False
        self._device = device
        self._pictures = pictures
        self._moved: dict[tuple[Device, int], Picture] = {}

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def left_out(self) -> int:
        return len(self.decoded_times) - len(self.numbers)

    def keep_only(self, places: list[int]) -> None:
        """Leave the other frames out of the graph. Call it before the first step."""
        self.places = places
        self.numbers = [self.numbers[place] for place in places]
        self.times = [self.times[place] for place in places]
        self._pictures = [self._pictures[place] for place in places]

    def ends(self, frames: Indices) -> list[int]:
        """Where each frame's entries end in an ascending array of frames."""
        if len(self.numbers) == 1:
            return [len(frames)]
        return ends_before(frames, range(1, len(self) + 1))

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
            self.decoded_pictures = []

    def field(self, frame: int, name: str, empty: Callable[[], Any] = dict) -> Any:
        """A frame's attributes, segmentation or events, to add to."""
        return self.extras.setdefault(frame, {}).setdefault(name, empty())

    def fail(self, frame: int, message: str) -> None:
        """The frame's record will hold the first such message, and nothing else."""
        self.extras.setdefault(frame, {}).setdefault("error", message)

    def failed_frames(self) -> list[int]:
        return [frame for frame, extra in self.extras.items() if "error" in extra]

    def present(self, node: int) -> Flags | None:
        """Which of a node's objects are still in the results, or None if plainly all are."""
        found = self.detections[node]
        present = None if found.dropped is None else ~found.dropped
        if self.extras and (failed := self.failed_frames()):
            present = ~np.isin(found.frames, failed) & (True if present is None else present)
        if found.parents and (above := self.present(found.parents[0])) is not None:
            rows = found.parents[1]
            present = np.append(above, True)[rows] & (True if present is None else present)
        return present

    def finish(self, revision: int, unwritten: Collection[int] = ()) -> ResultBatch:
        """After the last step: make its `results`, without the objects of the `unwritten` nodes."""
        self.done_at = time.monotonic()
        self.release_pictures()
        objects, frames = self._all_objects(unwritten)
        for frame in self.failed_frames() if self.extras else ():
            self.extras[frame] = {"error": self.extras[frame]["error"]}
        ends = self.ends(frames)
        size = self.format.width, self.format.height
        results = self.results = ResultBatch(
            self.source, self.numbers, self.times, *size, objects, ends, self.extras, revision
        )
        results.totals, results.sightings = self.totals, self.sightings
        if walls := self.decoded_wall_times:
            results.wall_times = [walls[place] for place in self.places] if self.left_out else walls
        return results

    def attach_pictures(self, detector_names: Mapping[int, str]) -> None:
        """Give its `results` their frames, once it has its `regions`."""
        count, results = len(self.decoded_numbers), self.results
        walls: Sequence[float | None] = self.decoded_wall_times or [None for _ in range(count)]
        given = self.decoded_numbers, self.decoded_times, walls
        regions = self.regions or [ANYWHERE] * count
        results.pictures = frames = list(map(SinkFrame, *given, self.decoded_pictures, regions))
        for index, place in enumerate(self.places):
            ran = {
                name for node, name in detector_names.items() if self.detections[node].ran[index]
            }
            frames[place].index, frames[place].ran = index, ran
        if self._detectors is not None:
            results.detectors = np.array(
                [detector_names[n] for n in self._detectors.tolist()], object
            )

    def _all_objects(self, unwritten: Collection[int]) -> tuple[Objects, Indices]:
        """By frame, then by node, then as each model gave them."""
        detections = self.detections
        if not detections:
            return no_objects(), np.zeros(0, np.int64)
        if len(detections) == 1 and not unwritten:
            [(node, only)] = detections.items()
            if only.objects.predicted is None and self.present(node) is None:
                return only.objects, only.frames

        lengths = [len(found.frames) for found in detections.values()]
        starts = dict(zip(detections, np.cumsum([0, *lengths]).tolist(), strict=False))
        for found in detections.values():
            if found.parents:
                node, rows = found.parents
                found.objects.parent = np.where(rows < 0, -1, rows + starts[node])
        frames = np.concatenate([found.frames for found in detections.values()])
        masks = zip(map(self.present, detections), lengths, strict=True)
        kept = [np.ones(length, bool) if flags is None else flags for flags, length in masks]
        order = np.flatnonzero(np.concatenate(kept))
        if unwritten:
            order = order[np.repeat([node not in unwritten for node in detections], lengths)[order]]
        order = order[np.argsort(frames[order], kind="stable")]
        objects = join_objects([found.objects for found in detections.values()])[order]
        frames = frames[order]
        if self.keeps_pictures and len(detections) > 1:
            self._detectors = np.repeat(list(detections), lengths)[order]
        if objects.parent is not None:
            # The last entry is where a parent of -1 leads.
            ids = np.full(sum(lengths) + 1, -1)
            ids[order] = np.arange(len(order)) - np.searchsorted(frames, frames)
            objects.parent = ids[objects.parent]
        return objects, frames


@dataclass(frozen=True, eq=False)
class ObjectFilter:
    """The objects of one node that meet some conditions.

    Attributes:
        model: The one that finds them.
        depth: How many models have led to them.
        gate: The `motion` node that they are behind.
        bounds: The part of the frame that they were sought in, as in `Roi.box`.
        labels: For each of the model's classes, whether it is wanted. None for all.
        tracker: The node that has tracked them.
        predicts: Whether it fills in the frames that the model skips.
        embedding: The attribute that holds their embeddings.
        embedder: The fingerprint of the model that gives those.
    """

    node: int
    model: LoadedModel
    depth: int
    gate: int | None = None
    bounds: tuple[float, ...] = (0, 0, 1, 1)
    labels: Flags | None = None
    tests: tuple[Callable[[Objects], Flags], ...] = ()
    tracker: int | None = None
    predicts: bool = False
    embedding: str | None = None
    embedding_length: int = 0
    embedder: str | None = None

    @property
    def classes(self) -> Flags:
        return np.ones(len(self.model.task.names), bool) if self.labels is None else self.labels

    def takes_all(self, batch: FrameBatch) -> bool:
        """True if `rows` would plainly give every row, in its place."""
        found = batch.detections[self.node]
        return not (self.tests or found.parents or batch.failed_frames()) and (
            self.labels is None and found.dropped is None and found.objects.predicted is None
        )

    def by_frame(self, batch: FrameBatch) -> tuple[Indices | slice, Spans]:
        """Its rows, and how they divide into frames."""
        found = batch.detections[self.node]
        if self.takes_all(batch):
            found.spans = found.spans or batch.spans(found.frames, found.ran)
            return slice(None), found.spans
        rows, detected = self.rows(batch), found.ran
        if failed := batch.failed_frames():
            detected = detected.copy()
            detected[failed] = False
        return rows, batch.spans(found.frames[rows], detected)

    def rows(self, batch: FrameBatch) -> Indices:
        """In the order of their frames."""
        found = batch.detections[self.node]
        objects, present = found.objects, batch.present(self.node)
        tests = [np.ones(len(objects), bool) if present is None else present]
        if objects.predicted is not None and self.tracker is None:
            tests.append(~objects.predicted)
        if self.labels is not None:
            tests.append(self.labels[objects.class_id])
        tests += [test(objects) for test in self.tests]
        rows = functools.reduce(np.logical_and, tests).nonzero()[0]
        if objects.predicted is not None:
            rows = rows[np.argsort(found.frames[rows], kind="stable")]
        return rows
