"""Where each of a source's joined files begins, in the source's time and on the clock.

Note [Rounded clocks]: a name gives its file's start only to a second, and a camera's frame rate
drifts against its clock. So a file that begins about where the one before it ends follows that by
exactly one frame. `wall_time` moves against `time` only as far as is needed to stay within the
names' resolution, and it catches a step back up at half speed, so that it always rises.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from ...sources.clock import TOLERANCE_SECONDS
from ...sources.discovery import is_still
from ...sources.names import printable
from ...sources.spec import Part, SourceSpec
from ...stats import Discontinuity
from .continuity import repeated_packets, repeated_pictures
from .resume_point import JoinPoint, WallClock
from .timestamps import DEFAULT_RATE

_MAX_LISTED = 100
# For times with fractions of a second, which recorders take a little late.
_JITTER_SECONDS = 0.1
# A step beyond this share of the tolerance is seldom due to rounding.
_RARE_ROUNDING = 0.6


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


class Timeline:
    """Places each of a source's parts after those before it.

    Attributes:
        still_seconds: The time between stills. None for videos.
        assumes_rate: `still_seconds` is a guess, since neither their clock nor `rate` gives it.
    """

    def __init__(self, source: SourceSpec, rate: float | None) -> None:
        self._folder, self._parts = Path(source.location), source.parts
        self.still_seconds: float | None = None
        self.assumes_rate = False
        if is_still(source.first_file):
            interval = _usual_interval(self._parts)
            self.still_seconds = interval or 1 / (rate or DEFAULT_RATE)
            self.assumes_rate = not (interval or rate) and len(self._parts) > 1

    def place(self, at: JoinPoint, end: PartEnd | None) -> tuple[JoinPoint, bool]:
        """`at` with the times of its part's first frame, and whether a gap comes before that."""
        part = self._parts[at.index]
        if not end:
            clock = at.clock if part.start_time is None else WallClock(part.start_time)
            return replace(at, clock=clock), False
        at = replace(at, first=end.seconds, previous=end.last)
        # The files that the counter in the names skips, and those that could not be read.
        absent = sum(1 + own.missing_before for own in self._parts[end.part + 1 : at.index + 1]) - 1
        by_clock = None
        if at.clock and part.start_time is not None:
            by_clock = round(part.start_time - at.clock.origin, 6)
        if step := self.still_seconds:
            first = end.seconds + absent * step if by_clock is None else by_clock
            at, gap = replace(at, first=max(first, end.last + 0.001)), first - end.seconds
            is_cut = gap > max(TOLERANCE_SECONDS, step / 2)
            return _with_gap(at, part, end, gap) if is_cut or part.missing_before else at, is_cut
        if by_clock is None:
            is_cut = absent > 0 or end.is_cut_short
            return _with_gap(at, part, end, None) if is_cut else at, is_cut
        return self._place_by_clock(at, end, by_clock)

    def _place_by_clock(self, at: JoinPoint, end: PartEnd, first: float) -> tuple[JoinPoint, bool]:
        """Place a video that starts at `first` by its name. See Note [Rounded clocks]."""
        before, part, clock = self._parts[end.part], self._parts[at.index], at.clock
        assert clock
        least, most = _clock_step(before, part, end, clock)
        tolerance, repeated = _tolerance(before, part, end.frame_seconds), None
        if least > tolerance:
            gap = first - end.seconds
            return _with_gap(replace(at, first=first), part, end, gap), gap > TOLERANCE_SECONDS
        paths = self._folder / before.name, self._folder / part.name
        if most < -tolerance / 3:
            repeated = repeated_packets(*paths)
        # This decodes, so it is not for what rounding often gives.
        if not repeated and least < -_RARE_ROUNDING * tolerance:
            count = repeated_pictures(*paths, math.ceil((tolerance - most) / end.frame_seconds))
            repeated = count and count * end.frame_seconds
        if repeated and abs(repeated + most) <= tolerance:
            at = replace(at, first=end.seconds - repeated)
        elif least < -tolerance:
            # The larger estimate, since it is better to leave a frame out than to count it twice.
            frames = round(-most / end.frame_seconds)
            at = replace(at, first=end.seconds - frames * end.frame_seconds)
        return replace(at, clock=_corrected(clock, part, at.first, end.seconds)), False


def _with_gap(at: JoinPoint, part: Part, end: PartEnd, seconds: float | None) -> JoinPoint:
    gap, stats = _discontinuity(part, end, seconds), at.stats
    total, gaps = round(stats.gap_seconds + (gap.seconds or 0), 3), [*stats.gaps, gap][:_MAX_LISTED]
    stats = replace(stats, gap_count=stats.gap_count + 1, gap_seconds=total, gaps=gaps)
    return replace(at, stats=stats)


def with_overlap(at: JoinPoint, part: Part, end: PartEnd, seconds: float) -> JoinPoint:
    count, total = at.stats.overlap_count + 1, round(at.stats.overlap_seconds + seconds, 3)
    overlaps = [*at.stats.overlaps, _discontinuity(part, end, seconds)][:_MAX_LISTED]
    stats = replace(at.stats, overlap_count=count, overlap_seconds=total, overlaps=overlaps)
    return replace(at, stats=stats)


def _discontinuity(part: Part, end: PartEnd, seconds: float | None) -> Discontinuity:
    time, seconds = round(end.seconds, 3), seconds and round(seconds, 3)
    return Discontinuity(file=printable(part.name), time=time, seconds=seconds)


def wall_time(clock: WallClock, seconds: float) -> float:
    return max(clock.origin + seconds, clock.floor + seconds / 2)


def _clock_step(before: Part, part: Part, end: PartEnd, clock: WallClock) -> tuple[float, float]:
    """Two estimates of the seconds from that end to this start, the smaller in size first.

    One counts from the start of the file before, and the other from that of the first file.
    """
    assert part.start_time is not None
    by_first = by_last = part.start_time - clock.origin - end.seconds
    if before.start_time is not None:
        by_last = part.start_time - before.start_time - (end.seconds - end.first)
    least, most = sorted((by_last, by_first), key=abs)
    return least if least * most > 0 else 0.0, most


def _tolerance(before: Part, part: Part, frame_seconds: float) -> float:
    """The largest step that rounding explains."""
    resolution = max(before.resolution, part.resolution)
    # A missing file of one minute must show, among names that have only minutes.
    rounding = resolution - 0.5 if resolution > 1 else TOLERANCE_SECONDS * resolution
    return max(rounding, _JITTER_SECONDS, 1.5 * frame_seconds)


def _corrected(clock: WallClock, part: Part, first: float, since: float) -> WallClock:
    """The clock, shifted from `since` on to fit the name of a file that starts at `first`."""
    assert part.start_time is not None
    error = part.start_time - clock.origin - first
    excess = math.copysign(max(0, abs(error) - part.resolution), error)
    if not excess:
        return clock
    return WallClock(clock.origin + excess, wall_time(clock, since) - since / 2)


def _usual_interval(stills: Sequence[Part]) -> float | None:
    """The median time between the stills, by their clock."""
    times = pairwise(part.start_time for part in stills)
    steps = [b - a for a, b in times if a is not None and b is not None and b > a]
    return median(steps) if steps else None
