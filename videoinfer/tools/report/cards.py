"""What the report shows of one source: its picture, and its lines and zones on it and over time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple, Self

from ...stats import Drawing
from .charts import Chart, charts, place_chart
from .events import EventTotals
from .thumbnails import Thumbnail, source_thumbnail
from .totals import SourceCounts, SourceTotals

# A picture is fitted into this box, in whose units the other lengths are.
_VIEW = 480, 270
_ARROW, _BARB = 26, 7
_LETTER_WIDTH, _LETTER_HEIGHT = 9, 18
_MAX_LETTERS = 24


class Caption(NamedTuple):
    """A word on a picture, and where its middle is."""

    text: str
    x: float
    y: float


class Outline(NamedTuple):
    """A line with its arrow, or a zone, as an SVG path."""

    kind: str
    path: str
    captions: list[Caption]


@dataclass
class SourceCard:
    """One source's part of the page.

    Attributes:
        box: The width and height that the `outlines` are drawn in.
        places: Each line's and zone's kind, name and chart. A zone without a tracker has no chart.
    """

    MAX_PLACES: ClassVar = 16  # of each kind

    row: SourceTotals
    events: EventTotals
    picture: Thumbnail | None
    box: tuple[int, int]
    outlines: list[Outline]
    chart: Chart
    places: list[tuple[str, str, Chart | None]]

    @classmethod
    def of(cls, counts: SourceCounts, labels: Sequence[str]) -> Self:
        source, events = counts.row.source, counts.events
        picture, chart = source_thumbnail(source), charts(counts.histogram, labels)[0]
        size = (picture.width, picture.height) if picture else counts.size
        size = size if min(size) > 0 else _VIEW
        scale = min(_VIEW[0] / size[0], _VIEW[1] / size[1])
        box = round(size[0] * scale), round(size[1] * scale)
        drawings = source.stats.geometry[: 2 * cls.MAX_PLACES] if source.stats else []
        outlines = [_outline(drawing, box) for drawing in drawings if len(drawing.points) > 1]
        places: list[tuple[str, str, Chart | None]] = []
        for kind, names in (("line", events.lines), ("zone", events.zones)):
            for name in sorted(names)[: cls.MAX_PLACES]:
                counted = partial(source.was_counting, kind, name)
                own = place_chart(counts.histogram, kind, name, labels, counted)
                has_events = kind == "line" or not events.zones[name].is_untracked
                places.append((kind, name, own if has_events else None))
        return cls(counts.row, events, picture, box, outlines, chart, places)


def _outline(drawing: Drawing, box: tuple[int, int]) -> Outline:
    def path(*points: complex) -> str:
        return "M" + "L".join(f"{point.real:.1f} {point.imag:.1f}" for point in points)

    def caption(text: str, at: complex, away: complex = 0) -> Caption:
        """Beside that point in the direction `away`, and within the picture."""
        text = text if len(text) <= _MAX_LETTERS else text[: _MAX_LETTERS - 1] + "…"
        half_width, half_height = _LETTER_WIDTH * len(text) / 2 + 3, _LETTER_HEIGHT / 2 + 2
        x = min(max(at.real + away.real * half_width, half_width), box[0] - half_width)
        y = min(max(at.imag + away.imag * half_height, half_height), box[1] - half_height)
        return Caption(text, round(x, 1), round(y, 1))

    points = [complex(x * box[0], y * box[1]) for x, y in drawing.points]
    middle = sum(points) / len(points)
    if drawing.kind == "zone":
        return Outline("zone", path(*points) + "z", [caption(drawing.name, middle)])
    # "In" is to the right of someone who walks from the first point to the second, and y runs down.
    along = points[-1] - points[0]
    inward = 1j * along / (abs(along) or 1)
    ahead = middle + _ARROW * inward
    # Where the line is close to the picture's edge, the arrow starts behind it.
    tip = complex(min(max(ahead.real, 2), box[0] - 2), min(max(ahead.imag, 2), box[1] - 2))
    tail = tip - _ARROW * inward
    barbs = tip - _BARB * inward * (1 + 0.7j), tip, tip - _BARB * inward * (1 - 0.7j)
    aside = -1j * inward
    captions = [caption(drawing.name, tail, -inward), caption("in", barbs[0] + aside, aside)]
    return Outline("line", path(*points) + path(tail, tip) + path(*barbs), captions)
