"""Counts the tracks that cross a line or stay in a zone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from ..stats import Drawing
from .tracker.state import NO_STILL_SECONDS, is_same_view
from .visits import COUNTER, ENTER, IN, LEAVE, LINGER, OUT, VISIT, compiled_counter

_Point = tuple[float, float]
MAX_CORNERS = 1000
# The point of a box that counts, in fractions of the box.
ANCHORS = {
    "bottom": (0.5, 1.0),
    "center": (0.5, 0.5),
    "top": (0.5, 0.0),
    "left": (0.0, 0.5),
    "right": (1.0, 0.5),
}
_TYPES = {IN: "cross", OUT: "cross", ENTER: "enter", LEAVE: "leave", LINGER: "linger"}
EVENT_TYPES = tuple(dict.fromkeys(_TYPES.values()))
_Anchor = Literal["bottom", "center", "top", "left", "right"]
_Margin = Annotated[float, Meta(ge=0, le=10)]
_MARGIN = 0.15


def require_fractions(points: Sequence[_Point]) -> None:
    for point in points:
        if not all(0 <= value <= 1 for value in point):
            raise ValueError(
                f"points are fractions of the frame, from 0 to 1, and {list(point)} is not; "
                "divide pixels by the width and height"
            )


class AnchorOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of `drawn`, which hold for all of its lines and zones."""

    anchor: _Anchor = "bottom"
    margin: _Margin = _MARGIN


class CountOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The options of a line or a zone. `COUNTS` names the columns of its `CountTotals`."""

    KIND: ClassVar[Literal["zone", "line"]]
    COUNTS: ClassVar[tuple[str, ...]]

    name: Annotated[str, Meta(min_length=1, max_length=200)]
    points: tuple[_Point, ...]
    anchor: _Anchor = "bottom"
    margin: _Margin = _MARGIN

    def __post_init__(self) -> None:
        require_fractions(self.points)

    @property
    def drawing(self) -> Drawing:
        return Drawing(kind=self.KIND, name=self.name, points=self.points)


class LineOptions(CountOptions, frozen=True, kw_only=True):
    """The options of `line`. See docs/reference/counting.md."""

    KIND = "line"
    COUNTS = "in", "out"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.points) != 2 or self.points[0] == self.points[1]:
            raise ValueError("points must be a line's two ends, which differ")


class ZoneOptions(CountOptions, frozen=True, kw_only=True):
    """The options of `zone`. See docs/reference/counting.md."""

    KIND = "zone"
    COUNTS = "occupancy", "most", "entered", "left", "dwell_seconds"

    linger_seconds: Annotated[float, Meta(gt=0, le=10**9)] | None = None

    @property
    def drawing(self) -> Drawing:
        return replace(super().drawing, linger_seconds=self.linger_seconds)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 3 <= len(self.points) <= MAX_CORNERS:
            raise ValueError(f"points must be from 3 to {MAX_CORNERS:,} corners")
        starts = np.array(self.points)
        edges = np.roll(starts, -1, axis=0) - starts

        def sides(points: NDArray[Any]) -> NDArray[Any]:
            """For each edge and point, on which side of the edge the point lies."""
            offsets = points - starts[:, None]
            cross = edges[:, :1] * offsets[..., 1] - edges[:, 1:] * offsets[..., 0]
            return np.asarray(np.sign(cross.round(12)))

        if not sides(starts).any():
            raise ValueError("the points lie on one line, so nothing can be inside them")
        straddles = sides(starts) * sides(starts + edges) < 0
        if (straddles & straddles.T).any():
            raise ValueError("the zone's edges cross; give its corners in order around it")


@dataclass(frozen=True, slots=True, eq=False)
class CountTotals:
    """A zone's or line's totals after each frame of a batch: float64 `[frames, len(COUNTS)]`."""

    options: CountOptions
    counts: NDArray[np.float64]

    def at(self, frame: int) -> dict[str, float]:
        return {
            name: round(value, 3) if name.endswith("_seconds") else int(value)
            for name, value in zip(self.options.COUNTS, self.counts[frame].tolist(), strict=True)
        }


class TrackCounter:
    """Counts one source's tracks at one line or zone. For one thread at a time.

    Args:
        labels: By class id.
        lost_seconds: The tracker's shortest timeout, or None if the boxes are not tracked.
    """

    def __init__(
        self, options: CountOptions, labels: Sequence[str], lost_seconds: float | None
    ) -> None:
        self.tracker: object = None
        self._run = compiled_counter()
        self._labels, self._lost_seconds = labels, lost_seconds or 0.0
        is_line, is_tracked = options.KIND == "line", lost_seconds is not None
        # In the order of COUNTER's fields.
        state = 0, *ANCHORS[options.anchor], options.margin, 0, 0, 0, is_line, is_tracked
        self._state = np.array([state], COUNTER)
        self._visit_count = self._state["count"]
        self._visits = np.zeros(0, VISIT)
        self._totals = np.zeros(len(options.COUNTS))
        self._size: tuple[int, int] | None = None
        self._points = np.array(options.points, float)
        self.configure(options)

    def configure(self, options: CountOptions) -> None:
        """Take new options, which may differ from the present ones only in `linger_seconds`."""
        self.options = options
        self._state["linger"] = options.drawing.linger_seconds or np.inf

    def update(
        self,
        size: tuple[int, int],
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: NDArray[np.int64],
        xyxy: NDArray[np.float32],
        tracks: NDArray[np.int64],
        infos: NDArray[Any],
        wanted: NDArray[np.bool_],
        still_seconds: NDArray[np.float64] | None = None,
    ) -> tuple[CountTotals, list[tuple[int, dict[str, Any]]], NDArray[np.float32]]:
        """Count a batch of frames, laid out as for `StreamTracker.update`. An id of -1 is no track.

        `infos` has each box's TRACK_INFO, and `wanted` tells for each class whether it is counted.
        Gives the totals; the events, each with its frame's position in the batch; and for a zone
        how long each box has been inside, or NaN.
        """
        if size != self._size:
            if not (self._size and is_same_view(self._size, size)):
                # The tracker starts anew too.
                self.end_visits()
            self._visits["width"] = 0
            self._resize(size)
        if (room := self._visit_count.item() + len(tracks)) > len(self._visits):
            self._visits = np.resize(self._visits, 2 * room)
        state = self._state, self._visits, self._totals, self._points
        frames, boxes = (seconds, detected, offsets), (np.ascontiguousarray(xyxy), tracks, infos)
        still_seconds = NO_STILL_SECONDS if still_seconds is None else still_seconds
        counts, events, dwell = self._run(*state, *frames, *boxes, wanted, still_seconds)
        return CountTotals(self.options, counts), [*starmap(self._event, events.tolist())], dwell

    def follow(self, tracker: object) -> None:
        """Take ids from this tracker from now on. If it replaces another, all visits end."""
        if self.tracker:
            self.end_visits()
        self.tracker = tracker

    def end_visits(self) -> None:
        """The tracks so far will not come again, so they leave as the next frame starts."""
        self._visits["grace"] = -np.inf

    def _resize(self, size: tuple[int, int]) -> None:
        self._size, self._points = size, np.array(self.options.points, float) * size
        self._state["width"], self._state["height"] = size

    def _event(
        self, frame: int, kind: int, track: int, class_id: int, count: int, stay: float, kmh: float
    ) -> tuple[int, dict[str, Any]]:
        event: dict[str, Any] = {
            "type": _TYPES[kind],
            "name": self.options.name,
            "track_id": track,
            "label": self._labels[class_id],
        }
        if kind in (ENTER, LEAVE):
            event["occupancy"] = count
        elif kind != LINGER:
            event["direction"], event["count"] = "in" if kind == IN else "out", count
        if kind in (LEAVE, LINGER):
            event["dwell_seconds"] = round(stay, 3)
        if kmh >= 0:
            event["speed_kmh"] = round(kmh, 1)
        return frame, event

    def totals(self) -> CountTotals:
        """The totals so far, as a batch of one frame."""
        return CountTotals(self.options, self._totals[None].copy())

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the arrays are laid out."""
        visits = self._visits[: self._visit_count.item()]
        return {
            "totals": dict(zip(self.options.COUNTS, self._totals.tolist(), strict=True)),
            "size": self._size,
            "visits": {name: visits[name].copy() for name in VISIT.names or ()},
        }

    def restore(self, data: dict[str, Any]) -> None:
        self._totals[:] = [data["totals"][name] for name in self.options.COUNTS]
        self._visits = np.zeros(len(data["visits"]["id"]), VISIT)
        self._visits["timeout"] = self._lost_seconds  # An earlier format has none.
        for name, values in data["visits"].items():
            self._visits[name] = values
        self._visit_count[:] = len(self._visits)
        if size := data["size"]:
            self._resize((size[0], size[1]))
