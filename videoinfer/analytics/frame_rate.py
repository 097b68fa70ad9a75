"""Notices when frames are too far apart for tracks to be trusted.

The sign is that many moving boxes do not even touch the place where their track was expected.
"""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from ..util.compiling import inner
from . import kalman
from .assignment import Indices
from .association import IGNORED, Detections
from .geometry import box_at, iou
from .track_state import Record

# With frames closer than this, a box that nothing expected is not the rate's fault.
_MIN_STEP_SECONDS = 0.15
# False alarms, and objects that stand still, say nothing of the rate.
_MIN_SCORE = 0.5
_STILL_IOU = 0.8
# Over about the last 200 boxes. Around this share, the error of a count passes a tenth.
_DECAY = 0.995
_MAX_SURPRISE_SHARE = 0.15
_MIN_SURPRISES = 4.0


@inner
def check_rate(
    stream: Record,
    tracks: NDArray[Any],
    found: Detections,
    first: int,
    track_of: Indices,
    seconds: float,
) -> None:
    """With a frame's matches, before they are applied."""
    step, stream.seconds = seconds - stream.seconds, seconds
    for row in range(first, first + len(track_of)):
        index = track_of[row - first]
        if not stream.started or index == IGNORED or found.scores[row] < _MIN_SCORE:
            continue
        box, is_expected = box_at(found.xyxy, row), step < _MIN_STEP_SECONDS
        if index >= 0 and not is_expected:
            track = tracks[index]
            if iou(kalman.expected_box(track, track.seconds), box) > _STILL_IOU:
                continue
            is_expected = iou(kalman.expected_box(track, seconds), box) > 0
        stream.boxes = stream.boxes * _DECAY + 1
        stream.surprises = stream.surprises * _DECAY + (0 if is_expected else 1)
    if stream.surprises > _MIN_SURPRISES + _MAX_SURPRISE_SHARE * stream.boxes:
        stream.is_rate_too_low = True
