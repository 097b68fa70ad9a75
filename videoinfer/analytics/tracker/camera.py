"""What the camera does to tracks: it moves, and its frame has edges.

A camera that starts, stops or jolts is followed by the shift that most boxes agree on. A steady pan
needs none of this: it is part of every track's speed.

A detector loses an object some way before it is out of the frame, and a box that the edge cuts
off does not show where its object is. So entries and exits are inferred from how much is in view.
"""

import math
from typing import Any

from numpy.typing import NDArray

from ...util.compiling import inner
from . import kalman, state

_AGREEING_IOU = 0.5
_MAX_SIZE_RATIO = 1.25
# In box sizes. A lone object has no other to confirm a shift, so it may only make a short one.
_MAX_SHIFT = 8.0
_MAX_LONE_SHIFT = 2.0
# The oldest tracks vote, which bounds the cost in a crowd.
_MAX_VOTERS = 12
# Over a long step objects change course, and a few may agree by chance.
_LONG_SHIFT_SECONDS = 0.35
_MIN_LONG_SHIFT_VOTES = 4

# With less than this share of it in view, an object may be missed because of the edge.
_MIN_VISIBLE = 0.6
# In shares of the box: how near a box that is cut off lies to the edge, and the least real move.
_EDGE_GAP = 0.1
_MIN_MOVE = 0.2
# How many steps a new track is extrapolated backwards, to see whether it came from outside.
_STEPS_BACK = 2.0
# In shares of the box a second. An object that is slower has parked at the edge.
_MIN_EXIT_SPEED = 0.1
# Over a longer step a speed is never sure, and a change of size hardly adds to it.
_LONG_STEP_SECONDS = 0.25


@inner
def _votes(track: state.Element, seconds: float) -> bool:
    """Whether the track takes part in the vote on the camera's shift."""
    return bool(track.active and track.id >= 0 and seconds > track.seconds)


@inner
def _support(
    tracks: state.Tracks, end: int, xyxy: state.Floats, seconds: float, x: float, y: float
) -> tuple[int, float, float]:
    """How many voters find a box after this shift, and the mean of their own shifts."""
    count, sum_x, sum_y = 0, 0.0, 0.0
    for index in range(end):
        if _votes(tracks[index], seconds):
            box = kalman.expected_box(tracks[index], seconds)
            shifted = box[0] + x, box[1] + y, box[2], box[3]
            for row in range(len(xyxy)):
                found = state.box_at(xyxy, row)
                if state.iou(shifted, found) >= _AGREEING_IOU:
                    count += 1
                    sum_x, sum_y = sum_x + found[0] - box[0], sum_y + found[1] - box[1]
                    break
    return count, sum_x / max(count, 1), sum_y / max(count, 1)


@inner
def _is_expected(
    tracker: state.Element, tracks: state.Tracks, box: state.Xywh, seconds: float
) -> bool:
    """Whether any track, also a lost one, expects a box here."""
    for index in range(tracker.count):
        if state.iou(kalman.expected_box(tracks[index], seconds), box) >= _AGREEING_IOU:
            return True
    return False


