"""From a source's nodes and their models to steps with their state."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

from ..analytics.counting import CountTotals
from ..frames import PictureFormat
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from ..sinks import SINKS
from ..sinks.checkpoint import GraphState
from ..sinks.history import CameraHistory
from ..util.saved_state import damaged, restore_state, save_state
from .batch import Request
from .ops.base import ModelStep, Op, Planner, Roi, Step, Target
from .ops.counting import CountStep
from .ops.infer import Infer
from .ops.infer_steps import Gather, GatherObjects, Submit, SubmitCrops
from .ops.output import SinkOp
from .ops.rule import Rule, RuleMemory
from .pixelation import PixelationPlan, plan_pixelation

Models = Mapping[ModelSpec, LoadedModel]
ModelInputs = list[tuple[LoadedModel, tuple[int, int]]]


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class CompiledGraph:
    """A source's nodes with their models loaded, but with no state. Equal graphs share one.

    Attributes:
        submit: As in `Planner`, as are `is_sampled`, `default_size` and `history`.
        revision: How many times the pipeline's graph had been changed.
    """

    nodes: tuple[Op[Any], ...]
    models: Models
    submit: Mapping[str, Callable[[Request], None]]
    revision: int = 0
    is_sampled: bool = False
    default_size: bool = False
    history: CameraHistory = field(default_factory=CameraHistory)

    @property
    def script_memory(self) -> RuleMemory | None:
        """What the source's Lua rules remember, if it has any."""
        rules = (node.callback for node in self.nodes if isinstance(node, Rule))
        memories = (getattr(rule, "memory", None) for rule in rules)
        return next((memory for memory in memories if isinstance(memory, RuleMemory)), None)

    @property
    def deciding_nodes(self) -> list[Op[Any]]:
        """Those that bear on the stored results, numbered as if there were no others."""
        places: dict[int | None, int | None] = {None: None}
        nodes: list[Op[Any]] = []
        for index, node in enumerate(self.nodes):
            if not isinstance(node, SinkOp) or node.sink.in_fingerprint:
                places[index] = len(nodes)
                nodes.append(replace(node, input=places[node.input]))
        return nodes


class _MuxKey:
    """Stands for some nodes and their models, which would be slow to compare for every frame."""

    _known: ClassVar[WeakValueDictionary[Hashable, Self]] = WeakValueDictionary()
    _lock = threading.Lock()

    @classmethod
    def of(cls, value: Hashable) -> Self:
        with cls._lock:
            return cls._known.setdefault(value, cls())


