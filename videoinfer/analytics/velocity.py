"""The compiled routines that estimate one track's velocity from its positions on the ground.

Note [Speed]: summing the steps between boxes would add their jitter to the distance. So a straight
line is fitted to the last second of positions, by least squares. Far positions count for less,
since a pixel covers more ground there. The jitter is measured too, which gives the fit's error. If
that is large, the window grows for as long as the velocity stays the same within it. A box that
jumps, as when its lower part is hidden, starts a segment. Segments share their slope but not their
offset, so the jump is no movement. An object shows its speed once the error is small. A crossing
cannot wait for that, so events take a rough speed too: without it a study would miss fast vehicles.
"""

import math

import numpy as np

from ..util.compiling import inner
from .tracker.state import Element

KMH = 3.6
_MIN_WINDOW_SECONDS, _MAX_WINDOW_SECONDS = 1.0, 3.0
# Positions are averaged over this long, so that the cost does not depend on the frame rate.
_SAMPLE_SECONDS = 0.099
_SAMPLES, _MIN_SAMPLES = 32, 3
# Standard errors, as shares of the speed: of a long enough window, a precise speed, a rough one.
_GOOD_ERROR, _PRECISE_ERROR, _ROUGH_ERROR = 0.01, 0.05, 0.2
# In metres a second: an error that is always small enough, and the most that passes for standing.
_SMALL_ERROR, _STANDING = 0.3 / KMH, 2 / KMH
# Shares of a box's size: its jitter until that is measured, and how far it may drift while at rest.
_USUAL_JITTER, _DRIFT = 0.02, 0.15
# How many measurements that usual jitter counts for.
_USUAL_JITTER_WEIGHT = 2.0
# Jitter is measured across this long, since a box's errors last for several frames.
_JITTER_SECONDS = 0.55
# In standard deviations: from which a velocity differs, a step is a jump, and a sample an outlier.
_OTHER_VELOCITY, _JUMP, _OUTLIER = 3.0, 5.0, 2.5
# In metres a second squared, as in an emergency stop.
_MAX_ACCELERATION = 8.0
# A stray box makes two jumps in a row. More mean that the velocity is wrong.
_MAX_JUMPS = 2

# Columns of a sample. Those before its weight are means.
_TIME, _X, _Y, _NEARNESS, _WIDTH, _HEIGHT, _WEIGHT, _STARTS_SEGMENT = range(8)
TRAJECTORY = np.dtype(
    [
        ("id", np.int64),
        ("samples", np.float64, (_SAMPLES, 8)),  # a ring
        ("newest", np.int64),
        ("length", np.int64),
        ("jumps", np.int64),  # in a row
        ("opened", np.float64),  # when its newest sample began
        ("seen", np.float64),  # when it was last at x, y
        ("x", np.float64),
        ("y", np.float64),
        ("x_speed", np.float64),
        ("y_speed", np.float64),
        ("precision", np.float64),  # the jitter divided by it is that velocity's covariance
        ("jitter", np.float64, 3),  # the covariance xx, xy, yy of a sample of weight 1
        ("kmh", np.float64),  # or NaN
        ("is_precise", np.bool_),
    ],
    align=True,
)
# Where a box stands. Its pixels are those of the frame.
FOOTPRINT = np.dtype(
    [
        ("x", np.float64),  # metres
        ("y", np.float64),
        ("nearness", np.float64),
        ("width", np.float64),  # pixels
        ("height", np.float64),
        ("x_right", np.float64),  # how x changes with a pixel to the right
        ("x_down", np.float64),
        ("y_right", np.float64),
        ("y_down", np.float64),
    ]
)
Covariance = tuple[float, float, float]


@inner
def restart(path: Element) -> None:
    path.newest = path.length = path.jumps = 0
    path.precision, path.kmh = 0.0, math.nan


@inner
def _spread(foot: Element) -> Covariance:
    """The covariance on the ground that a jitter as large as the box would cause."""
    area = ((foot.width + foot.height) / 2) ** 2
    xx, yy = foot.x_right**2 + foot.x_down**2, foot.y_right**2 + foot.y_down**2
    return area * xx, area * (foot.x_right * foot.y_right + foot.x_down * foot.y_down), area * yy


