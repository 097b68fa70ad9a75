"""The `track` node: one call to the compiled tracker for each burst."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...results import plain_objects
from ..batching import Receiver
from ..burst import Block, Burst, Indices
from .targets import Pick

if TYPE_CHECKING:
    from ...analytics.tracker import Predictions, StreamTracker


@dataclass(eq=False)
class TrackStep:
    """`lists_tracks` is set if a later node remembers something for each track."""

    node: int
    pick: Pick
    tracker: StreamTracker
    predicts: bool
    lists_tracks: bool = False

    def __call__(self, burst: Burst, receiver: Receiver) -> bool:
        block = burst.blocks[self.pick.node]
        objects = block.objects
        if burst.follows_outage:
            self.tracker.lose_all()
        self.tracker.see_frames_of((burst.format.width, burst.format.height))
        rows, (seconds, detected, offsets) = self.pick.by_frame(burst)
        ids, predictions = self.tracker.update(
            self.tracker.clock(seconds, burst.rests.get(self.pick.gate)),
            detected,
            offsets,
            objects.xyxy[rows],
            objects.confidence[rows],
            objects.class_id[rows],
            self._embeddings(block, rows),
        )
        if isinstance(rows, slice):
            objects.tracker_id = ids
        else:
            if objects.tracker_id is None:
                objects.tracker_id = np.full(len(objects), -1)
            objects.tracker_id[rows] = ids
        if self.lists_tracks:
            block.live_tracks[self.node] = self.tracker.live_ids()
        if self.predicts and objects.predicted is None:
            objects.predicted = np.zeros(len(objects), bool)
        if len(predictions.frame):
            self._add(burst, block, predictions)
        return True

    def _embeddings(self, block: Block, rows: Indices | slice) -> Any:
        if self.pick.embedding is None:
            return None
        answers = block.objects.attributes[self.pick.embedding][rows]
        vectors = np.zeros((len(answers), self.pick.embedding_length), np.float32)
        for vector, answer in zip(vectors, answers, strict=True):
            if answer and "embedding" in answer:
                vector[:] = answer["embedding"]
        return vectors

    def _add(self, burst: Burst, block: Block, predictions: Predictions) -> None:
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
