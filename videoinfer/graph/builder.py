"""Building graphs from Python."""

from __future__ import annotations

import os
from collections.abc import Callable
from numbers import Integral

from ..errors import SettingsError
from ..models import settings
from .nodes import Infer


class StreamBuilder:
    """What a graph's function is given: a source's `name`, and the verbs that add nodes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._nodes: list[Infer] = []

    def infer(self, model: settings.ModelSpec | str | os.PathLike[str], *, every: int = 1) -> None:
        """Run a model on every `every`th frame. Several models' objects join in one result."""
        if isinstance(every, bool) or not isinstance(every, Integral) or every < 1:
            raise SettingsError(f"every must be a whole number from 1, not {every!r}")
        self._nodes.append(Infer(settings.model(model), int(every)))


class Graph:
    """What to run on each source.

    Args:
        function: Called once for each source, so that each can differ. It is given a stream, with
            the source's `name` and the verb `infer(model, every=1)`.
    """

    def __init__(self, function: Callable[[StreamBuilder], object]) -> None:
        if not callable(function):
            raise SettingsError(f"a graph is made from a function of a stream, not {function!r}")
        self._function = function


def nodes_for(graph: Graph, source_name: str) -> tuple[Infer, ...]:
    stream = StreamBuilder(source_name)
    graph._function(stream)
    if not stream._nodes:
        raise SettingsError(f"the graph runs no model on {source_name}: call stream.infer(model)")
    return tuple(stream._nodes)