@inner
def _squared_deviations(path: Element, x: float, y: float) -> float:
    """The Mahalanobis distance, squared, of a difference between samples of weight 1."""
    xx, xy, yy = path.jitter[0], path.jitter[1], path.jitter[2]
    return float((yy * x * x - 2 * xy * x * y + xx * y * y) / (xx * yy - xy * xy))


@inner
def _size_change(side: float, earlier: float, growth: float) -> float:
    """How much a box's side has changed, beyond the `growth` that perspective explains."""
    return min(abs(side - earlier), abs(side - earlier * growth))


@inner
def _has_moved(foot: Element, x: float, y: float, sample: Element) -> bool:
    """Whether a move of x, y metres since a sample is more than drift and resizing explain."""
    growth = foot.nearness / sample[_NEARNESS]
    determinant = foot.x_right * foot.y_down - foot.x_down * foot.y_right
    right = (foot.y_down * x - foot.x_down * y) / determinant
    down = (foot.x_right * y - foot.y_right * x) / determinant
    right = max(abs(right) - _size_change(foot.width, sample[_WIDTH], growth) / 2, 0.0)
    # A box that loses its lower part seems further away, which explains some of the loss.
    down = max(abs(down) - 1.5 * _size_change(foot.height, sample[_HEIGHT], growth), 0.0)
    return bool(right**2 + down**2 > (_DRIFT * (foot.width + foot.height) / 2) ** 2)


@inner
def _is_jump(path: Element, foot: Element, step: float, weight: float) -> bool:
    x, y = foot.x - path.x - path.x_speed * step, foot.y - path.y - path.y_speed * step
    distance, leeway = math.hypot(x, y), _MAX_ACCELERATION * step * (step + _MIN_WINDOW_SECONDS)
    if not path.precision or distance <= leeway:
        return False
    deviations = _squared_deviations(path, x, y) * (1 - leeway / distance) ** 2
    return bool(deviations > _JUMP**2 * (2 / weight + step**2 / path.precision))


@inner
def add_position(path: Element, foot: Element, now: float) -> None:
    xx, _, yy = _spread(foot)
    weight, step, sample = 1 / (xx + yy), now - path.seen, path.samples[path.newest]
    follows_gap = path.length > 0 and step > _MAX_WINDOW_SECONDS
    # Only of one that has stayed, as behind a motion gate, is it known what it did meanwhile.
    if follows_gap and _has_moved(foot, foot.x - path.x, foot.y - path.y, sample):
        restart(path)
    path.jumps = path.jumps + 1 if _is_jump(path, foot, step, weight) else 0
    if path.jumps > _MAX_JUMPS:
        restart(path)
    if path.jumps or not path.length or now - path.opened >= _SAMPLE_SECONDS:
        path.newest, path.opened = (path.newest + 1) % _SAMPLES, now
        path.length, sample = min(path.length + 1, _SAMPLES), path.samples[path.newest]
        for column in range(_STARTS_SEGMENT):
            sample[column] = 0.0
        sample[_STARTS_SEGMENT] = path.jumps
    sample[_WEIGHT] += weight
    values = now, foot.x, foot.y, foot.nearness, foot.width, foot.height
    for column in range(_WEIGHT):
        sample[column] += (values[column] - sample[column]) * (weight / sample[_WEIGHT])
    path.seen, path.x, path.y = now, foot.x, foot.y


@inner
def _measure_jitter(path: Element, foot: Element) -> None:
    """Estimate `path.jitter` from how far samples lie off the line between their neighbours."""
    xx, xy, yy = _spread(foot)
    count, samples, jitter = _USUAL_JITTER_WEIGHT, path.samples, path.jitter
    usual = _USUAL_JITTER**2 / (xx + yy)
    jitter[0], jitter[1], jitter[2] = usual * xx, usual * xy, usual * yy
    # Negative places go round the ring.
    oldest = path.newest - path.length + 1
    for own in range(path.newest - 1, oldest, -1):
        is_old = path.seen - samples[own, _TIME] > _MAX_WINDOW_SECONDS
        if is_old and path.newest - own > _MIN_SAMPLES:
            break
        before = after = own
        while (
            oldest < before
            and after < path.newest
            and not (samples[before, _STARTS_SEGMENT] or samples[after + 1, _STARTS_SEGMENT])
            and samples[after, _TIME] - samples[before, _TIME] < _JITTER_SECONDS
        ):
            before, after = before - 1, after + 1
        if before == after:
            continue
        start = samples[before, _TIME]
        late = (samples[own, _TIME] - start) / (samples[after, _TIME] - start)
        early = 1 - late
        x = samples[own, _X] - early * samples[before, _X] - late * samples[after, _X]
        y = samples[own, _Y] - early * samples[before, _Y] - late * samples[after, _Y]
        of_neighbours = early**2 / samples[before, _WEIGHT] + late**2 / samples[after, _WEIGHT]
        weight = 1 / (1 / samples[own, _WEIGHT] + of_neighbours)
        # A change of speed is no jitter, so an outlier counts as if it lay nearer.
        weight, count = min(weight, _OUTLIER**2 / _squared_deviations(path, x, y)), count + 1
        for index, product in enumerate((x * x, x * y, y * y)):
            jitter[index] += (weight * product - jitter[index]) / count


