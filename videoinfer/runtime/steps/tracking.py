"""The `track` node: one call to the compiled tracker for each burst."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...analytics.track_state import track_infos_of
from ...results import plain_objects
from ..batching import Receiver
from ..burst import Detections, FrameBatch, Indices
from .targets import ObjectFilter

if TYPE_CHECKING:
    from ...analytics.tracker import Predictions, StreamTracker

_RATE_TOO_LOW = (
    "the counts of lines and zones are unreliable, since objects move too far between the frames "
    "that the detector sees. Give it more frames a second: raise --fps, or lower every"
)


@dataclass(eq=False)
class TrackStep:
    """Gives a burst's objects their track ids.

    Attributes:
        lists_tracks: A later node remembers something for each track.
        is_counted: A later node is a line or a zone.
    """

    node: int
    pick: ObjectFilter
    tracker: StreamTracker
    predicts: bool
    lists_tracks: bool = False
    is_counted: bool = False

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        block = burst.blocks[self.pick.node]
        objects = block.objects
        if burst.follows_cut:
            self.tracker.end_all()
        elif burst.follows_outage:
            self.tracker.lose_all()
        self.tracker.see_frames_of((burst.format.width, burst.format.height))
        rows, (seconds, detected, offsets) = self.pick.by_frame(burst)
        ids, predictions, infos = self.tracker.update(
            seconds,
            detected,
            offsets,
            objects.xyxy[rows],
            objects.confidence[rows],
            objects.class_id[rows],
            self._embeddings(block, rows),
            burst.rests.get(self.pick.gate),
        )
        if isinstance(rows, slice):
            objects.tracker_id = ids
        else:
            if objects.tracker_id is None:
                objects.tracker_id = np.full(len(objects), -1)
            objects.tracker_id[rows] = ids
        if self.lists_tracks:
            block.live_tracks[self.node] = self.tracker.live_ids()
        if self.is_counted:
            if not isinstance(rows, slice):
                picked, infos = infos, track_infos_of(objects.class_id)
                infos[rows] = picked
            block.track_infos[self.node] = infos
            if self.tracker.is_rate_too_low:
                burst.notices.append(_RATE_TOO_LOW)
        if self.predicts and objects.predicted is None:
            objects.predicted = np.zeros(len(objects), bool)
        if len(predictions.frame):
            self._add(burst, block, predictions)
        return True

    def _embeddings(self, block: Detections, rows: Indices | slice) -> Any:
        if self.pick.embedding is None:
            return None
        answers = block.objects.attributes[self.pick.embedding][rows]
        vectors = np.zeros((len(answers), self.pick.embedding_length), np.float32)
        for vector, answer in zip(vectors, answers, strict=True):
            if answer and "embedding" in answer:
                vector[:] = answer["embedding"]
        return vectors

    def _add(self, burst: FrameBatch, block: Detections, predictions: Predictions) -> None:
        xyxy = predictions.xyxy.clip(0, [burst.format.width, burst.format.height] * 2)
        inside = (xyxy[:, 2:] > xyxy[:, :2]).all(axis=1)
        boxes = np.column_stack([xyxy, predictions.score, predictions.class_id])[inside]
        model = self.pick.model
        guessed = plain_objects(boxes, np.array(model.task.names, object), model.name)
        guessed.tracker_id, guessed.predicted = (
            predictions.track_id[inside],
            np.ones(len(boxes), bool),
        )
        block.extend(guessed, predictions.frame[inside])
