"""When a source was watched, as far as its records and statistics tell.

Note [Gaps between records]: a frame that was skipped on purpose has no record, and neither has one
that was lost. Frames that never came, in an outage or between joined files, take time but no frame
numbers, which tells them from both. Frames that were dropped, undecodable or deleted do take
numbers. Those show as a gap that is far longer than the source's usual one, and is either between
two files of results or within what the statistics admit to have been lost.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from statistics import median_low
from typing import NamedTuple

from ..analytics.motion import MotionOptions
from ..sinks.stored import StoredFrame
from .inventory import FolderSource

# Tracks outlast a gap of this length, and the times in file names are no more exact.
_BRIDGED_SECONDS = 2.0
# How much longer than expected a gap may be, since frame rates and keyframes vary.
_SLACK = 1.5
_NEIGHBOURS = 4
_BATCH = 256


class WatchedSpan(NamedTuple):
    """Unbroken watching: the times of its first and last frame, and when the next was due."""

    start: float
    last: float
    end: float


def starts_a_run(record: StoredFrame, before: StoredFrame) -> bool:
    """A live source's frames and times start again in each run, as ids do in older results."""
    run_start = (record.wall_time or 0) - record.time
    return record.frame <= before.frame or run_start > (before.wall_time or 0) + 1


class _Pace(NamedTuple):
    """The usual seconds between frames, and between records, around some place."""

    frame: float
    record: float


def _pace(records: Sequence[StoredFrame], at: int) -> _Pace | None:
    """On both sides of the gap before this record, without that gap."""
    sides = records[max(0, at - _NEIGHBOURS - 1) : at], records[at : at + _NEIGHBOURS + 1]
    steps = [(b.time - a.time, b.frame - a.frame) for side in sides for a, b in pairwise(side)]
    if not (steps := [step for step in steps if min(step) > 0]):
        return None
    return _Pace(median_low(s / frames for s, frames in steps), median_low(s for s, _ in steps))


class Coverage:
    """Finds the spans in which one source was watched. See Note [Gaps between records]."""

    def __init__(self, source: FolderSource) -> None:
        self._source, self._file_starts, stats = source, set(source.starts), source.stats
        self._lost = stats.dropped + stats.failed if stats else 0
        self._skips = not (stats and self._lost) or bool(stats.skipped)
        # The longest gap that has come twice in a row, as those of `motion` do in a still scene.
        self._regular = MotionOptions().refresh_seconds if not stats or stats.still else 0.0
        self._last_watched = 0.0, 0

    def spans(self, records: Iterator[StoredFrame]) -> Iterator[WatchedSpan]:
        """It reads a few hundred records ahead."""
        window = list(islice(records, _BATCH))
        if not window:
            return
        before, first = window[0], 1
        then = before.seconds
        start = then if before.error is None else None
        while True:
            more = list(islice(records, _BATCH))
            end = len(window)
            window += more
            for at, record in enumerate(window[first:end], first):
                now = record.time if record.wall_time is None else record.wall_time
                is_near = abs(now - then) <= _BRIDGED_SECONDS and record.frame > before.frame
                goes_on = is_near or self._was_watched(window, at)
                if start is not None and not (goes_on and record.error is None):
                    pace = _pace(window, at)
                    until = now if goes_on else then + (pace.record if pace else 0)
                    yield WatchedSpan(start, then, min(until, now) if now > then else until)
                    start = None
                if start is None and record.error is None:
                    start = now
                before, then = record, now
            if not more:
                break
            first = min(end, _NEIGHBOURS + 1)
            del window[: end - first]
        if start is not None:
            yield self._final_span(start, before, _pace(window, len(window)))

    def _was_watched(self, records: Sequence[StoredFrame], at: int) -> bool:
        """The gap before this record."""
        before, record = records[at - 1], records[at]
        gap, frames = record.seconds - before.seconds, record.frame - before.frame
        if gap < 0 or (self._source.is_live and starts_a_run(record, before)):
            return False
        if frames == self._last_watched[1] and abs(gap - self._last_watched[0]) < 0.02 * gap:
            return True
        if not (pace := _pace(records, at)):
            return True
        if gap > _SLACK * frames * pace.frame + _BRIDGED_SECONDS:
            return False
        if any(abs(b.frame - a.frame - frames) <= 1 for a, b in pairwise(records[at : at + 2])):
            self._regular = max(self._regular, gap)
        usual = max(pace.record, self._regular) if self._skips else pace.frame
        excess = gap - _SLACK * usual - _BRIDGED_SECONDS
        if excess > 0 and (record.seconds in self._file_starts or excess < self._lost * pace.frame):
            return False
        self._last_watched = gap, frames
        return True

    def _final_span(self, start: float, last: StoredFrame, pace: _Pace | None) -> WatchedSpan:
        stats, seconds = self._source.stats, last.seconds
        if not pace:
            return WatchedSpan(start, seconds, seconds)
        if self._source.is_live or not (stats and stats.finished):
            return WatchedSpan(start, seconds, seconds + pace.record)
        # A file that was read to its end has skipped the frames after its last record.
        seconds += (
            max(0, min(stats.frames - last.frame - 1 - self._lost, stats.skipped)) * pace.frame
        )
        return WatchedSpan(start, seconds, seconds + pace.frame)
