"""Where a region of a picture goes in a model's input, and the way back."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..devices.base import Shape
from ..engines.base import InputSpec
from ..errors import SettingsError
from ..pictures import Matrix, PictureFormat
from .settings import Resize, Settings

Box = tuple[float, float, float, float]
PixelBox = tuple[int, int, int, int]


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
        if height % stride or width % stride:
            raise SettingsError(f"size is {asked}, but must be a multiple of {stride}")
        # A pair that is not square is taken literally.
        return cls((height, width), stride if height == width else None, focus)

    def fitting(self, width: float, height: float) -> tuple[int, int]:
        """The smallest input that holds a picture of this shape at the model's resolution."""
        if self.stride is None:
            return self.largest
        scale = self.largest[0] / max(width, height)
        rows, columns = (
            math.ceil(max(1, round(side * scale)) / self.stride) for side in (height, width)
        )
        return rows * self.stride, columns * self.stride

    @property
    def usual(self) -> tuple[int, int]:
        return self.fitting(16, 9)

    @property
    def smallest(self) -> tuple[int, int]:
        return self.largest if self.stride is None else (self.stride, self.stride)

    def tensor_shape(self, size: tuple[int, int]) -> Shape:
        return (12, size[0] // 2, size[1] // 2) if self.focus else (3, *size)


@dataclass(frozen=True, eq=False)
class Placement:
    """One region of the pictures of one format, in an input of one size.

    Attributes:
        size: The input's height and width.
        region: What is shown of the frame.
        content: The input pixels that show it; the rest are padding.
        to_frame: `[3, 3]` from input to frame positions, a scale and an offset.
        to_stored: `[3, 3]` from input to stored positions, with any turn, mirror and pixel aspect.
        stored_bounds: The stored pixels that the region touches.
    """

    format: PictureFormat
    size: tuple[int, int]
    region: Box
    content: PixelBox
    to_frame: Matrix
    to_stored: Matrix
    stored_bounds: PixelBox


def place(
    format: PictureFormat, size: tuple[int, int], resize: Resize, region: Box | None = None
) -> Placement:
    """Fit a region that lies inside the frame, by default all of it, into an input."""
    x0, y0, x1, y1 = region = region or (0, 0, format.width, format.height)
    height, width = rows, columns = size
    if resize != "stretch":
        # Whole pixels, as in the resize-then-pad that detectors are trained with.
        scale = min(width / (x1 - x0), height / (y1 - y0))
        columns, rows = max(1, round((x1 - x0) * scale)), max(1, round((y1 - y0) * scale))
    left, top = ((width - columns) // 2, (height - rows) // 2) if resize == "letterbox" else (0, 0)

    across, down = (x1 - x0) / columns, (y1 - y0) / rows
    to_frame = np.array([[across, 0, x0 - left * across], [0, down, y0 - top * down], [0, 0, 1]])
    corners = (format.to_stored @ [[x0, x1], [y0, y1], [1, 1]])[:2].round(6)
    low = np.clip(np.floor(corners.min(axis=1)), 0, np.subtract(format.stored_size, 1))
    high = np.clip(np.ceil(corners.max(axis=1)), low + 1, format.stored_size)
    return Placement(
        format,
        size,
        region,
        (left, top, left + columns, top + rows),
        to_frame,
        format.to_stored @ to_frame,
        (int(low[0]), int(low[1]), int(high[0]), int(high[1])),
    )
