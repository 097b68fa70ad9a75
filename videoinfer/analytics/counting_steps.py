"""Follows tracks over lines and through zones, a run of frames at a time, in compiled code.

Note [Jitter]: a box shakes in proportion to its size, so a track has crossed a line, or left a
zone, only once its anchor is a margin beyond, and the margin is a share of the box. Entering takes
no margin, or an object that the frame's edge cuts off could never enter a zone along that edge.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from .compiling import entry, inner, read_only
from .track_state import Record

Array = NDArray[Any]

# A track that a line has seen, or that is in a zone. They are kept in the order of their ids.
VISIT = np.dtype(
    [
        ("id", np.int64),
        ("seen", np.float64),
        ("grace", np.float64),  # seconds since then that do not count, or -inf if it is over
        ("since", np.float64),  # when it entered the zone
        ("x", np.float64),  # its last anchor, in fractions of the frame
        ("y", np.float64),
        ("side", np.int32),  # where it was last clear of the line: 1 "in", -1 "out", 0 never
        ("passes", np.int32),  # between the line's ends since then: inwards less outwards
        ("class_id", np.int32),
    ],
    align=True,
)
RULES = np.dtype(
    [
        ("count", np.int64),  # visits in use
        ("anchor_x", np.float64),
        ("anchor_y", np.float64),
        ("margin", np.float64),
        ("lost_seconds", np.float64),
        ("is_line", np.bool_),
        ("is_tracked", np.bool_),
    ],
    align=True,
)
# An event is a row of: frame, kind, track, class, the count after it, and the seconds of a stay.
_NOTHING, IN, OUT, ENTER, LEAVE = range(-1, 4)
_OCCUPANCY, _MOST, _ENTERED, _LEFT, _DWELL = range(5)
# In pixels. A box that is clipped to the frame lies on the edge of a zone that ends there.
_ON_THE_EDGE = 0.01
_LONG_AGO = -1e18


@inner
def _place_of(rules: Record, visits: Array, track: int) -> int:
    """Where its visit is, or belongs."""
    low, high = 0, int(rules.count)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if visits[middle].id < track else (low, middle)
    return low


@inner
def _insert(rules: Record, visits: Array, place: int, track: int, now: float) -> None:
    for index in range(rules.count, place, -1):
        visits[index] = visits[index - 1]
    rules.count += 1
    visit = visits[place]
    visit.id, visit.since, visit.side, visit.passes, visit.x, visit.y = track, now, 0, 0, 0.0, 0.0


@inner
def _remove(rules: Record, visits: Array, place: int) -> None:
    rules.count -= 1
    for index in range(place, rules.count):
        visits[index] = visits[index + 1]


@inner
def _along_and_across(ends: Array, x: float, y: float) -> tuple[float, float]:
    """From 0 to 1 between the line's ends, and in pixels towards its "in" side."""
    dx, dy = ends[1, 0] - ends[0, 0], ends[1, 1] - ends[0, 1]
    x, y, squared = x - ends[0, 0], y - ends[0, 1], dx * dx + dy * dy
    return (x * dx + y * dy) / squared, (y * dx - x * dy) / math.sqrt(squared)


@inner
def _crossing(
    visit: Record, before: tuple[float, float], after: tuple[float, float], margin: float
) -> int:
    """IN or OUT if this move completes one. Going around an end of the line is none."""
    if visit.side and (before[1] > 0) != (after[1] > 0):
        along = before[0] + (after[0] - before[0]) * before[1] / (before[1] - after[1])
        if -1e-9 <= along <= 1 + 1e-9:
            visit.passes += 1 if after[1] > 0 else -1
    if abs(after[1]) <= margin:
        return _NOTHING
    side = 1 if after[1] > 0 else -1
    crossed = visit.side == -side and visit.passes * side > 0
    visit.side, visit.passes = side, 0
    return _NOTHING if not crossed else IN if side > 0 else OUT


@inner
def _distance_outside(corners: Array, x: float, y: float) -> float:
    """0 for a point inside."""
    inside, nearest = False, math.inf
    for index in range(len(corners)):
        x0, y0 = corners[index - 1, 0], corners[index - 1, 1]
        dx, dy = corners[index, 0] - x0, corners[index, 1] - y0
        if (y0 > y) != (corners[index, 1] > y) and x < x0 + dx * (y - y0) / dy:
            inside = not inside
        share = min(max(((x - x0) * dx + (y - y0) * dy) / max(dx * dx + dy * dy, 1e-12), 0.0), 1.0)
        nearest = min(nearest, (x - x0 - share * dx) ** 2 + (y - y0 - share * dy) ** 2)
    return 0.0 if inside else math.sqrt(nearest)


