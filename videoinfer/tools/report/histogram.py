"""Counts over time, in bounded memory."""

import time
from collections import Counter
from copy import copy
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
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

    With a `zone`, bins are aligned to its clock. Those of over an hour follow that clock through a
    change of summer time, and shorter ones keep their length.

    Attributes:
        bins: By their numbers. Those without a frame are absent.
        watched: The numbers of those in which frames came, even if all were skipped.
    """

    def __init__(self, zone: tzinfo | None = None) -> None:
        self.zone, self.width_ms = zone, _WIDTHS[0]
        self.bins: dict[int, TimeBin] = {}
        self.watched: set[int] = set()
        self._odd_seconds = self._utc_offset(time.time()) % 3600 if zone else 0

    def _utc_offset(self, seconds: float) -> float:
        offset = datetime.fromtimestamp(seconds, self.zone).utcoffset()
        return offset.total_seconds() if offset else 0

    def _number(self, seconds: float) -> int:
        is_local = self.zone and self.width_ms > HOUR
        offset = self._utc_offset(seconds) if is_local else self._odd_seconds
        return round((seconds + offset) * 1000) // self.width_ms

    def start_of(self, number: int) -> float:
        seconds = number * self.width_ms / 1000
        if self.zone and self.width_ms > HOUR:
            return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=self.zone).timestamp()
        return seconds - self._odd_seconds

    def at(self, seconds: float) -> TimeBin:
        while (number := self._number(seconds)) not in self.bins:
            numbers = [number, *self.bins]
            if max(numbers) - min(numbers) < MAX_BINS:
                self.bins[number] = TimeBin()
            else:
                self._widen()
        return self.bins[number]

    def watch(self, first: float, last: float) -> None:
        """Frames came all the while between these times."""
        while (last - first) * 1000 > MAX_BINS * self.width_ms:
            self._widen()
        self.watched.update(range(self._number(first), self._number(last) + 1))

    def add(self, other: Self) -> None:
        while self.width_ms < other.width_ms:
            self._widen()
        for number, time_bin in other.bins.items():
            self.at(other.start_of(number)).add(time_bin)
        self.watched.update(self._number(other.start_of(number)) for number in other.watched)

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
        narrow = copy(self)
        self.width_ms = next((ms for ms in _WIDTHS if ms > self.width_ms), 2 * self.width_ms)
        self.bins, self.watched = {}, set()
        self.add(narrow)
