"""A graph as it was read, whatever has become of its script and plugins since."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ..graph.builder import Graph, nodes_for
from ..graph.ops.infer import Infer
from ..models.settings import ModelSpec
from ..sources.spec import SourceSpec
from ..util.pinned_files import pinned


@dataclass(frozen=True)
class GraphVersion:
    """A graph, and what makes the same one in another process."""

    graph: Graph
    make: Callable[[], Graph]

    @classmethod
    def read(cls, make_graph: Callable[[], Graph]) -> Self:
        make = partial(_make_pinned, make_graph, {})
        return cls(make(), make)

    def models(self, source: SourceSpec) -> list[ModelSpec]:
        """Raises SettingsError if the graph cannot be built for this source."""
        nodes = nodes_for(self.graph, source.name, source.params)
        return [node.model for node in nodes if isinstance(node, Infer)]


def _make_pinned(make_graph: Callable[[], Graph], contents: dict[Path, bytes]) -> Graph:
    with pinned(contents):
        return make_graph()