@inner
def _count(totals: Array, event: Array, frame: int, kind: int, visit: Record) -> None:
    column, stay = kind, 0.0
    if kind == ENTER:
        column = _OCCUPANCY
        totals[_ENTERED] += 1
        totals[_OCCUPANCY] += 1
    elif kind == LEAVE:
        column, stay = _OCCUPANCY, visit.seen - visit.since
        totals[_LEFT] += 1
        totals[_OCCUPANCY] -= 1
        totals[_DWELL] += stay
    else:
        totals[column] += 1
    event[0], event[1], event[2] = frame, kind, visit.id
    event[3], event[4], event[5] = visit.class_id, totals[column], stay


@inner
def _expire(
    rules: Record, visits: Array, totals: Array, events: Array, frame: int, now: float
) -> int:
    """End the visits of lost tracks. Gives the number of events."""
    told = 0
    for place in range(rules.count - 1, -1, -1):
        if now - visits[place].seen - visits[place].grace > rules.lost_seconds:
            if not rules.is_line:
                _count(totals, events[told], frame, LEAVE, visits[place])
                told += 1
            _remove(rules, visits, place)
    return told


def _run(
    all_rules: Array,
    visits: Array,
    totals: Array,
    points: Array,
    width: int,
    height: int,
    seconds: Array,
    detected: Array,
    offsets: Array,
    xyxy: Array,
    tracks: Array,
    class_id: Array,
    graces: Array,
) -> tuple[Array, Array, Array]:
    """`visits` has room for one more for each box. Gives counts, events and seconds inside."""
    rules, told = all_rules[0], 0
    counts, dwell = np.empty((len(seconds), len(totals))), np.empty(len(tracks), np.float32)
    events = np.empty((2 * len(tracks) + rules.count, 6))
    for frame in range(len(seconds)):
        now, untracked = seconds[frame], 0
        if not frame:
            # Only those that are over, and before any other enters in their place.
            told += _expire(rules, visits, totals, events[told:], frame, _LONG_AGO)
        for place in range(rules.count if len(graces) else 0):
            visits[place].grace += graces[frame]
        for row in range(offsets[frame], offsets[frame + 1]):
            track, dwell[row] = tracks[row], math.nan
            box_width, box_height = xyxy[row, 2] - xyxy[row, 0], xyxy[row, 3] - xyxy[row, 1]
            x = xyxy[row, 0] + rules.anchor_x * box_width
            y = xyxy[row, 1] + rules.anchor_y * box_height
            margin = rules.margin * (box_width + box_height) / 2 + _ON_THE_EDGE
            place = _place_of(rules, visits, track)
            known = place < rules.count and visits[place].id == track
            if not detected[frame]:
                # A tracker's guess may overshoot, so it changes nothing.
                if known:
                    dwell[row] = now - visits[place].since
                continue
            outside = 0.0 if rules.is_line else _distance_outside(points, x, y)
            if not known:
                if not outside <= _ON_THE_EDGE:
                    continue
                if track < 0:
                    dwell[row], untracked = 0, untracked + 1
                    continue
                _insert(rules, visits, place, track, now)
            visit, kind = visits[place], _NOTHING
            visit.seen, visit.grace, visit.class_id = now, 0.0, class_id[row]
            if rules.is_line:
                before = _along_and_across(points, visit.x * width, visit.y * height)
                kind = _crossing(visit, before, _along_and_across(points, x, y), margin)
                visit.x, visit.y = x / width, y / height
            elif outside > margin:
                kind = LEAVE
            else:
                dwell[row], kind = now - visit.since, _NOTHING if known else ENTER
            if kind != _NOTHING:
                _count(totals, events[told], frame, kind, visit)
                told += 1
            if kind == LEAVE:
                _remove(rules, visits, place)
        if detected[frame]:
            told += _expire(rules, visits, totals, events[told:], frame, now)
            if not rules.is_line:
                if not rules.is_tracked:
                    totals[_OCCUPANCY] = untracked
                totals[_MOST] = max(totals[_MOST], totals[_OCCUPANCY])
        for column in range(len(totals)):
            counts[frame, column] = totals[column]
    return counts, events[:told], dwell


@functools.cache
def compiled_run() -> Callable[..., tuple[Array, Array, Array]]:
    """It keeps the GIL, which would take longer to get back than the routine does to run."""
    state = np.empty(0, RULES), np.empty(0, VISIT), np.empty(0), np.empty((0, 2)), 0, 0
    frames = read_only(np.float64, 1), read_only(np.bool_, 1), read_only(np.int64, 1)
    boxes = read_only(np.float32, 2), read_only(np.int64, 1), read_only(np.int32, 1)
    graces = read_only(np.float64, 1)
    return entry(_run, (*map(numba.typeof, state), *frames, *boxes, graces), nogil=False)
