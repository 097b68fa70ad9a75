"""The `zone` and `line` nodes: one call to the compiled counter for each burst."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..batching import Receiver
from ..burst import Burst
from .targets import Pick

if TYPE_CHECKING:
    from ...analytics.counting import Counter
    from ...analytics.tracker import StreamTracker


@dataclass(eq=False)
class CountStep:
    pick: Pick
    counter: Counter
    tracker: StreamTracker | None

    def __call__(self, burst: Burst, receiver: Receiver) -> bool:
        if self.counter.tracker is not self.tracker:
            self.counter.follow(self.tracker)
        objects = burst.blocks[self.pick.node].objects
        rows, frames = self.pick.by_frame(burst)
        class_id = objects.class_id[rows]
        if self.pick.tracker is None or objects.tracker_id is None:
            tracks = np.full(len(class_id), -1)
        else:
            tracks = objects.tracker_id[rows]
        size = burst.format.width, burst.format.height
        tally, events, dwell = self.counter.update(
            size, *frames, objects.xyxy[rows], tracks, class_id, burst.rests.get(self.pick.gate)
        )
        burst.tallies.append(tally)
        for frame, event in events:
            burst.field(frame, "events", list).append(event)
        if tally.figure.KIND == "zone":
            if not isinstance(rows, slice):
                picked, dwell = dwell, np.full(len(objects), np.nan, np.float32)
                dwell[rows] = picked
            objects.dwell_seconds[tally.figure.name] = dwell
        return True
