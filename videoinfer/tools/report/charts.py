"""The geometry of stacked charts. Text is placed in percent, so it keeps its size on a phone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count, groupby
from typing import NamedTuple

from .timeline import DAY, HOUR, MINUTE, Timeline
from .wording import duration, number, utc, video_time

COLOURS = 6
_HEIGHT = 1000
_MAX_TICKS = 5
_TICKS_MS = [100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000]
_TICKS_MS += [n * MINUTE for n in (1, 2, 5, 10, 15, 30)] + [n * HOUR for n in (1, 2, 3, 6, 12)]


class Band(NamedTuple):
    """`name` and `colour` are None for all the rest together."""

    name: str | None
    colour: int | None
    path: str


class Tick(NamedTuple):
    percent: float
    text: str


@dataclass
class Chart:
    """
    Attributes:
        box: The width and height that the paths are drawn in.
        covered: The path of the steps that have frames, which tells "nothing found" from a gap.
    """

    title: str
    axis: str
    box: tuple[int, int]
    bands: list[Band]
    covered: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def charts(timeline: Timeline, labels: Sequence[str], *, in_utc: bool) -> list[Chart]:
    """Objects, then tracks and crossings if there are any. `labels` have colours of their own."""
    timeline.close_gaps()
    if not (steps := timeline.steps):
        return []
    per = duration(timeline.width_ms / 1000)
    means = {
        at: {label: objects / step.frames for label, objects in step.objects.items()}
        for at, step in steps.items()
    }
    made = [_chart("Objects per frame", means, labels, timeline, in_utc)]
    tracks = {at: step.tracks for at, step in steps.items()}
    crossings = {at: step.crossings for at, step in steps.items()}
    if any(tracks.values()):
        made.append(_chart(f"New tracks per {per}", tracks, labels, timeline, in_utc))
    if any(crossings.values()):
        made.append(_chart(f"Crossings per {per}", crossings, ["in", "out"], timeline, in_utc))
    return made


def _chart(
    title: str,
    values: Mapping[int, Mapping[str, float]],
    favoured: Sequence[str],
    timeline: Timeline,
    in_utc: bool,
) -> Chart:
    first, end = min(values), max(values) + 1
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

    covered = _area([0] * len(columns), [at in values for at in range(first, end)], 1)
    start_ms, end_ms = first * timeline.width_ms, end * timeline.width_ms
    axis = f"UTC, from {utc(start_ms / 1000)}" if in_utc else "Time in the video"
    x_ticks = _x_ticks(start_ms, end_ms, in_utc)
    return Chart(title, axis, (len(columns), _HEIGHT), bands, covered, x_ticks, y_ticks)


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
    """One rectangle for each stretch of equal steps."""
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


def _x_ticks(start_ms: int, end_ms: int, in_utc: bool) -> list[Tick]:
    span, shortest = end_ms - start_ms, 1000 if in_utc else 0
    choices = chain(_TICKS_MS, (DAY << n for n in count()))
    apart = next(ms for ms in choices if ms * _MAX_TICKS > span and ms >= shortest)
    pattern = "%H:%M:%S" if apart < MINUTE else "%H:%M" if span <= DAY else "%d %b %Hh"
    pattern = "%d %b" if apart >= DAY else pattern
    return [
        Tick(
            round(100 * (ms - start_ms) / span, 2),
            utc(ms / 1000, pattern) if in_utc else video_time(ms / 1000),
        )
        for ms in range(-(-start_ms // apart) * apart, end_ms + 1, apart)
    ]
