"""The verb `speed`: one call to the compiled meter for each batch."""

from dataclasses import dataclass, replace

import numpy as np

from ...analytics.ground import SpeedOptions
from ...analytics.speed import SpeedMeter
from ..batch import FrameBatch, ObjectFilter
from .base import Op, Planner, Step, Target
from .track import TrackStep


class Speed(Op[SpeedOptions]):
    """Gives tracked objects, and the events of their lines and zones, a speed on the ground."""

    verb, schema = "speed", SpeedOptions

    def plan(self, planner: Planner, target: Target) -> ObjectFilter:
        objects, options = self.objects(target), self.options
        if (tracker := objects.tracker) is None:
            raise self.error("speed needs tracked objects; call track first")
        for other in planner.steps_of(SpeedStep).values():
            if other.target.node == objects.node and (other.target.classes & objects.classes).any():
                raise self.error("these objects already have a speed; part them by label first")
        track = planner.steps_of(TrackStep)[tracker]
        track.is_counted = True
        planner.listed_trackers.add(tracker)
        identity = track.tracker, options
        meter = planner.state("speeds", identity, lambda: SpeedMeter(options, objects.bounds))
        # Straight after the tracker, so that all lines and zones have it, wherever they stand.
        planner.add_step(SpeedStep(objects, tracker, meter), after=tracker)
        if objects.tests:
            planner.add_step(NarrowSpeeds(objects))
        return objects


@dataclass(eq=False)
class SpeedStep(Step):
    """Measures the tracks of `target`'s labels, going by the class that each has mostly had."""

    target: ObjectFilter
    tracker: int
    meter: SpeedMeter

    def __post_init__(self) -> None:
        self._all = replace(self.target, labels=None, tests=())

    def __call__(self, batch: FrameBatch) -> None:
        if batch.follows_outage:
            self.meter.forget()
        found = batch.detections[self.target.node]
        objects, infos = found.objects, found.track_infos[self.tracker]
        assert objects.tracker_id is not None
        rows, frames = self._all.by_frame(batch)
        size, live = (batch.format.width, batch.format.height), batch.live_tracks[self.tracker]
        boxes = objects.xyxy[rows], objects.tracker_id[rows]
        precise, rough = self.meter.update(size, *frames, *boxes, live)
        if objects.speed_kmh is None:
            objects.speed_kmh = np.full(len(objects), np.nan, np.float32)
        if self.target.labels is not None:
            wanted = self.target.labels[infos["class_id"][rows]]
            rows, precise, rough = (
                np.arange(len(objects))[rows][wanted],
                precise[wanted],
                rough[wanted],
            )
        objects.speed_kmh[rows] = precise
        infos["speed_kmh"][rows], infos["has_speed"][rows] = rough, rough >= 0


@dataclass(eq=False)
class NarrowSpeeds(Step):
    """Takes their speed from the objects that fail the other conditions of a `where`."""

    is_stateless = True

    target: ObjectFilter

    def __call__(self, batch: FrameBatch) -> None:
        found = batch.detections[self.target.node]
        assert self.target.tracker is not None and found.objects.speed_kmh is not None
        fails = self.target.classes[found.track_infos[self.target.tracker]["class_id"]]
        fails[replace(self.target, labels=None).rows(batch)] = False
        found.objects.speed_kmh[fails] = np.nan
