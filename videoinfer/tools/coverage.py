"""When a source was watched, as far as its records and statistics tell.

Note [Gaps between records]: where frames are skipped, a record's `watched` tells of gaps. Without
it, as in results of release 0.1.0, a gap is known by the pace of the records around it. Frames that
never came, in an outage or between joined files, take time but no frame numbers. Those that were
dropped, undecodable or deleted take both, as skipped ones do.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from statistics import median_low
from typing import NamedTuple

from ..analytics.motion import MotionOptions
from ..media.decode.watched import BRIDGED_SECONDS, is_gap
from ..sinks.stored import StoredFrame
from .inventory import FolderSource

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
    """The usual seconds between frames, and between records, around some place, or 0 if unknown."""

    frame: float
    record: float


def _pace(records: Sequence[StoredFrame], at: int) -> _Pace:
    """On both sides of the gap before this record, without that gap."""
    sides = records[max(0, at - _NEIGHBOURS - 1) : at], records[at : at + _NEIGHBOURS + 1]
    steps = [(b.time - a.time, b.frame - a.frame) for side in sides for a, b in pairwise(side)]
    if not (steps := [step for step in steps if min(step) > 0]):
        return _Pace(0, 0)
    return _Pace(median_low(s / frames for s, frames in steps), median_low(s for s, _ in steps))


def watched_spans(source: FolderSource, records: Iterator[StoredFrame]) -> Iterator[WatchedSpan]:
    """It reads a few hundred records ahead. See Note [Gaps between records]."""
    window = list(islice(records, _BATCH))
    if not window:
        return
    before, first = window[0], 1
    last = before.seconds
    start = last if before.error is None else None
    while True:
        more = list(islice(records, _BATCH))
        end = len(window)
        window += more
        for at, record in enumerate(window[first:end], first):
            now = record.seconds
            if record.watched:
                offset = now - record.time
                for since, until in record.watched:
                    goes_on = since == before.time or abs(since + offset - last) <= BRIDGED_SECONDS
                    if start is not None and not goes_on:
                        yield WatchedSpan(start, last, last + _pace(window, at).frame)
                        start = None
                    start, last = since + offset if start is None else start, until + offset
            else:
                is_near = abs(now - last) <= BRIDGED_SECONDS and record.frame > before.frame
                goes_on = is_near or _were_skipped(source, before, record, _pace(window, at))
                if start is not None and not (goes_on and record.error is None):
                    due = now if goes_on else last + _pace(window, at).record
                    yield WatchedSpan(start, last, min(due, now) if now > last else due)
                    start = None
                if start is None and record.error is None:
                    start = now
            before, last = record, now
        if not more:
            break
        first = min(end, _NEIGHBOURS + 1)
        del window[: end - first]
    if start is not None:
        yield _final_span(source, start, before, _pace(window, len(window)))


def _were_skipped(
    source: FolderSource, before: StoredFrame, record: StoredFrame, pace: _Pace
) -> bool:
    """The frames between these two records, and so were not lost."""
    gap, frames = record.seconds - before.seconds, record.frame - before.frame
    if gap < 0 or (source.is_live and starts_a_run(record, before)):
        return False
    if not pace.frame:
        return True
    if is_gap(gap, frames * pace.frame):
        return False
    stats, usual = source.stats, pace.record
    if source.has_watched(before.seconds):
        # A camera's record has `watched` after skipped frames, and a file's after lost ones.
        skips = not source.is_live and stats and stats.skipped
        return bool(skips) or not is_gap(record.time - before.time, pace.frame)
    if not stats or stats.still:
        usual = max(usual, MotionOptions().refresh_seconds)
    lost_seconds = (stats.dropped + stats.failed) * pace.frame if stats else 0
    may_be_lost = record.seconds in source.starts or not is_gap(gap - lost_seconds, usual)
    return not (may_be_lost and is_gap(gap, usual))


def _final_span(source: FolderSource, start: float, last: StoredFrame, pace: _Pace) -> WatchedSpan:
    stats, seconds = source.stats, last.seconds
    if source.is_live or not (stats and stats.finished):
        return WatchedSpan(start, seconds, seconds + pace.record)
    # A file that was read to its end has skipped the frames after its last record.
    left = stats.frames - last.frame - 1 - stats.failed
    seconds += max(0, min(left, stats.skipped)) * pace.frame
    return WatchedSpan(start, seconds, seconds + pace.frame)
