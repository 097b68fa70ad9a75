"""The verb `region`."""

from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from .base import Op, Planner, Roi, Target

_Share = Annotated[float, Meta(ge=0, le=1)]


class RegionOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `region`."""

    box: tuple[_Share, _Share, _Share, _Share]

    def __post_init__(self) -> None:
        if self.box[0] >= self.box[2] or self.box[1] >= self.box[3]:
            raise ValueError("box is left, top, right, bottom, and must not be empty")


class Region(Op[RegionOptions]):
    """A fixed part of the frame."""

    verb, schema = "region", RegionOptions

    def plan(self, planner: Planner, target: Target) -> Roi:
        outer = self.roi(target)
        planner.distinguish(self.options)
        corner, extent = np.array(outer.box[:2]), np.subtract(outer.box[2:], outer.box[:2])
        box = np.reshape(self.options.box, (2, 2)) * extent + corner
        return replace(outer, box=tuple(box.ravel().tolist()))
