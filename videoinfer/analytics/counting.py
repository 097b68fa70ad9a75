"""One source's count of the tracks that cross a line or stay in a zone."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .counting_steps import ENTER, IN, LEAVE, RULES, VISIT, compiled_run
from .figures import ANCHORS, CountOptions, CountTotals
from .track_state import NO_RESTS, is_same_view


class Counted(NamedTuple):
    """
    Attributes:
        events: Each with its frame's position in the run.
        dwell_seconds: For a zone, how long each box has been inside, or NaN.
    """

    tally: CountTotals
    events: list[tuple[int, dict[str, Any]]]
    dwell_seconds: NDArray[np.float32]


class TrackCounter:
    """For one thread at a time.

    Args:
        labels: By class id.
        lost_seconds: The tracker's shortest timeout, or None if the boxes are not tracked.
    """

    def __init__(
        self, figure: CountOptions, labels: Sequence[str], lost_seconds: float | None
    ) -> None:
        self.tracker: object = None
        self._run = compiled_run()
        self._figure, self._labels, self._lost_seconds = figure, labels, lost_seconds or 0.0
        is_line, is_tracked = figure.KIND == "line", lost_seconds is not None
        rules = 0, *ANCHORS[figure.anchor], figure.margin, 0, 0, is_line, is_tracked
        self._rules = np.array([rules], RULES)
        self._visit_count = self._rules["count"]
        self._visits = np.zeros(0, VISIT)
        self._totals = np.zeros(len(figure.COUNTS))
        self._size: tuple[int, int] | None = None
        self._points = np.array(figure.points, float)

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
        rests: NDArray[np.float64] | None = None,
    ) -> Counted:
        """A run of frames, as for `StreamTracker.update`. A track of -1 is none.

        `infos` has each box's TRACK_INFO, and `wanted` tells for each class whether it is counted.
        """
        if size != self._size:
            if not (self._size and is_same_view(self._size, size)):
                # The tracker starts anew too.
                self.end_visits()
            self._visits["width"] = 0
            self._resize(size)
        if (room := self._visit_count.item() + len(tracks)) > len(self._visits):
            self._visits = np.resize(self._visits, 2 * room)
        state = self._rules, self._visits, self._totals, self._points
        frames, boxes = (seconds, detected, offsets), (np.ascontiguousarray(xyxy), tracks, infos)
        rests = NO_RESTS if rests is None else rests
        counts, events, dwell = self._run(*state, *frames, *boxes, wanted, rests)
        told = list(starmap(self._event, events.tolist()))
        return Counted(CountTotals(self._figure, counts), told, dwell)

    def follow(self, tracker: object) -> None:
        """The ids come from this one from now on. A new graph may have replaced the last."""
        if self.tracker:
            self.end_visits()
        self.tracker = tracker

    def end_visits(self) -> None:
        """The tracks so far will not come again, so they leave as the next frame starts."""
        self._visits["grace"] = -np.inf

    def _resize(self, size: tuple[int, int]) -> None:
        self._size, self._points = size, np.array(self._figure.points, float) * size
        self._rules["width"], self._rules["height"] = size

    def _event(
        self, frame: int, kind: int, track: int, class_id: int, count: int, stay: float
    ) -> tuple[int, dict[str, Any]]:
        event: dict[str, Any] = {
            "type": "enter" if kind == ENTER else "leave" if kind == LEAVE else "cross",
            "name": self._figure.name,
            "track_id": track,
            "label": self._labels[class_id],
        }
        if kind in (ENTER, LEAVE):
            event["occupancy"] = count
        else:
            event["direction"], event["count"] = "in" if kind == IN else "out", count
        if kind == LEAVE:
            event["dwell_seconds"] = round(stay, 3)
        return frame, event

    def tally(self) -> CountTotals:
        """As it stands, as a run of one frame."""
        return CountTotals(self._figure, self._totals[None].copy())

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the records are laid out."""
        visits = self._visits[: self._visit_count.item()]
        return {
            "totals": dict(zip(self._figure.COUNTS, self._totals.tolist(), strict=True)),
            "size": self._size,
            "visits": {name: visits[name].copy() for name in VISIT.names or ()},
        }

    def restore(self, data: dict[str, Any]) -> None:
        self._totals[:] = [data["totals"][name] for name in self._figure.COUNTS]
        self._visits = np.zeros(len(data["visits"]["id"]), VISIT)
        self._visits["timeout"] = self._lost_seconds  # An earlier format has none.
        for name, values in data["visits"].items():
            self._visits[name] = values
        self._visit_count[:] = len(self._visits)
        if size := data["size"]:
            self._resize((size[0], size[1]))