@inner
def _speed_and_error(path: Element, x: float, y: float, precision: float) -> tuple[float, float]:
    """A velocity's length and that length's standard error.

    An error across its direction can only add to its length, so that bias is subtracted.
    """
    xx, xy, yy = path.jitter[0], path.jitter[1], path.jitter[2]
    squared = x * x + y * y + 1e-18
    along = (xx * x * x + 2 * xy * x * y + yy * y * y) / squared / precision
    across = (xx + yy) / precision - along
    variance = along + across * min(across / (2 * squared), 1.0)
    return math.sqrt(max(squared - across, 0.0)), math.sqrt(max(variance, 0.0))


@inner
def fit_speed(path: Element, foot: Element) -> None:
    """Update the trajectory's velocity and km/h, after `add_position`. See Note [Speed]."""
    _measure_jitter(path, foot)
    samples, now = path.samples, path.seen
    # Weighted least squares, newest sample first: the current segment's means, and the sums of
    # products of all segments, each about its own means.
    total = mean_t = mean_x = mean_y = tt = tx = ty = 0.0
    first_x = first_y = first_tt = speed = error = span = 0.0
    is_steady, is_moving, is_standing = True, False, False
    path.precision = 0.0
    for age in range(path.length):
        at = path.newest - age
        t, weight = samples[at, _TIME] - now, samples[at, _WEIGHT]
        total += weight
        share = weight / total
        dt, dx, dy = t - mean_t, samples[at, _X] - mean_x, samples[at, _Y] - mean_y
        mean_t, mean_x, mean_y = mean_t + share * dt, mean_x + share * dx, mean_y + share * dy
        lever = weight * (1 - share) * dt
        tt, tx, ty = tt + lever * dt, tx + lever * dx, ty + lever * dy
        total = 0.0 if samples[at, _STARTS_SEGMENT] else total
        reach = now - samples[at - 1, _TIME] if age + 1 < path.length else math.inf
        if age + 1 < min(_MIN_SAMPLES, path.length) or reach <= _MIN_WINDOW_SECONDS:
            continue
        if tt > 0:
            x, y = tx / tt, ty / tt
            if not first_tt:
                first_x, first_y, first_tt = x, y, tt
            change = _squared_deviations(path, x - first_x, y - first_y) * first_tt
            is_steady = is_steady and change < _OTHER_VELOCITY**2
            own_speed, own_error = _speed_and_error(path, x, y, tt)
            if is_standing and own_speed > 2 * math.hypot(first_x, first_y):
                break  # It has stopped since then.
            has_moved = _has_moved(foot, x * t, y * t, samples[at])
            if is_steady:
                path.x_speed, path.y_speed, path.precision = x, y, tt
                speed, error, is_moving, span = own_speed, own_error, has_moved, -t
            if is_moving and (error <= _GOOD_ERROR * speed or not is_steady):
                break
            is_slow = own_speed + 2 * own_error < _STANDING
            is_standing |= is_slow and not has_moved and -t > _MIN_WINDOW_SECONDS / 2
        if reach > _MAX_WINDOW_SECONDS:
            break
    if is_moving:
        # A window that has only begun will soon do better.
        fullness = min(span / _MIN_WINDOW_SECONDS, 1.0)
        is_small = error <= max(_PRECISE_ERROR * speed, _SMALL_ERROR) * fullness
        path.is_precise = is_small and path.length >= _MIN_SAMPLES
        path.kmh = speed * KMH if is_small or error <= _ROUGH_ERROR * speed else math.nan
    else:
        path.kmh, path.is_precise = 0.0 if is_standing else math.nan, True
