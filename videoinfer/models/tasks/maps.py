"""Outputs that are maps over the model's input: class scores, labels, depths and heat maps."""

import math
from typing import NamedTuple, Self

import numpy as np

from ...devices.base import Array, Shape
from ..settings import HeightWidth


class MapLayout(NamedTuple):
    """How many maps an output has for each image, and whether their axis comes last."""

    channels: int
    channels_last: bool

    @classmethod
    def of(cls, shape: Shape, size: HeightWidth) -> Self | None:
        """The layout whose maps have about the aspect of the input, if there is one."""
        if len(shape) not in (2, 3):
            return None

        def distortion(layout: MapLayout) -> float:
            height, width = layout.sides(shape)
            return abs(math.log2(height * size[1] / (width * size[0])))

        first, last = (shape[0], shape[2]) if len(shape) == 3 else (1, 1)
        usual, other = cls(first, False), cls(last, True)
        # Strides round each side on its own, but leave a square input's maps square.
        slack = 0.1 * (size[0] != size[1])
        best = other if distortion(other) < distortion(usual) - slack else usual
        return best if distortion(best) < 1 else None

    def sides(self, shape: Shape) -> HeightWidth:
        """The height and width of the maps in one image's output."""
        height, width = shape[:2] if self.channels_last else shape[-2:]
        return height, width

    def planar(self, output: Array) -> Array:
        """One image's output, as `[channels, rows, columns]`."""
        if output.ndim == 2:
            return output[None]
        return output.transpose(2, 0, 1) if self.channels_last else output


def content_cells(row: np.void, sides: HeightWidth, size: HeightWidth) -> tuple[slice, slice]:
    """The rows and columns of a map whose centres are not in the padding: at least one of each."""
    x0, y0, x1, y1 = row["content"].tolist()

    def cells(start: int, end: int, count: int, pixels: int) -> slice:
        first, last = ((2 * edge * count + pixels - 1) // (2 * pixels) for edge in (start, end))
        first = min(first, count - 1)
        return slice(first, max(last, first + 1))

    return cells(y0, y1, sides[0], size[0]), cells(x0, x1, sides[1], size[1])


def seen_window(row: np.void) -> tuple[int, int, int, int]:
    """The pixels of the frame that the model saw: after a centre crop, not all the region."""
    seen = row["content"].reshape(2, 2) * row["to_frame"][0] + row["to_frame"][1]
    inside = np.clip(np.rint(seen), 0, row["frame_size"] - [[1], [0]])
    x0, y0, x1, y1 = inside.astype(int).ravel().tolist()
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)
