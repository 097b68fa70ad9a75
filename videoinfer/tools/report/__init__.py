"""One self-contained HTML page about an output folder: what it shows, and its charts."""

import base64
import hashlib
import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ...errors import OutputError, writing
from ...util.cache import write_atomically
from .inventory import Inventory, LenientSummary
from .thumbnails import crop_thumbnail, source_thumbnail
from .totals import DAY, DWELL_BOUNDS, HOUR, MINUTE, FolderTotals, SourceTotals, TimeHistogram

_MAX_LISTED = {"problems": 100, "sources": 500, "rows": 30}
# The order of problems, worst first. Any other status comes last.
_RANKS = {"failed": -4, "partial": -3, "unfinished": -2, "waiting": -1}

COLOURS = 6
_HEIGHT = 1000
_MAX_TICKS = 5
_TICKS_MS = [100, 200, 500, 1000, 2000, 5000, 10_000, 15_000, 30_000]
_TICKS_MS += [n * MINUTE for n in (1, 2, 5, 10, 15, 30)] + [n * HOUR for n in (1, 2, 3, 6, 12)]


class Problem(NamedTuple):
    """An item of the page's "Needs attention"."""

    name: str
    status: str
    message: str


class HtmlReport:
    """The report on a folder. Creating it lists the files, and `write` reads the records."""

    def __init__(self, folder: Path) -> None:
        self._inventory = Inventory(folder)
        self._totals = FolderTotals(self._inventory)

    def progress(self) -> tuple[float, int]:
        """The share that has been read, and how many records that is. Safe from any thread."""
        totals = self._totals
        return min(1, totals.bytes_read / max(1, self._inventory.size)), totals.records_read

    def write(self, out: Path) -> None:
        """Raises OutputError."""
        with writing(out):
            if out.exists() and not out.is_file():
                raise OutputError(f"cannot write {out}: --out takes the name of a file")
            out.parent.mkdir(parents=True, exist_ok=True)
        self._totals.read()
        page = _render(self._contents())
        with writing(out):
            write_atomically(out, page.encode(errors="replace"))

    def _contents(self) -> dict[str, Any]:
        inventory, totals = self._inventory, self._totals
        labels = [label for label, _ in totals.whole.objects.most_common(COLOURS)]
        crops = []
        for crop in totals.events.crops():
            if thumbnail := crop_thumbnail(inventory.folder, crop.path):
                crops.append((crop, thumbnail))
            else:
                reason = "Sampled crops that are missing, damaged or outside the folder"
                inventory.omissions.add(reason, crop.path)
        cards = [
            {
                "row": counts.row,
                "events": counts.events,
                "picture": source_thumbnail(counts.row.source),
                "chart": charts(counts.histogram, labels, in_utc=counts.row.source.is_live)[0],
            }
            for counts in totals.detailed
        ]
        problems = [problem for row in totals.rows for problem in _problems(row)]
        return {
            "title": Path(os.path.realpath(inventory.folder)).name,
            "now": time.time(),
            "whole": totals.whole,
            "events": totals.events,
            "texts": totals.texts,
            "statuses": Counter(row.source.status for row in totals.rows),
            "problems": sorted(problems, key=lambda problem: _RANKS.get(problem.status, 0)),
            "labels": labels,
            "timelines": {
                is_live: charts(histogram, labels, in_utc=is_live)
                for is_live, histogram in totals.histograms.items()
                if histogram.bins
            },
            "crops": crops,
            "cards": cards,
            "rows": sorted(totals.rows, key=lambda row: -row.objects),
            "runs": [_run(summary) for summary in inventory.summaries],
            "omissions": inventory.omissions,
        }


def _problems(row: SourceTotals) -> Iterator[Problem]:
    name, status, stats = row.source.name, row.source.status, row.source.stats
    message = ((stats and stats.message) or "").removeprefix(f"{name}: ")
    if row.failed_frames and not message:
        message = f"{row.failed_frames:,} frame(s) failed, the first with: {row.first_error}"
    if status == "unfinished" and not message:
        message = "It is still being read, or its job was cut short."
    if message or status in ("failed", "partial"):
        yield Problem(name, status, message)
    for video in stats.videos if stats else ():
        if video.message:
            yield Problem(name, status, f"Its video: {video.message}")


def _run(summary: LenientSummary) -> dict[str, Any]:
    sources = summary.sources.values()
    videos = [video for stats in sources for video in stats.videos]
    outcomes = {
        "processed": sum(stats.processed for stats in sources),
        "skipped": sum(stats.skipped - stats.still for stats in sources),
        "skipped as still": sum(stats.still for stats in sources),
        "dropped": sum(stats.dropped for stats in sources),
        "failed": sum(stats.failed for stats in sources),
    }
    return {
        "summary": summary,
        "outcomes": outcomes,
        "decoders": Counter(stats.decoder for stats in sources if stats.decoder),
        "encoders": Counter((v.encoder, v.software_reason) for v in videos if v.encoder),
        "missing_from_videos": sum(video.dropped for video in videos),
    }


def _render(contents: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=number, duration=duration, video_time=video_time, utc=utc)
    sheets = "server/static/base.css", "tools/report/templates/report.css"
    style = "".join(files("videoinfer").joinpath(sheet).read_text("utf-8") for sheet in sheets)
    return environment.get_template("report.html").render(
        contents,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        limit=_MAX_LISTED,
        dwell_bounds=DWELL_BOUNDS,
    )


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
        covered: The path of the bins that have frames, which tells "nothing found" from a gap.
    """

    title: str
    axis: str
    box: tuple[int, int]
    bands: list[Band]
    covered: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def charts(histogram: TimeHistogram, labels: Sequence[str], *, in_utc: bool) -> list[Chart]:
    """Objects, then tracks and crossings if there are any. `labels` have colours of their own."""
    histogram.close_gaps()
    if not (bins := histogram.bins):
        return []
    per = duration(histogram.width_ms / 1000)
    means = {
        at: {label: objects / time_bin.frames for label, objects in time_bin.objects.items()}
        for at, time_bin in bins.items()
    }
    made = [_chart("Objects per frame", means, labels, histogram, in_utc)]
    tracks = {at: time_bin.tracks for at, time_bin in bins.items()}
    crossings = {at: time_bin.crossings for at, time_bin in bins.items()}
    if any(tracks.values()):
        made.append(_chart(f"New tracks per {per}", tracks, labels, histogram, in_utc))
    if any(crossings.values()):
        made.append(_chart(f"Crossings per {per}", crossings, ["in", "out"], histogram, in_utc))
    return made


def _chart(
    title: str,
    values: Mapping[int, Mapping[str, float]],
    favoured: Sequence[str],
    histogram: TimeHistogram,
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
    start_ms, end_ms = first * histogram.width_ms, end * histogram.width_ms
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


def number(value: float) -> str:
    """Counts in full, and other values to about three digits."""
    return f"{round(value):,}" if isinstance(value, int) or value >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{round(seconds, 2 if seconds < 1 else 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min".removesuffix(" 0 min")


def video_time(seconds: float) -> str:
    """As a player shows it, with tenths where there are any."""
    minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    hours, minutes = divmod(minutes, 60)
    start = f"{hours}:{minutes:02}" if hours else str(minutes)
    return f"{start}:{tenths / 10:04.1f}".removesuffix(".0")


def utc(seconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(max(seconds, 0), UTC).strftime(pattern)
