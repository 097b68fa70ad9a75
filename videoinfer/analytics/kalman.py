"""A constant-velocity Kalman filter for a box's centre, in continuous time.

Noise is proportional to the box's size, so variances are kept in units of that size, and both
axes share one 2x2 covariance. A track holds its state at its last match, and any later state
follows in closed form: frames without a match cost nothing and add no rounding.

The size is smoothed but has no speed, which would shrink a box to nothing as it is being hidden.
"""

from __future__ import annotations

from .compiling import inner
from .track_state import Record

# Centre x, centre y, width, height.
Box = tuple[float, float, float, float]

_DETECTION_VARIANCE = 0.1**2
_FIRST_SPEED_VARIANCE = 8.0**2
# Variance gained in a second.
_POSITION_NOISE = 0.015
_SPEED_NOISE = 0.6


@inner
def start(track: Record, box: Box, seconds: float) -> None:
    track.x, track.y, track.width, track.height = box
    track.x_speed = track.y_speed = track.covariance = 0.0
    track.variance = _DETECTION_VARIANCE
    track.speed_variance = _FIRST_SPEED_VARIANCE
    track.seconds = seconds


@inner
def _elapsed(track: Record, seconds: float) -> float:
    return seconds - track.seconds if seconds > track.seconds else 0.0


@inner
def expected_box(track: Record, seconds: float) -> Box:
    step = _elapsed(track, seconds)
    return track.x + track.x_speed * step, track.y + track.y_speed * step, track.width, track.height


@inner
def expected_variance(track: Record, seconds: float) -> float:
    step = _elapsed(track, seconds)
    from_speed = step * (track.speed_variance + step * _SPEED_NOISE / 3)
    variance: float = track.variance + step * (2 * track.covariance + _POSITION_NOISE + from_speed)
    return variance


@inner
def correct(track: Record, box: Box, seconds: float) -> None:
    step = _elapsed(track, seconds)
    x, y, width, height = expected_box(track, seconds)
    variance = expected_variance(track, seconds)
    covariance = track.covariance + step * (track.speed_variance + step * _SPEED_NOISE / 2)
    gain = variance / (variance + _DETECTION_VARIANCE)
    speed_gain = covariance / (variance + _DETECTION_VARIANCE)

    track.x = x + gain * (box[0] - x)
    track.y = y + gain * (box[1] - y)
    track.width = width + gain * (box[2] - width)
    track.height = height + gain * (box[3] - height)
    track.x_speed += speed_gain * (box[0] - x)
    track.y_speed += speed_gain * (box[1] - y)
    track.variance = gain * _DETECTION_VARIANCE
    track.covariance = speed_gain * _DETECTION_VARIANCE
    track.speed_variance += step * _SPEED_NOISE - speed_gain * covariance
    track.seconds = seconds
