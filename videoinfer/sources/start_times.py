"""When each file begins, also in the hour that comes twice as summer time ends."""

import logging
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from ..config import RunConfig
from ..errors import SourceError
from ..util.timezones import zone_named
from .clock import METADATA, TOLERANCE_SECONDS, ClockPattern, StatedTime
from .names import printable
from .series import natural_key, series_of

log = logging.getLogger(__name__)

_WRITING_SECONDS = _SHORT_GAP_SECONDS = 60
_MAX_COUNTER_STEP = 10
_FIXED_ZONE = "give a --timezone without summer time, such as Etc/GMT-1 for +01:00"

# A start that a file may have, and the file's index.
_Option = tuple[float, int]
_NONE = 0.0, -1


class HeaderReaders(NamedTuple):
    """Read a file's start and its length in seconds from the file itself."""

    start: Callable[[Path], StatedTime | None]
    length: Callable[[Path], float | None]


class FileTimes:
    """What the clock says of each file. One that cannot be read for its metadata is absent.

    Attributes:
        starts: In seconds since 1970.
    """

    def __init__(self, paths: Sequence[Path], config: RunConfig, headers: HeaderReaders) -> None:
        self.stated: dict[Path, StatedTime] = {}
        self.starts: dict[Path, float] = {}
        self.length = cache(headers.length)
        if config.clock is None:
            return
        find = headers.start if config.clock == METADATA else ClockPattern(config.clock).find
        self.stated = {path: own for path in paths if (own := find(path))}
        if config.clock != METADATA and (left := [p for p in paths if p not in self.stated]):
            raise SourceError(
                f"{_first_of(left)} has no time that matches the clock's pattern {config.clock!r}"
            )
        if not config.timezone and not all(own.moment.tzinfo for own in self.stated.values()):
            log.warning("The files' times are taken for UTC. If they are local, give --timezone.")
        cameras = defaultdict[object, list[StatedTime]](list)
        for own in sorted(self.stated.values(), key=_by_rest):
            cameras[own.path.parent, series_of(own.rest)].append(own)
        for files in cameras.values():
            starts = _start_times(files, zone_named(config.timezone), self.length)
            self.starts.update(zip((file.path for file in files), starts, strict=True))

    def is_of_folder(self, path: Path) -> bool:
        return path in self.stated and self.stated[path].is_of_folder


def _by_rest(stated: StatedTime) -> tuple[list[str | int], datetime]:
    return natural_key(stated.rest), stated.moment.replace(tzinfo=None)


def _first_of(paths: Sequence[Path]) -> str:
    return printable(str(paths[0])) + f" (and {len(paths) - 1:,} more)" * (len(paths) > 1)


def _start_times(
    files: Sequence[StatedTime], zone: tzinfo, length_of: Callable[[Path], float | None]
) -> list[float]:
    """In seconds since 1970, for the files of one camera in the natural order of their `rest`.

    Raises SourceError for a time that the zone skips, or has twice with nothing to tell which.
    """
    choices = [_meanings(file, zone) for file in files]
    unsure = [at for at, own in enumerate(choices) if len(own) > 1]
    unsure.sort(key=lambda at: files[at].moment.date())
    for _, night in groupby(unsure, lambda at: files[at].moment.date()):
        _settle(list(night), files, choices, length_of)
    if left := [files[at] for at in unsure if len(choices[at]) > 1]:
        raise SourceError(
            f"{_first_of([own.path for own in left])}: {left[0].moment} comes twice in {zone}, as "
            "summer time ends, and the other files do not tell which is meant. Put the offset "
            f"into the names and %z into the pattern, or run these files apart and {_FIXED_ZONE}"
        )
    return [own[0] for own in choices]