class ExecutionPlan:
    """One source's graph, ready to run. Making one raises SettingsError, with the node's line.

    Args:
        previous: The plan that this one replaces. Nodes that are the same keep their state.

    Attributes:
        selector: None if every frame enters the graph.
        detectors: For each node that finds objects, its model's name, made distinct.
        detector_intervals: As in `SourceStats`.
        outputs: For each sink that it uses, in their order, the options of its nodes.
        keeps_pictures: Whether any of those needs frames, and `needs_all_frames` every one.
        stateless_steps: How many of the first steps remember nothing of a batch.
        picture_steps: How many steps a batch must pass before its frames can be freed.
        limits: By the step that a batch is at, how far the one behind it may come.
        muxed_steps: How many of the first steps a live source can share with others, if any.
        mux_key: Equal for the plans that can share those.
        muxed_batch_size: The largest batch size of their models.
        unwritten: As in `Planner`.
    """

    def __init__(self, graph: CompiledGraph, previous: Self | None = None) -> None:
        earlier = (previous._planner.states, previous._planner.trackers) if previous else ({}, 0)
        given = graph.models, graph.submit, graph.history
        planner = Planner(*given, *earlier, graph.is_sampled, graph.default_size)
        self._planner: Planner = planner
        _plan_nodes(graph.nodes, planner)
        self._script_memory = graph.script_memory
        self.revision, self.detectors = graph.revision, planner.detectors
        self.detector_intervals = _detector_intervals(planner)
        self.pixelation: PixelationPlan = plan_pixelation(graph.nodes, planner)
        self.outputs = {sink: planner.outputs[sink] for sink in SINKS if sink in planner.outputs}
        self.keeps_pictures = any(sink.frames != "none" for sink in self.outputs)
        self.needs_all_frames = any(sink.frames == "all" for sink in self.outputs)
        planner.selector.needs_all = self.needs_all_frames
        self.selector = None if planner.selector.takes_all else planner.selector
        placed = sorted(planner.placed, key=lambda own: own[0])
        self.steps = steps = [step for *_, step in placed]
        self.unwritten = planner.unwritten
        # A motion gate works on each source's pixels, before its first step.
        self.muxed_steps = 0 if planner.selector.gates else _muxed_steps(steps)
        shared = graph.nodes[: max((n + 1 for _, n, _ in placed[: self.muxed_steps]), default=0)]
        models = [graph.models[node.model] for node in shared if isinstance(node, Infer)]
        self.mux_key = _MuxKey.of((shared, *models)) if shared else None
        self.muxed_batch_size = max((model.batch_size for model in models), default=1)
        self.stateless_steps = next(
            (place for place, step in enumerate(steps) if not step.is_stateless), len(steps)
        )
        reading = [place for place, step in enumerate(steps) if step.needs_pictures]
        self.picture_steps = max(reading, default=-1) + 1
        sharing = [place for place, step in enumerate(steps) if step.shares_state]
        self.limits = [
            sharing[0] if sharing and sharing[0] < place <= sharing[-1] else place
            for place in range(len(steps))
        ]

    def keep_all_pictures(self) -> None:
        """For clips that must be encoded, which may be known only once the source is being read."""
        self.keeps_pictures = self.needs_all_frames = self._planner.selector.needs_all = True

    def input_sizes(self, format: PictureFormat) -> ModelInputs:
        """What its models will be given for frames of this format."""
        return [(s.model, s.input_size(format)) for s in self.steps if isinstance(s, ModelStep)]

    def totals(self) -> list[CountTotals]:
        """Of its lines and zones, between two batches."""
        return [step.counter.totals() for step in self.steps if isinstance(step, CountStep)]

    def save_selector(self) -> list[Any]:
        """As a batch is read. It is ahead of the steps, so its state is taken first."""
        return [gate.to_data() for gate in self._planner.selector.gates.values()]

    def save(self, selector: list[Any]) -> GraphState:
        """Once that batch has come out. Raises UnsavableState."""
        gates = self._planner.selector.gates.values()
        ahead = dict(zip(map(id, gates), selector, strict=True))
        saved = defaultdict[str, list[bytes]](list)
        for (kind, _), state in self._planner.states.items():
            saved[kind].append(save_state(ahead.get(id(state)) or state.to_data()))
        return GraphState(dict(saved), self._script_memory.save() if self._script_memory else None)

    def restore(self, saved: GraphState) -> None:
        """Before the first batch, from a plan of an equal graph. Raises UnreadableState."""
        remaining = {kind: list(items) for kind, items in saved.nodes.items()}
        try:
            for (kind, _), state in self._planner.states.items():
                state.restore(restore_state(remaining[kind].pop(0)))
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(error) from error
        if self._script_memory and saved.script is not None:
            self._script_memory.restore(saved.script)


def _detector_intervals(planner: Planner) -> dict[str, int]:
    intervals, crops = dict[str, int](), planner.steps_of(SubmitCrops)
    for node, step in planner.steps_of(GatherObjects).items():
        every, name = step.options.every, step.model.name
        by_track = every > 1 and node in crops and crops[node].by_track
        if by_track or planner.selector.bypasses(step.target.gate):
            every = 0
        if every != 1 and node not in planner.unwritten:
            intervals[name] = math.lcm(every, intervals.get(name, 1))
    return intervals


def _muxed_steps(steps: Sequence[Step]) -> int:
    """The most that can all be muxed, and leave no request unanswered."""
    count = unanswered = 0
    for place, step in enumerate(steps, 1):
        if not step.can_mux:
            break
        unanswered += isinstance(step, Submit) - isinstance(step, Gather)
        count = count if unanswered else place
    return count


def _plan_nodes(nodes: Sequence[Op[Any]], planner: Planner) -> None:
    given: dict[int | None, tuple[Target, Hashable]] = {None: (Roi(), None)}
    for planner.node, node in enumerate(nodes):
        target, planner.identity = given[node.input]
        given[planner.node] = node.plan(planner, target), planner.identity
    for planner.node, node in enumerate(nodes):
        node.check(planner)
    # Or each plan would keep the states of all before it.
    planner.inherited = {}
