"""The `zone` and `line` nodes: one call to the compiled counter for each burst."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...analytics.track_state import track_infos_of
from ..batching import Receiver
from ..burst import FrameBatch
from .targets import ObjectFilter

if TYPE_CHECKING:
    from ...analytics.counting import TrackCounter
    from ...analytics.tracker import StreamTracker


@dataclass(eq=False)
class CountStep:
    """Counts the objects of `pick`. Its label filters apply to the class a track has mostly had."""

    pick: ObjectFilter
    counter: TrackCounter
    tracker: StreamTracker | None

    def __post_init__(self) -> None:
        self._wanted = self.pick.classes
        self._any_label = self.pick.without_label_filters()

    def __call__(self, burst: FrameBatch, receiver: Receiver) -> bool:
        if self.counter.tracker is not self.tracker:
            self.counter.follow(self.tracker)
        if burst.follows_cut:
            self.counter.end_visits()
        block = burst.blocks[self.pick.node]
        objects = block.objects
        rows, frames = self._any_label.by_frame(burst)
        if self.pick.tracker is None or objects.tracker_id is None:
            infos = track_infos_of(objects.class_id[rows])
            tracks = np.full(len(infos), -1)
        else:
            tracks, infos = objects.tracker_id[rows], block.track_infos[self.pick.tracker][rows]
        size = burst.format.width, burst.format.height
        boxes = objects.xyxy[rows], tracks, infos
        tally, events, dwell = self.counter.update(
            size, *frames, *boxes, self._wanted, burst.rests.get(self.pick.gate)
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
