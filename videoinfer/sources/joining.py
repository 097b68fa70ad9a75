"""Gives files their start times, and makes one source of the files of each folder."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby, islice, pairwise
from pathlib import Path

from ..config import RunConfig
from ..errors import SettingsError, SourceError
from ..util.timezones import zone_named
from . import series
from .clock import METADATA, ClockPattern, StatedTime
from .discovery import DiscoveredSources, Omissions, is_still
from .names import Names, printable
from .spec import Part, SourceSpec
from .summer_time import start_times

log = logging.getLogger(__name__)

_BESIDE_VIDEOS = "still beside joined videos"
_UNNUMBERED = "still without a number beside joined ones"
_APART = "Give each camera's files a folder of their own, or name only one camera's"
# More stills a second have the time of their whole recording.
_MAX_STILLS_RATE = 120
# Only so many are searched for split recordings, and only so many of those get their notice.
_MAX_SEARCHED, _MAX_NOTICES, _NEIGHBOURS = 256, 8, 3


@dataclass(frozen=True)
class HeaderReaders:
    """Read a file's start and its length in seconds from the file itself."""

    start: Callable[[Path], StatedTime | None]
    length: Callable[[Path], float | None]


def arrange(
    found: DiscoveredSources, config: RunConfig, headers: HeaderReaders
) -> list[SourceSpec]:
    """The sources as `clock` and `join` make them. It raises if a file's place is in doubt."""
    sources = found.sources
    if not (config.clock is not None or config.join):
        return _with_neighbours(sources)
    if any(source.pace for source in sources):
        raise SettingsError("--pace plays each file as a camera, so it takes no --clock or --join")
    groups = _groups(found) if config.join else [(None, [source]) for source in sources]
    paths = [Path(one.location) for _, group in groups for one in group if not one.is_live]
    times = _FileTimes(paths, config, headers)
    names, arranged = Names(), []
    for name, group in groups:
        if name is None:
            names.claim(group[0].name)
    for name, group in groups:
        if name is None:
            start = None if group[0].is_live else times.starts.get(Path(group[0].location))
            arranged.append(replace(group[0], start_time=start))
        else:
            joined = _joined(group, times)
            arranged.append(replace(joined, name=names.claim(name)))
    return arranged if config.join else _with_neighbours(arranged)


class _FileTimes:
    """What the clock says of each file. One that cannot be read for its metadata is absent."""

    def __init__(self, paths: Sequence[Path], config: RunConfig, headers: HeaderReaders) -> None:
        self.stated: dict[Path, StatedTime] = {}
        self.starts: dict[Path, float] = {}
        if config.clock is None:
            return
        find = headers.start if config.clock == METADATA else ClockPattern(config.clock).find
        self.stated = {path: own for path in paths if (own := find(path))}
        if config.clock != METADATA and (left := [p for p in paths if p not in self.stated]):
            more = f" (and {len(left) - 1:,} more)" * (len(left) > 1)
            raise SourceError(
                f"{printable(str(left[0]))}{more} has no time that matches the clock's pattern "
                f"{config.clock!r}"
            )
        if not config.timezone and not all(own.moment.tzinfo for own in self.stated.values()):
            log.warning("The files' times are taken for UTC. If they are local, give --timezone.")
        cameras = defaultdict[object, list[StatedTime]](list)
        for own in sorted(self.stated.values(), key=_by_rest):
            cameras[own.path.parent, series.series_of(own.rest)].append(own)
        for files in cameras.values():
            starts = start_times(files, zone_named(config.timezone), headers.length)
            self.starts.update(zip((file.path for file in files), starts, strict=True))


def _by_rest(stated: StatedTime) -> tuple[list[str | int], datetime]:
    return series.natural_key(stated.rest), stated.moment.replace(tzinfo=None)


def _groups(found: DiscoveredSources) -> list[tuple[str | None, list[SourceSpec]]]:
    """Each folder's files, with the name that it would like. None for a source that stays alone."""
    folders = defaultdict[object, list[SourceSpec]](list)
    for source in found.sources:
        if source.is_live or source.name in found.named_files:
            folders[source.name].append(source)
        else:
            row = source.name.rpartition("/")[0] if source.named else None
            folders[Path(source.location).parent, row, *source.params.items()].append(source)
    groups: list[tuple[str | None, list[SourceSpec]]] = []
    for key, files in folders.items():
        if isinstance(key, str) or not (kept := _recording(files, found.passed_over)):
            groups += [(None, [source]) for source in files]
        else:
            own = printable(Path(os.path.normpath(files[0].location)).parent.name)
            groups.append((files[0].name.rpartition("/")[0] or own, kept))
    if left_out := sum(map(found.passed_over.counts.__getitem__, (_BESIDE_VIDEOS, _UNNUMBERED))):
        log.info("Passed over %d stills that are no part of a joined recording", left_out)
    return groups


def _recording(files: list[SourceSpec], passed_over: Omissions) -> list[SourceSpec]:
    """The videos, or failing those the numbered stills."""
    videos = [one for one in files if not is_still(Path(one.location))]
    kept = videos or [one for one in files if any(map(str.isdigit, Path(one.location).stem))]
    names = {one.name for one in kept}
    reason = _BESIDE_VIDEOS if videos else _UNNUMBERED
    for one in files if kept else ():
        if one.name not in names:
            passed_over.add(reason, one.name)
    return kept


