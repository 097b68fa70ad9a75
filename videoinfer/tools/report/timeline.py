"""Counts over time in a bounded number of steps, which widen as the span grows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

MAX_STEPS = 120
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
# In milliseconds. Each divides the next, so that steps merge exactly.
_WIDTHS = [100, 500, 1000, 5000, 10_000, 30_000, MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE]
_WIDTHS += [HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY]


@dataclass(slots=True)
class Step:
    """
    Attributes:
        objects: By label.
        tracks: By label, those that were first seen in it.
        crossings: By direction.
    """

    frames: int = 0
    objects: Counter[str] = field(default_factory=Counter)
    tracks: Counter[str] = field(default_factory=Counter)
    crossings: Counter[str] = field(default_factory=Counter)

    def add(self, other: Step) -> None:
        self.frames += other.frames
        self.objects.update(other.objects)
        self.tracks.update(other.tracks)
        self.crossings.update(other.crossings)


class Timeline:
    """Step `n` starts at `n * width_ms`. Those without a frame are absent."""

    def __init__(self) -> None:
        self.width_ms = _WIDTHS[0]
        self.steps: dict[int, Step] = {}

    def at(self, seconds: float) -> Step:
        return self._at(round(seconds * 1000))

    def _at(self, ms: int) -> Step:
        while (number := ms // self.width_ms) not in self.steps:
            numbers = [number, *self.steps]
            if max(numbers) - min(numbers) < MAX_STEPS:
                self.steps[number] = Step()
            else:
                self._widen()
        return self.steps[number]

    def add(self, other: Timeline) -> None:
        while self.width_ms < other.width_ms:
            self._widen()
        for number, step in other.steps.items():
            self._at(number * other.width_ms).add(step)

    def close_gaps(self) -> None:
        """Steps that are shorter than the time between records would be drawn as a comb."""
        while len(self.steps) > 2:
            if median_low(b - a for a, b in pairwise(sorted(self.steps))) == 1:
                return
            self._widen()

    def total(self) -> Step:
        total = Step()
        for step in self.steps.values():
            total.add(step)
        return total

    def _widen(self) -> None:
        wider = next((width for width in _WIDTHS if width > self.width_ms), 2 * self.width_ms)
        factor, narrow = wider // self.width_ms, self.steps
        self.width_ms, self.steps = wider, {}
        for number, step in narrow.items():
            self.steps.setdefault(number // factor, Step()).add(step)
