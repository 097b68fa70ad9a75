"""The verb `where`."""

from dataclasses import replace
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from ...results import Objects
from ...util.options import not_default, unknown
from ..batch import Flags, ObjectFilter
from .base import Op, Planner, Target
from .counting import CountStep

_Share = Annotated[float, Meta(ge=0, le=1)]
_Pixels = Annotated[float, Meta(ge=0)]


class WhereOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `where`."""

    ONE_OR_MORE: ClassVar = ("label",)

    label: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    min_score: _Share | None = None
    max_score: _Share | None = None
    min_width: _Pixels | None = None
    max_width: _Pixels | None = None
    min_height: _Pixels | None = None
    max_height: _Pixels | None = None
    zone: str | None = None

    def test(self, objects: Objects) -> Flags:
        """Which objects meet all but `label`."""
        met = np.ones(len(objects), bool)
        if self.zone is not None:
            met &= objects.dwell_seconds.get(self.zone, np.nan) >= 0
        width, height = (objects.xyxy[:, 2:] - objects.xyxy[:, :2]).T
        for values, low, high in (
            (objects.confidence, self.min_score, self.max_score),
            (width, self.min_width, self.max_width),
            (height, self.min_height, self.max_height),
        ):
            if low is not None or high is not None:
                met &= (values >= (low or 0)) & (values <= (np.inf if high is None else high))
        return met


class Where(Op[WhereOptions]):
    """The objects that the next verb sees. The others stay in the results."""

    verb, schema = "where", WhereOptions

    def plan(self, planner: Planner, target: Target) -> ObjectFilter:
        objects, options = self.objects(target), self.options
        names = objects.model.task.names
        for label in options.label or ():
            if label not in names:
                raise self.error(unknown("label", label, names))
        counted = [s for s in planner.steps_of(CountStep).values() if s.target.node == objects.node]
        zones = [step.options.name for step in counted if step.options.KIND == "zone"]
        # A zone may be drawn later, or for only some of the sources.
        may_be_drawn = planner.drawn_on == objects.node
        if options.zone is not None and options.zone not in zones and not may_be_drawn:
            raise self.error(unknown("zone", options.zone, zones))
        if options.label:
            planner.distinguish(options.label)
            objects = replace(objects, labels=objects.classes & np.isin(names, options.label))
        if not_default(options).keys() != {"label"}:
            objects = replace(objects, tests=(*objects.tests, options.test))
        return objects
