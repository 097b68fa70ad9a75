"""Follows a camera that starts, stops or jolts, by the shift that most boxes agree on.

A steady pan needs none of this: it is part of every track's speed.
"""

from __future__ import annotations

import math
from typing import Any

from numpy.typing import NDArray

from ..util.compiling import inner
from . import kalman
from .geometry import Box, Floats, box_at, iou, size_ratio
from .track_state import Record

_AGREEING_IOU = 0.5
_MAX_SIZE_RATIO = 1.25
# In box sizes. A lone object has no other to confirm a shift, so it may only make a short one.
_MAX_SHIFT = 8.0
_MAX_LONE_SHIFT = 2.0
# The oldest tracks vote, which bounds the cost in a crowd.
_MAX_VOTERS = 12
# Over a long step objects change course, and a few may agree by chance.
_LONG_STEP_SECONDS = 0.35
_MIN_LONG_STEP_VOTES = 4


@inner
def _votes(track: Record, seconds: float) -> bool:
    return bool(track.active and track.id >= 0 and seconds > track.seconds)


@inner
def _support(
    tracks: NDArray[Any], end: int, xyxy: Floats, seconds: float, x: float, y: float
) -> tuple[int, float, float]:
    """How many voters find a box after this shift, and the mean of their own shifts."""
    count, sum_x, sum_y = 0, 0.0, 0.0
    for index in range(end):
        if _votes(tracks[index], seconds):
            box = kalman.expected_box(tracks[index], seconds)
            shifted = box[0] + x, box[1] + y, box[2], box[3]
            for row in range(len(xyxy)):
                found = box_at(xyxy, row)
                if iou(shifted, found) >= _AGREEING_IOU:
                    count += 1
                    sum_x, sum_y = sum_x + found[0] - box[0], sum_y + found[1] - box[1]
                    break
    return count, sum_x / max(count, 1), sum_y / max(count, 1)


@inner
def _is_expected(stream: Record, tracks: NDArray[Any], box: Box, seconds: float) -> bool:
    """By any track, also a lost one."""
    for index in range(stream.count):
        if iou(kalman.expected_box(tracks[index], seconds), box) >= _AGREEING_IOU:
            return True
    return False


@inner
def follow_camera(
    stream: Record, tracks: NDArray[Any], xyxy: Floats, class_id: NDArray[Any], seconds: float
) -> None:
    """If most tracks miss this frame's boxes by the same shift, move all, and change all speeds."""
    voters, end, step = 0, 0, 0.0
    while end < stream.count and voters < _MAX_VOTERS:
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
        expected_boxes += _is_expected(stream, tracks, box_at(xyxy, row), seconds)
    if 2 * expected_boxes > len(xyxy):
        return
    needed = max(possible // 2 + 1, unshifted + (2 if possible > 1 else 1))
    if step > _LONG_STEP_SECONDS:
        needed = max(needed, _MIN_LONG_STEP_VOTES, possible - possible // 5)
    reach = _MAX_SHIFT if needed > 1 else _MAX_LONE_SHIFT

    # The shortest that fits, since in such a row longer ones do too.
    shortest, best_x, best_y = math.inf, 0.0, 0.0
    for index in range(end):
        track = tracks[index]
        expected = kalman.expected_box(track, seconds)
        for row in range(len(xyxy) if _votes(track, seconds) else 0):
            box = box_at(xyxy, row)
            x, y = box[0] - expected[0], box[1] - expected[1]
            if (
                class_id[row] == track.class_id
                and x * x + y * y <= reach**2 * track.width * track.height
                and size_ratio(expected, box) <= _MAX_SIZE_RATIO
                and (needed > 1 or not _is_expected(stream, tracks, box, seconds))
            ):
                count, x, y = _support(tracks, end, xyxy, seconds, x, y)
                if count >= needed and x * x + y * y < shortest:
                    shortest, best_x, best_y = x * x + y * y, x, y

    for index in range(stream.count if shortest < math.inf else 0):
        track = tracks[index]
        # Its position is that of its last match, and the new speed only holds for the last step.
        earlier = kalman.elapsed(track, seconds) / step - 1
        track.x, track.y = track.x - earlier * best_x, track.y - earlier * best_y
        track.x_speed += best_x / step
        track.y_speed += best_y / step
