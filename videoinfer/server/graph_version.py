"""A graph as it was read, whatever has become of its script and plugins since."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from ..graph.builder import Graph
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


def _make_pinned(make_graph: Callable[[], Graph], contents: dict[Path, bytes]) -> Graph:
    with pinned(contents):
        return make_graph()
