"""What a tracker remembers: plain arrays of these records."""

from __future__ import annotations

from typing import Any

import numpy as np

# One element of a structured array; compiled code reads its fields as attributes.
Record = Any

TRACK = np.dtype(
    [
        ("id", np.int64),  # -1 until confirmed
        ("hits", np.int64),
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
        ("score", np.float32),
        ("class_id", np.int32),
        ("active", np.bool_),  # matched on the last frame that the detector ran on
        ("has_look", np.bool_),
    ],
    align=True,
)

# The options that compiled code reads, and its counters.
STREAM = np.dtype(
    [
        ("count", np.int64),  # tracks in use, which are the first ones, oldest first
        ("next_id", np.int64),
        ("confirm_frames", np.int64),
        ("lost_seconds", np.float64),
        ("min_iou", np.float64),
        ("min_similarity", np.float64),
        ("start_confidence", np.float32),  # as the scores are, so that an equal one passes
        ("predict", np.bool_),
        ("started", np.bool_),
    ],
    align=True,
)
