"""The verb `motion`. Its gate is applied as frames are read, by the `FrameSelector`."""

from dataclasses import replace

from ...analytics.motion import MotionGate, MotionOptions
from .base import Op, Planner, Roi, Target


class Motion(Op[MotionOptions]):
    """The same frames, less those in which nothing here has moved."""

    verb, schema = "motion", MotionOptions

    def plan(self, planner: Planner, target: Target) -> Roi:
        roi = self.roi(target)
        if roi.gate is not None:
            raise self.error("these frames have already been through motion")
        planner.selector.gates[planner.node] = planner.state(
            "motion", (planner.identity, self.options), lambda: MotionGate(self.options, roi.box)
        )
        return replace(roi, gate=planner.node)
