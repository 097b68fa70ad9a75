"""From what the user gave to a list of named sources."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import SettingsError, SourceError
from .locations import Location, local_path, locate
from .names import Names, check_name, printable, quoted
from .scan import IMAGE_SUFFIXES, PassedOver, scan
from .source_list import Entry
from .sources import Params, Source
from .urls import url_name

__all__ = [
    "IMAGE_SUFFIXES",
    "Found",
    "Location",
    "Names",
    "find_sources",
    "local_path",
    "printable",
]


@dataclass(frozen=True, slots=True)
class Found:
    sources: list[Source]
    passed_over: PassedOver


def find_sources(given: Iterable[Location | Entry], *, out: Path | None = None) -> Found:
    """Each file and URL given and each video or image below each folder given, in that order.

    A source is listed once, or once for each name that it was given. A file that is missing is
    listed all the same, so that it fails alone when it is opened.

    Args:
        given: Files, folders and URLs, bare or with a name and params.
        out: The job's output folder, which scans leave out.

    Raises:
        SourceError: If there is nothing to read.
        SettingsError: If a name is not valid or is repeated, or a source's params conflict.
    """
    entries = [_checked(item) for item in given]
    is_folder = [isinstance(e.location, Path) and os.path.isdir(e.location) for e in entries]
    names, passed_over = Names(), PassedOver()
    params_by_place: dict[str, Params] = {}
    found: list[list[Source]] = [[] for _ in entries]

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
                source = Source(names.claim(name), location, entry.params, bool(entry.name))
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
    return Found(sources, passed_over)


def _checked(item: Location | Entry) -> Entry:
    if not isinstance(item, Entry):
        return Entry(locate(item))
    if item.name is not None:
        check_name(item.name)
    return replace(item, location=locate(item.location))


# The name that a source would like, its location, and what is equal for any spelling of that.
_Member = tuple[str, Path | str, str]


def _alone(entry: Entry, names: Names) -> _Member:
    if entry.name and entry.name in names:
        raise SettingsError(f"two sources are called {quoted(entry.name)}")
    if isinstance(entry.location, str):
        return entry.name or url_name(entry.location), entry.location, entry.location
    path = entry.location
    # A link to a file is a source of its own, since it has a name of its own.
    place = Path(os.path.realpath(path.parent), path.name)
    return entry.name or printable(path.name), path, str(place)


def _in_folder(entry: Entry, out: Path | None, passed_over: PassedOver) -> Iterator[_Member]:
    folder, prefix = Path(entry.location), f"{entry.name}/" if entry.name else ""
    for below, place in scan(folder, out, passed_over):
        yield prefix + printable(below), folder / below, place
