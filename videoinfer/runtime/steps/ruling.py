"""The `rule` node: a user's function, called for each frame in order."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import describe_failure
from ...graph.rules import RuleError, RuleFrame, RuleObject
from ...results import Objects
from ..batching import Receiver
from ..burst import Detections, FrameBatch
from .targets import ObjectFilter


@dataclass(eq=False)
class RuleStep:
    """Without a pick, the rule sees all the objects found so far."""

    callback: Callable[[RuleFrame], object]
    origin: str
    pick: ObjectFilter | None
    state: dict[str, Any]

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        members: list[list[tuple[Detections, int, RuleObject]]] = [[] for _ in burst.numbers]
        for node in [self.pick.node] if self.pick else burst.blocks:
            block, present = burst.blocks[node], burst.present(node)
            if self.pick:
                rows = self.pick.rows(burst)
            else:
                rows = np.arange(len(block.frames)) if present is None else present.nonzero()[0]
            copies = _copies(block.objects[rows])
            for frame, row, copy in zip(
                block.frames[rows].tolist(), rows.tolist(), copies, strict=True
            ):
                members[frame].append((block, row, copy))
        failed = burst.failed_frames()
        for frame, objects in enumerate(members):
            if frame not in failed:
                self._apply(burst, frame, objects)
        return True

    def _apply(
        self, burst: FrameBatch, index: int, members: list[tuple[Detections, int, RuleObject]]
    ) -> None:
        extras = burst.extras.get(index, {})
        frame = RuleFrame(
            source=burst.source,
            frame=burst.numbers[index],
            time=burst.times[index],
            width=burst.format.width,
            height=burst.format.height,
            objects=[copy for _, _, copy in members],
            attributes=deepcopy(extras.get("attributes", {})),
            segmentation=deepcopy(extras.get("segmentation", {})),
            events=deepcopy(extras["events"]) if "events" in extras else [],
            state=self.state,
        )
        try:
            self.callback(frame)
        except RuleError as error:
            burst.fail(index, str(error))
            return
        except (Exception, SystemExit) as error:
            burst.fail(index, describe_failure(error, self.origin))
            return
        finally:
            if frame.state is not self.state and isinstance(frame.state, dict):
                # It was assigned to. The plan holds the first dict, so that must stay.
                self.state.clear()
                self.state.update(frame.state)
        if frame.tags:
            burst.field(index, "attributes").update(frame.tags)
        if frame.emitted:
            burst.field(index, "events", list).extend(frame.emitted)
        for block, row, copy in members:
            for name, tag in copy.tags.items():
                block.set_answers(name, [row], [tag])
            if copy.dropped:
                if block.dropped is None:
                    block.dropped = np.zeros(len(block.frames), bool)
                block.dropped[row] = True


def _copies(objects: Objects) -> list[RuleObject]:
    count = len(objects)
    boxes, scores, classes = (
        objects.xyxy.tolist(),
        objects.confidence.tolist(),
        objects.class_id.tolist(),
    )
    tracks = [-1] * count if objects.tracker_id is None else objects.tracker_id.tolist()
    predicted = [False] * count if objects.predicted is None else objects.predicted.tolist()
    keypoints = [None] * count if objects.keypoints is None else objects.keypoints.tolist()
    columns = objects.attributes.items()
    zones = [(name, seconds.tolist()) for name, seconds in objects.dwell_seconds.items()]
    return [
        RuleObject(
            box=boxes[row],
            label=objects.labels[row],
            class_id=classes[row],
            score=scores[row],
            model=objects.models[row],
            track_id=tracks[row] if tracks[row] >= 0 else None,
            predicted=predicted[row],
            keypoints=None if predicted[row] else keypoints[row],
            zones={name: round(seconds[row], 3) for name, seconds in zones if seconds[row] >= 0},
            attributes={
                name: deepcopy(item[row]) for name, item in columns if item[row] is not None
            },
        )
        for row in range(count)
    ]
