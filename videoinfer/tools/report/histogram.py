"""Counts over time, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise
from statistics import median_low
from typing import Self

MAX_BINS = 120
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
# In milliseconds. Each divides the next, so that bins merge exactly.
_WIDTHS = [100, 500, 1000, 5000, 10_000, 30_000, MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE]
_WIDTHS += [HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY]


@dataclass(slots=True)
class TimeBin:
    """The counts of one span of time.

    Attributes:
        objects: By label.
        tracks: By label, those that were first seen in it.
        crossings: By direction.
        at_places: By kind and name, a line's crossings by direction or a zone's entries by label.
    """

    frames: int = 0
    objects: Counter[str] = field(default_factory=Counter)
    tracks: Counter[str] = field(default_factory=Counter)
    crossings: Counter[str] = field(default_factory=Counter)
    at_places: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)

    def at_place(self, kind: str, name: str) -> Counter[str]:
        return self.at_places.setdefault((kind, name), Counter())

    def add(self, other: Self) -> None:
        self.frames += other.frames
        self.objects.update(other.objects)
        self.tracks.update(other.tracks)
        self.crossings.update(other.crossings)
        for place, counts in other.at_places.items():
            self.at_place(*place).update(counts)


class TimeHistogram:
    """Counts over time in a bounded number of bins, which widen as the span grows.

    With a `zone`, bins are aligned to its clock as that stood at the time `aligned_at`.

    Attributes:
        bins: By their numbers. Those without a frame are absent.
        watched: The numbers of those in which frames came, even if all were skipped.
    """

    def __init__(self, zone: tzinfo | None = None, aligned_at: float = 0) -> None:
        self.zone, self.width_ms = zone, _WIDTHS[0]
        self.bins: dict[int, TimeBin] = {}
        self.watched: set[int] = set()
        offset = datetime.fromtimestamp(aligned_at, zone).utcoffset() if zone else None
        self._offset_seconds = (offset or timedelta()).total_seconds()

    def _ms(self, seconds: float) -> int:
        return round((seconds + self._offset_seconds) * 1000)

    def start_of(self, number: int) -> float:
        return number * self.width_ms / 1000 - self._offset_seconds

    def at(self, seconds: float) -> TimeBin:
        return self._at(self._ms(seconds))

    def watch(self, first: float, last: float) -> None:
        """Frames came all the while between these times."""
        while (last - first) * 1000 > MAX_BINS * self.width_ms:
            self._widen()
        width = self.width_ms
        self.watched.update(range(self._ms(first) // width, self._ms(last) // width + 1))

    def _at(self, ms: int) -> TimeBin:
        while (number := ms // self.width_ms) not in self.bins:
            numbers = [number, *self.bins]
            if max(numbers) - min(numbers) < MAX_BINS:
                self.bins[number] = TimeBin()
            else:
                self._widen()
        return self.bins[number]

    def add(self, other: Self) -> None:
        while self.width_ms < other.width_ms:
            self._widen()
        for number, time_bin in other.bins.items():
            self._at(number * other.width_ms).add(time_bin)
        self.watched.update(number * other.width_ms // self.width_ms for number in other.watched)

    def close_gaps(self) -> None:
        """Bins that are shorter than the time between records would be drawn as a comb."""
        while len(self.bins) > 2:
            if median_low(b - a for a, b in pairwise(sorted(self.bins))) == 1:
                return
            self._widen()

    def total(self) -> TimeBin:
        total = TimeBin()
        for time_bin in self.bins.values():
            total.add(time_bin)
        return total

    def _widen(self) -> None:
        wider = next((width for width in _WIDTHS if width > self.width_ms), 2 * self.width_ms)
        factor, narrow = wider // self.width_ms, self.bins
        self.width_ms, self.bins = wider, {}
        self.watched = {number // factor for number in self.watched}
        for number, time_bin in narrow.items():
            self.bins.setdefault(number // factor, TimeBin()).add(time_bin)
