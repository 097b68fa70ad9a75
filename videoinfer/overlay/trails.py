"""Where tracks have been."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..results import Objects

# However long a trail lasts and however high the frame rate, it has about this many points.
_MOST_POINTS = 32


@dataclass
class Trails:
    """The points of all tracks, oldest first. The names of the fields are a stored format."""

    tracks: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    times: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    points: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 2), np.float32))

    def extend(self, objects: Objects, time: float, seconds: float) -> None:
        if len(self.times) and not time - seconds <= self.times[0] <= self.times[-1] <= time:
            kept = (self.times >= time - seconds) & (self.times <= time)
            self.tracks, self.times = self.tracks[kept], self.times[kept]
            self.points = self.points[kept]
        is_due = not len(self.times) or time - self.times[-1] >= seconds / _MOST_POINTS
        if seconds and is_due and objects.tracker_id is not None:
            _, tracks, points = _tracked(objects)
            self.tracks = np.concatenate([self.tracks, tracks])
            self.times = np.concatenate([self.times, np.full(len(tracks), time)])
            self.points = np.concatenate([self.points, points])

    def steps(
        self, objects: Objects, time: float
    ) -> tuple[NDArray[np.float32], NDArray[np.intp], NDArray[np.float64]]:
        """The steps that lead to these objects: `[n, 2, 2]` ends, and the row and age of each."""
        rows, current, heads = _tracked(objects)
        tracks = np.concatenate([self.tracks, current])
        order = tracks.argsort(kind="stable")
        tracks, points = tracks[order], np.concatenate([self.points, heads])[order]
        # Each track's last point is its head, if it is among the objects.
        lasts = order[tracks.searchsorted(tracks[:-1], "right") - 1] - len(self.tracks)
        is_step = (tracks[1:] == tracks[:-1]) & (points[1:] != points[:-1]).any(axis=1)
        [starts] = np.nonzero(is_step & (lasts >= 0) & (order[:-1] < len(self.tracks)))
        ends = points[starts[:, None] + (0, 1)]
        return ends, rows[lasts[starts]], time - self.times[order[starts]]


@functools.lru_cache(maxsize=256)
def _number_of(model: str) -> int:
    return zlib.crc32(model.encode(errors="replace")) << 31


def _tracked(objects: Objects) -> tuple[NDArray[np.intp], NDArray[np.int64], NDArray[np.float32]]:
    """Their rows, a number for each track, and where each stands: the middle of its lower edge."""
    assert objects.tracker_id is not None
    [rows] = np.nonzero(objects.tracker_id >= 0)
    # The trackers of two models may give out the same ids.
    models = list(map(_number_of, objects.models[rows].tolist()))
    boxes = objects.xyxy[rows]
    boxes[:, 2] = (boxes[:, 0] + boxes[:, 2]) / 2
    return rows, objects.tracker_id[rows] ^ np.array(models, np.int64), boxes[:, 2:]
