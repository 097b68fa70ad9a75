"""Where a picture goes on a canvas, and how large the drawing on it is."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..frames import PictureFormat


@dataclass(frozen=True)
class Placement:
    """In pixels of the canvas.

    Attributes:
        width: Of the picture. If that or its height is odd, its edge is repeated.
        area: The even corners of all that is not a black bar.
    """

    width: int
    height: int
    area: tuple[int, int, int, int]

    @functools.cached_property
    def text_size(self) -> int:
        return min(max(round(math.sqrt(self.width * self.height) / 58), 13), 96)

    @functools.cached_property
    def line_width(self) -> int:
        return max(round(self.text_size / 6.5), 2)

    def scale(self, size: tuple[int, int]) -> tuple[float, float]:
        """From a frame of this width and height."""
        return self.width / size[0], self.height / size[1]

    def points(self, points: NDArray[np.floating], size: tuple[int, int]) -> NDArray[np.float64]:
        """From `[..., 2]` positions in a frame of this width and height."""
        return np.asarray(points * np.array(self.scale(size)) + self.area[:2])


def canvas_size(format: PictureFormat) -> tuple[int, int]:
    """The shown width and height, rounded up to even numbers as NV12 needs."""
    return format.width + format.width % 2, format.height + format.height % 2


@functools.lru_cache(maxsize=1024)
def placement_of(format: PictureFormat, size: tuple[int, int]) -> Placement:
    if canvas_size(format) == size:
        return Placement(format.width, format.height, (0, 0, *size))
    scale = min(size[0] / format.width, size[1] / format.height)
    width, height = (2 * max(round(side * scale / 2), 1) for side in (format.width, format.height))
    left, top = (size[0] - width) // 4 * 2, (size[1] - height) // 4 * 2
    return Placement(width, height, (left, top, left + width, top + height))
