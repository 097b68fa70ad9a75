"""One result drawn on its own frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..analytics.counting import CountTotals
from ..devices.base import CpuDevice
from ..frames import HostPicture
from ..models.converter import FrameConverter
from ..results import Result
from . import DrawOptions
from .canvas import canvas_picture, canvas_size
from .painter import Painter
from .regions import ANYWHERE, Regions
from .scene import LineOrZone, Scene


@dataclass(frozen=True, slots=True)
class StillOverlay:
    """The `Overlay` behind `Result.draw`, with what drawing needs that a result does not hold.

    Attributes:
        regions: What may have to be pixelated in this frame.
        totals: The counts of the lines and zones, for each frame of its batch.
        index: The frame's place in that batch.
    """

    options: DrawOptions = field(default_factory=DrawOptions)
    regions: Regions = ANYWHERE
    totals: Sequence[CountTotals] = ()
    index: int = 0

    def draw(self, picture: HostPicture, result: Result) -> NDArray[np.uint8]:
        scene, format, cpu = Scene(self.options), picture.format, CpuDevice()
        scene.update(result, (), [LineOrZone.of(own, self.index) for own in self.totals])
        scene.pixelated = self.regions
        painted = canvas_picture(Painter(cpu).paint(picture, scene, canvas_size(format)))
        return FrameConverter(cpu).rgb(painted, "pixels")[: format.height, : format.width]
