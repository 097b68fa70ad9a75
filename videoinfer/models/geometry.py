"""The sizes in which a model takes its input."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..devices.base import Shape
from ..engines.base import InputSpec
from ..errors import SettingsError
from .settings import Settings


@dataclass(frozen=True)
class InputSizes:
    """The sizes, as height and width, in which a model takes its input.

    Attributes:
        stride: For a model with free height and width, what both must be multiples of.
        focus: Whether each 2x2 block of pixels is folded into channels, as YOLOv5's Focus does.
    """

    largest: tuple[int, int]
    stride: int | None = None
    focus: bool = False

    @classmethod
    def of(cls, image: InputSpec, settings: Settings) -> InputSizes:
        focus = image.channels == 12
        asked = settings.size
        if image.height and image.width:
            fixed = image.height * (1 + focus), image.width * (1 + focus)
            if asked not in (None, fixed):
                raise SettingsError(f"size is {asked}, but the model is fixed at {fixed}")
            return cls(fixed, None, focus)
        stride = settings.stride or 32
        height, width = asked or (640, 640)
        # A pair that is not square is taken literally, and only detectors like other shapes.
        fitted = height == width and settings.task in (None, "detect", "segment", "pose")
        # RT-DETR is trained on squares alone.
        fitted &= settings.head != "rtdetr"
        if fitted and (height % stride or width % stride):
            raise SettingsError(f"size is {asked}, but must be a multiple of {stride}")
        return cls((height, width), stride if fitted else None, focus)

    def fitting(self, width: float, height: float) -> tuple[int, int]:
        """The smallest input that holds a picture of this shape at the model's resolution."""
        if self.stride is None:
            return self.largest
        scale = self.largest[0] / max(width, height)
        rows, columns = (
            math.ceil(max(1, round(side * scale)) / self.stride) for side in (height, width)
        )
        return max(rows * self.stride, self.smallest[0]), max(
            columns * self.stride, self.smallest[1]
        )

    @property
    def usual(self) -> tuple[int, int]:
        return self.fitting(16, 9)

    @property
    def smallest(self) -> tuple[int, int]:
        if self.stride is None:
            return self.largest
        # Any thinner, and there are fewer anchors than the 300 that NMS-free models pick from.
        side = min(math.ceil(128 / self.stride) * self.stride, self.largest[0])
        return side, side

    def tensor_shape(self, size: tuple[int, int]) -> Shape:
        return (12, size[0] // 2, size[1] // 2) if self.focus else (3, *size)
