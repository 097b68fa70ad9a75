"""The report's totals of lines, zones and rules, and its sample of crops."""

import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ...sinks.stored import Cross, Enter, Leave, StoredRecord, as_count_event, as_linger
from .histogram import TimeBin

MAX_CROPS = 24
DWELL_BOUNDS = 1, 3, 10, 30, 60, 300, 1800  # in seconds
# A rule may make up a name for each event. Past this many, further ones are counted as one.
_MAX_NAMES = 1000
_OTHERS = "(other names)"


@dataclass(slots=True)
class SpeedTotals:
    """The speeds of the events that have one, in km/h."""

    events: int = 0
    summed: float = 0
    highest: float = 0

    def count(self, kmh: float | None) -> None:
        if kmh is not None:
            self.add(SpeedTotals(1, kmh, kmh))

    def add(self, other: "SpeedTotals") -> None:
        self.events += other.events
        self.summed += other.summed
        self.highest = max(self.highest, other.highest)

    @property
    def mean(self) -> float | None:
        return self.summed / self.events if self.events else None


@dataclass(slots=True)
class LineTotals:
    """The crossings of one line, by direction. `by_label` counts the crossings both ways."""

    crossings: Counter[str] = field(default_factory=Counter)
    by_label: Counter[str] = field(default_factory=Counter)
    speeds: SpeedTotals = field(default_factory=SpeedTotals)


@dataclass(slots=True)
class ZoneTotals:
    """The visits to one zone.

    Attributes:
        most: Objects at once, in any one source.
        dwell_seconds: Summed over the visits that ended.
        stays: How many of those fall in each span between DWELL_BOUNDS.
    """

    entered: int = 0
    left: int = 0
    most: int = 0
    dwell_seconds: float = 0
    longest_seconds: float = 0
    stays: Counter[int] = field(default_factory=Counter)
    lingered: int = 0
    speeds: SpeedTotals = field(default_factory=SpeedTotals)

    @property
    def is_untracked(self) -> bool:
        """Objects were in it, but with no tracker to tell when they came and went."""
        return bool(self.most and not self.entered and not self.left)

    def count(self, event: Enter | Leave) -> None:
        if isinstance(event, Enter):
            self.entered += 1
        else:
            self.left += 1
            self.dwell_seconds += event.dwell_seconds
            self.longest_seconds = max(self.longest_seconds, event.dwell_seconds)
            self.stays[bisect_right(DWELL_BOUNDS, event.dwell_seconds)] += 1
            self.speeds.count(event.speed_kmh)

    def add(self, other: Self) -> None:
        self.entered += other.entered
        self.left += other.left
        self.most = max(self.most, other.most)
        self.dwell_seconds += other.dwell_seconds
        self.longest_seconds = max(self.longest_seconds, other.longest_seconds)
        self.stays.update(other.stays)
        self.lingered += other.lingered
        self.speeds.add(other.speeds)


class EventCrop(NamedTuple):
    """The picture of an event."""

    source: str
    time: float
    wall_time: float | None
    caption: str
    path: str


class EventTotals:
    """Totals of lines, zones and rules, and a sample of the events that have a crop.

    Attributes:
        of_rules: By type.
        with_crop: How many events had one.
    """

    def __init__(self) -> None:
        self.lines = defaultdict[str, LineTotals](LineTotals)
        self.zones = defaultdict[str, ZoneTotals](ZoneTotals)
        self.of_rules = Counter[str]()
        self.with_crop = 0
        self._crops: dict[str, EventCrop] = {}

    def count(self, record: StoredRecord, time_bin: TimeBin) -> None:
        occupancy = {}
        for event in record.events:
            known = as_count_event(event)
            if isinstance(known, Cross):
                line = self.lines[name := _name_or_others(known.name, self.lines)]
                line.speeds.count(known.speed_kmh)
                line.crossings[known.direction] += 1
                line.by_label[_name_or_others(known.label, line.by_label)] += 1
                time_bin.crossings[known.direction] += 1
                time_bin.at_place("line", name)[known.direction] += 1
            elif known:
                name = _name_or_others(known.name, self.zones)
                self.zones[name].count(known)
                occupancy[name] = known.occupancy
                if isinstance(known, Enter):
                    entries = time_bin.at_place("zone", name)
                    entries[_name_or_others(known.label, entries)] += 1
            elif linger := as_linger(event):
                self.zones[_name_or_others(linger.name, self.zones)].lingered += 1
            else:
                self.of_rules[_name_or_others(str(event.get("type")), self.of_rules)] += 1
            if isinstance(path := event.get("crop"), str):
                self.with_crop += 1
                words = (event.get(key) for key in ("label", "type", "name", "direction"))
                caption = " · ".join(word for word in words if isinstance(word, str))
                self._offer(EventCrop(record.source, record.time, record.wall_time, caption, path))
        # As the frame ends: one that enters was never there together with one that leaves.
        for name, inside in occupancy.items():
            self.zones[name].most = max(self.zones[name].most, inside)

    def add(self, other: Self) -> None:
        for name, line in other.lines.items():
            own = self.lines[_name_or_others(name, self.lines)]
            own.crossings.update(line.crossings)
            own.by_label.update(line.by_label)
            own.speeds.add(line.speeds)
        for name, zone in other.zones.items():
            self.zones[_name_or_others(name, self.zones)].add(zone)
        for kind, count in other.of_rules.items():
            self.of_rules[_name_or_others(kind, self.of_rules)] += count
        self.with_crop += other.with_crop
        for crop in other._crops.values():
            self._offer(crop)

    def _offer(self, crop: EventCrop) -> None:
        self._crops.setdefault(crop.path, crop)
        if len(self._crops) > 4 * MAX_CROPS:
            self._crops = {kept.path: kept for kept in self.crops()}

    def crops(self) -> list[EventCrop]:
        """Those whose paths have the lowest hashes: an even sample, and the same each time."""
        sample = sorted(self._crops.values(), key=lambda crop: zlib.crc32(crop.path.encode()))
        return sorted(sample[:MAX_CROPS], key=lambda c: (c.source, c.wall_time or 0, c.time))


def _name_or_others(name: str, counted: Mapping[str, object]) -> str:
    return name if name in counted or len(counted) < _MAX_NAMES else _OTHERS