@inner
def follow_camera(
    tracker: state.Element,
    tracks: state.Tracks,
    xyxy: state.Floats,
    class_id: NDArray[Any],
    seconds: float,
) -> None:
    """If most tracks miss this frame's boxes by the same shift, move all, and change all speeds."""
    voters, end, step = 0, 0, 0.0
    while end < tracker.count and voters < _MAX_VOTERS:
        if _votes(tracks[end], seconds):
            voters, step = voters + 1, seconds - tracks[end].seconds
        end += 1
    unshifted = _support(tracks, end, xyxy, seconds, 0.0, 0.0)[0]
    possible = min(voters, len(xyxy))
    if 2 * unshifted >= possible:
        return
    # In a row of like objects that blink, a shift by one place fits too, but no better than none.
    expected_boxes = 0
    for row in range(len(xyxy)):
        expected_boxes += _is_expected(tracker, tracks, state.box_at(xyxy, row), seconds)
    if 2 * expected_boxes > len(xyxy):
        return
    needed = max(possible // 2 + 1, unshifted + (2 if possible > 1 else 1))
    if step > _LONG_SHIFT_SECONDS:
        needed = max(needed, _MIN_LONG_SHIFT_VOTES, possible - possible // 5)
    reach = _MAX_SHIFT if needed > 1 else _MAX_LONE_SHIFT

    # The shortest that fits, since in such a row longer ones do too.
    shortest, best_x, best_y = math.inf, 0.0, 0.0
    for index in range(end):
        track = tracks[index]
        expected = kalman.expected_box(track, seconds)
        for row in range(len(xyxy) if _votes(track, seconds) else 0):
            box = state.box_at(xyxy, row)
            x, y = box[0] - expected[0], box[1] - expected[1]
            if (
                class_id[row] == track.class_id
                and x * x + y * y <= reach**2 * track.width * track.height
                and state.size_ratio(expected, box) <= _MAX_SIZE_RATIO
                and (needed > 1 or not _is_expected(tracker, tracks, box, seconds))
            ):
                count, x, y = _support(tracks, end, xyxy, seconds, x, y)
                if count >= needed and x * x + y * y < shortest:
                    shortest, best_x, best_y = x * x + y * y, x, y

    for index in range(tracker.count if shortest < math.inf else 0):
        track = tracks[index]
        # Its position is that of its last match, and the new speed only holds for the last step.
        earlier = kalman.elapsed(track, seconds) / step - 1
        track.x, track.y = track.x - earlier * best_x, track.y - earlier * best_y
        track.x_speed += best_x / step
        track.y_speed += best_y / step


@inner
def _depth(tracker: state.Element, edge: int, box: state.Xywh) -> tuple[float, float]:
    """How far the box reaches into the frame from this edge, and its extent that way."""
    x, y, width, height = box
    if edge in (state.LEFT, state.RIGHT):
        return (x if edge == state.LEFT else tracker.frame_width - x) + width / 2, width
    return (y if edge == state.TOP else tracker.frame_height - y) + height / 2, height


@inner
def _is_cut(tracker: state.Element, edge: int, box: state.Xywh) -> bool:
    depth, extent = _depth(tracker, edge, box)
    return depth <= (1 + _EDGE_GAP) * extent + 1


@inner
def _outward_speed(track: state.Element, edge: int) -> float:
    speed: float = track.x_speed if edge in (state.LEFT, state.RIGHT) else track.y_speed
    return speed if edge >= state.RIGHT else -speed


@inner
def _speed_deviation(track: state.Element) -> float:
    return math.sqrt(track.speed_variance * track.width * track.height)


@inner
def may_be_newcomer(
    tracker: state.Element, track: state.Element, box: state.Xywh, expected: state.Xywh
) -> bool:
    """Whether the box is at an edge and the track is not, but is lost or moves away from it."""
    for edge in range(state.LEFT, state.BOTTOM + 1):
        if (
            _is_cut(tracker, edge, box)
            and not _is_cut(tracker, edge, expected)
            and (not track.active or _outward_speed(track, edge) <= -_speed_deviation(track))
        ):
            return True
    return False


@inner
def entry_edge(tracker: state.Element, track: state.Element, box: state.Xywh) -> int:
    """The edge, if this box is the first to show that the track came in over one."""
    if not (track.may_be_entering and track.hits > 1):
        return state.NO_EDGE
    left, top = float(track.first_xyxy[0]), float(track.first_xyxy[1])
    width, height = track.first_xyxy[2] - left, track.first_xyxy[3] - top
    first = left + width / 2, top + height / 2, width, height
    track.may_be_entering = False
    for edge in range(state.LEFT, state.BOTTOM + 1):
        depth, extent = _depth(tracker, edge, box)
        first_depth = _depth(tracker, edge, first)[0]
        moved = depth - first_depth
        # Where it was before its first box. The frame before that may have been a miss.
        before = first_depth - _STEPS_BACK * moved / (track.hits - 1)
        if moved > _MIN_MOVE * extent and before < _MIN_VISIBLE * extent:
            track.may_be_entering = False
            return edge
        track.may_be_entering |= _is_cut(tracker, edge, box)
    return state.NO_EDGE


@inner
def exit_edge(tracker: state.Element, track: state.Element, box: state.Xywh, step: float) -> int:
    """The edge that will hide most of the object after another step, if any."""
    if not tracker.knows_frame_size:
        tracker.frame_width = max(tracker.frame_width, box[0] + box[2] / 2)
        tracker.frame_height = max(tracker.frame_height, box[1] + box[3] / 2)
    cut = _is_cut(tracker, state.LEFT, box) or _is_cut(tracker, state.RIGHT, box)
    track.whole_width = max(track.whole_width, track.width) if cut else track.width
    cut = _is_cut(tracker, state.TOP, box) or _is_cut(tracker, state.BOTTOM, box)
    track.whole_height = max(track.whole_height, track.height) if cut else track.height
    smoothed = track.x, track.y, track.width, track.height
    is_speed_known = track.hits > 2 and step < _LONG_STEP_SECONDS
    for edge in range(state.LEFT, state.BOTTOM + 1):
        whole = track.whole_width if edge in (state.LEFT, state.RIGHT) else track.whole_height
        speed = _outward_speed(track, edge)
        depth = _depth(tracker, edge, box)[0] - speed * step
        is_mostly_in = _depth(tracker, edge, smoothed)[0] >= _MIN_VISIBLE * whole
        if is_mostly_in and is_speed_known and track.exit_edge != edge:
            # A parked object seems to move a little when a part of it is hidden.
            speed -= _speed_deviation(track)
        if speed > _MIN_EXIT_SPEED * whole and depth < _MIN_VISIBLE * whole:
            return edge
    return state.NO_EDGE
