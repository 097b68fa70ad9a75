"""Measures the speeds of a source's tracks on the ground, a batch at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..util.compiling import array_type, entry, inner, read_only, source_version
from . import velocity, visits
from .ground import SpeedOptions
from .tracker.state import Element
from .velocity import FOOTPRINT, TRAJECTORY, add_position, fit_speed, restart
from .visits import place_of

Array = NDArray[Any]

# How long a speed holds while its track's boxes do not show where it stands.
_HOLD_SECONDS = 2.0
# A detector may end the box of an object that is cut off this far short: a share of the frame.
_EDGE_GAP = 0.005
# A point with less nearness (see `SpeedOptions.homography`) is on the horizon or above it.
_MIN_NEARNESS = 1e-3
_METER = np.dtype(
    [
        ("count", np.int64),  # trajectories in use, which are in the order of their ids
        ("to_ground", np.float64, (3, 3)),
        ("bounds", np.float64, 4),
    ]
)


class SpeedMeter:
    """Gives one source's tracks their speeds. For one thread at a time.

    Args:
        bounds: What the detector sees, in fractions of the frame: left, top, right, bottom.
    """

    def __init__(self, options: SpeedOptions, bounds: tuple[float, ...] = (0, 0, 1, 1)) -> None:
        self._run = _compiled_meter()
        self._state = np.array([(0, options.homography(), bounds)], _METER)
        self._count = self._state["count"]
        self._paths = np.zeros(0, TRAJECTORY)

    def update(
        self,
        size: tuple[int, int],
        seconds: NDArray[np.float64],
        detected: NDArray[np.bool_],
        offsets: NDArray[np.int64],
        xyxy: NDArray[np.float32],
        tracks: NDArray[np.int64],
        live_tracks: NDArray[np.int64],
    ) -> NDArray[np.float32]:
        """For a batch, as `TrackCounter.update` takes it: `[2, boxes]` of km/h, or NaN.

        The first row has the precise speeds, and the second the rough ones too; see Note [Speed].
        Tracks that are not among `live_tracks` are then forgotten.
        """
        if (room := self._count.item() + len(set(tracks.tolist()))) > len(self._paths):
            self._paths = np.resize(self._paths, 2 * room)
        frames, boxes = (seconds, detected, offsets), (np.ascontiguousarray(xyxy), tracks)
        return self._run(self._state, self._paths, *size, *frames, *boxes, live_tracks)

    def forget(self) -> None:
        """Drop all trajectories, since the frames to come do not continue those so far."""
        self._count[:] = 0

    def to_data(self) -> dict[str, Any]:
        """By field name, so that a checkpoint does not depend on how the arrays are laid out."""
        paths = self._paths[: self._count.item()]
        return {name: paths[name].copy() for name in TRAJECTORY.names or ()}

    def restore(self, data: dict[str, Any]) -> None:
        self._paths = np.zeros(len(data["id"]), TRAJECTORY)
        for name, values in data.items():
            self._paths[name] = values
        self._count[:] = len(self._paths)


@inner
def _find_footprint(meter: Element, xyxy: Array, width: int, height: int, foot: Element) -> bool:
    """Fill `foot` from a box's bottom centre. False if that is cut off, or not on the ground."""
    left, right, down = xyxy[0] / width, xyxy[2] / width, xyxy[3] / height
    bounds, to = meter.bounds, meter.to_ground
    gap = min(min(left - bounds[0], bounds[2] - right) * width, (bounds[3] - down) * height)
    across = (left + right) / 2
    foot.nearness = near = to[2, 0] * across + to[2, 1] * down + to[2, 2]
    foot.width, foot.height = xyxy[2] - xyxy[0], xyxy[3] - xyxy[1]
    is_whole = gap > 1 + _EDGE_GAP * min(width, height) and foot.width + foot.height > 0
    if not (is_whole and near > _MIN_NEARNESS):
        return False
    foot.x = x = (to[0, 0] * across + to[0, 1] * down + to[0, 2]) / near
    foot.y = y = (to[1, 0] * across + to[1, 1] * down + to[1, 2]) / near
    foot.x_right = (to[0, 0] - x * to[2, 0]) / (near * width)
    foot.y_right = (to[1, 0] - y * to[2, 0]) / (near * width)
    foot.x_down = (to[0, 1] - x * to[2, 1]) / (near * height)
    foot.y_down = (to[1, 1] - y * to[2, 1]) / (near * height)
    return True


@inner
def _path_of(meter: Element, paths: Array, track: int) -> Element:
    """The track's trajectory, which is inserted if it has none."""
    place = place_of(meter, paths, track)
    if place == meter.count or paths[place].id != track:
        for index in range(meter.count, place, -1):
            paths[index] = paths[index - 1]
        meter.count += 1
        paths[place].id, paths[place].seen = track, -math.inf
        restart(paths[place])
    return paths[place]


@inner
def _keep_only(meter: Element, paths: Array, tracks: Array) -> None:
    is_live, kept = np.zeros(meter.count, np.bool_), 0
    for track in tracks:
        place = place_of(meter, paths, track)
        if place < meter.count and paths[place].id == track:
            is_live[place] = True
    for place in range(meter.count):
        if is_live[place]:
            if kept < place:
                paths[kept] = paths[place]
            kept += 1
    meter.count = kept


@functools.cache
def _compiled_meter() -> Callable[..., NDArray[np.float32]]:
    """The routine behind `SpeedMeter.update`. It keeps the GIL, as the counter does."""
    version = source_version(velocity.__file__, visits.__file__)

    def run(
        meters: Array,
        paths: Array,
        width: int,
        height: int,
        seconds: Array,
        detected: Array,
        offsets: Array,
        xyxy: Array,
        tracks: Array,
        live_tracks: Array,
    ) -> Array:
        """`paths` has room for one more for each track."""
        _ = version  # puts it in the closure
        meter, feet = meters[0], np.empty(1, FOOTPRINT)
        speeds = np.empty((2, len(tracks)), np.float32)
        for frame, now in enumerate(seconds):
            for row in range(offsets[frame], offsets[frame + 1]):
                speeds[0, row] = speeds[1, row] = math.nan
                if tracks[row] < 0:
                    continue
                path = _path_of(meter, paths, tracks[row])
                # A tracker's prediction tells nothing new.
                is_new = detected[frame] and now > path.seen
                if is_new and _find_footprint(meter, xyxy[row], width, height, feet[0]):
                    add_position(path, feet[0], now)
                    fit_speed(path, feet[0])
                if now - path.seen <= _HOLD_SECONDS:
                    speeds[0, row] = path.kmh if path.is_precise else math.nan
                    speeds[1, row] = path.kmh
        _keep_only(meter, paths, live_tracks)
        return speeds

    import numba

    state = array_type(_METER, 1), array_type(TRAJECTORY, 1), numba.int64, numba.int64
    frames = read_only(np.float64, 1), read_only(np.bool_, 1), read_only(np.int64, 1)
    boxes = read_only(np.float32, 2), read_only(np.int64, 1), read_only(np.int64, 1)
    return entry(run, (*state, *frames, *boxes), nogil=False)
