"""The verbs of a graph, one file for each or for a related pair. `base` has the interface."""

from typing import Any

from ...sinks import SINKS
from .base import Op
from .counting import Line, Zone
from .drawn import Drawn
from .index import Index
from .infer import Infer
from .motion import Motion
from .output import op_for
from .region import Region
from .rule import Rule
from .snapshots import Snapshots
from .speed import Speed
from .tiles import Tiles
from .track import Track
from .where import Where

OPS: list[type[Op[Any]]] = [
    Infer,
    Region,
    Tiles,
    Motion,
    Where,
    Track,
    Zone,
    Line,
    Drawn,
    Speed,
    Rule,
    Snapshots,
    Index,
]


def verbs() -> dict[str, type[Op[Any]]]:
    """All that Python and Lua can call: these ops, and one for each sink that has none."""
    ops = {op.verb: op for op in OPS}
    return ops | {sink.verb: op_for(sink) for sink in SINKS if sink.verb not in ops}
