"""Reads every record once, a line at a time, and keeps only counts, in bounded memory."""

import heapq
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise
from operator import attrgetter
from statistics import median_low
from typing import NamedTuple, Self

from ...sinks.stored import Cross, Enter, Leave, StoredRecord, as_count_event, as_record, text_in
from .inventory import FolderSource, Inventory, lines_of, open_results

MAX_BINS = 120
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
# In milliseconds. Each divides the next, so that bins merge exactly.
_WIDTHS = [100, 500, 1000, 5000, 10_000, 30_000, MINUTE, 5 * MINUTE, 10 * MINUTE, 30 * MINUTE]
_WIDTHS += [HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY]

MAX_CROPS = 24
DWELL_BOUNDS = 1, 3, 10, 30, 60, 300, 1800  # in seconds
# A rule may make up a name for each event. Past this many, further ones are counted as one.
_MAX_NAMES = 1000
_OTHERS = "(other names)"

MAX_DETAILED = 24
# Past this, tracks get the labels that they have mostly had so far, which bounds memory.
_MAX_VOTES = 10_000
# Past twice as many, only the commonest texts are counted on.
_MAX_TEXTS = 10_000

_label, _track, _zones = attrgetter("label"), attrgetter("track_id"), attrgetter("zones")
_attributes = attrgetter("attributes")
_track_and_label = attrgetter("track_id", "label")


@dataclass(slots=True)
class TimeBin:
    """The counts of one span of time.

    Attributes:
        objects: By label.
        tracks: By label, those that were first seen in it.
        crossings: By direction.
    """

    frames: int = 0
    objects: Counter[str] = field(default_factory=Counter)
    tracks: Counter[str] = field(default_factory=Counter)
    crossings: Counter[str] = field(default_factory=Counter)

    def add(self, other: Self) -> None:
        self.frames += other.frames
        self.objects.update(other.objects)
        self.tracks.update(other.tracks)
        self.crossings.update(other.crossings)


