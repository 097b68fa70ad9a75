"""The geometry of the report's charts."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from itertools import chain, count, groupby
from typing import NamedTuple

from ..intervals import Intervals
from .formats import clock_time, duration, number, video_time
from .histogram import DAY, HOUR, MINUTE, TimeHistogram

COLOURS = 6
_HEIGHT = 1000
_MAX_TICKS = 5
_TICKS_MS = [100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000]
_TICKS_MS += [n * MINUTE for n in (1, 2, 5, 10, 15, 30)] + [n * HOUR for n in (1, 2, 3, 6, 12)]

# Whether a line or zone was there at some time between two others.
Counted = Callable[[float, float], bool]


class Band(NamedTuple):
    """One series of a chart. `name` and `colour` are None for all the rest together."""

    name: str | None
    colour: int | None
    path: str


class Tick(NamedTuple):
    """A label on an axis, placed in percent so that it keeps its size on a phone."""

    percent: float
    text: str


@dataclass
class Chart:
    """The geometry of a stacked chart.

    Attributes:
        box: The width and height that the paths are drawn in.
        covered: The path of the bins that were watched, which tells "nothing found" from a gap.
    """

    title: str
    axis: str
    box: tuple[int, int]
    bands: list[Band]
    covered: str
    has_gaps: bool
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def charts(histogram: TimeHistogram, labels: Sequence[str]) -> list[Chart]:
    """Objects, then tracks and crossings if there are any. `labels` have colours of their own."""
    histogram.close_gaps()
    if not (bins := histogram.bins):
        return []
    per = duration(histogram.width_ms / 1000)
    means = {
        at: {label: objects / time_bin.frames for label, objects in time_bin.objects.items()}
        for at, time_bin in bins.items()
    }
    made = [_chart("Objects per frame", means, labels, histogram)]
    tracks = {at: time_bin.tracks for at, time_bin in bins.items()}
    crossings = {at: time_bin.crossings for at, time_bin in bins.items()}
    if any(tracks.values()):
        made.append(_chart(f"New tracks per {per}", tracks, labels, histogram))
    if any(crossings.values()):
        made.append(_chart(f"Crossings per {per}", crossings, ["in", "out"], histogram))
    return made


def place_chart(
    histogram: TimeHistogram, kind: str, name: str, labels: Sequence[str], counted: Counted
) -> Chart:
    """A line's crossings by direction, or a zone's entries by label."""
    bins = histogram.bins.items()
    values = {at: time_bin.at_places.get((kind, name), Counter()) for at, time_bin in bins}
    what, favoured = ("Crossings", ["in", "out"]) if kind == "line" else ("Entries", labels)
    title = f"{what} per {duration(histogram.width_ms / 1000)}"
    return _chart(title, values, favoured, histogram, counted)


def _chart(
    title: str,
    values: Mapping[int, Mapping[str, float]],
    favoured: Sequence[str],
    histogram: TimeHistogram,
    counted: Counted = lambda start, end: True,
) -> Chart:
    watched = histogram.watched | values.keys()
    first, end = min(watched), max(watched) + 1
    columns = [values.get(at, {}) for at in range(first, end)]
    heights = [sum(column.values()) for column in columns]
    y_ticks, top = _y_ticks(max(heights))
    colours = _colours(columns, favoured)

    bands, floor = [], [0.0] * len(columns)
    for name, colour in colours.items():
        roof = [below + column.get(name, 0) for below, column in zip(floor, columns, strict=True)]
        bands.append(Band(name, colour, _area(floor, roof, top)))
        floor = roof
    if any(column.keys() - colours for column in columns):
        bands.append(Band(None, None, _area(floor, heights, top)))

    seconds, zone = histogram.start_of, histogram.zone
    shaded = [at in watched and counted(seconds(at), seconds(at + 1)) for at in range(first, end)]
    covered = _area([0] * len(columns), shaded, 1)
    axis = f"{zone}, from {clock_time(seconds(first), zone)}" if zone else "Time in the video"
    x_ticks = _x_ticks(round(seconds(first) * 1000), round(seconds(end) * 1000), zone)
    box = len(columns), _HEIGHT
    return Chart(title, axis, box, bands, covered, not all(shaded), x_ticks, y_ticks)


def _colours(columns: Sequence[Mapping[str, float]], favoured: Sequence[str]) -> dict[str, int]:
    """For the largest series, from the bottom up."""
    sums = Counter[str]()
    for column in columns:
        sums.update(column)
    names = [name for name, _ in sums.most_common(COLOURS)]
    own = {name: favoured.index(name) for name in names if name in favoured}
    spare = [colour for colour in range(COLOURS) if colour not in own.values()]
    return {name: own[name] if name in own else spare.pop() for name in names}


def _area(floor: Sequence[float], roof: Sequence[float], top: float) -> str:
    """One rectangle for each stretch of equal bins."""
    levels = ([round(_HEIGHT * (1 - value / top)) for value in side] for side in (floor, roof))
    parts, x = [], 0
    for (low, high), alike in groupby(zip(*levels, strict=True)):
        width = len(list(alike))
        if low != high:
            parts.append(f"M{x} {low}V{high}h{width}V{low}z")
        x += width
    return "".join(parts)


def _y_ticks(highest: float) -> tuple[list[Tick], float]:
    """Round values, and the topmost of them. They are whole if `highest` is a count."""
    highest = highest or 1
    unit = 10 ** math.floor(math.log10(highest / 4))
    unit = max(unit, 1) if isinstance(highest, int) else unit
    apart = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 4 >= highest)
    lines = math.ceil(round(highest / apart, 6))
    ticks = [Tick(round(100 - 100 * n / lines, 2), number(n * apart)) for n in range(lines + 1)]
    return ticks, lines * apart


def _x_ticks(start_ms: int, end_ms: int, zone: tzinfo | None) -> list[Tick]:
    span, shortest = end_ms - start_ms, 1000 if zone else 0
    choices = chain(_TICKS_MS, (DAY << n for n in count()))
    apart = next(ms for ms in choices if ms * _MAX_TICKS > span and ms >= shortest)
    pattern = "%H:%M:%S" if apart < MINUTE else "%H:%M" if span <= DAY else "%d %b %Hh"
    pattern = "%d %b" if apart >= DAY else pattern
    if zone:
        intervals = Intervals(apart // 1000, zone).between(start_ms / 1000, end_ms / 1000)
        texts = {1000 * start: clock_time(start, zone, pattern) for start, _ in intervals}
    else:
        times = range(start_ms // apart * apart, end_ms + 1, apart)
        texts = {ms: video_time(ms / 1000) for ms in times}
    return [
        Tick(round(100 * (ms - start_ms) / span, 2), text)
        for ms, text in texts.items()
        if ms >= start_ms
    ]
