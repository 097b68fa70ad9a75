"""Cuts lines of text into a recogniser's rows, and joins what it reads in them.

A line that is too long for the input is not squeezed, since that would make it unreadable. It is
read through windows that overlap and begin on whole steps, so that their steps can be joined. One
size of input then serves lines of every length, in one batch.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import cast

import numpy as np

from ..devices.base import Array
from ..frames import PictureFormat
from ..models.crops import crop_rows
from ..models.preprocess import whole_pixels
from ..models.settings import HeightWidth
from ..models.tasks.text import Reading, Steps, TextTask
from ..results import Prediction
from ..util.oriented import along_text, enclosing, from_corners, turned, upright

# Of a window. For PaddleOCR that is five letters or so, or nearly three Chinese characters.
_OVERLAP = 0.4
# A line is taken to be at least so high for its length, which bounds the number of its windows.
_MIN_ASPECT = 1 / 400
# An upright box that is no taller than this for its width may be a single narrow character.
_MAX_CHARACTER_ASPECT = 3
# Most text is upright, and 986 reads well both ways. So a line that is read upside down must score
# this much more than it did upright, and than a guess does.
_UPSIDE_DOWN_MARGIN, _GUESS = 0.1, 0.7


class TextLines:
    """The rows in which a recogniser reads some boxes.

    Args:
        obb: The boxes' oriented ones, if they have any, which are then read along their length.
        pad: Widens each side by this share of the box.

    Attributes:
        rows: For the model.
        owners: Each row's box.
    """

    def __init__(
        self,
        task: TextTask,
        format: PictureFormat,
        size: HeightWidth,
        xyxy: Array,
        obb: Array | None = None,
        pad: float = 0,
    ) -> None:
        self._task, self._format, self._size = task, format, size
        self._overlap = round(_OVERLAP * task.step_count)
        if obb is None:
            lines = from_corners(whole_pixels(xyxy.astype(float), format, pad))
            owners = np.arange(len(lines))
        else:
            lines, owners = _directions(obb * [1, 1, 1 + 2 * pad, 1 + 2 * pad, 1])
        self._boxes, self._read_one_way = lines[: len(xyxy)], np.bincount(owners) == 1
        # For each box, the reading so far, and the score that another needs to replace it.
        self._best: list[tuple[Reading | None, float]] = [(None, 0.0)] * len(xyxy)
        self._cut(lines, owners)

    def _cut(self, lines: Array, owners: Array) -> None:
        windows, counts = self._windows(lines, self._size)
        settings = self._task.settings
        self.rows = crop_rows(self._format, enclosing(windows), self._size, settings, obb=windows)
        self.owners = owners.repeat(counts)
        self._lines = list(zip(owners.tolist(), counts.tolist(), strict=True))

    def _windows(self, lines: Array, size: HeightWidth) -> tuple[Array, Array]:
        """Those of all the lines, end to end, and how many each has."""
        if self._task.settings.resize != "fit_height":
            return lines, np.ones(len(lines), np.int64)
        lines[:, 3] = np.maximum(lines[:, 3], np.maximum(lines[:, 2] * _MIN_ASPECT, 1))
        span = lines[:, 3] * size[1] / size[0]
        hop = span * (1 - self._overlap / self._task.step_count)
        counts = 1 + np.maximum(np.ceil((lines[:, 2] - span) / hop - 1e-6), 0).astype(np.int64)
        windows = lines.repeat(counts, axis=0)
        places = np.arange(len(windows)) - (counts.cumsum() - counts).repeat(counts)
        starts, (length, angle) = places * hop.repeat(counts), windows[:, [2, 4]].T
        windows[:, 2] = np.minimum(span.repeat(counts), length - starts)
        shifts = starts + (windows[:, 2] - length) / 2
        windows[:, :2] += shifts[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
        return windows, counts

    def answers(self, readings: Sequence[object]) -> list[Prediction | None]:
        """For each box, from the readings of its rows. Those may be of several frames in turn."""
        remaining, limit = iter(readings), self._task.settings.confidence
        return [
            dict(reading) if reading and reading["score"] > limit else None
            for _ in range(len(readings) // len(self.rows))
            for reading, _ in self._surest(remaining)
        ]

    def turn_over(self, readings: Sequence[object]) -> bool:
        """Whether any lines were read with doubt. If so, `rows` become those, upside down."""
        best = [
            (reading, max(score, _GUESS) + _UPSIDE_DOWN_MARGIN)
            for reading, score in self._surest(iter(readings))
        ]
        doubtful = np.flatnonzero(self._read_one_way & [needed < 1 for _, needed in best])
        if len(doubtful):
            self._best = best
            self._cut(turned(self._boxes[doubtful], 2), doubtful)
        return bool(len(doubtful))

    def _surest(self, readings: Iterator[object]) -> list[tuple[Reading | None, float]]:
        best = self._best.copy()
        for box, count in self._lines:
            reading = self._joined(*cast(Iterator[Reading], islice(readings, count)))
            if reading["score"] > best[box][1]:
                best[box] = reading, reading["score"]
        return best

    def _joined(self, first: Reading, *others: Reading) -> Reading:
        steps = first.steps
        for other in others:
            start = len(steps) - self._overlap
            seam = self._seam(steps[start:], other.steps)
            steps = steps[: start + seam] + other.steps[seam:]
        return self._task.reading(steps) if others else first

    def _seam(self, left: Steps, right: Steps) -> int:
        """The step of their overlap at which to change from one window to the next.

        Each sees least at its edge, and may place a character a step earlier or later than the
        other. So it is near the middle: best at a character that both have, or else at a blank.
        """

        def cost(step: int) -> float:
            own, other = left[step][1], right[step][1]
            doubt = 1 if own != other else 0.25 if own == self._task.blank else 0
            return abs(step + 0.5 - len(left) / 2) + doubt * len(left)

        return min(range(len(left)), key=cost, default=0)


def _directions(boxes: Array) -> tuple[Array, Array]:
    """Each way in which a box is read, as a box whose width runs that way, and the row of each.

    Nothing in a tall box tells whether its text runs up or down, so the surer reading decides.
    """
    level, along = upright(boxes), along_text(boxes)
    is_tall = along[:, 2] != level[:, 2]
    if not is_tall.any():
        return level, np.arange(len(boxes))
    is_narrow = is_tall & (level[:, 3] < _MAX_CHARACTER_ASPECT * level[:, 2])
    lines = np.vstack([along, turned(along[is_tall], 2), level[is_narrow]])
    return lines, np.r_[: len(boxes), np.flatnonzero(is_tall), np.flatnonzero(is_narrow)]
