"""Tallies of how two sides' input tensors and raw outputs differ, over many frames."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ...engines.base import Array
from ...models.tasks.base import Task
from ...models.tasks.boxes import DetectTask
from ...models.tasks.instances import SegmentTask
from .tolerances import Tolerance

# Compared even if they are below the confidence, so that frames with no object test something.
_FEWEST_BOXES, _MAX_BOXES = 10, 200
# fp16 may round such a score to nothing.
_NO_SCORE = 1e-4


class Tally(ABC):
    """
    Attributes:
        first: The first frame in which something differed, and what.
    """

    first: tuple[int, str] | None = None
    _broken = False

    def note(self, frame: int, difference: str) -> None:
        self.first = self.first or (frame, difference)

    def fail(self, frame: int, difference: str) -> None:
        """Note a difference that is enough by itself."""
        if not self._broken:
            self.first, self._broken = (frame, difference), True

    @property
    def agrees(self) -> bool:
        return not self._broken

    @property
    @abstractmethod
    def measure(self) -> str: ...


class InputTally(Tally):
    def __init__(self, gains: Array, limits: tuple[float, float]) -> None:
        self._gains, self._limits = gains, limits
        self._worst = self._mean = 0.0

    def add(self, frame: int, found: Array, expected: Array) -> None:
        gains = np.resize(self._gains, len(expected))[:, None, None]
        levels = np.abs(found.astype(np.float32) - expected) / gains
        if not np.isfinite(levels).all():
            self.fail(frame, "the tensor holds NaN or infinity")
            return
        worst, mean = float(levels.max()), float(levels.mean())
        self._worst, self._mean = max(self._worst, worst), max(self._mean, mean)
        if worst > self._limits[0] or mean > self._limits[1]:
            channel, y, x = np.unravel_index(levels.argmax(), levels.shape)
            self.fail(frame, f"off by {worst:.1f} levels at x {x}, y {y} of channel {channel}")

    @property
    def measure(self) -> str:
        return f"off by at most {self._worst:.2f} of 255 levels, and {self._mean:.2f} on average"


def relative_error(found: Array, expected: Array) -> float:
    """The difference's length as a share of the reference's, where that is finite."""
    finite = np.isfinite(expected)
    ours, theirs = found[finite].astype(float), expected[finite].astype(float)
    # The floor keeps an output of all but zeros from making much of little.
    scale = max(float(np.linalg.norm(theirs)), 0.01 * np.sqrt(theirs.size), 1e-9)
    return float(np.nan_to_num(np.linalg.norm(ours - theirs) / scale, nan=np.inf))


class OutputTally(Tally):
    """A detector's boxes are compared as sets, since a top-k in the model may reorder them."""

    def __init__(self, task: Task, tolerance: Tolerance) -> None:
        self._task, self._tolerance = task, tolerance
        self._error: float | None = None
        self._boxes = self._unmatched = 0

    def add(
        self, frame: int, found: Sequence[Array], expected: Sequence[Array], size: tuple[int, int]
    ) -> None:
        task, pairs = self._task, list(zip(found, expected, strict=True))
        if any(np.isfinite(ours).sum() < np.isfinite(theirs).sum() for ours, theirs in pairs):
            self.fail(frame, "an output holds NaN or infinity")
            return
        whole = list(enumerate(pairs))
        if isinstance(task, DetectTask):
            ours, theirs = (task.head.candidates(item, size, 0.0) for item in (found, expected))
            self._match(frame, theirs, ours, task.selector.confidence, "the reference's")
            self._match(frame, ours, theirs, task.selector.confidence, "the engine's")
            whole = whole[1:2] if isinstance(task, SegmentTask) else []
        for index, pair in whole:
            error = relative_error(*pair)
            self._error = max(self._error or 0, error)
            if error > self._tolerance.tensor:
                self.fail(frame, f"output {index} is off by {error:.0%} of its size")

    def _match(self, frame: int, boxes: Array, others: Array, confidence: float, who: str) -> None:
        tolerance, scores = self._tolerance, boxes[:, 4]
        count = np.clip((scores > confidence).sum(), _FEWEST_BOXES, _MAX_BOXES)
        for box in boxes[np.argsort(-scores)[: min(count, (scores > _NO_SCORE).sum())]]:
            slack = max(tolerance.pixels, tolerance.box * (box[2:4] - box[:2]).max())
            # Among weak scores, noise decides the class and moves the box further.
            slack *= 1 if box[4] > confidence else 3
            gaps = np.abs(others - box)
            alike = (gaps[:, :4].max(axis=1) <= slack) & (gaps[:, 4] <= tolerance.score)
            self._boxes += 1
            if not (alike & ((gaps[:, 5] == 0) | (box[4] < 0.5))).any():
                self._unmatched += 1
                label, corners = self._task.names[int(box[5])], box[:4].round().astype(int).tolist()
                self.note(frame, f"{who} {label} {box[4]:.2f} at {corners} of the input is alone")

    @property
    def agrees(self) -> bool:
        return super().agrees and self._unmatched <= self._tolerance.wrong * self._boxes

    @property
    def measure(self) -> str:
        parts = []
        if isinstance(self._task, DetectTask):
            parts.append(f"{self._boxes - self._unmatched} of {self._boxes} boxes before NMS match")
        if self._error is not None:
            parts.append(f"tensors are off by at most {self._error:.2%}")
        return ", and ".join(parts) or "no output could be measured"
