"""Makes one source of the files of each folder, in the order of their names or their clock."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice, pairwise
from pathlib import Path

from ..config import RunConfig
from ..errors import SettingsError, SourceError
from . import series
from .clock import TOLERANCE_SECONDS
from .discovery import DiscoveredSources, Omissions, is_still
from .names import Names, printable
from .spec import FileSignature, Part, SourceSpec
from .start_times import FileTimes, HeaderReaders

log = logging.getLogger(__name__)

_BESIDE_VIDEOS = "still beside joined videos"
_UNNUMBERED = "still without a number beside joined ones"
_COPY = "copy of another joined file"
_APART = "Give each camera's files a folder of their own, or name only one camera's"
# If more stills than this share one second, it is the start of their whole recording.
_MAX_STILLS_RATE = 120
# Of two cameras' files of like length, some overlap by half.
_MAX_OVERLAP_SHARE = 0.4
# For the notice of split recordings: files searched, series checked, and files after the first.
_MAX_SEARCHED, _MAX_NOTICES, _NEIGHBOURS = 256, 8, 3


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
    times = FileTimes(paths, config, headers)
    names, arranged = Names(), []
    for name, group in groups:
        if name is None:
            names.claim(group[0].name)
    for name, group in groups:
        if name is None:
            start = None if group[0].is_live else times.starts.get(Path(group[0].location))
            arranged.append(replace(group[0], start_time=start))
        else:
            joined = _joined(_without_copies(group, times, found.passed_over), times)
            arranged.append(replace(joined, name=names.claim(name)))
    return arranged if config.join else _with_neighbours(arranged)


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


def _without_copies(
    files: list[SourceSpec], times: FileTimes, passed_over: Omissions
) -> list[SourceSpec]:
    """A copy has another's content, and its start or, but for such as ` (1)`, its name."""
    places = defaultdict[object, list[SourceSpec]](list)
    stems = {Path(one.location).stem.casefold() for one in files}
    for one in sorted(files, key=lambda one: len(one.name)):
        path = Path(one.location)
        # In a still scene, the stills of one second may be equal.
        start = None if is_still(path) or times.is_of_folder(path) else times.starts.get(path)
        original = series.original(path.stem)
        places[start or (original if original in stems else path)].append(one)
    copies = set()
    for alike in (own for own in places.values() if len(own) > 1):
        first_with: dict[object, SourceSpec] = {}
        for one in alike:
            content = _content(Path(one.location))
            if content and (first := first_with.setdefault(content, one)) is not one:
                log.warning("Passed over %s, a copy of %s", one.name, first.name)
                passed_over.add(_COPY, one.name)
                copies.add(one.name)
    return [one for one in files if one.name not in copies]


def _content(path: Path) -> tuple[int, str] | None:
    with suppress(OSError):
        if path.is_file() and (signature := FileSignature.of(path)).size:
            return signature.size, signature.digest
    return None


def _joined(files: list[SourceSpec], times: FileTimes) -> SourceSpec:
    paths = sorted((Path(one.location) for one in files), key=lambda p: series.natural_key(p.stem))
    whole, stems = replace(files[0], location=paths[0].parent), [path.stem for path in paths]
    for one, other in pairwise(paths):
        if series.natural_key(one.stem) == series.natural_key(other.stem):
            raise _refusal(one, other, "may hold the same video", "Move one of them away")
    # A number within the time is no camera's.
    if len({times.stated[path].rest if path in times.stated else path for path in paths}) > 1:
        _refuse(paths, series.two_cameras(stems))
    if any(path in times.stated and not times.is_of_folder(path) for path in paths):
        return replace(whole, parts=_in_clock_order(paths, times))
    if pair := series.two_series(stems):
        advice = f"{_APART}. If they are one camera's, give --clock or number them"
        raise _refusal(paths[pair[0]], paths[pair[1]], "are not of one series", advice)
    stamps, first_at = list(map(series.time_in, stems)), dict[str, Path]()
    for path, stamp in zip(paths, stamps, strict=True):
        if stamp and not is_still(path):
            _require_parts(first_at.setdefault(stamp, path), path)
    missing = [0] * len(paths) if all(stamps) else series.missing_before(stems)
    parts = tuple(Part(p.name, missing_before=n) for p, n in zip(paths, missing, strict=True))
    return replace(whole, parts=parts, start_time=times.starts.get(paths[0]))


def _in_clock_order(paths: list[Path], times: FileTimes) -> tuple[Part, ...]:
    """`paths` are in natural order, in which a file without a time stays after its neighbour."""
    places, start = {}, -1.0
    for path in paths:
        start = places[path] = times.starts.get(path, start)
    paths = sorted(paths, key=places.__getitem__)
    timed = [path for path in paths if path in times.starts]
    groups, parts = [list(own) for _, own in groupby(timed, places.__getitem__)], {}
    if is_still(paths[0]):
        _refuse(timed, series.two_kinds([series.letters(times.stated[p].rest) for p in timed]))
    else:
        _require_succession([group[0] for group in groups], times)
    for at, (first, *others) in enumerate(groups):
        start, stated = places[first], times.stated[first]
        resolution = stated.resolution
        parts[first] = Part(first.name, start, resolution)
        if not is_still(first):
            # GoPro's chapters, and pieces that were cut from a file, have the whole's metadata.
            is_shared = stated.rest == first.stem or resolution >= 3600
            for other in others:
                if not (is_shared and series.letters(first.stem) == series.letters(other.stem)):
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


def _require_succession(videos: Sequence[Path], times: FileTimes) -> None:
    """Names of several kinds are several cameras', or one's that marks its files, as with `_event`.

    The files of one camera follow each other, and those of several run side by side.
    """

    def changes(kinds: Sequence[str]) -> list[tuple[int, float, float]]:
        """For each video before one of another kind: its position and length, and the gap."""
        found = []
        for at, (one, other) in enumerate(pairwise(videos) if series.two_kinds(kinds) else ()):
            if kinds[at] != kinds[at + 1] and (length := times.length(one)):
                found.append((at, length, times.starts[other] - times.starts[one] - length))
        return found

    rests = [times.stated[path].rest for path in videos]
    for at, length, gap in changes(rests) + changes(list(map(series.letters, rests))):
        if -gap > max(_MAX_OVERLAP_SHARE * length, TOLERANCE_SECONDS):
            _refuse(videos, (at, at + 1))
    prefixes = [series.prefix(path.stem) for path in videos]
    if not any(abs(gap) <= TOLERANCE_SECONDS for *_, gap in changes(prefixes)):
        _refuse(videos, series.two_kinds(prefixes))


def _refuse(paths: Sequence[Path], cameras: series.Pair | None) -> None:
    if cameras:
        one, other = (paths[at] for at in cameras)
        raise _refusal(one, other, "seem to be from different cameras", _APART)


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