def _meanings(file: StatedTime, zone: tzinfo) -> list[float]:
    if file.moment.tzinfo:
        return [file.moment.timestamp()]
    first, second = (file.moment.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if first > second:
        raise SourceError(
            f"{printable(str(file.path))}: {file.moment} does not exist in {zone}, as summer time "
            f"begins. If the camera's clock does not change, {_FIXED_ZONE}"
        )
    return sorted({first, second})


def _settle(
    night: list[int],
    files: Sequence[StatedTime],
    choices: list[list[float]],
    length_of: Callable[[Path], float | None],
) -> None:
    """Leave one choice to each file of a repeated hour for which there is evidence."""
    earliest = choices[night[0]][0]
    near = [at for at, own in enumerate(choices) if abs(own[0] - earliest) < 6 * 3600]
    for at, fold in _folds_by_name(night, near, files).items():
        choices[at] = [choices[at][fold]]
    if all(len(choices[at]) == 1 for at in night):
        return
    lengths = {at: length for at in near if (length := length_of(files[at].path))}
    for at in night:
        with suppress(OSError):
            # A copy has a later time, which fits neither.
            written = files[at].path.stat().st_mtime - lengths.get(at, 0)
            fitting = [start for start in choices[at] if abs(written - start) < _WRITING_SECONDS]
            choices[at] = fitting or choices[at]
    for max_gap in (TOLERANCE_SECONDS, _SHORT_GAP_SECONDS):
        for at, starts in _adjoining(lengths, choices, max_gap).items():
            choices[at] = sorted(starts)


def _folds_by_name(
    night: list[int], near: list[int], files: Sequence[StatedTime]
) -> dict[int, int]:
    """By a counter in the names, or by the ending that a recorder gives to a name it has used."""
    steps_back = [b for a, b in pairwise(near) if files[b].moment <= files[a].moment]
    counters = [int(re.sub("[^0-9]", "", files[at].rest) or 0) for at in near]
    is_counted = all(0 < b - a <= _MAX_COUNTER_STEP for a, b in pairwise(counters))
    if is_counted and len(steps_back) == 1 and steps_back[0] in night[1:]:
        return {at: int(at >= steps_back[0]) for at in night}
    usual = {files[at].rest for at in {*near} - {*night}}
    marked = {at for at in night if files[at].rest not in usual}
    plain = {files[at].moment for at in night if at not in marked}
    if len(usual) != 1 or not marked or not plain >= {files[at].moment for at in marked}:
        return {}
    twice = {files[at].moment for at in marked}
    return {at: int(at in marked) for at in night if files[at].moment in twice}


def _adjoining(
    lengths: dict[int, float], choices: list[list[float]], max_gap: float
) -> dict[int, set[float]]:
    """The starts that each file would have in a run of files whose time is known."""
    options = sorted((start, at) for at in lengths for start in choices[at])
    links = []
    for before in options:
        end = before[0] + lengths[before[1]]
        low = bisect_left(options, (max(end - TOLERANCE_SECONDS, before[0] + 0.001),))
        nearest = options[low][0] if low < len(options) else end
        limit = min(end + max_gap, max(nearest, end) + TOLERANCE_SECONDS)
        links += [(before, own) for own in options[low : bisect_left(options, (limit,))]]
    # A file that two others could follow, or precede, tells nothing.
    ends, starts = (Counter(link[side] for link in links) for side in (0, 1))
    links = [(a, b) for a, b in links if ends[a] == starts[b] == 1 and a[1] != b[1]]
    found = defaultdict[int, set[float]](set)

    def follow(option: _Option, steps: dict[_Option, _Option], *, once: bool) -> None:
        passed = {option[1]}
        while (option := steps.get(option, _NONE)) != _NONE and len(choices[option[1]]) > 1:
            if once and option[1] in passed:
                return
            passed.add(option[1])
            found[option[1]].add(option[0])

    onward, back = dict(links), {b: a for a, b in links}
    for option in (own for own in options if len(choices[own[1]]) == 1):
        follow(option, onward, once=True)
        follow(option, back, once=True)
    # Failing those, from two that adjoin only across the change.
    for a, b in links:
        is_across = choices[a[1]][1:] > [a[0]] and choices[b[1]][1:] == [b[0]]
        if is_across and a[1] not in found and b[1] not in found:
            follow(a, onward, once=False)
            follow(b, back, once=False)
    return found
