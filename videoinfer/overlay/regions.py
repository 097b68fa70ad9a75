"""The parts of one frame that must be pixelated, and pixelating them in a host image."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from ..results import Objects

# Left, top, right and bottom, in fractions of the frame.
Box = tuple[float, float, float, float]
FRAME: Box = 0, 0, 1, 1
_MAX_CELLS, _MIN_CELL_PIXELS = 8, 8


@dataclass(frozen=True, slots=True)
class Regions:
    """Where pixelated objects may be in one frame.

    Attributes:
        labelled: Each region with its object's label. None if they may be anywhere.
    """

    labelled: Sequence[tuple[str, Box]] | None

    def boxes(self, labels: Collection[str]) -> list[Box]:
        """What an output that pixelates these labels must cover."""
        if self.labelled is None:
            return [FRAME] if labels else []
        return [box for label, box in self.labelled if label in labels]


ANYWHERE = Regions(None)


def mosaic_cells(sides: NDArray[np.float64]) -> NDArray[np.int32]:
    """Cells across and down. They grow with the region, so a near face is hidden as a far one."""
    cell = np.maximum(sides.max(axis=-1, keepdims=True) / _MAX_CELLS, _MIN_CELL_PIXELS)
    return np.asarray(np.maximum(sides // cell, 1), np.int32)


def is_hidden(
    objects: Objects, size: tuple[int, int], labels: Collection[str], covered: Sequence[Box]
) -> list[bool]:
    """For each object in a frame of this size, whether its attributes must not be shown.

    A plate's number or a face's name would tell what the mosaic hides.
    """
    boxes = (objects.xyxy / np.tile(size, 2)).clip(0, 1)[:, None]
    regions = np.reshape(covered, (-1, 4))
    inside = (boxes[..., :2] >= regions[:, :2]) & (boxes[..., 2:] <= regions[:, 2:])
    flags = zip(objects.labels.tolist(), inside.all(axis=2).any(axis=1).tolist(), strict=True)
    return [label in labels or is_inside for label, is_inside in flags]


def pixelate(image: NDArray[np.uint8], covered: Sequence[Box], window: Box = FRAME) -> None:
    """In place, in an interleaved image that shows this window of the frame."""
    size = np.array(image.shape[1::-1])
    corners = (np.reshape(covered, (-1, 2, 2)) - window[:2]) / np.subtract(window[2:], window[:2])
    corners *= size
    # The coarsest last, or a small region would show finer detail inside a large one.
    for near, far in sorted(corners, key=lambda pair: (pair[1] - pair[0]).max()):
        start, end = (
            np.floor(near).clip(0, size).astype(int),
            np.ceil(far).clip(0, size).astype(int),
        )
        if (end > start).all():
            part = image[start[1] : end[1], start[0] : end[0]]
            cells = np.maximum(mosaic_cells(far - near) * (end - start) // np.ceil(far - near), 1)
            small = cv2.resize(part, cells.astype(int).tolist(), interpolation=cv2.INTER_AREA)
            part[:] = cv2.resize(small, (end - start).tolist(), interpolation=cv2.INTER_NEAREST)
