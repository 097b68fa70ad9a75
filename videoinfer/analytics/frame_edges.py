"""Tells when a track comes from beyond the frame's edge, or goes there.

A detector loses an object some way before it is out of the frame, and a box that the edge cuts
off does not show where its object is. So both are inferred, from how much of it is in view.
"""

from __future__ import annotations

import math

from ..util.compiling import inner
from .geometry import Box
from .track_state import BOTTOM, LEFT, NO_EDGE, RIGHT, TOP, Record

# With less than this share of it in view, an object may be missed because of the edge.
_MIN_VISIBLE = 0.6
# In shares of the box: how near a box that is cut off lies to the edge, and the least real move.
_EDGE_GAP = 0.1
_MIN_MOVE = 0.2
_STEPS_BACK = 2.0
# In shares of the box a second. An object that is slower has parked at the edge.
_MIN_EXIT_SPEED = 0.1
# Over a longer step a speed is never sure, and a change of size hardly adds to it.
_LONG_STEP_SECONDS = 0.25


@inner
def _depth(stream: Record, edge: int, box: Box) -> tuple[float, float]:
    """How far the box reaches into the frame from this edge, and its extent that way."""
    x, y, width, height = box
    if edge in (LEFT, RIGHT):
        return (x if edge == LEFT else stream.frame_width - x) + width / 2, width
    return (y if edge == TOP else stream.frame_height - y) + height / 2, height


@inner
def _is_cut(stream: Record, edge: int, box: Box) -> bool:
    depth, extent = _depth(stream, edge, box)
    return depth <= (1 + _EDGE_GAP) * extent + 1


@inner
def _outward_speed(track: Record, edge: int) -> float:
    speed: float = track.x_speed if edge in (LEFT, RIGHT) else track.y_speed
    return speed if edge >= RIGHT else -speed


@inner
def _speed_deviation(track: Record) -> float:
    return math.sqrt(track.speed_variance * track.width * track.height)


@inner
def may_be_newcomer(stream: Record, track: Record, box: Box, expected: Box) -> bool:
    """Whether the box is at an edge and the track is not, but is lost or moves away from it."""
    for edge in range(LEFT, BOTTOM + 1):
        if (
            _is_cut(stream, edge, box)
            and not _is_cut(stream, edge, expected)
            and (not track.active or _outward_speed(track, edge) <= -_speed_deviation(track))
        ):
            return True
    return False


@inner
def entry_edge(stream: Record, track: Record, box: Box) -> int:
    """The edge, if this box is the first to show that the track came in over one."""
    if not (track.may_be_entering and track.hits > 1):
        return NO_EDGE
    left, top = float(track.first_xyxy[0]), float(track.first_xyxy[1])
    width, height = track.first_xyxy[2] - left, track.first_xyxy[3] - top
    first = left + width / 2, top + height / 2, width, height
    track.may_be_entering = False
    for edge in range(LEFT, BOTTOM + 1):
        depth, extent = _depth(stream, edge, box)
        first_depth = _depth(stream, edge, first)[0]
        moved = depth - first_depth
        # Where it was before its first box. The frame before that may have been a miss.
        before = first_depth - _STEPS_BACK * moved / (track.hits - 1)
        if moved > _MIN_MOVE * extent and before < _MIN_VISIBLE * extent:
            track.may_be_entering = False
            return edge
        track.may_be_entering |= _is_cut(stream, edge, box)
    return NO_EDGE


@inner
def exit_edge(stream: Record, track: Record, box: Box, step: float) -> int:
    """The edge that will hide most of the object after another step, if any."""
    if not stream.knows_frame_size:
        stream.frame_width = max(stream.frame_width, box[0] + box[2] / 2)
        stream.frame_height = max(stream.frame_height, box[1] + box[3] / 2)
    cut = _is_cut(stream, LEFT, box) or _is_cut(stream, RIGHT, box)
    track.whole_width = max(track.whole_width, track.width) if cut else track.width
    cut = _is_cut(stream, TOP, box) or _is_cut(stream, BOTTOM, box)
    track.whole_height = max(track.whole_height, track.height) if cut else track.height
    smoothed = track.x, track.y, track.width, track.height
    is_speed_known = track.hits > 2 and step < _LONG_STEP_SECONDS
    for edge in range(LEFT, BOTTOM + 1):
        whole = track.whole_width if edge in (LEFT, RIGHT) else track.whole_height
        speed = _outward_speed(track, edge)
        depth = _depth(stream, edge, box)[0] - speed * step
        is_mostly_in = _depth(stream, edge, smoothed)[0] >= _MIN_VISIBLE * whole
        if is_mostly_in and is_speed_known and track.exit_edge != edge:
            # A parked object seems to move a little when a part of it is hidden.
            speed -= _speed_deviation(track)
        if speed > _MIN_EXIT_SPEED * whole and depth < _MIN_VISIBLE * whole:
            return edge
    return NO_EDGE
