"""The compiled routine that follows tracks over a line or through a zone, a batch at a time.

Note [Jitter]: a box shakes in proportion to its size, so a track has crossed a line, or left a
zone, only once its anchor is a margin beyond, and the margin is a share of the box. Entering takes
no margin, or an object that the frame's edge cuts off could never enter a zone along that edge.
For the same reason a line's margin reaches at most half way to the frame's edge.
A box whose size has changed may show a part of its object, or two objects. So the margin grows with
the change: for a zone, since the box was last inside, and for a line, while its score is weak.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..util.compiling import array_type, entry, inner, read_only, source_version
from .tracker import state
from .tracker.state import BOTTOM, LEFT, MAX_STILL_SHARE, NO_EDGE, RIGHT, TOP, TRACK_INFO, Element

Array = NDArray[Any]

# A track that a line has seen, or that is in a zone. They are kept in the order of their ids.
VISIT = np.dtype(
    [
        ("id", np.int64),
        ("seen", np.float64),
        ("grace", np.float64),  # seconds since then that do not count, or -inf if it is over
        ("timeout", np.float64),  # its track's
        ("since", np.float64),  # when it entered the zone
        ("counted", np.float64),  # until when it has been added to the `company` of others
        ("speed_sum", np.float64),  # km/h times seconds, over the `timed` ones that had a speed
        ("timed", np.float64),
        ("speed_kmh", np.float32),  # as it was last seen, if it `has_speed`
        ("company", np.int64),  # how many are known to have been in the zone as it entered
        ("x", np.float64),  # its last anchor, in fractions of the frame
        ("y", np.float64),
        ("width", np.float32),  # its smoothed size, or 0; see Note [Jitter]
        ("height", np.float32),
        ("side", np.int32),  # where it was last clear of the line: 1 "in", -1 "out", 0 never
        ("passes", np.int32),  # between the line's ends since then: inwards less outwards
        ("class_id", np.int32),
        ("exit_edge", np.int8),  # its track's
        ("has_left", np.bool_),  # the frame, over that edge
        ("has_crossed", np.bool_),
        ("has_lingered", np.bool_),
        ("has_speed", np.bool_),
    ],
    align=True,
)
# The options that compiled code reads.
COUNTER = np.dtype(
    [
        ("count", np.int64),  # visits in use
        ("anchor_x", np.float64),
        ("anchor_y", np.float64),
        ("margin", np.float64),
        ("width", np.float64),  # of the frame
        ("height", np.float64),
        ("linger", np.float64),  # seconds, or inf
        ("is_line", np.bool_),
        ("is_tracked", np.bool_),
    ],
    align=True,
)
EVENT = np.dtype(
    [
        ("frame", np.int64),
        ("kind", np.int64),
        ("track", np.int64),
        ("class_id", np.int64),
        ("count", np.int64),  # after it
        ("stay", np.float64),  # seconds
        ("speed_kmh", np.float64),  # or NaN
    ]
)
_NOTHING, IN, OUT, ENTER, LEAVE, LINGER = range(-1, 5)
# Columns of a zone's totals, as in ZoneOptions.COUNTS.
_OCCUPANCY, _MAX_OCCUPANCY, _ENTERED, _LEFT, _DWELL = range(5)
# In pixels. A box that is clipped to the frame lies on the edge of a zone that ends there.
_ON_THE_EDGE = 0.01
# The weight of a box with a low score in the smoothed size.
_WEAK_TRUST = 0.25
_LONG_AGO = -1e18
# A difference of two frames' times may fall this far short of what it should be.
_TIME_ROUNDING = 1e-4


@inner
def place_of(counter: Element, visits: Array, track: int) -> int:
    """Binary search for the index where a track's entry is, or belongs, in the first `count`."""
    low, high = 0, int(counter.count)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if visits[middle].id < track else (low, middle)
    return low


