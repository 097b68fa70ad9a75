"""What becomes of files' entries in the index when a job is run again.

Note [Earlier entries]: the index's sink replaces those of its own model. Those of other models
outlast a change of graph, as long as the ledger shows that they are of the same input, and that
their pictures cover all that is now pixelated. What the ledger cannot vouch for is deleted.
"""

import logging
from collections.abc import Iterable
from itertools import filterfalse
from typing import NamedTuple

from msgspec.structs import replace

from ..graph.pixelation import pixelated_labels
from ..graph.plan import CompiledGraph
from ..sinks.index.search_page import remove_page
from ..sinks.index.store import IndexStore
from ..sinks.output_dir import OutputDir
from ..sources.spec import GROWN, SourceSpec
from .checkpoint_store import SourceEntry
from .file_list import change_of

log = logging.getLogger(__name__)


class IndexUse(NamedTuple):
    """Whether a graph has an `index`, and the labels that no entry of its source may show."""

    indexes: bool = False
    pixelated: tuple[str, ...] = ()

    @classmethod
    def of(cls, graph: CompiledGraph) -> "IndexUse":
        options = [node.options for node in graph.nodes if node.verb == "index"]
        is_covered = all(own.pixelate for own in options)
        return cls(bool(options), pixelated_labels(graph.nodes) if is_covered else ())


class IndexPlan:
    """A `ResumePlan`'s part for the index. See Note [Earlier entries]."""

    def __init__(self, folder: OutputDir) -> None:
        self._folder = folder
        self._indexed: set[str] | None = None
        self._missing: list[str] = []
        # The files whose entries must go, each with the cause to log.
        self._stale: dict[str, str | None] = {}

    def has_entries(self, name: str) -> bool:
        if self._indexed is None:
            with IndexStore(self._folder.path) as store:
                self._indexed = store.file_sources()
        return name in self._indexed

    def can_go_on(self, source: SourceSpec, entry: SourceEntry, use: IndexUse) -> bool:
        """False if a file must start again for the index's sake. `entry` is the ledger's."""
        if self.has_entries(source.name):
            # Its own `stamp` does not cover the joined files that it has yet to read again.
            return not (entry.earlier_stamp and _why_stale(source, entry, entry))
        if is_missing := use.indexes and entry.has_entries:
            self._missing.append(source.name)
        return not is_missing

    def start_again(
        self, source: SourceSpec, entry: SourceEntry, earlier: SourceEntry | None
    ) -> SourceEntry:
        """Decide for a file with this new entry, and give the one to store. Changes no file."""
        if not self.has_entries(name := source.name):
            return entry
        if not earlier:
            self._stale[name] = "there is no record of what made them"
        elif not earlier.index_stamp:
            # Its run ended before the first checkpoint, so nothing is lost.
            self._stale[name] = None
        elif cause := _why_stale(source, entry, earlier):
            self._stale[name] = cause
        else:
            return replace(entry, earlier_stamp=earlier.index_stamp)
        return entry

    def begin(self, redone: Iterable[str]) -> None:
        """Delete what is stale, before the ledger learns which files start again."""
        missing, stale = self._missing, self._stale
        self._missing, self._stale = [], {}
        if missing:
            log.warning("%d file(s) are read again, since the index has lost them.", len(missing))
        if told := [f"For {name}, {cause}" for name, cause in stale.items() if cause]:
            log.warning("Earlier index entries of %d file(s) are deleted. %s.", len(told), told[0])
        # A crash, or whoever deleted the index, may have left thumbnails without entries.
        if cleared := [*stale, *filterfalse(self.has_entries, redone)]:
            remove_page(self._folder.path)
        if stale:
            with IndexStore(self._folder.path) as store:
                store.delete_files(list(stale))
        for name in cleared:
            self._folder.remove_thumbnails(name)


def _why_stale(source: SourceSpec, entry: SourceEntry, earlier: SourceEntry) -> str | None:
    if uncovered := set(entry.pixelated) - set(earlier.pixelated):
        return f"they may show {min(uncovered)!r}, which is now pixelated"
    if entry.rate != earlier.rate:
        return "their times are by another --rate"
    change = change_of(replace(earlier, stamp=earlier.index_stamp), source)
    return None if change in (None, GROWN) else f"the input has changed ({change})"
