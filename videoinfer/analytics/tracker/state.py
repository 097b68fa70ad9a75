"""The data of the compiled tracker: its structured arrays, and boxes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...util.compiling import inner

# One element of a structured array; compiled code reads its fields as attributes.
Element = Any
Tracks = NDArray[Any]
Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
# Centre x, centre y, width, height.
Xywh = tuple[float, float, float, float]

NO_EDGE, LEFT, TOP, RIGHT, BOTTOM = range(5)
# How many classes a track counts votes for. A further one replaces the one with the fewest.
_VOTED_CLASSES = 4
# The share of a track's timeout that a still time behind a motion gate may use up, so that a
# resting object may be missed a few times in a row. Some must be used, so that lost tracks end.
MAX_STILL_SHARE = 0.2
NO_STILL_SECONDS = np.zeros(0)
# How far the aspect ratio may change within one view: cameras send 16:9 as 704x576 too.
_MAX_STRETCH = 1.5
# Gives a box without area something to overlap with.
_MIN_SIDE = 1e-3

TRACK = np.dtype(
    [
        ("id", np.int64),  # -1 until confirmed
        ("hits", np.int64),
        ("misses", np.int64),  # in a row
        ("seconds", np.float64),  # of the last match, which the fields below describe
        ("x", np.float64),
        ("y", np.float64),
        ("width", np.float64),
        ("height", np.float64),
        ("x_speed", np.float64),
        ("y_speed", np.float64),
        ("variance", np.float64),
        ("covariance", np.float64),
        ("speed_variance", np.float64),
        ("timeout", np.float64),  # how long after that match it can be found again
        ("first_seconds", np.float64),
        ("evidence", np.float64),  # weighted hits; `confirm_frames` of them confirm it
        ("first_xyxy", np.float32, 4),
        ("whole_width", np.float32),  # before the frame's edge began to cut it
        ("whole_height", np.float32),
        ("classes", np.int32, _VOTED_CLASSES),  # the first has the most votes
        ("votes", np.int64, _VOTED_CLASSES),
        ("score", np.float32),
        ("class_id", np.int32),
        ("active", np.bool_),  # matched on the last frame that the detector ran on
        ("has_embedding", np.bool_),
        ("is_surprised", np.bool_),  # its last box was far from where it was expected
        ("may_be_entering", np.bool_),
        ("exit_edge", np.int8),
    ],
    align=True,
)

# The options that compiled code reads, and its counters.
TRACKER = np.dtype(
    [
        ("count", np.int64),  # tracks in use, which are the first ones, oldest first
        ("next_id", np.int64),
        ("confirm_frames", np.int64),
        ("min_timeout", np.float64),
        ("max_timeout", np.float64),
        ("min_iou", np.float64),
        ("min_similarity", np.float64),
        ("frame_width", np.float64),  # if it is not known, as far as boxes have reached
        ("frame_height", np.float64),
        ("seconds", np.float64),  # of the last frame that the detector ran on
        ("boxes", np.float64),  # a decaying count of confident boxes
        ("surprises", np.float64),  # and of those among them that no track expected
        ("start_confidence", np.float32),  # as the scores are, so that an equal one passes
        ("predict", np.bool_),
        ("started", np.bool_),
        ("knows_frame_size", np.bool_),
        ("is_rate_too_low", np.bool_),
    ],
    align=True,
)

# What lines and zones need to know of a box's track.
TRACK_INFO = np.dtype(
    [
        ("timeout", np.float64),
        ("first_xyxy", np.float32, 4),
        ("class_id", np.int32),  # that the track has had most often
        ("speed_kmh", np.float32),  # set by a `speed` node, as is the next
        ("has_speed", np.bool_),
        ("is_weak", np.bool_),  # the box has a low score
        ("is_new", np.bool_),  # it gets its id with this box
        ("entry_edge", np.int8),  # set on the one box that shows it came from outside the frame
        ("exit_edge", np.int8),  # by which it has left the frame, if it is missed next
    ],
    align=True,
)


def track_infos_of(class_id: NDArray[np.int32]) -> NDArray[Any]:
    """TRACK_INFO for boxes of which nothing is known but their class."""
    infos = np.zeros(len(class_id), TRACK_INFO)
    infos["class_id"] = class_id
    return infos


def is_same_view(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """Whether a change of frame size is one of resolution, and not of the picture's shape."""
    return 1 / _MAX_STRETCH <= old[0] * new[1] / (old[1] * new[0]) <= _MAX_STRETCH


@inner
def box_at(xyxy: Floats, row: int) -> Xywh:
    left, top = np.float64(xyxy[row, 0]), np.float64(xyxy[row, 1])
    width, height = xyxy[row, 2] - left, xyxy[row, 3] - top
    x, y = left + width / 2, top + height / 2
    return x, y, max(width, _MIN_SIDE), max(height, _MIN_SIDE)


@inner
def shared_area(a: Xywh, b: Xywh) -> float:
    width = (a[2] + b[2]) / 2 - abs(a[0] - b[0])
    height = (a[3] + b[3]) / 2 - abs(a[1] - b[1])
    if not (width > 0 and height > 0):
        return 0.0
    return min(width, min(a[2], b[2])) * min(height, min(a[3], b[3]))


@inner
def iou(a: Xywh, b: Xywh) -> float:
    shared = shared_area(a, b)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


@inner
def size_ratio(a: Xywh, b: Xywh) -> float:
    """At least 1: by how much the widths or the heights differ."""
    return max(max(a[2] / b[2], b[2] / a[2]), max(a[3] / b[3], b[3] / a[3]))
