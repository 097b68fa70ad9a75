"""The verb `peak`: an event whenever a frame has more objects than any before it."""

import msgspec
import numpy as np

from videoinfer.graph.ops.base import DictState, Op, Step


class PeakOptions(msgspec.Struct, frozen=True, kw_only=True):
    min_count: int = 1


class Peak(Op):
    verb, schema = "peak", PeakOptions

    def plan(self, planner, target):
        state = planner.state("peak", planner.identity, DictState)
        planner.add_step(PeakStep(self.objects(target), self.options, state.values))
        return target


class PeakStep(Step):
    def __init__(self, objects, options, state):
        self.objects, self.options, self.state = objects, options, state

    def __call__(self, batch):
        frames = batch.detections[self.objects.node].frames[self.objects.rows(batch)]
        for frame, count in enumerate(np.bincount(frames, minlength=len(batch)).tolist()):
            if count > self.state.get("count", self.options.min_count - 1):
                self.state["count"] = count
                batch.field(frame, "events", list).append({"type": "peak", "count": count})
