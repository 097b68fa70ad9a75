"""A source's graph with its models loaded, but with no state. Equal graphs share one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..graph.nodes import Node, Rule
from ..graph.rules import RuleMemory
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from ..sinks.publishing import Publisher
from .batching import Batcher
from .history import CameraHistory


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class CompiledGraph:
    """
    Attributes:
        batchers: By device name.
        revision: How many times the pipeline's graph had been changed.
        usual_size: Give each model its usual input size, whatever the shape of the frames.
        history: From where a live source's new trackers and counters go on.
    """

    nodes: tuple[Node, ...]
    models: Mapping[ModelSpec, LoadedModel]
    batchers: Mapping[str, Batcher]
    revision: int = 0
    publishers: tuple[Publisher, ...] = ()
    usual_size: bool = False
    history: CameraHistory = field(default_factory=CameraHistory)

    @property
    def script_memory(self) -> RuleMemory | None:
        """What the source's Lua rules remember, if it has any."""
        rules = (node.callback for node in self.nodes if isinstance(node, Rule))
        memories = (getattr(rule, "memory", None) for rule in rules)
        return next((memory for memory in memories if isinstance(memory, RuleMemory)), None)