def _joined(files: list[SourceSpec], times: _FileTimes) -> SourceSpec:
    paths = sorted((Path(one.location) for one in files), key=lambda p: series.natural_key(p.stem))
    whole = replace(files[0], location=paths[0].parent)
    for one, other in pairwise(paths):
        if series.natural_key(one.stem) == series.natural_key(other.stem):
            raise _refusal(one, other, "may hold the same video", "Move one of them away")
    stated = [times.stated[path] for path in paths if path in times.stated]
    if stated and not all(own.is_of_folder for own in stated):
        return replace(whole, parts=_in_clock_order(paths, times))
    stems = [path.stem for path in paths]
    rests = [series.without_time(stem) for stem in stems]
    _require_one_camera(paths, rests)
    first_at: dict[str, Path] = {}
    for path in paths:
        if (time := series.time_in(path.stem)) and not is_still(path):
            _require_parts(first_at.setdefault(time, path), path)
    missing = series.after_missing(stems) if None in rests else ()
    parts = tuple(Part(path.name, follows_missing=at in missing) for at, path in enumerate(paths))
    return replace(whole, parts=parts, start_time=times.starts.get(paths[0]))


def _in_clock_order(paths: list[Path], times: _FileTimes) -> tuple[Part, ...]:
    """`paths` are in natural order, in which a file without a time stays after its neighbour."""
    places, start = {}, -1.0
    for path in paths:
        start = places[path] = times.starts.get(path, start)
    paths = sorted(paths, key=places.__getitem__)
    # The second file of a repeated hour may have an ending of its own.
    firsts = {times.stated[p].moment: p for p in reversed(paths) if p in times.stated}
    named = [
        p
        for p in paths
        if p in times.stated and places[p] == places[firsts[times.stated[p].moment]]
    ]
    rests = [times.stated[path].rest for path in named]
    if rests == [path.stem for path in named]:
        _require_one_camera(named, list(map(series.without_time, rests)))
    else:
        # A name may also have the time of its end.
        _require_one_camera(named, [series.without_time(rest) or rest for rest in rests])
    timed = filter(times.starts.__contains__, paths)
    groups, parts = [list(own) for _, own in groupby(timed, places.__getitem__)], {}
    for at, (first, *others) in enumerate(groups):
        start, resolution = places[first], times.stated[first].resolution
        parts[first] = Part(first.name, start, resolution)
        if not is_still(first):
            for other in others:
                _require_parts(first, other)
        elif len(groups) > 1 and len(others) < _MAX_STILLS_RATE * resolution:
            # They share their second evenly. The first and the last second are not full.
            inner = groups[1 if at == 0 else at - 1 if at == len(groups) - 1 else at]
            count = max(len(inner), 1 + len(others))
            for place, path in enumerate([first, *others], 0 if at else count - 1 - len(others)):
                parts[path] = Part(path.name, start + resolution * place / count, resolution)
    return tuple(parts.get(path) or Part(path.name) for path in paths)


def _require_parts(one: Path, other: Path) -> None:
    """Of two videos with the same time, which must then be that of their whole recording."""
    if one != other and not series.are_parts(one.stem, other.stem):
        raise _refusal(one, other, "begin at the same time", _APART)


def _require_one_camera(paths: Sequence[Path], rests: Sequence[str | None]) -> None:
    """`rests` are the stems without their times, or None where there is none."""
    stems, timeless = [path.stem for path in paths], [rest for rest in rests if rest is not None]
    if len(timeless) < len(paths):
        timeless = series.without_counters(stems)
    elif is_still(paths[0]):
        # Those of one second are numbered, after their time.
        timeless = [rest.rstrip("0123456789") for rest in timeless]
    if pair := series.two_cameras(stems, timeless):
        raise _refusal(paths[pair[0]], paths[pair[1]], "seem to be from different cameras", _APART)


def _refusal(one: Path, other: Path, problem: str, advice: str) -> SourceError:
    where = printable(f"{one.parent} cannot be joined: {one.name} and {other.name}")
    return SourceError(f"{where} {problem}. {advice}")


def _with_neighbours(sources: list[SourceSpec]) -> list[SourceSpec]:
    """The first of a series of like names learns of the next few, which may continue it."""
    found = defaultdict[object, list[tuple[Path, int]]](list)
    for at, source in enumerate(islice(sources, _MAX_SEARCHED)):
        if not source.is_live and (path := Path(source.location)).name in source.name:
            found[path.parent, path.suffix, series.series_of(path.stem)].append((path, at))
    sources = sources.copy()
    for files in islice((files for files in found.values() if len(files) > 1), _MAX_NOTICES):
        files.sort(key=lambda file: series.natural_key(file[0].stem))
        (_, at), *later = files[: 1 + _NEIGHBOURS]
        sources[at] = replace(sources[at], neighbours=tuple(path.name for path, _ in later))
    return sources
