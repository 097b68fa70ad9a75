"""The sources that a job gains from its files' further video tracks.

No file is opened to find them. Its report lists them, and is in the ledger by the time that it is
finished, so a later run knows of those that are still to do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..sources.discovery import track_sources
from ..sources.names import Names
from ..sources.spec import FurtherTrack, SourceSpec
from .checkpoint_store import SourceEntry


class FurtherTracks:
    """Gives each track once, under the name that it had before or else a free one.

    Args:
        entries: Those of earlier runs.
        has_results: Whether the output folder has something under a name.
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

    def new(self, name: str, report: Mapping[str, Any]) -> list[SourceSpec]:
        """Those in the report of this source that have not been given yet."""
        numbers = report.get("further_tracks")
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
