"""The second half of `infer`: put a model's output into the burst, once it is all there."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import describe_failure
from ...graph.nodes import InferOptions
from ...models.loaded import LoadedModel
from ...models.settings import MAX_OBJECTS_A_FRAME
from ...models.tasks.base import BatchObjects
from ...models.tasks.boxes import DEFAULT_MAX_OBJECTS, nms_iou
from ...results import join_objects, no_objects
from ..batching import Receiver
from ..burst import Detections, FrameBatch, Indices
from .asking import Asked
from .carrying import TrackAttributeCache, forget_dead_tracks
from .targets import ObjectFilter, Roi
from .tiles import merge_tiles


@dataclass(eq=False)
class _Collect(ABC):
    node: int
    model: LoadedModel
    options: InferOptions
    target: Roi | ObjectFilter

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        asked: Asked = burst.waiting[self.node]
        request = asked.request
        if request and not request.is_done:
            return False
        del burst.waiting[self.node]
        self._collect(
            burst, asked, [request.outputs[k] for k in sorted(request.outputs)] if request else []
        )
        return True

    @abstractmethod
    def _collect(self, burst: FrameBatch, asked: Asked, outputs: list[Any]) -> None: ...


def _without_failures(burst: FrameBatch, frames: Indices, answers: list[Any]) -> list[Any]:
    """A user's head that raises fails the frame that it was reading."""
    for index, answer in enumerate(answers):
        if isinstance(answer, Exception):
            burst.fail(int(frames[index]), describe_failure(answer))
            answers[index] = None
    return answers


class GatherObjects(_Collect):
    def _collect(self, burst: FrameBatch, asked: Asked, outputs: list[BatchObjects]) -> None:
        if len(outputs) == 1 and not outputs[0].failures:
            objects, counts = outputs[0].objects, outputs[0].counts
        elif outputs:
            objects = join_objects([found.objects for found in outputs])
            counts = np.concatenate([found.counts for found in outputs])
            _without_failures(burst, asked.frames, [item for f in outputs for item in f.failures])
        else:
            objects = no_objects()
            counts, settings = np.zeros(0, np.int64), self.model.settings
            if settings.task == "pose" and settings.keypoint_shape:
                objects.keypoints = np.zeros((0, settings.keypoint_shape[0], 3), np.float32)
            objects.masks = np.empty(0, object) if settings.task == "segment" else None
        block = Detections(objects, asked.frames.repeat(counts), asked.ran)
        if len(objects) >= (most := self.model.settings.max_objects or DEFAULT_MAX_OBJECTS):
            burst.at_max_objects += int((counts >= most).sum())
            if len(objects) > MAX_OBJECTS_A_FRAME:
                counts = self._refuse_crowded_frames(burst, block, asked.frames, counts)
        if isinstance(self.target, ObjectFilter):
            assert asked.objects is not None
            block.parents = self.target.node, asked.objects.repeat(counts)
        elif self.target.tiles and asked.request:
            regions, limit = asked.request.rows["region"], nms_iou(self.model.settings)
            block.objects, block.frames = merge_tiles(
                block.objects, counts, regions, asked.frames, limit
            )
        burst.blocks[self.node] = block

    def _refuse_crowded_frames(
        self, burst: FrameBatch, block: Detections, frames: Indices, counts: Indices
    ) -> Indices:
        """Tiles and crops multiply a model's own limit. Gives the counts that are left."""
        totals = np.bincount(block.frames, minlength=len(burst))
        crowded = totals > MAX_OBJECTS_A_FRAME
        for frame in np.flatnonzero(crowded).tolist():
            burst.fail(
                frame,
                f"{self.model.name} found {totals[frame]:,} objects, and a frame may have "
                f"{MAX_OBJECTS_A_FRAME:,} from one node. Raise confidence, or lower max_objects.",
            )
        kept = ~crowded[block.frames]
        block.objects, block.frames = block.objects[kept], block.frames[kept]
        return np.where(crowded[frames], 0, counts)


@dataclass(eq=False)
class GatherPredictions(_Collect):
    name: str
    memories: defaultdict[int, TrackAttributeCache]

    def _collect(self, burst: FrameBatch, asked: Asked, outputs: list[list[Any]]) -> None:
        answers = _without_failures(
            burst, asked.frames, [item for part in outputs for item in part]
        )
        if isinstance(self.target, Roi):
            field = "segmentation" if self.model.settings.task == "semantic" else "attributes"
            for frame, answer in zip(asked.frames.tolist(), answers, strict=True):
                if answer is not None:
                    burst.field(frame, field)[self.name] = answer
            return
        assert asked.objects is not None and asked.seen is not None
        block, rows = burst.blocks[self.target.node], asked.objects.tolist()
        ids, keep, memories = block.objects.tracker_id, self.options.keep, self.memories
        if self.target.tracker is not None and ids is not None:
            fresh = dict(zip(rows, answers, strict=True))
            rows, answers = asked.seen.tolist(), []
            for row, track in zip(rows, ids[asked.seen].tolist(), strict=True):
                if track < 0:
                    answers.append(fresh.get(row))
                    continue
                memory = memories[track]
                if row in fresh:
                    try:
                        memory.add(fresh[row], keep)
                    except (TypeError, ValueError) as error:
                        problem = f"{self.name}: keep = {keep!r} cannot use this answer: {error}"
                        burst.fail(int(block.frames[row]), problem)
                answers.append(memory.answer)
            forget_dead_tracks(memories, block.live_tracks[self.target.tracker])
        block.set_answers(self.name, rows, answers)
