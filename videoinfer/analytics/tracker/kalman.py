"""A constant-velocity Kalman filter for a box's centre, in continuous time.

Noise is proportional to the box's size, the root of its area, so variances are kept in units of
that size, and both axes share one 2x2 covariance. A track holds its state at its last match, and
any later state follows in closed form: frames without a match cost nothing and add no rounding.

The size is smoothed but has no speed, which would shrink a box to nothing as it is being hidden.
"""

import math

from ...util.compiling import inner
from .state import Element, Xywh, iou

_DETECTION_VARIANCE = 0.006
# The share of a change in size that is noise in the centre: one side of the box may be hidden.
_RESIZE_NOISE = 0.03
# Priors for a new track's speed: a narrow one to match its second box, and a wide one to be
# corrected by that box.
_FIRST_SPEED_VARIANCE = 1.6
_UNKNOWN_SPEED_VARIANCE = 64.0
# Variance gained in a second. Speed changes the more, the higher it is.
_POSITION_NOISE = 0.0065
_SPEED_NOISE = 0.06
_TURN_NOISE = 0.02
# The share of the size that a new box replaces, and the step over which that share grows.
_SIZE_GAIN = 0.2
_SIZE_SECONDS = 1.6
# The other hypothesis, that the object has stopped about where it was last seen: how often that
# happens in a second, the variance it then gains in one, and for how long it rolls on.
_STOP_RATE = 0.07
_STOP_NOISE = 0.04
_STOP_SECONDS = 0.25
# Errors follow Student's t distribution, whose tails allow for what a normal one rules out.
_DEGREES_OF_FREEDOM = 8.0
# Squared errors, in variances. One box that is far off is taken for noise. If the next is too,
# or it hardly overlaps the track, the speed has changed.
_OUTLIER = 2.8
_MANOEUVRE = 16.0
_MIN_NOISE_IOU = 0.25
# Most cameras see the ground at a slant, so objects stray further sideways than up or down.
FORESHORTENING = 1.6


@inner
def start(track: Element, box: Xywh, seconds: float) -> None:
    track.x, track.y, track.width, track.height = box
    track.x_speed = track.y_speed = track.covariance = 0.0
    track.variance = _DETECTION_VARIANCE
    track.speed_variance = _FIRST_SPEED_VARIANCE
    track.seconds, track.is_surprised = seconds, True


@inner
def elapsed(track: Element, seconds: float) -> float:
    return seconds - track.seconds if seconds > track.seconds else 0.0


@inner
def squared_speed(track: Element) -> float:
    """The square of its speed in box sizes a second."""
    squared: float = (track.x_speed**2 + track.y_speed**2) / (track.width * track.height)
    return squared


@inner
def expected_box(track: Element, seconds: float) -> Xywh:
    step = elapsed(track, seconds)
    return track.x + track.x_speed * step, track.y + track.y_speed * step, track.width, track.height


@inner
def _speed_noise(track: Element) -> float:
    return _SPEED_NOISE + _TURN_NOISE * squared_speed(track)


@inner
def expected_variance(track: Element, step: float) -> float:
    from_speed = step * (track.speed_variance + step * _speed_noise(track) / 3)
    variance: float = track.variance + step * (2 * track.covariance + _POSITION_NOISE + from_speed)
    return variance


@inner
def speed_error(earlier: Element, later: Element) -> float:
    """The squared difference of two tracks' speeds, in variances."""
    x, y = later.x_speed - earlier.x_speed, later.y_speed - earlier.y_speed
    drift = _speed_noise(earlier) * elapsed(earlier, later.seconds)
    variance = earlier.speed_variance + later.speed_variance + drift
    error: float = (x * x + y * y) / (later.width * later.height * variance)
    return error


@inner
def _detection_variance(track: Element, box: Xywh) -> float:
    resized: float = (box[2] - track.width) ** 2 + (box[3] - track.height) ** 2
    area: float = track.width * track.height
    return _DETECTION_VARIANCE + _RESIZE_NOISE * resized / area


@inner
def squared_distance(track: Element, box: Xywh, step: float) -> float:
    """From the box to where the track is after moving on for `step` seconds, in box sizes."""
    x, y = box[0] - track.x - track.x_speed * step, box[1] - track.y - track.y_speed * step
    area: float = track.width * track.height
    squared: float = (x * x / FORESHORTENING + y * y * FORESHORTENING) / area
    return squared


@inner
def _density(squared: float, variance: float) -> float:
    base = 1 + squared / (_DEGREES_OF_FREEDOM * variance)
    return math.pow(base, -1 - _DEGREES_OF_FREEDOM / 2) / (2 * math.pi * variance)


@inner
def densities(track: Element, box: Xywh, step: float) -> tuple[float, float]:
    """The probability density of a box here: if the object has moved on, and if it has stopped."""
    noise = _detection_variance(track, box)
    moving = _density(squared_distance(track, box, step), expected_variance(track, step) + noise)
    braking = squared_speed(track) * (_STOP_SECONDS * step / (1 + step)) ** 2
    spread = track.variance + noise + _STOP_NOISE * step + braking
    prior = _STOP_RATE * step / (1 + _STOP_RATE * step)
    return (1 - prior) * moving, prior * _density(squared_distance(track, box, 0.0), spread)


@inner
def correct(track: Element, box: Xywh, seconds: float) -> None:
    step, noise = elapsed(track, seconds), _detection_variance(track, box)
    moving, stopped = densities(track, box, step)
    if track.hits == 1:
        track.speed_variance = _UNKNOWN_SPEED_VARIANCE
    if stopped > moving and not track.active:
        track.x_speed = track.y_speed = 0.0
    squared, spread = squared_distance(track, box, step), expected_variance(track, step) + noise
    was_surprised, track.is_surprised = track.is_surprised, squared > _OUTLIER * spread
    is_clear_miss = track.active and squared > _MANOEUVRE * spread
    is_clear_miss = is_clear_miss and iou(expected_box(track, seconds), box) < _MIN_NOISE_IOU
    if track.is_surprised and not was_surprised and not is_clear_miss:
        noise += squared / _OUTLIER - spread
    elif squared > _MANOEUVRE * spread and step > 0:
        track.speed_variance += (squared - _MANOEUVRE * spread) / step**2

    x, y, width, height = expected_box(track, seconds)
    variance, speed_noise = expected_variance(track, step), _speed_noise(track)
    covariance = track.covariance + step * (track.speed_variance + step * speed_noise / 2)
    gain, speed_gain = variance / (variance + noise), covariance / (variance + noise)
    size_gain = max(1 / (track.hits + 1), 1 - (1 - _SIZE_GAIN) / (1 + step / _SIZE_SECONDS))

    track.x = x + gain * (box[0] - x)
    track.y = y + gain * (box[1] - y)
    track.width = width + size_gain * (box[2] - width)
    track.height = height + size_gain * (box[3] - height)
    track.x_speed += speed_gain * (box[0] - x)
    track.y_speed += speed_gain * (box[1] - y)
    track.variance = gain * noise
    track.covariance = speed_gain * noise
    track.speed_variance += step * speed_noise - speed_gain * covariance
    track.seconds = seconds
