"""A job's files: the names that they keep in its folder, their further tracks, and their order."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..sinks.output_dir import OutputDir
from ..sources.discovery import track_sources
from ..sources.joined_signature import joined_change
from ..sources.names import Names, name_key
from ..sources.spec import GROWN, OTHER_TIME, FurtherTrack, SourceSpec
from ..stats import SourceStats
from .checkpoint_store import SourceEntry

# A smaller file cannot hold up the end of a job.
_SMALL_SHARE = 1 / 200


def keep_names(
    sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry], folder: OutputDir
) -> list[SourceSpec]:
    """The sources, with the names that they had in this folder, and no other file's."""
    paths = [os.fsencode(source.location) for source in sources]
    by_key = {name_key(name): entry for name, entry in entries.items()}
    by_path: defaultdict[bytes, list[str]] = defaultdict(list)
    for entry in entries.values():
        if not entry.track:
            by_path[entry.path].append(entry.name)
    taken, names = Names(), dict[int, str]()

    def give(index: int, name: str) -> None:
        if index not in names and name not in taken:
            names[index] = taken.claim(name)

    for index, source in enumerate(sources):
        if source.named or source.name in by_path[paths[index]]:
            owner = by_key.get(name_key(source.name))
            give(index, owner.name if owner else source.name)
    for index, path in enumerate(paths):
        for name in by_path[path]:
            give(index, name)
    for index, source in enumerate(sources):
        if index not in names:
            owner = by_key.get(name_key(source.name))
            if not owner or _may_inherit(source, owner, folder):
                give(index, owner.name if owner else source.name)
    for name in entries:
        if name not in taken:
            taken.claim(name)
    for index, source in enumerate(sources):
        if index not in names:
            names[index] = taken.claim(source.name)
    return [
        source if source.name == names[index] else replace(source, name=names[index])
        for index, source in enumerate(sources)
    ]


def _may_inherit(source: SourceSpec, owner: SourceEntry, folder: OutputDir) -> bool:
    """Whether the name's owner has no use for it, or may be this file, moved or copied."""
    if not folder.has_results(owner.name):
        return True
    if not os.path.isfile(source.first_file):
        return False
    is_alike = owner.stamp and change_of(owner, source) in (None, OTHER_TIME, GROWN)
    return bool(is_alike) or not os.path.lexists(owner.path)


def change_of(entry: SourceEntry, source: SourceSpec) -> str | None:
    """How the file differs from the one that the entry was made for, if it does."""
    path = Path(source.location)
    if entry.stamp and bool(entry.stamp.parts) != bool(source.parts):
        return "one is a file, and the other a joined folder"
    if entry.stamp and source.start_time not in (None, entry.start_time):
        return "it now begins at another time"
    if source.parts:
        return joined_change(entry.stamp, source) if entry.stamp else None
    with suppress(OSError):
        if path.is_file():
            if not entry.stamp:
                return None
            return GROWN if entry.stamp.has_grown(path) else entry.stamp.difference(path)
    # The results of a file that has gone stand. If it is unfinished, it fails alone when opened.
    return None if os.fsencode(path) == entry.path else f"it is now {path}, which cannot be read"


class FurtherVideoTracks:
    """Gives each track once, under the name that it had before or else a free one.

    No file is opened to find them. Its statistics list them, and are in the ledger by the time that
    it is finished, so a later run knows of those that are still to do.
    """

    def __init__(
        self,
        sources: Iterable[SourceSpec],
        entries: Mapping[str, SourceEntry],
        has_results: Callable[[str], bool] = lambda name: False,
    ) -> None:
        self._sources, self._has_results = {source.name: source for source in sources}, has_results
        self._earlier: dict[FurtherTrack | None, str] = {
            entry.track: name for name, entry in entries.items() if entry.track
        }
        self._unclaimed = [*{*self._sources, *entries}]
        self._names = Names()
        self._given: set[FurtherTrack | None] = set()

    def new(self, name: str, stats: SourceStats | None) -> list[SourceSpec]:
        """Those in the statistics of this source that have not been given yet."""
        numbers = stats and stats.further_tracks
        found = track_sources(self._sources[name], numbers) if numbers else []
        fresh = [source for source in found if source.track not in self._given]
        self._given.update(source.track for source in fresh)
        return [replace(source, name=self._name(source)) for source in fresh]

    def _name(self, source: SourceSpec) -> str:
        if (earlier := self._earlier.get(source.track)) and earlier not in self._sources:
            return earlier
        # Only now, since most jobs have no such file.
        while self._unclaimed:
            self._names.claim(self._unclaimed.pop())
        while self._has_results(name := self._names.claim(source.name)):
            pass
        return name


def size_in_bytes(source: SourceSpec) -> int:
    """It stands for a file's length, without opening it. 0 for one that cannot be found."""
    try:
        return 0 if source.is_live else source.first_file.stat().st_size * (len(source.parts) or 1)
    except (OSError, ValueError):
        return 0


def longest_first(files: Sequence[SourceSpec]) -> list[SourceSpec]:
    """Small files keep their order, in which neighbours tend to suit one another's decoders."""
    sizes = [size_in_bytes(source) for source in files]
    small = sum(sizes) * _SMALL_SHARE
    return [files[at] for at in sorted(range(len(files)), key=lambda at: -max(sizes[at], small))]
