"""From what the user gave to a list of named sources."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import msgspec

from ..errors import SettingsError, SourceError
from ..util.urls import url_name
from .locations import Location, locate
from .names import Names, check_name, printable, quoted
from .scan import PassedOver, scan
from .source_list import SourceRow
from .spec import FurtherTrack, Pace, Params, SourceSpec

MAX_PARAMS_BYTES = 2**16


@dataclass(frozen=True, slots=True)
class DiscoveredSources:
    sources: list[SourceSpec]
    passed_over: PassedOver


def find_sources(
    given: Iterable[Location | SourceRow], *, out: Path | None = None, pace: Pace | None = None
) -> DiscoveredSources:
    """Each file and URL given and each video or image below each folder given, in that order.

    A source is listed once, or once for each name that it was given. A file that is missing is
    listed all the same, so that it fails alone when it is opened.

    Args:
        given: Files, folders and URLs, bare or with a name and params.
        out: The job's output folder, which scans leave out.
        pace: For the files.

    Raises:
        SourceError: If there is nothing to read.
        SettingsError: If a name is not valid or is repeated, or a source's params conflict.
    """
    entries = [_checked(item) for item in given]
    is_folder = [isinstance(e.location, Path) and os.path.isdir(e.location) for e in entries]
    names, passed_over = Names(), PassedOver()
    params_by_place: dict[str, Params] = {}
    found: list[list[SourceSpec]] = [[] for _ in entries]

    def precedence(index: int) -> tuple[bool, bool]:
        entry = entries[index]
        return (False, is_folder[index]) if entry.name else (True, not entry.params)

    # The entries that say most go first, so that they keep their names and params.
    for index in sorted(range(len(entries)), key=precedence):
        entry = entries[index]
        members = (
            _in_folder(entry, out, passed_over) if is_folder[index] else [_alone(entry, names)]
        )
        for name, location, place in members:
            if entry.name or place not in params_by_place:
                params_by_place.setdefault(place, entry.params)
                name, own_pace = names.claim(name), pace if isinstance(location, Path) else None
                source = SourceSpec(name, location, entry.params, bool(entry.name), own_pace)
                found[index].append(source)
            elif entry.params and entry.params != params_by_place[place]:
                raise SettingsError(
                    f"{name} is listed twice with different params: give each row a name"
                )
    sources = [source for group in found for source in group]
    if not any(isinstance(s.location, str) or os.path.lexists(s.location) for s in sources):
        places = [printable(str(entry.location)) for entry in entries[:5]]
        where = ", ".join(places + ["..."] * (len(entries) > 5)) or "an empty list of sources"
        raise SourceError(f"found no video or image at {where}. {passed_over.line()}".rstrip(". "))
    return DiscoveredSources(sources, passed_over)


def given_sources(
    location: Location, *, name: str | None, params: Params | None, pace: Pace | None
) -> list[SourceSpec]:
    """For one call that adds a file, folder or URL. A file that is missing fails when opened."""
    if pace not in (None, *get_args(Pace)):
        raise SettingsError(f"pace is 'once' or 'loop', not {pace!r}")
    if not isinstance(location, str | os.PathLike):
        raise SettingsError(f"a source is a path or a URL, not {type(location).__name__}")
    entry, checked = _checked(SourceRow(locate(location), name, {})), _checked_params(params or {})
    if isinstance(entry.location, Path) and os.path.isdir(entry.location):
        return [replace(one, params=checked) for one in find_sources([entry], pace=pace).sources]
    wanted, place, _ = _alone(entry, Names())
    return [
        SourceSpec(wanted, place, checked, bool(name), pace if isinstance(place, Path) else None)
    ]


def claim_names(sources: Sequence[SourceSpec], names: Names) -> list[SourceSpec]:
    """With names that are distinct from those in use. One that the user chose must be free."""
    for source in sources:
        if source.named and source.name in names:
            raise SettingsError(f"there is already a source named {quoted(source.name)}")
    return [replace(source, name=names.claim(source.name)) for source in sources]


def track_sources(source: SourceSpec, numbers: Iterable[int]) -> list[SourceSpec]:
    """For the further tracks that reading it has found. Their names have yet to be claimed."""
    return [
        replace(
            source,
            name=f"{source.name}.track{number}",
            named=False,
            track=FurtherTrack(source.name, number),
        )
        for number in numbers
    ]


def _checked_params(params: Params) -> Params:
    try:
        checked = msgspec.convert(params, dict[str, str | int | float | bool])
        size = len(msgspec.msgpack.encode(checked))
    except (ValueError, OverflowError) as error:
        raise SettingsError(f"params are text, numbers and booleans by name: {error}") from None
    if size > MAX_PARAMS_BYTES:
        raise SettingsError(f"a source's params may take at most {MAX_PARAMS_BYTES // 1024} KiB")
    return checked


def _checked(item: Location | SourceRow) -> SourceRow:
    if not isinstance(item, SourceRow):
        return SourceRow(locate(item))
    if item.name is not None:
        check_name(item.name)
    return replace(item, location=locate(item.location))


# The name that a source would like, its location, and what is equal for any spelling of that.
_Member = tuple[str, Path | str, str]


def _alone(entry: SourceRow, names: Names) -> _Member:
    if entry.name and entry.name in names:
        raise SettingsError(f"two sources are called {quoted(entry.name)}")
    if isinstance(entry.location, str):
        return entry.name or url_name(entry.location), entry.location, entry.location
    path = entry.location
    # A link to a file is a source of its own, since it has a name of its own.
    place = Path(os.path.realpath(path.parent), path.name)
    return entry.name or printable(path.name), path, str(place)


def _in_folder(entry: SourceRow, out: Path | None, passed_over: PassedOver) -> Iterator[_Member]:
    folder, prefix = Path(entry.location), f"{entry.name}/" if entry.name else ""
    for below, place in scan(folder, out, passed_over):
        yield prefix + printable(below), folder / below, place
