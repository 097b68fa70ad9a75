"""The verb `track`: one call to the compiled tracker for each batch."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from ...analytics.tracker import Predictions, StreamTracker, TrackOptions, update_trackers
from ...analytics.tracker.state import track_infos_of
from ...devices.base import Array
from ...results import plain_objects
from ...sinks.history import IDS_PER_TRACKER
from ...util.oriented import enclosing, from_corners
from ..batch import Detections, FrameBatch, Indices, ObjectFilter
from ..track_cache import forget_dead_tracks
from .base import DictState, Op, Planner, Step, Target
from .infer_steps import SubmitCrops

_RATE_TOO_LOW = (
    "counts, and any speeds, are unreliable, since objects move too far between the frames "
    "that the detector sees. Give it more frames a second: raise --fps, or lower every"
)


class Track(Op[TrackOptions]):
    """Gives the objects ids that last from frame to frame."""

    verb, schema = "track", TrackOptions

    def plan(self, planner: Planner, target: Target) -> ObjectFilter:
        objects, predicts = self.objects(target), self.options.predict
        for other in planner.steps_of(TrackStep).values():
            if other.target.node == objects.node and (other.target.classes & objects.classes).any():
                raise self.error("these objects are already tracked; part them by label first")
        if crops := planner.steps_of(SubmitCrops).get(objects.node):
            if predicts:
                raise self.error("objects in crops cannot be predicted; predict their parents")
            crops.in_step = True
        if predicts:
            planner.selector.add_predictions(objects.gate)

        def new_tracker() -> StreamTracker:
            first_id = planner.trackers * IDS_PER_TRACKER + planner.history.next_id
            planner.trackers += 1
            return StreamTracker(self.options, first_id)

        planner.distinguish(self.options)
        tracker = planner.state("tracks", (planner.identity, objects.embedder), new_tracker)
        step = TrackStep(planner.node, objects, self.options, tracker, planner.listed_trackers)
        if predicts and objects.model.settings.task == "obb":
            step.last_obb = planner.state("oriented boxes", planner.identity, DictState).values
        planner.add_step(step)
        return replace(objects, tracker=planner.node, predicts=predicts)


@dataclass(eq=False)
class TrackStep(Step):
    """Gives a batch's objects their track ids.

    Attributes:
        listed_trackers: As in `Planner`.
        is_counted: A later node is a line or a zone, or measures speeds.
        last_obb: If it predicts oriented boxes, each track's last, from the middle of its box.
    """

    node: int
    target: ObjectFilter
    options: TrackOptions
    tracker: StreamTracker
    listed_trackers: set[int]
    is_counted: bool = False
    last_obb: dict[int, list[float]] | None = None

    @property
    def can_mux(self) -> bool:
        return True

    def __call__(self, batch: FrameBatch) -> None:
        self.run_muxed(batch, [(self, batch)])

    def run_muxed(self, batch: FrameBatch, peers: Sequence[tuple["TrackStep", FrameBatch]]) -> None:
        """For the batches of several sources, end to end. `peers` has each with its own step."""
        found = batch.detections[self.target.node]
        objects, size, starts = found.objects, (batch.format.width, batch.format.height), [0]
        for step, own in peers:
            if own.follows_cut:
                step.tracker.end_all()
            elif own.follows_outage:
                step.tracker.lose_all()
            step.tracker.see_frames_of(size)
            starts.append(starts[-1] + len(own.numbers))
        rows, (seconds, detected, offsets) = self.target.by_frame(batch)
        ids, predictions, infos = update_trackers(
            [step.tracker for step, _ in peers],
            starts,
            seconds,
            detected,
            offsets,
            objects.xyxy[rows],
            objects.confidence[rows],
            objects.class_id[rows],
            self._embeddings(found, rows),
            batch.still_seconds.get(self.target.gate),
        )
        if isinstance(rows, slice):
            objects.tracker_id = ids
        else:
            if objects.tracker_id is None:
                objects.tracker_id = np.full(len(objects), -1)
            objects.tracker_id[rows] = ids
        is_counted = False
        for step, own in peers:
            if self.node in step.listed_trackers:
                own.live_tracks[self.node] = step.tracker.live_ids()
            is_counted |= step.is_counted
            if step.is_counted and step.tracker.is_rate_too_low:
                own.notices.append(_RATE_TOO_LOW)
        if is_counted:
            if not isinstance(rows, slice):
                of_rows, infos = infos, track_infos_of(objects.class_id)
                infos[rows] = of_rows
            found.track_infos[self.node] = infos
        if self.options.predict and objects.predicted is None:
            objects.predicted = np.zeros(len(objects), bool)
        obb = None
        if self.last_obb is not None:
            obb = _predicted_obb([step for step, _ in peers], starts, found, rows, predictions)
        if len(predictions.frame):
            self._add(batch, found, predictions, obb)

    def _embeddings(self, found: Detections, rows: Indices | slice) -> Any:
        if self.target.embedding is None:
            return None
        embeddings = found.objects.attributes[self.target.embedding][rows]
        vectors = np.zeros((len(embeddings), self.target.embedding_length), np.float32)
        for vector, prediction in zip(vectors, embeddings, strict=True):
            if prediction and "embedding" in prediction:
                vector[:] = prediction["embedding"]
        return vectors

    def _add(
        self, batch: FrameBatch, found: Detections, predictions: Predictions, obb: Array | None
    ) -> None:
        xyxy = predictions.xyxy if obb is None else enclosing(obb)
        xyxy = xyxy.clip(0, [batch.format.width, batch.format.height] * 2)
        inside = (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
        boxes = np.column_stack([xyxy, predictions.score, predictions.class_id])[inside]
        model = self.target.model
        predicted = plain_objects(boxes, np.array(model.task.names, object), model.name)
        predicted.tracker_id = predictions.track_id[inside]
        predicted.predicted = np.ones(len(boxes), bool)
        predicted.obb = None if obb is None else obb[inside]
        found.extend(predicted, predictions.frame[inside])


def _predicted_obb(
    steps: Sequence[TrackStep],
    starts: Sequence[int],
    found: Detections,
    rows: Indices | slice,
    predictions: Predictions,
) -> Array:
    """Each track's last oriented box before the prediction, moved with its plain box.

    `steps` are those of the batch's sources, whose frames begin at `starts`.
    """
    objects, obb = found.objects[rows], from_corners(predictions.xyxy).astype(np.float32)
    assert objects.obb is not None and objects.tracker_id is not None
    seen = objects.obb - from_corners(objects.xyxy) * [1, 1, 0, 0, 0]
    # In the order of the frames, so that it does not matter where a batch ends.
    frames = [*found.frames[rows].tolist(), *predictions.frame.tolist()]
    tracks = [*objects.tracker_id.tolist(), *predictions.track_id.tolist()]
    memories = [cast(dict[int, list[float]], step.last_obb) for step in steps]
    for index in sorted(range(len(frames)), key=frames.__getitem__):
        memory, track = memories[bisect_right(starts, frames[index]) - 1], tracks[index]
        if (row := index - len(seen)) < 0:
            if track >= 0:
                memory[track] = seen[index].tolist()
        elif last := memory.get(track):
            obb[row] = obb[row] * [1, 1, 0, 0, 0] + last
    for step, memory in zip(steps, memories, strict=True):
        forget_dead_tracks(memory, step.tracker.live_ids())
    return obb
