"""One result drawn on its own frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..analytics.counting import CountTotals
from ..devices.base import CpuDevice
from ..frames import HostPicture, Layout, picture_format, yuv_to_rgb
from ..models.converter import FrameConverter
from ..results import Result
from . import DrawOptions
from .canvas import canvas_size
from .painter import Painter
from .regions import ANYWHERE, Regions
from .scene import LineOrZone, Scene


@dataclass(frozen=True, slots=True)
class StillOverlay:
    """What a video would draw on a frame that its result does not hold. It is an `Overlay`.

    Attributes:
        totals: Those of the lines and zones in the frame's batch, in which `index` is its place.
    """

    options: DrawOptions = field(default_factory=DrawOptions)
    regions: Regions = ANYWHERE
    totals: Sequence[CountTotals] = ()
    index: int = 0

    def draw(self, picture: HostPicture, result: Result) -> NDArray[np.uint8]:
        scene, format, cpu = Scene(self.options), picture.format, CpuDevice()
        scene.update(result, (), [LineOrZone.of(own, self.index) for own in self.totals])
        scene.pixelated = self.regions
        width, height = size = canvas_size(format)
        nv12 = Painter(cpu).paint(picture, scene, size)
        planes = nv12[:height, :, None], nv12[height:].reshape(height // 2, width // 2, 2)
        to_rgb = yuv_to_rgb("bt709", full_range=False)
        painted = HostPicture(picture_format(Layout((1, 2), 1, (1, 1)), size, to_rgb), planes)
        return FrameConverter(cpu).rgb(painted, "pixels")[: format.height, : format.width]
