"""The verbs `line` and `zone`: one call to the compiled counter for each batch."""

from dataclasses import dataclass, replace

import numpy as np

from ...analytics.counting import CountOptions, LineOptions, TrackCounter, ZoneOptions
from ...analytics.tracker import StreamTracker
from ...analytics.tracker.state import track_infos_of
from ..batch import FrameBatch, ObjectFilter
from .base import Op, Planner, Step, Target
from .track import TrackStep


class Count(Op[CountOptions]):
    """What lines and zones have in common."""

    def plan(self, planner: Planner, target: Target) -> ObjectFilter:
        objects, options = self.objects(target), self.options
        for other in planner.steps_of(CountStep).values():
            if (other.options.KIND, other.options.name) == (self.verb, options.name):
                raise self.error(f"there is already a {self.verb} {options.name!r}")
        track = planner.steps_of(TrackStep)[objects.tracker] if objects.tracker else None
        if track:
            track.is_counted = True
        elif self.verb == "line":
            raise self.error("line needs tracked objects; call track first")
        elif options.drawing.linger_seconds:
            raise self.error("linger_seconds needs tracked objects; call track first")
        labels = objects.model.task.names
        lost_seconds = track.options.timeouts[0] if track else None

        def new_counter() -> TrackCounter:
            counter = TrackCounter(options, labels, lost_seconds)
            if counts := planner.history.counts_of(options):
                data = counter.to_data()
                counter.restore(data | {"totals": data["totals"] | counts})
            return counter

        # Totals outlast a change of model, since a source never gives a track's id to another.
        # They and the stays in hand also outlast a change of `linger_seconds`.
        place = self.verb, options.name, options.points, options.anchor, options.margin
        counter = planner.state("counts", (place, labels, not track), new_counter)
        planner.add_step(CountStep(objects, options, counter, track.tracker if track else None))
        return objects


class Line(Count):
    """Counts the tracks that cross a line, each way."""

    verb, schema = "line", LineOptions


class Zone(Count):
    """Counts the objects in a polygon, and tells when tracks enter and leave it."""

    verb, schema = "zone", ZoneOptions


@dataclass(eq=False)
class CountStep(Step):
    """Counts the objects of `target`. Labels go by the class that a track has mostly had."""

    target: ObjectFilter
    options: CountOptions
    counter: TrackCounter
    tracker: StreamTracker | None

    def __post_init__(self) -> None:
        self._wanted = self.target.classes
        self._any_label = replace(self.target, labels=None)

    def __call__(self, batch: FrameBatch) -> None:
        if self.counter.tracker is not self.tracker:
            self.counter.follow(self.tracker)
        if self.counter.options is not self.options:
            self.counter.configure(self.options)
        if batch.follows_cut:
            self.counter.end_visits()
        found = batch.detections[self.target.node]
        objects = found.objects
        rows, frames = self._any_label.by_frame(batch)
        if self.target.tracker is None or objects.tracker_id is None:
            infos = track_infos_of(objects.class_id[rows])
            tracks = np.full(len(infos), -1)
        else:
            tracks, infos = objects.tracker_id[rows], found.track_infos[self.target.tracker][rows]
        size = batch.format.width, batch.format.height
        boxes = objects.xyxy[rows], tracks, infos
        totals, events, dwell = self.counter.update(
            size, *frames, *boxes, self._wanted, batch.still_seconds.get(self.target.gate)
        )
        batch.totals.append(totals)
        for frame, event in events:
            batch.field(frame, "events", list).append(event)
        if self.options.KIND == "zone":
            if not isinstance(rows, slice):
                of_rows, dwell = dwell, np.full(len(objects), np.nan, np.float32)
                dwell[rows] = of_rows
            objects.dwell_seconds[self.options.name] = dwell