@inner
def _insert(counter: Element, visits: Array, place: int, track: int, now: float) -> None:
    for index in range(counter.count, place, -1):
        visits[index] = visits[index - 1]
    counter.count += 1
    visit = visits[place]
    visit.id, visit.since, visit.side, visit.passes, visit.x, visit.y = track, now, 0, 0, 0.0, 0.0
    visit.has_left = visit.has_crossed = visit.has_lingered = False
    visit.width = visit.height = visit.company = 0
    visit.counted, visit.seen, visit.speed_sum, visit.timed = _LONG_AGO, now, 0.0, 0.0


@inner
def _remove(counter: Element, visits: Array, place: int) -> None:
    counter.count -= 1
    for index in range(place, counter.count):
        visits[index] = visits[index + 1]


@inner
def _along_and_across(ends: Array, x: float, y: float) -> tuple[float, float]:
    """A point's position along the line, from 0 to 1, and its pixels towards the "in" side."""
    dx, dy = ends[1, 0] - ends[0, 0], ends[1, 1] - ends[0, 1]
    x, y, squared = x - ends[0, 0], y - ends[0, 1], dx * dx + dy * dy
    return (x * dx + y * dy) / squared, (y * dx - x * dy) / math.sqrt(squared)


@inner
def _anchor(counter: Element, xyxy: Array) -> tuple[float, float, float]:
    """A box's anchor and margin."""
    width, height = xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]
    margin = counter.margin * (width + height) / 2 + _ON_THE_EDGE
    return xyxy[0] + counter.anchor_x * width, xyxy[1] + counter.anchor_y * height, margin


@inner
def _size_change(visit: Element, xyxy: Array, trust: float) -> float:
    """Blend the box into the smoothed size by `trust`, and give how many pixels they differ."""
    width, height = xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]
    trust = trust if visit.width else 1.0
    visit.width += trust * (width - visit.width)
    visit.height += trust * (height - visit.height)
    change: float = max(abs(width - visit.width), abs(height - visit.height))
    return change


@inner
def _room(counter: Element, ends: Array, x: float, y: float, side: int) -> float:
    """The distance from a point to the frame's edge, going away from the line on this side."""
    away_x, away_y = side * (ends[0, 1] - ends[1, 1]), side * (ends[1, 0] - ends[0, 0])
    room: float = counter.height - y if away_y > 0 else y
    if abs(away_x) > abs(away_y):
        room = counter.width - x if away_x > 0 else x
    return max(room, _ON_THE_EDGE)


@inner
def _move(counter: Element, ends: Array, visit: Element, x: float, y: float, margin: float) -> int:
    """The crossing that a move to this point completes. Going around the line's end is none."""
    before = _along_and_across(ends, visit.x * counter.width, visit.y * counter.height)
    after = _along_and_across(ends, x, y)
    visit.x, visit.y, side = x / counter.width, y / counter.height, 1 if after[1] > 0 else -1
    if visit.side and (before[1] > 0) != (after[1] > 0):
        along = before[0] + (after[0] - before[0]) * before[1] / (before[1] - after[1])
        if -1e-9 <= along <= 1 + 1e-9:
            visit.passes += side
    if abs(after[1]) <= min(margin, _room(counter, ends, x, y, side)):
        return _NOTHING
    crossed = visit.side == -side and visit.passes * side > 0
    visit.side, visit.passes = side, 0
    return _NOTHING if not crossed else IN if side > 0 else OUT


@inner
def _move_outside(
    counter: Element, ends: Array, visit: Element, x: float, y: float, edge: int
) -> int:
    """`_move` from this point straight to just beyond an edge of the frame."""
    x = -1.0 if edge == LEFT else counter.width + 1 if edge == RIGHT else x
    y = -1.0 if edge == TOP else counter.height + 1 if edge == BOTTOM else y
    return _move(counter, ends, visit, x, y, 0.0)


@inner
def _follow(
    counter: Element, ends: Array, visit: Element, info: Element, x: float, y: float, margin: float
) -> int:
    """Take a track to its next anchor, from its true start if that has just become known."""
    first_x, first_y, first_margin = _anchor(counter, info.first_xyxy)
    if (info.is_new or info.entry_edge != NO_EDGE) and not visit.has_crossed:
        visit.side = 0
        if info.entry_edge != NO_EDGE:
            _move_outside(counter, ends, visit, first_x, first_y, info.entry_edge)
        else:
            _move(counter, ends, visit, first_x, first_y, first_margin)
    # A last glimpse of an object on its way out does not bring it back.
    visit.has_left = visit.has_left and info.exit_edge != NO_EDGE
    return _NOTHING if visit.has_left else _move(counter, ends, visit, x, y, margin)


