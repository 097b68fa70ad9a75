"""Where each of a source's joined files begins, in the source's time and on the clock.

Note [Rounded clocks]: a name gives its file's start only to a second, and a camera's frame rate
drifts against its clock. So a file that begins about where the one before it ends follows that by
exactly one frame. `wall_time` moves against `time` only as far as is needed to stay within the
names' resolution, and it catches a step back up at half speed, so that it always rises.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from ...sources.clock import TOLERANCE_SECONDS
from ...sources.spec import Part
from .resume_point import WallClock

# For times with fractions of a second, which recorders take a little late.
_JITTER_SECONDS = 0.1


class PartEnd(NamedTuple):
    """The file that reaches furthest so far, with the times of its first and last frames.

    Attributes:
        part: Its index.
        is_cut_short: It has fewer frames than it claims.
    """

    part: int
    first: float
    last: float
    frame_seconds: float
    is_cut_short: bool

    @property
    def seconds(self) -> float:
        """When a frame after its last would come."""
        return round(self.last + self.frame_seconds, 9)


def wall_time(clock: WallClock, seconds: float) -> float:
    return max(clock.origin + seconds, clock.floor + seconds / 2)


def clock_step(before: Part, part: Part, end: PartEnd, clock: WallClock) -> tuple[float, float]:
    """The seconds from that end to this start: the least and the most in size that may be meant.

    One reckoning is from the file before, and the other from the first.
    """
    assert part.start_time is not None
    by_first = by_last = part.start_time - clock.origin - end.seconds
    if before.start_time is not None:
        by_last = part.start_time - before.start_time - (end.seconds - end.first)
    least, most = sorted((by_last, by_first), key=abs)
    return least if least * most > 0 else 0.0, most


def tolerance(before: Part, part: Part, frame_seconds: float) -> float:
    """The largest step that rounding explains."""
    resolution = max(before.resolution, part.resolution)
    # A missing file of one minute must show, among names that have only minutes.
    rounding = resolution - 0.5 if resolution > 1 else TOLERANCE_SECONDS * resolution
    return max(rounding, _JITTER_SECONDS, 1.5 * frame_seconds)


def corrected(clock: WallClock, part: Part, first: float, since: float) -> WallClock:
    """For a file whose first frame has the time `first`. The change holds from `since` on."""
    assert part.start_time is not None
    error = part.start_time - clock.origin - first
    excess = math.copysign(max(0, abs(error) - part.resolution), error)
    if not excess:
        return clock
    return WallClock(clock.origin + excess, wall_time(clock, since) - since / 2)


def usual_interval(stills: Sequence[Part]) -> float | None:
    """Between the stills, by their clock."""
    times = pairwise(part.start_time for part in stills)
    steps = [b - a for a, b in times if a is not None and b is not None and b > a]
    return median(steps) if steps else None
