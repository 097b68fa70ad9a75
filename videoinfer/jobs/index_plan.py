"""What becomes of the index's entries of files that start again from their beginning.

Note [Earlier entries]: the index's sink replaces those of its own model. Those of other models
outlast a change of graph, as long as the ledger shows that they are of the same input, and that
their pictures cover all that is now pixelated. What the ledger cannot vouch for is deleted.
"""

from typing import NamedTuple

from msgspec.structs import replace

from ..graph.pixelation import pixelated_labels
from ..graph.plan import CompiledGraph
from ..sinks.index.store import IndexStore
from ..sinks.output_dir import OutputDir
from ..sources.spec import GROWN, SourceSpec
from .checkpoint_store import SourceEntry
from .file_list import change_of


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
    """A `ResumePlan`'s part for the index. See Note [Earlier entries].

    Attributes:
        kept: The files that start again, and whose entries stay.
    """

    def __init__(self, folder: OutputDir) -> None:
        self.kept: set[str] = set()
        self._folder = folder
        self._indexed: set[str] | None = None
        self._stale: list[str] = []

    def has_entries(self, name: str) -> bool:
        if self._indexed is None:
            with IndexStore(self._folder.path) as store:
                self._indexed = store.file_sources()
        return name in self._indexed

    def start_again(
        self, source: SourceSpec, entry: SourceEntry, earlier: SourceEntry | None = None
    ) -> SourceEntry:
        """Decide for a file with this new entry, and give the one to store. Changes no file."""
        if not self.has_entries(source.name):
            return entry
        if (
            earlier
            and earlier.stamp
            # Their times depend on it.
            and entry.rate == earlier.rate
            and set(entry.pixelated) <= set(earlier.pixelated)
            and change_of(earlier, source) in (None, GROWN)
        ):
            self.kept.add(source.name)
            # So that it still vouches for them if this run ends before its first checkpoint.
            return replace(entry, stamp=earlier.stamp)
        self._stale.append(source.name)
        return entry

    def delete_stale(self) -> None:
        """Before the new entries are stored in the ledger."""
        if self._stale:
            with IndexStore(self._folder.path) as store:
                store.delete_files(self._stale)
        while self._stale:
            self._folder.remove_thumbnails(self._stale.pop())