@inner
def _distance_outside(corners: Array, x: float, y: float) -> float:
    """The distance from a point to a polygon, or 0 if it is inside."""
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
def _note_speed(visit: Element, info: Element, now: float) -> None:
    visit.speed_kmh, visit.has_speed = info.speed_kmh, info.has_speed
    if info.has_speed:
        visit.speed_sum += info.speed_kmh * (now - visit.seen)
        visit.timed += now - visit.seen


@inner
def _count(totals: Array, event: Element, frame: int, kind: int, visit: Element) -> None:
    """Add an event of this kind to the totals, and fill in `event`."""
    column, stay, event.speed_kmh = kind, 0.0, math.nan
    if kind == ENTER:
        column = _OCCUPANCY
        totals[_ENTERED] += 1
        totals[_OCCUPANCY] += 1
    elif kind == LEAVE:
        column, stay = _OCCUPANCY, visit.seen - visit.since
        totals[_LEFT] += 1
        totals[_OCCUPANCY] -= 1
        totals[_DWELL] += stay
        if visit.timed:
            event.speed_kmh = visit.speed_sum / visit.timed
        elif visit.has_speed:
            event.speed_kmh = visit.speed_kmh
    elif kind == LINGER:
        column, stay, visit.has_lingered = _OCCUPANCY, visit.seen - visit.since, True
    else:
        totals[column] += 1
        visit.has_crossed = True
        if visit.has_speed:
            event.speed_kmh = visit.speed_kmh
    event.frame, event.kind, event.track = frame, kind, visit.id
    event.class_id, event.count, event.stay = visit.class_id, totals[column], stay


@inner
def _end_visits(
    counter: Element,
    visits: Array,
    totals: Array,
    points: Array,
    wanted: Array,
    events: Array,
    frame: int,
    now: float,
) -> int:
    """End the visits of tracks that have expired or left the frame. Gives the number of events."""
    emitted = 0
    for place in range(counter.count - 1, -1, -1):
        visit, kind = visits[place], _NOTHING
        is_over = now - visit.seen - visit.grace > visit.timeout
        if not counter.is_line:
            kind = LEAVE if is_over else _NOTHING
        elif now > visit.seen and visit.exit_edge != NO_EDGE and not visit.has_left:
            x, y, visit.has_left = visit.x * counter.width, visit.y * counter.height, True
            kind = _move_outside(counter, points, visit, x, y, visit.exit_edge)
            kind = kind if wanted[visit.class_id] else _NOTHING
        if kind != _NOTHING:
            _count(totals, events[emitted], frame, kind, visit)
            emitted += 1
        if is_over:
            _remove(counter, visits, place)
    return emitted


@inner
def _update_max_occupancy(counter: Element, visits: Array, totals: Array, now: float) -> None:
    """A hidden object counts once it is seen again, since it may have gone, as through a door."""
    last_entry = _LONG_AGO
    for place in range(counter.count):
        last_entry = max(last_entry, visits[place].since)
    for place in range(counter.count):
        visit = visits[place]
        if visit.seen == now:
            for other in range(counter.count if visit.counted < last_entry else 0):
                since = visits[other].since
                if since >= visit.since and since > visit.counted:
                    visits[other].company += 1
                    totals[_MAX_OCCUPANCY] = max(totals[_MAX_OCCUPANCY], visits[other].company)
            visit.counted = now


