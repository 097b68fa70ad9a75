"""Where tracks have been."""

from __future__ import annotations

import functools
import zlib
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..results import Objects

# However long a trail lasts and however high the frame rate, it has about this many points.
_MAX_POINTS = 32


@dataclass
class Trails:
    """The points of all tracks, oldest first. The names of the fields are a stored format."""

    tracks: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    times: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    points: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))

    def extend(self, objects: Objects, time: float, seconds: float) -> None:
        if len(self.times) and not time - seconds <= self.times[0] <= self.times[-1] <= time:
            kept = slice(bisect_left(self.times, time - seconds), bisect_right(self.times, time))
            self.tracks, self.times = self.tracks[kept], self.times[kept]
            self.points = self.points[kept]
        is_due = not len(self.times) or time - self.times[-1] >= seconds / _MAX_POINTS
        if seconds and is_due and objects.tracker_id is not None:
            _, tracks, points = _tracked(objects)
            self.tracks = np.concatenate([self.tracks, tracks])
            self.times = np.concatenate([self.times, np.full(len(tracks), time)])
            self.points = np.concatenate([self.points, points])

    def leading_to(self, objects: Objects) -> tuple[NDArray[Any], NDArray[Any], list[int]]:
        """Its tracks and points, followed by those of the tracked objects, and their rows."""
        rows, tracks, points = _tracked(objects)
        return np.concatenate([self.tracks, tracks]), np.concatenate([self.points, points]), rows


@functools.lru_cache(maxsize=256)
def _number_of(model: str) -> int:
    return zlib.crc32(model.encode(errors="replace")) << 31


def _tracked(objects: Objects) -> tuple[list[int], NDArray[np.int64], NDArray[np.float32]]:
    """Their rows, a number for each track, and where each stands: the middle of its lower edge."""
    assert objects.tracker_id is not None
    ids, models, boxes = objects.tracker_id.tolist(), objects.models.tolist(), objects.xyxy.tolist()
    rows = [row for row, track in enumerate(ids) if track >= 0]
    # The trackers of two models may give out the same ids.
    tracks = [ids[row] ^ _number_of(models[row]) for row in rows]
    feet = [((boxes[row][0] + boxes[row][2]) / 2, boxes[row][3]) for row in rows]
    return rows, np.array(tracks, np.int64), np.array(feet, np.float32).reshape(-1, 2)
