"""The `Branch` on which Python and Lua call the verbs of `ops`."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from ..sources.spec import Params
from ..stats import Drawing
from ..util.options import unknown
from .ops import verbs
from .ops.base import Op

MAX_NODES = 1000


class GraphBuilder:
    """One source's nodes so far.

    Attributes:
        origin: Tells where the verb now being called was written.
        pixelate: The labels of `--pixelate`.
        reads_source: Whether a script has looked at the source's name or params.
    """

    def __init__(
        self, source_name: str, params: Params | None = None, drawings: Sequence[Drawing] = ()
    ) -> None:
        self.source_name = source_name
        self.params = params or {}
        self.drawings = drawings
        self.nodes: list[Op[Any]] = []
        self.origin: Callable[[], str] = _python_caller
        self.pixelate: tuple[str, ...] = ()
        self.reads_source = False


def _python_caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "graph"


class Branch:
    """A stream, a part of its frames, or objects in them. Each verb adds a node to the graph.

    Which verbs fit depends on what the models find, so that is checked when they are loaded.
    """

    def __init__(self, builder: GraphBuilder, node: int | None = None) -> None:
        self._builder = builder
        self._node = node

    @property
    def name(self) -> str:
        """The source's name."""
        return self._builder.source_name

    @property
    def params(self) -> Params:
        """What came with the source, such as the further columns of its row in a list."""
        return dict(self._builder.params)

    def __getattr__(self, verb: str) -> Callable[..., Self]:
        if verb.startswith("_") or not (op := verbs().get(verb)):
            raise AttributeError(unknown("verb", verb, verbs()))
        return lambda *arguments, **options: self._add(op, *arguments, **options)

    def __dir__(self) -> list[str]:
        return ["name", "params", *verbs()]

    def _add(self, op: type[Op[Any]], /, *arguments: Any, **options: Any) -> Self:
        builder = self._builder
        node = op.create(self._node, builder.origin(), *arguments, **options)
        position = len(builder.nodes)
        added = [node, *node.implied(position, builder.drawings)]
        if position + len(added) > MAX_NODES:
            raise node.error(f"a graph may have at most {MAX_NODES} nodes")
        builder.nodes += added
        return self if op.is_leaf else type(self)(builder, position)
