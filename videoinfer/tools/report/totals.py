"""Reads every record once, a line at a time, and keeps only counts, in bounded memory."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple, Self

from ...sinks.stored import StoredRecord, text_in
from ..coverage import starts_a_run, watched_spans
from ..inventory import FolderSource, Inventory
from .events import EventTotals, LineTotals, ZoneTotals
from .histogram import TimeBin, TimeHistogram

MAX_DETAILED = 24
# Past this, tracks get the labels that they have mostly had so far, which bounds memory.
_MAX_VOTES = 10_000
# Past twice as many, only the commonest texts are counted on.
_MAX_TEXTS = 10_000

_label, _track, _zones = attrgetter("label"), attrgetter("track_id"), attrgetter("zones")
_attributes = attrgetter("attributes")
_track_and_label = attrgetter("track_id", "label")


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


@dataclass(slots=True)
class SourceTotals:
    """A source's row in the page's table: the little that is kept of every source.

    Attributes:
        seconds: From the first frame to the last, less the `gaps` in which it was not watched.
    """

    source: FolderSource
    seconds: float = 0.0
    gaps: int = 0
    gap_seconds: float = 0.0
    frames: int = 0
    failed_frames: int = 0
    first_error: str | None = None
    objects: int = 0
    tracks: int = 0
    crossings_in: int = 0
    crossings_out: int = 0


class SourceCounts:
    """Counts one source's records. `row` is complete after `read`.

    Attributes:
        size: The width and height of its last frame.
    """

    def __init__(self, source: FolderSource, histogram: TimeHistogram) -> None:
        self.row, self.size = SourceTotals(source), (0, 0)
        self.histogram, self.events, self.texts = histogram, EventTotals(), TextTotals()
        self._tracks = _TrackCounts(self.histogram)
        self._max_inside = Counter[str]()
        self._last: StoredRecord | None = None
        if source.stats:
            # The records do not tell of a line that nothing crossed.
            self.events.lines |= {name: LineTotals() for name in source.stats.lines}
            self.events.zones |= {name: ZoneTotals() for name in source.stats.zones}

    def read(self, records: Iterator[StoredRecord]) -> None:
        row, end = self.row, None
        for span in watched_spans(row.source, map(self._count, records)):
            row.seconds += span.last - span.start
            self.histogram.watch(span.start, span.last)
            if end is not None and span.start > end:
                row.gaps, row.gap_seconds = row.gaps + 1, row.gap_seconds + span.start - end
            end = span.end
        self._finish()

    def _count(self, record: StoredRecord) -> StoredRecord:
        before, self._last = self._last, record
        if before and self.row.source.is_live and starts_a_run(record, before):
            self._tracks.flush()
            self._tracks = _TrackCounts(self.histogram)
        if record.error is not None:
            self.row.failed_frames += 1
            self.row.first_error = self.row.first_error or record.error
            return record
        seconds = record.seconds
        self._tracks.add(record, seconds)
        time_bin = self.histogram.at(seconds)
        time_bin.frames += 1
        time_bin.objects.update(map(_label, record.objects))
        self.texts.count(record)
        if record.events:
            self.events.count(record, time_bin)
        if any(map(_zones, record.objects)):
            self._max_inside |= Counter(chain.from_iterable(map(_zones, record.objects)))
        return record

    def _finish(self) -> None:
        self._tracks.flush()
        if self._last:
            self.size = self._last.width, self._last.height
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


class RunningTotal(NamedTuple):
    """What a camera has counted at a line or zone in all, by the names in its summary."""

    source: str
    name: str
    counts: dict[str, int]


def _running_totals(source: FolderSource, events: EventTotals) -> Iterator[RunningTotal]:
    """Those that are higher than what its records in the folder add up to."""
    if not (source.is_live and (stats := source.stats)):
        return
    lines = [(name, own, events.lines[name].crossings) for name, own in stats.lines.items()]
    zones = [(n, own, Counter(entered=events.zones[n].entered)) for n, own in stats.zones.items()]
    for places, keys in ((lines, ("in", "out")), (zones, ("entered",))):
        for name, totals, recorded in places:
            is_sound = isinstance(totals, dict) and all(type(totals.get(k)) is int for k in keys)
            if is_sound and any(totals[key] > recorded[key] for key in keys):
                yield RunningTotal(source.name, name, {key: totals[key] for key in keys})


class FolderTotals:
    """The counts of a whole folder, once `read` has returned.

    Attributes:
        histograms: By `timeline_of` their sources.
        detailed: The sources with the most objects, and first those that have lines or zones.
        running: Of cameras whose oldest results have been deleted.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.whole, self.events, self.texts = TimeBin(), EventTotals(), TextTotals()
        self.histograms: dict[str, TimeHistogram] = {}
        self.rows: list[SourceTotals] = []
        self.detailed: list[SourceCounts] = []
        self.running: list[RunningTotal] = []
        self._inventory = inventory

    def read(self) -> None:
        def rank(counts: SourceCounts) -> tuple[bool, int]:
            return bool(counts.events.lines or counts.events.zones), counts.row.objects

        counted = filter(lambda each: each.row.frames, map(self._count, self._inventory.sources))
        busiest = heapq.nlargest(MAX_DETAILED, counted, key=rank)
        self.detailed = sorted(busiest, key=lambda each: each.row.source.name)

    def _histogram(self, source: FolderSource) -> TimeHistogram:
        return TimeHistogram(self._inventory.zone if source.has_clock else None)

    def _count(self, source: FolderSource) -> SourceCounts:
        counts, omissions = SourceCounts(source, self._histogram(source)), self._inventory.omissions
        counts.read(self._inventory.records(source, StoredRecord))
        self.rows.append(counts.row)
        self.running += _running_totals(source, counts.events)
        self.whole.add(counts.histogram.total())
        self.events.add(counts.events)
        # A plate's number would tell what a mosaic hides.
        has_pictures = source.has_videos or counts.events.with_crop
        if counts.texts.counts and has_pictures and not source.is_known_unpixelated:
            omissions.add("The text of sources whose pictures may be pixelated", source.name)
        else:
            self.texts.add(counts.texts)
        timeline = self.histograms.setdefault(timeline_of(source), self._histogram(source))
        timeline.add(counts.histogram)
        return counts


def timeline_of(source: FolderSource) -> str:
    """The title of the charts that it shares with others."""
    return "Live sources" if source.is_live else "Recordings" if source.has_clock else "Files"
