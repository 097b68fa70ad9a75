"""Reads every record once, a line at a time, and keeps only the counts."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from ...sinks.stored import Record, as_record
from .events import Events, Line, Zone
from .inventory import Inventory, Source, lines_of, open_results
from .timeline import Step, Timeline

MAX_DETAILED = 24
# Past this, tracks get the labels that they have mostly had so far, which bounds memory.
_MAX_VOTES = 10_000

_label, _track, _zones = attrgetter("label"), attrgetter("track_id"), attrgetter("zones")
_track_and_label = attrgetter("track_id", "label")


class _Tracks:
    """Counts each track once, at the time of its first box and under its commonest label."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        # One bit for each id, since a camera can have millions. Trackers count them up.
        self._words = defaultdict[int, int](int)
        self._in_last_frame: set[int | None] = set()
        self._starts: dict[int | None, float] = {}
        self._votes = Counter[tuple[int | None, str]]()

    def add(self, record: Record, seconds: float) -> None:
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
                self._timeline.at(self._starts.pop(track)).tracks[label] += 1
        self._votes.clear()


def _starts_a_run(record: Record, before: Record) -> bool:
    """A live source's frames and times start again in each run, as ids do in older results."""
    if record.wall_time is None or before.wall_time is None:
        return False
    return record.frame <= before.frame or record.wall_time - record.time > before.wall_time + 1


class Counts:
    """Of one source.

    Attributes:
        seconds: The time between the first and last record, summed over a camera's runs.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.timeline, self.events = Timeline(), Events()
        self.seconds = 0.0
        self.failed_frames = 0
        self.first_error: str | None = None
        self._tracks = _Tracks(self.timeline)
        self._most_inside = Counter[str]()
        self._last: Record | None = None
        if source.state:
            # The records do not tell of a line that nothing crossed.
            self.events.lines |= {name: Line() for name in source.state.lines}
            self.events.zones |= {name: Zone() for name in source.state.zones}

    def count(self, record: Record) -> None:
        before, self._last = self._last, record
        if before and _starts_a_run(record, before):
            self._tracks.flush()
            self._tracks = _Tracks(self.timeline)
        elif before:
            self.seconds += record.time - before.time
        if record.error is not None:
            self.failed_frames += 1
            self.first_error = self.first_error or record.error
            return
        seconds = record.time if record.wall_time is None else record.wall_time
        self._tracks.add(record, seconds)
        step = self.timeline.at(seconds)
        step.frames += 1
        step.objects.update(map(_label, record.objects))
        if record.events:
            self.events.count(record, step)
        if any(map(_zones, record.objects)):
            self._most_inside |= Counter(chain.from_iterable(map(_zones, record.objects)))

    def finish(self) -> None:
        self._tracks.flush()
        # Without a tracker a zone has no events, and only the objects tell of it.
        for name, most in self._most_inside.items():
            zone = self.events.zones[name]
            zone.most = zone.most or most
        # An event's occupancy includes lost tracks, which the summary's `most` leaves out.
        for name, totals in (self.source.state.zones if self.source.state else {}).items():
            if isinstance(totals, dict) and isinstance(most := totals.get("most", 0), int) and most:
                self.events.zones[name].most = min(self.events.zones[name].most, most)


@dataclass(slots=True)
class Row:
    """The little that is kept of every source."""

    source: Source
    seconds: float
    frames: int
    failed_frames: int
    first_error: str | None
    objects: int
    tracks: int
    crossings_in: int
    crossings_out: int


class Detailed(NamedTuple):
    row: Row
    counts: Counts


class Totals:
    """Of a folder, once `read` has returned.

    Attributes:
        timelines: That of the live sources under True, and of the files under False.
        detailed: The sources with the most objects.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.whole, self.events = Step(), Events()
        self.timelines = {False: Timeline(), True: Timeline()}
        self.rows: list[Row] = []
        self.detailed: list[Detailed] = []
        self.bytes_read = self.records_read = 0
        self._inventory = inventory

    def read(self) -> None:
        counted = filter(lambda each: each.row.frames, map(self._add, self._inventory.sources))
        busiest = heapq.nlargest(MAX_DETAILED, counted, key=lambda each: each.row.objects)
        self.detailed = sorted(busiest, key=lambda each: each.row.source.name)

    def _add(self, source: Source) -> Detailed:
        counts = self._count(source)
        total = counts.timeline.total()
        self.whole.add(total)
        self.events.add(counts.events)
        self.timelines[source.is_live].add(counts.timeline)
        row = Row(
            source,
            counts.seconds,
            total.frames,
            counts.failed_frames,
            counts.first_error,
            total.objects.total(),
            total.tracks.total(),
            total.crossings["in"],
            total.crossings["out"],
        )
        self.rows.append(row)
        return Detailed(row, counts)

    def _count(self, source: Source) -> Counts:
        counts, omissions = Counts(source), self._inventory.omissions
        if source.state and source.state.processed and not source.files:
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
        return counts
