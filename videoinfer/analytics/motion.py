"""Tells a still scene from a moving one, by the mean brightness of a grid of cells."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ..frames import PictureFormat
from ..models.converter import grid_of


class MotionOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `motion`. See docs/reference/lua.md."""

    threshold: Annotated[float, Meta(gt=0, le=255)] = 8.0
    min_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    hold_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 1.0
    refresh_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 5.0


class MotionGate:
    """Decides which of one source's frames have enough motion for the models to see them.

    Frames come in order. `box` is the part to watch, in fractions of the frame.

    Attributes:
        rest_seconds: For how long frames were held back before the last one that passed.
    """

    def __init__(self, options: MotionOptions, box: tuple[float, ...]) -> None:
        self._options, self._box = options, box
        self._window: tuple[PictureFormat, tuple[slice, slice]] | None = None
        # The cells when they last differed, so that even the slowest change adds up.
        self._reference: NDArray[np.float32] = np.empty((0, 0), np.float32)
        self._moved_at = self._passed_at = -math.inf
        self.rest_seconds = self._resting_seconds = 0.0

    def passes(self, format: PictureFormat, cells: NDArray[np.float32], seconds: float) -> bool:
        """Whether the models should see this frame. `cells` are in levels from 0 to 255."""
        options, cells = self._options, cells[self._cells_in_box(format)]
        if cells.shape != self._reference.shape or (
            np.count_nonzero(np.abs(cells - self._reference) > options.threshold)
            >= max(1, options.min_share * cells.size)
        ):
            self._reference, self._moved_at = cells.copy(), seconds
        elif (
            round(seconds - self._moved_at, 6) > options.hold_seconds
            and round(seconds - self._passed_at, 6) < options.refresh_seconds
        ):
            self._resting_seconds = seconds - self._passed_at
            return False
        self._passed_at = seconds
        self.rest_seconds, self._resting_seconds = self._resting_seconds, 0.0
        return True

    @property
    def is_open(self) -> bool:
        """Whether the last frame passed, and not just as a refresh."""
        held_seconds = round(self._passed_at - self._moved_at, 6)
        return not self._resting_seconds and held_seconds <= self._options.hold_seconds

    def _cells_in_box(self, format: PictureFormat) -> tuple[slice, slice]:
        if not self._window or self._window[0] is not format:
            shown = np.multiply(self._box, (format.width, format.height) * 2)
            near, far = np.reshape(format.window, (2, 2))
            shares = (format.stored_boxes(shown).reshape(2, 2) - near) / (far - near)
            corners = (shares.clip(0, 1) * grid_of(format)[::-1]).round(6)
            (left, top), (right, bottom) = np.floor(corners[0]), np.ceil(corners[1])
            self._window = format, np.s_[int(top) : int(bottom), int(left) : int(right)]
        return self._window[1]

    def to_data(self) -> dict[str, Any]:
        """A snapshot. It needs no copy, since the reference is replaced and never written to."""
        times = {"moved_at": self._moved_at, "passed_at": self._passed_at}
        return {"reference": self._reference, "resting_seconds": self._resting_seconds, **times}

    def restore(self, data: dict[str, Any]) -> None:
        self._reference, self._resting_seconds = data["reference"], data["resting_seconds"]
        self._moved_at, self._passed_at = data["moved_at"], data["passed_at"]
