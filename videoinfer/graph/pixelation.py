"""Decides what is pixelated in each frame of one source, for all of its pictures.

Note [Looking ahead]: a file's frame is covered by what the next runs of its models find, so its
batch waits here, with its results, until those have come. Waiting frames hold no credits, or the
frames that they wait for might never be read. They have a limit of their own. Each frame's regions
depend only on the tracker's state before it and on later frames, so a checkpoint needs that state
alone, and a resumed video is covered exactly as an unbroken one.
"""

import logging
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..models.loaded import LoadedModel
from ..overlay.regions import ANYWHERE, LOOKBACK_SECONDS, Box, Regions, RegionTracker
from ..sinks.checkpoint import Checkpoint
from ..sinks.video import VideoSink
from ..util.options import unknown
from ..util.saved_state import restore_state, unwrap, wrap
from .batch import FrameBatch
from .ops.base import Op, Planner
from .ops.infer import Infer
from .ops.infer_steps import GatherObjects, SubmitCrops
from .ops.output import options_for

log = logging.getLogger(__name__)

# Of decoded frames that wait, for each file. The frames are a lower limit for very large ones.
MAX_WAITING_BYTES, MIN_WAITING_FRAMES = 256 * 2**20, 32
# The first finds an object, and the second tells how it moves.
_RUNS_AWAITED = 2


@dataclass(frozen=True, eq=False)
class PixelationPlan:
    """What one graph pixelates.

    Attributes:
        labels: All that any of its videos covers.
        snapshot_labels: Those that a server's pictures cover.
        detectors: For each node that finds any of them, its name and the frames between its runs.
    """

    labels: tuple[str, ...]
    snapshot_labels: frozenset[str]
    detectors: dict[int, tuple[str, int]]


def pixelated_labels(nodes: Iterable[Op[Any]]) -> tuple[str, ...]:
    videos = options_for(VideoSink, nodes)
    return tuple(dict.fromkeys(label for video in videos for label in video.draw.pixelate))


def plan_pixelation(nodes: Sequence[Op[Any]], planner: Planner) -> PixelationPlan:
    """Raises SettingsError for a label that would not be covered on every frame."""
    videos = [node for node in nodes if node.verb == VideoSink.verb]
    # A wrong label is reported where it was written, and not at a video that inherits it.
    for node in sorted(videos, key=lambda node: node.options.inherits):
        _check_labels(node, planner)
    labels, detectors = pixelated_labels(nodes), {}
    intervals: dict[int | None, int] = {None: 1}
    for index, node in enumerate(nodes if labels else ()):
        intervals[index] = intervals[node.input]
        if isinstance(node, Infer) and index in planner.detectors:
            intervals[index] = math.lcm(intervals[index], node.options.every)
            if set(labels) & set(_kept_labels(planner.models[node.model])):
                detectors[index] = planner.detectors[index], intervals[index]
    in_snapshots = () if planner.snapshots_pixelate is False else labels
    return PixelationPlan(labels, frozenset(in_snapshots), detectors)


def _kept_labels(model: LoadedModel) -> Sequence[str]:
    return model.settings.labels or model.task.names


def _check_labels(video: Op[Any], planner: Planner) -> None:
    detectors = [step.model for step in planner.steps_of(GatherObjects).values()]
    crops = planner.steps_of(SubmitCrops).values()
    by_track = [step.model for step in crops if step.by_track and step.node in planner.detectors]
    known = dict.fromkeys(label for model in detectors for label in model.task.names)
    for label in video.options.draw.pixelate:
        if label not in known:
            raise video.error(unknown("label", label, known))
        if not any(label in _kept_labels(model) for model in detectors):
            raise video.error(
                f"{label!r} cannot be pixelated, since the model's `labels` leave it out"
            )
        if any(label in _kept_labels(model) for model in by_track):
            raise video.error(
                f"{label!r} cannot be pixelated, since it is sought in each track on some frames "
                "only; give that infer every = 1"
            )


class _State(msgspec.Struct):
    """The pixelator's part of a checkpoint.

    Attributes:
        blind: The detectors whose objects may be anywhere, until they have run.
    """

    tracker: RegionTracker
    blind: set[str]


@dataclass(slots=True, eq=False)
class _Frame:
    """A frame that waits for its regions."""

    batch: FrameBatch
    seconds: float
    covers_whole_frame: bool


