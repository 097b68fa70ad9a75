"""Sums up one source's events for each interval, and how much of each interval was watched."""

import math
from array import array
from bisect import bisect_right, insort
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...sinks.stored import Cross, Enter, Leave, StoredFrame, as_count_event
from ..coverage import WatchedSpan, starts_a_run, watched_spans
from ..intervals import Intervals
from ..inventory import FolderSource

# Records do not tell when a track ends. It has, once this many others have entered zones after it.
_MAX_ROUTES = 20_000
_KINDS = "line", "zone", "movement"
# The numbers of a cell: a count, and for each mean a sum and how many values are in it.
_COUNT, _SECONDS, _KMH, _CELL = 0, 1, 3, 5

# The kind and the name of a line or a zone.
_Place = tuple[str, str]


class Series(NamedTuple):
    """What a row counts. A movement's `name` is its first zone, and its `direction` its last."""

    kind: str
    name: str
    direction: str
    label: str


class CountRow(NamedTuple):
    """One series in one interval. It has no `total` if that was not watched."""

    series: Series
    total: int | None
    mean_seconds: float | None
    mean_kmh: float | None
    watched_share: float


@dataclass(slots=True)
class _Route:
    """A track's way through the zones so far. It has moved once it has a `last` zone."""

    first: str
    started: float
    label: str
    last: str | None = None
    seconds: float = 0.0
    kmh_sum: float = 0.0
    speeds: int = 0


@dataclass(slots=True)
class _Tracks:
    """What is remembered of the tracks of one run. A stay has the time and label of its entry."""

    routes: OrderedDict[int, _Route] = field(default_factory=OrderedDict)
    stays: dict[tuple[str, int], tuple[float, str]] = field(default_factory=dict)