@functools.cache
def compiled_counter() -> Callable[..., tuple[Array, Array, Array]]:
    """The routine behind `TrackCounter.update`.

    It keeps the GIL, which would take longer to get back than the routine does to run.
    """
    version = source_version(state.__file__)

    def run(
        counters: Array,
        visits: Array,
        totals: Array,
        points: Array,
        seconds: Array,
        detected: Array,
        offsets: Array,
        xyxy: Array,
        tracks: Array,
        infos: Array,
        wanted: Array,
        still_seconds: Array,
    ) -> tuple[Array, Array, Array]:
        """`visits` has room for one more for each box. Gives counts, events and seconds inside."""
        _ = version  # puts it in the closure
        counter, emitted = counters[0], 0
        counts, dwell = np.empty((len(seconds), len(totals))), np.empty(len(tracks), np.float32)
        events = np.empty(2 * len(tracks) + counter.count, EVENT)
        common = counter, visits, totals, points, wanted
        for frame in range(len(seconds)):
            now, untracked = seconds[frame], 0
            if not frame:
                # Visits that `TrackCounter.end_visits` has ended leave before any other enters.
                emitted += _end_visits(*common, events[emitted:], frame, _LONG_AGO)
            for place in range(counter.count if len(still_seconds) else 0):
                visit = visits[place]
                visit.grace += max(still_seconds[frame] - MAX_STILL_SHARE * visit.timeout, 0.0)
            for row in range(offsets[frame], offsets[frame + 1]):
                track, info, dwell[row] = tracks[row], infos[row], math.nan
                x, y, margin = _anchor(counter, xyxy[row])
                place = place_of(counter, visits, track)
                known = place < counter.count and visits[place].id == track
                if not detected[frame]:
                    # A tracker's prediction may overshoot, so it changes nothing.
                    if known:
                        dwell[row] = now - visits[place].since
                    continue
                # A line follows every class, since a track's may change just before it crosses.
                outside, counted = 0.0, wanted[info.class_id]
                if not counter.is_line:
                    outside = _distance_outside(points, x, y) if counted else math.inf
                if not known:
                    if not outside <= _ON_THE_EDGE:
                        continue
                    if track < 0:
                        dwell[row], untracked = 0, untracked + 1
                        continue
                    _insert(counter, visits, place, track, now)
                visit, kind = visits[place], _NOTHING
                _note_speed(visit, info, now)
                visit.seen, visit.grace = now, 0.0
                visit.timeout, visit.exit_edge = info.timeout, info.exit_edge
                trust = _WEAK_TRUST if counter.is_line and info.is_weak else 1.0
                trust = trust if outside <= _ON_THE_EDGE else 0.0
                slack = _size_change(visit, xyxy[row], trust) if counter.margin else 0.0
                if counted or counter.is_line:
                    visit.class_id = info.class_id
                if counter.is_line:
                    kind = _follow(counter, points, visit, info, x, y, margin + slack)
                    kind = kind if counted else _NOTHING
                elif outside > max(margin, slack):
                    kind = LEAVE
                else:
                    dwell[row], kind = now - visit.since, _NOTHING if known else ENTER
                    # Only here, where it is seen inside: a hidden object may have gone.
                    is_long = now - visit.since >= counter.linger - _TIME_ROUNDING
                    if known and is_long and not visit.has_lingered:
                        kind = LINGER
                if kind != _NOTHING:
                    _count(totals, events[emitted], frame, kind, visit)
                    emitted += 1
                if kind == LEAVE:
                    _remove(counter, visits, place)
            if detected[frame]:
                emitted += _end_visits(*common, events[emitted:], frame, now)
                if not counter.is_tracked:
                    totals[_OCCUPANCY] = untracked
                    totals[_MAX_OCCUPANCY] = max(totals[_MAX_OCCUPANCY], untracked)
                elif not counter.is_line:
                    _update_max_occupancy(counter, visits, totals, now)
            for column in range(len(totals)):
                counts[frame, column] = totals[column]
        return counts, events[:emitted], dwell

    arrays = array_type(COUNTER, 1), array_type(VISIT, 1), array_type(np.float64, 1)
    points = array_type(np.float64, 2)
    frames = read_only(np.float64, 1), read_only(np.bool_, 1), read_only(np.int64, 1)
    boxes = read_only(np.float32, 2), read_only(np.int64, 1), read_only(TRACK_INFO, 1)
    rest = read_only(np.bool_, 1), read_only(np.float64, 1)
    return entry(run, (*arrays, points, *frames, *boxes, *rest), nogil=False)