class Pixelator:
    """Gives each of a source's batches its `regions`. For one thread at a time."""

    def __init__(
        self, plan: PixelationPlan, *, is_live: bool, start: Checkpoint | None = None
    ) -> None:
        self._plan, self._is_live = plan, is_live
        self._state = _State(RegionTracker(), set(self._detectors()))
        self._recent_runs: dict[str, deque[float]] = {}
        self._frames: deque[_Frame] = deque()
        self._has_warned = False
        if start and start.pixelation:
            self._state = unwrap("pixelation", start.pixelation, _State)
        elif start:
            self._migrate(start)

    def _migrate(self, start: Checkpoint) -> None:
        """Checkpoints without `pixelation` have the objects of the last run in a video's scene."""
        scene = restore_state(start.videos[0].scene)
        objects, state = scene["objects"], self._state
        for detector in self._detectors():
            rows = [row for row, name in enumerate(objects["models"]) if name == detector]
            labels = [objects["labels"][row] for row in rows]
            found = _detections(labels, objects["xyxy"][rows] / np.tile(scene["size"], 2))
            state.tracker.update(detector, scene["time"], found, self._plan.labels)
        if scene["is_known"]:
            state.blind &= set(scene["failed_models"])

    def save(self) -> bytes:
        return wrap("pixelation", self._state)

    def update(self, batch: FrameBatch, plan: PixelationPlan) -> None:
        """Take in the next finished batch. A live source's has its regions at once."""
        if plan is not self._plan:
            self._change_plan(plan)
        if not self._plan.labels:
            return
        if batch.follows_cut:
            # What comes after a gap tells nothing of the frames that wait.
            self.flush()
        if batch.follows_outage:
            self._state.blind = set(self._detectors())
        found, failed = self._found(batch), batch.failed_frames()
        entered = {place: index for index, place in enumerate(batch.places)}
        size = sum(map(math.prod, batch.format.plane_shapes())) * batch.format.layout.sample_bytes
        max_frames = max(MAX_WAITING_BYTES // size, MIN_WAITING_FRAMES)
        for place, seconds in enumerate(batch.decoded_times):
            index = entered.get(place)
            for node, (detector, every) in self._plan.detectors.items():
                if index is not None and batch.detections[node].ran[index]:
                    self._take_run(
                        detector, seconds, None if index in failed else found[node][index]
                    )
                elif batch.decoded_numbers[place] % every == 0:
                    self._state.tracker.rest(detector, seconds)
            self._frames.append(_Frame(batch, seconds, index in failed or bool(self._state.blind)))
            if len(self._frames) > max_frames:
                self._finalize_early()
            while self._frames and (self._is_live or self._is_ready(self._frames[0], seconds)):
                self._finalize()

    def holds(self, batch: FrameBatch) -> bool:
        """Whether the oldest batch that has not gone on still lacks some of its regions."""
        return bool(self._frames) and self._frames[0].batch is batch

    def flush(self) -> None:
        """Give all their regions, without waiting for later frames."""
        while self._frames:
            self._frames[0].covers_whole_frame |= self._is_unchecked(self._frames[0])
            self._finalize()

    def _detectors(self) -> list[str]:
        return [name for name, _ in self._plan.detectors.values()]

    def _change_plan(self, plan: PixelationPlan) -> None:
        old, self._plan, state = self._plan, plan, self._state
        if detectors := self._detectors():
            state.tracker.keep_detectors(detectors)
            # Nothing is known of a new label, or of a new detector's objects.
            known = state.tracker.ran_at if set(plan.labels) <= set(old.labels) else {}
            state.blind = {name for name in detectors if name in state.blind or name not in known}
        else:
            while self._frames:
                self._finalize()
            state.tracker = RegionTracker()

    def _found(self, batch: FrameBatch) -> dict[int, list[list[tuple[str, Box]]]]:
        """By node and frame, all that the model found, whatever rules have dropped since."""
        found, size = {}, [batch.format.width, batch.format.height] * 2
        for node in self._plan.detectors if batch.numbers else ():
            own = batch.detections[node]
            labels, boxes = own.objects.labels, own.objects.xyxy / size
            rows = (own.frames == frame for frame in range(len(batch)))
            found[node] = [_detections(labels[at].tolist(), boxes[at]) for at in rows]
        return found

    def _take_run(self, detector: str, seconds: float, found: list[tuple[str, Box]] | None) -> None:
        state = self._state
        if found is not None and state.tracker.update(detector, seconds, found, self._plan.labels):
            state.blind.discard(detector)
            self._recent_runs.setdefault(detector, deque(maxlen=_RUNS_AWAITED)).append(seconds)
        else:
            state.blind.add(detector)

    def _is_ready(self, frame: _Frame, now: float) -> bool:
        runs = (self._recent_runs.get(detector, deque()) for detector in self._detectors())
        return frame.covers_whole_frame or (
            now >= frame.seconds + LOOKBACK_SECONDS
            and all(len(own) == _RUNS_AWAITED and own[0] > frame.seconds for own in runs)
        )

    def _is_unchecked(self, frame: _Frame) -> bool:
        """Whether an object may have come that no run has had the chance to find."""
        checked_at = self._state.tracker.checked_at
        return any(checked_at.get(name, -math.inf) < frame.seconds for name in self._detectors())

    def _finalize_early(self) -> None:
        """The oldest frame can wait no longer. If no later one has been checked, hide it all."""
        if self._is_unchecked(frame := self._frames[0]):
            frame.covers_whole_frame = True
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "%s: only %d frames can wait for the detector's next run, so earlier ones are "
                    "pixelated whole. Lower `every`.",
                    frame.batch.source,
                    len(self._frames) - 1,
                )
        self._finalize()

    def _finalize(self) -> None:
        frame = self._frames.popleft()
        batch = frame.batch
        aspect = batch.format.width / batch.format.height
        labelled = self._state.tracker.regions(frame.seconds, aspect)
        batch.regions.append(ANYWHERE if frame.covers_whole_frame else Regions(labelled))


def _detections(labels: list[str], boxes: NDArray[np.float64]) -> list[tuple[str, Box]]:
    """Those that are in the frame, cut off at its edge."""
    clipped = boxes.clip(0, 1).tolist()
    return [
        (label, (x0, y0, x1, y1))
        for label, (x0, y0, x1, y1) in zip(labels, clipped, strict=True)
        if x1 > x0 and y1 > y0
    ]