class TimeHistogram:
    """Counts over time in a bounded number of bins, which widen as the span grows.

    Bin `n` starts at `n * width_ms`. Those without a frame are absent.
    """

    def __init__(self) -> None:
        self.width_ms = _WIDTHS[0]
        self.bins: dict[int, TimeBin] = {}

    def at(self, seconds: float) -> TimeBin:
        return self._at(round(seconds * 1000))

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
        for number, time_bin in narrow.items():
            self.bins.setdefault(number // factor, TimeBin()).add(time_bin)


@dataclass(slots=True)
class LineTotals:
    """The crossings of one line, by direction. `by_label` counts the crossings both ways."""

    crossings: Counter[str] = field(default_factory=Counter)
    by_label: Counter[str] = field(default_factory=Counter)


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

    def add(self, other: Self) -> None:
        self.entered += other.entered
        self.left += other.left
        self.most = max(self.most, other.most)
        self.dwell_seconds += other.dwell_seconds
        self.longest_seconds = max(self.longest_seconds, other.longest_seconds)
        self.stays.update(other.stays)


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
                line = self.lines[_fitting(known.name, self.lines)]
                line.crossings[known.direction] += 1
                line.by_label[_fitting(known.label, line.by_label)] += 1
                time_bin.crossings[known.direction] += 1
            elif known:
                name = _fitting(known.name, self.zones)
                self.zones[name].count(known)
                occupancy[name] = known.occupancy
            else:
                self.of_rules[_fitting(str(event.get("type")), self.of_rules)] += 1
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
            own = self.lines[_fitting(name, self.lines)]
            own.crossings.update(line.crossings)
            own.by_label.update(line.by_label)
        for name, zone in other.zones.items():
            self.zones[_fitting(name, self.zones)].add(zone)
        for kind, count in other.of_rules.items():
            self.of_rules[_fitting(kind, self.of_rules)] += count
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


def _fitting(name: str, counted: Mapping[str, object]) -> str:
    return name if name in counted or len(counted) < _MAX_NAMES else _OTHERS


class TextTotals:
    """How often each text was read, and where first."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.first: dict[str, tuple[str, float, float | None]] = {}

    def count(self, record: StoredRecord) -> None:
        for attributes in filter(None, [record.attributes, *map(_attributes, record.objects)]):
            if text := text_in(attributes):
                self.counts[text] += 1
                self.first.setdefault(text, (record.source, record.time, record.wall_time))
        self._limit()

    def add(self, other: Self) -> None:
        self.counts.update(other.counts)
        for text, place in other.first.items():
            self.first.setdefault(text, place)
        self._limit()

    def _limit(self) -> None:
        if len(self.counts) > 2 * _MAX_TEXTS:
            self.counts = Counter(dict(self.counts.most_common(_MAX_TEXTS)))
            self.first = {text: self.first[text] for text in self.counts}


class _TrackCounts:
    """Counts each track once, at the time of its first box and under its commonest label."""

    def __init__(self, histogram: TimeHistogram) -> None:
        self._histogram = histogram
        # One bit for each id, since a camera can have millions. Trackers count them up.
        self._words = defaultdict[int, int](int)
        self._in_last_frame: set[int | None] = set()
        self._starts: dict[int | None, float] = {}
        self._votes = Counter[tuple[int | None, str]]()

    def add(self, record: StoredRecord, seconds: float) -> None:
        present = set(map(_track, record.objects))
        arrived, self._in_last_frame = present - self._in_last_frame, present
        for track in arrived:
            if track is not None:
                word, bit = divmod(track, 1024)
                if not self._words[word] >> bit & 1:
                    self._words[word] |= 1 << bit
                    self._starts[track] = seconds
        self._votes.update(map(_track_and_label, record.objects))
        if len(self._votes) > _MAX_VOTES:
            self.flush()

    def flush(self) -> None:
        for (track, label), _ in self._votes.most_common():
            if track in self._starts:
                self._histogram.at(self._starts.pop(track)).tracks[label] += 1
        self._votes.clear()


def _starts_a_run(record: StoredRecord, before: StoredRecord) -> bool:
    """A live source's frames and times start again in each run, as ids do in older results."""
    if record.wall_time is None or before.wall_time is None:
        return False
    return record.frame <= before.frame or record.wall_time - record.time > before.wall_time + 1


@dataclass(slots=True)
class SourceTotals:
    """A source's row in the page's table: the little that is kept of every source.

    Attributes:
        seconds: The time between the first and last record, summed over a camera's runs.
    """

    source: FolderSource
    seconds: float = 0.0
    frames: int = 0
    failed_frames: int = 0
    first_error: str | None = None
    objects: int = 0
    tracks: int = 0
    crossings_in: int = 0
    crossings_out: int = 0


class SourceCounts:
    """Counts one source's records. `row` is complete after `finish`."""

    def __init__(self, source: FolderSource) -> None:
        self.row = SourceTotals(source)
        self.histogram, self.events, self.texts = TimeHistogram(), EventTotals(), TextTotals()
        self._tracks = _TrackCounts(self.histogram)
        self._max_inside = Counter[str]()
        self._last: StoredRecord | None = None
        if source.stats:
            # The records do not tell of a line that nothing crossed.
            self.events.lines |= {name: LineTotals() for name in source.stats.lines}
            self.events.zones |= {name: ZoneTotals() for name in source.stats.zones}

    def count(self, record: StoredRecord) -> None:
        before, self._last = self._last, record
        if before and _starts_a_run(record, before):
            self._tracks.flush()
            self._tracks = _TrackCounts(self.histogram)
        elif before:
            self.row.seconds += record.time - before.time
        if record.error is not None:
            self.row.failed_frames += 1
            self.row.first_error = self.row.first_error or record.error
            return
        seconds = record.time if record.wall_time is None else record.wall_time
        self._tracks.add(record, seconds)
        time_bin = self.histogram.at(seconds)
        time_bin.frames += 1
        time_bin.objects.update(map(_label, record.objects))
        self.texts.count(record)
        if record.events:
            self.events.count(record, time_bin)
        if any(map(_zones, record.objects)):
            self._max_inside |= Counter(chain.from_iterable(map(_zones, record.objects)))

    def finish(self) -> None:
        self._tracks.flush()
        row, total = self.row, self.histogram.total()
        row.frames = total.frames
        row.objects, row.tracks = total.objects.total(), total.tracks.total()
        row.crossings_in, row.crossings_out = total.crossings["in"], total.crossings["out"]
        # Without a tracker a zone has no events, and only the objects tell of it.
        for name, most in self._max_inside.items():
            zone = self.events.zones[name]
            zone.most = zone.most or most
        # An event's occupancy includes lost tracks, which the summary's `most` leaves out.
        for name, totals in (row.source.stats.zones if row.source.stats else {}).items():
            if isinstance(totals, dict) and isinstance(most := totals.get("most", 0), int) and most:
                self.events.zones[name].most = min(self.events.zones[name].most, most)


class FolderTotals:
    """The counts of a whole folder, once `read` has returned.

    Attributes:
        histograms: That of the live sources under True, and of the files under False.
        detailed: The sources with the most objects.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.whole, self.events, self.texts = TimeBin(), EventTotals(), TextTotals()
        self.histograms = {False: TimeHistogram(), True: TimeHistogram()}
        self.rows: list[SourceTotals] = []
        self.detailed: list[SourceCounts] = []
        self.bytes_read = self.records_read = 0
        self._inventory = inventory

    def read(self) -> None:
        counted = filter(lambda each: each.row.frames, map(self._count, self._inventory.sources))
        busiest = heapq.nlargest(MAX_DETAILED, counted, key=lambda each: each.row.objects)
        self.detailed = sorted(busiest, key=lambda each: each.row.source.name)

    def _count(self, source: FolderSource) -> SourceCounts:
        counts, omissions = SourceCounts(source), self._inventory.omissions
        if source.stats and source.stats.processed and not source.files:
            omissions.add("Sources whose results are no longer in the folder", source.name)
        for path in source.files:
            try:
                with open_results(path) as file:
                    for line in lines_of(file):
                        self.bytes_read += len(line)
                        if record := as_record(line):
                            self.records_read += 1
                            counts.count(record)
                        else:
                            omissions.add("Lines that are unfinished or damaged", path.name)
            except OSError:
                omissions.add("Files that cannot be read", path.name)
        counts.finish()
        self.rows.append(counts.row)
        self.whole.add(counts.histogram.total())
        self.events.add(counts.events)
        # A plate's number would tell what a mosaic hides.
        has_pictures = source.has_videos or counts.events.with_crop
        if counts.texts.counts and has_pictures and not source.is_known_unpixelated:
            omissions.add("The text of sources whose pictures may be pixelated", source.name)
        else:
            self.texts.add(counts.texts)
        self.histograms[source.is_live].add(counts.histogram)
        return counts