class SourceTally:
    """The rows of one source. Its memory grows with those, and not with the records.

    Args:
        check_size: Is told now and then how many rows there are at least, and may raise.

    Attributes:
        untracked: Zones that had objects but no tracker, and so no events to count.
    """

    def __init__(
        self, source: FolderSource, intervals: Intervals, check_size: Callable[[int], None]
    ) -> None:
        self._source, self._intervals, self._check_size = source, intervals, check_size
        # By an interval's start, where its cell lies in the array of each series.
        self._offsets: dict[int, int] = {}
        self._cells = defaultdict[Series, "array[float]"](lambda: array("d"))
        self._tracks = _Tracks()
        # The times at which the lines and zones may have changed.
        self._changes = [-math.inf, *sorted(period.start for period in source.periods)]
        # By such a time, and then by an interval's start, the seconds that were watched.
        self._watched = defaultdict[float, defaultdict[int, float]](lambda: defaultdict(float))
        # The times of the first and the last event.
        self._seen: dict[_Place, tuple[float, float]] = {}
        zones = source.stats.zones if source.stats else {}
        self.untracked = {
            name
            for name, totals in zones.items()
            if isinstance(totals, dict) and totals.get("most") and not totals.get("entered", 1)
        }

    def read(self, records: Iterator[StoredFrame]) -> None:
        for span in watched_spans(self._source, self._counted(records)):
            self._add_span(span)
        self._end_tracks()

    def _counted(self, records: Iterator[StoredFrame]) -> Iterator[StoredFrame]:
        before, is_live = None, self._source.is_live
        for record in records:
            if is_live and before and starts_a_run(record, before):
                self._end_tracks()
            if before and record.revision > before.revision and not self._source.periods:
                insort(self._changes, record.seconds)
            before = record
            for event in record.events:
                if known := as_count_event(event):
                    self._count(known, record.seconds)
            yield record

    def _count(self, event: Cross | Enter | Leave, now: float) -> None:
        place = "line" if isinstance(event, Cross) else "zone", event.name
        self._seen[place] = self._seen.get(place, (now,))[0], now
        stay, route = (event.name, event.track_id), self._tracks.routes.get(event.track_id)
        if isinstance(event, Cross):
            self._add(Series(*place, event.direction, event.label), now, 1, None, event.speed_kmh)
        elif isinstance(event, Enter):
            self._add(Series(*place, "", event.label), now, 1, None, None)
            self._tracks.stays[stay] = now, event.label
            self._follow(event, route, now)
        else:
            # In the row of its entry, so that a mean is of the visits that are counted beside it.
            if entry := self._tracks.stays.pop(stay, None):
                series = Series(*place, "", entry[1])
                self._add(series, entry[0], 0, event.dwell_seconds, event.speed_kmh)
            if route:
                route.label = event.label
                route.kmh_sum += event.speed_kmh or 0
                route.speeds += event.speed_kmh is not None

    def _follow(self, event: Enter, route: _Route | None, now: float) -> None:
        routes = self._tracks.routes
        if not route:
            routes[event.track_id] = _Route(event.name, now, event.label)
            if len(routes) > _MAX_ROUTES:
                self._add_movement(routes.popitem(last=False)[1])
            return
        routes.move_to_end(event.track_id)
        route.label = event.label
        # To appear where two zones overlap is no movement, nor is to step out of one and back in.
        if now > route.started and event.name != (route.last or route.first):
            route.last, route.seconds = event.name, now - route.started

    def _end_tracks(self) -> None:
        for route in self._tracks.routes.values():
            self._add_movement(route)
        self._tracks = _Tracks()

    def _add_movement(self, route: _Route) -> None:
        if route.last is not None:
            series = Series("movement", route.first, route.last, route.label)
            kmh = route.kmh_sum / route.speeds if route.speeds else None
            self._add(series, route.started, 1, route.seconds, kmh)

    def _add(
        self, series: Series, time: float, count: int, seconds: float | None, kmh: float | None
    ) -> None:
        start = self._intervals.around(time)[0]
        at, cells = self._offsets.setdefault(start, _CELL * len(self._offsets)), self._cells[series]
        if len(cells) <= at:
            self._check_size(len(self._offsets) * len(self._cells))
            cells.frombytes(bytes(cells.itemsize * (at + _CELL - len(cells))))
        cells[at + _COUNT] += count
        for column, value in ((_SECONDS, seconds), (_KMH, kmh)):
            if value is not None:
                cells[at + column] += value
                cells[at + column + 1] += 1

    def _add_span(self, span: WatchedSpan) -> None:
        self._check_size(int((span.last - span.start) / self._intervals.seconds))
        changes = self._changes
        for start, end in self._intervals.between(span.start, span.last):
            since, until = max(start, span.start), min(end, span.end)
            at = bisect_right(changes, since)
            while at < len(changes) and changes[at] < until:
                self._watched[changes[at - 1]][start] += changes[at] - since
                since, at = changes[at], at + 1
            self._watched[changes[at - 1]][start] += max(0, until - since)

    def time_range(self) -> list[int]:
        """The starts of the first and last interval that it knows of, if there are any."""
        starts = set(self._offsets).union(*self._watched.values())
        return [min(starts), max(starts)] if starts else []

    def series(self) -> list[Series]:
        """Each line both ways. A line or zone without any event has no label."""
        found = set(self._cells)
        counted = {(series.kind, series.name) for series in found}
        found |= {Series(*place, "", "") for place in self._places() - counted}
        for series in [series for series in found if series.kind == "line"]:
            found.discard(series._replace(direction=""))
            found |= {series._replace(direction=direction) for direction in ("in", "out")}
        return sorted(found, key=lambda series: (_KINDS.index(series.kind), series))

    def _places(self) -> set[_Place]:
        stats, places = self._source.stats, set(self._seen)
        for own in (*self._source.periods, *([stats] if stats else ())):
            places |= {("line", name) for name in own.lines}
            places |= {("zone", name) for name in own.zones}
        return places

    def _was_counted(self, place: _Place, change: float) -> bool:
        """Between that change and the next."""
        (kind, name), source = place, self._source
        if kind == "zone" and name in self.untracked:
            return False
        first, last = self._seen.get(place, (math.inf, -math.inf))
        at = bisect_right(self._changes, change)
        until = self._changes[at] if at < len(self._changes) else math.inf
        if source.periods:
            is_before_history = change == -math.inf and first < until
            return is_before_history or source.was_counting(kind, name, change, change)
        # Without a history, only events tell under which graphs it was there.
        remains = not source.stats or name in getattr(source.stats, f"{kind}s")
        return (first < until or until == math.inf) and (remains or last >= change)

    def _watched_seconds(self, places: frozenset[_Place]) -> dict[int, float]:
        total = defaultdict[int, float](float)
        for change, by_start in self._watched.items():
            if all(self._was_counted(place, change) for place in places):
                for start, seconds in by_start.items():
                    total[start] += seconds
        return total

    def rows(self, first: float, last: float) -> Iterator[tuple[int, list[CountRow]]]:
        """Each interval's start and rows, from the one around `first` to that around `last`."""
        needs = {series: _places_of(series) for series in self.series()}
        watched = {places: self._watched_seconds(places) for places in set(needs.values())}
        columns = [(own, self._cells[own], watched[places]) for own, places in needs.items()]
        for start, end in self._intervals.between(first, last):
            at, rows = self._offsets.get(start), []
            for series, cells, by_start in columns:
                cell = () if at is None else cells[at : at + _CELL]
                count, seconds, stays, kmh, speeds = cell or (0,) * _CELL
                if count or start in by_start:
                    share = min(1.0, max(0.001, round(by_start.get(start, 0) / (end - start), 3)))
                    means = seconds / stays if stays else None, kmh / speeds if speeds else None
                    rows.append(CountRow(series, int(count), *means, share))
                else:
                    rows.append(CountRow(series, None, None, None, 0.0))
            yield start, rows


def _places_of(series: Series) -> frozenset[_Place]:
    if series.kind == "movement":
        return frozenset([("zone", series.name), ("zone", series.direction)])
    return frozenset([(series.kind, series.name)])
