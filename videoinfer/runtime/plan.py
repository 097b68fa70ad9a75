"""Checks a source's nodes against their loaded models, and lays them out as steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ..errors import SettingsError
from ..graph import nodes
from ..models.loaded import LoadedModel
from ..models.tasks.vectors import EmbedTask
from ..options import unknown
from ..pictures import PictureFormat
from .batching import Batcher, Receiver
from .blueprint import Blueprint
from .burst import Burst
from .checkpoint import GraphState
from .saving import StateKind, restore_graph, save_graph
from .steps.asking import AskCrops, AskFrames
from .steps.carrying import Memory
from .steps.collecting import CollectAnswers, CollectObjects
from .steps.ruling import RuleStep
from .steps.targets import Area, Pick
from .steps.tracking import TrackStep

# False means that the step must be tried again when more has come back from the models.
Step = Callable[[Burst, Receiver], bool]
InputSizes = list[tuple[LoadedModel, tuple[int, int]]]
# Each tracker of a source numbers from its own multiple of this, so ids never depend on timing.
_IDS_A_TRACKER = 10**9


class Plan:
    """One source's graph, ready to run. Every step sees the source's bursts in order.

    Args:
        previous: The plan that this one replaces. Nodes that are the same keep their state.

    Attributes:
        stateless_steps: How many of the first steps remember nothing of a burst.
        limits: By the step that a burst is at, how far the one behind it may come.
    """

    def __init__(self, blueprint: Blueprint, previous: Plan | None = None) -> None:
        graph, models, batchers = blueprint.nodes, blueprint.models, blueprint.batchers
        self.revision = blueprint.revision
        self.publishers = blueprint.publishers
        self._usual_size = blueprint.usual_size
        self._script_memory = blueprint.script_memory
        self._intervals: set[int] = set()
        self._inherited = previous._states if previous else {}
        self._states: dict[tuple[StateKind, Hashable], Any] = {}
        self._tracker_count: int = previous._tracker_count if previous else 0
        # Each step's place is the node that it follows, and 1 if it only asks.
        self._placed: list[tuple[tuple[int, int], Step]] = []
        self._last_rule = -1
        self._crop_askers: dict[int, AskCrops] = {}
        self._track_steps: dict[int, TrackStep] = {}
        self._names: set[tuple[int | None, str]] = set()

        targets: dict[int | None, Area | Pick] = {None: Area()}
        # What must be the same in a later plan for the state of a node to carry on.
        identities: dict[int | None, Hashable] = {None: None}
        for index, node in enumerate(graph):
            target = targets[node.input]
            model = models[node.model] if isinstance(node, nodes.Infer) else None
            identity, mark = identities[node.input], _mark(node, model)
            identities[index] = identity = identity if mark is None else (identity, mark)
            if isinstance(node, nodes.Infer) and model:
                batcher = batchers[model.device.name]
                targets[index] = self._infer(index, node, target, identity, model, batcher)
            else:
                targets[index] = self._other(index, node, target, identity)

        self.steps = [step for _, step in sorted(self._placed, key=lambda item: item[0])]
        asking = [isinstance(step, AskFrames | AskCrops) for step in self.steps]
        self.steps.insert(len(asking) - asking[::-1].index(True), _release_pictures)
        self.stateless_steps = sum(isinstance(step, AskFrames) for step in self.steps)
        # Rules may share variables, so one burst goes through them all before the next comes.
        rules = [place for place, step in enumerate(self.steps) if isinstance(step, RuleStep)]
        self.limits = [
            rules[0] if rules and rules[0] < place <= rules[-1] else place
            for place in range(len(self.steps))
        ]
        del self._inherited, self._placed, self._names, self._crop_askers, self._track_steps

    def wants(self, frame: int) -> bool:
        """Whether the frame with this number enters the graph."""
        return 1 in self._intervals or any(frame % every == 0 for every in self._intervals)

    def input_sizes(self, format: PictureFormat) -> InputSizes:
        """What its models will be given for frames of this format."""
        askers = [step for step in self.steps if isinstance(step, AskFrames | AskCrops)]
        return [(step.model, step.input_size(format)) for step in askers]

    def save(self) -> GraphState:
        """Between two bursts. Raises UnsavableState."""
        return save_graph(self._kinds_and_states(), self._script_memory)

    def restore(self, saved: GraphState) -> None:
        """Before the first burst, from a plan of an equal graph."""
        restore_graph(self._kinds_and_states(), self._script_memory, saved)

    def _kinds_and_states(self) -> list[tuple[StateKind, Any]]:
        return [(key[0], state) for key, state in self._states.items()]

    def _state(self, kind: StateKind, identity: Hashable, create: Callable[[], Any]) -> Any:
        while (key := (kind, identity)) in self._states:
            identity = identity, "twin"
        state = self._states[key] = self._inherited[key] if key in self._inherited else create()
        return state

    def _infer(
        self,
        index: int,
        node: nodes.Infer,
        target: Area | Pick,
        identity: Hashable,
        model: LoadedModel,
        batcher: Batcher,
    ) -> Area | Pick:
        options, finds_objects = node.options, model.task.finds_objects
        _check_infer(node, target, model)
        identity = identity, node.model, model.description.fingerprint, options.name, options.keep
        # Asking comes as early as it can, so that parallel branches run at the same time.
        if isinstance(target, Area):
            self._intervals.add(options.every)
            ask_frames = AskFrames(index, model, options, batcher, target, self._usual_size)
            self._placed.append(((-1, 1), ask_frames))
        else:
            if target.tracker is not None:
                self._track_steps[target.tracker].lists_tracks = True
            last_asked = self._state("asked", identity, dict)
            ask = self._crop_askers[index] = AskCrops(
                index, model, options, batcher, target, last_asked
            )
            self._placed.append(((max(node.input or 0, self._last_rule), 1), ask))
        if finds_objects:
            self._placed.append(((index, 0), CollectObjects(index, model, options, target)))
            return Pick(index, model, 1 + (target.depth if isinstance(target, Pick) else 0))

        name = options.name or model.name
        owner = target.node if isinstance(target, Pick) else None
        # Objects that filters keep apart may well share a name, such as "colour".
        if (owner, name) in self._names and not (isinstance(target, Pick) and target.filters):
            raise SettingsError(f"{node.origin}: two nodes give the attribute {name!r}; set name")
        self._names.add((owner, name))
        memories = self._state("answers", identity, lambda: defaultdict(Memory))
        self._placed.append(
            ((index, 0), CollectAnswers(index, model, options, target, name, memories))
        )
        if isinstance(target, Pick) and isinstance(model.task, EmbedTask):
            return replace(
                target,
                embedding=name,
                embedding_length=model.task.length,
                embedder=model.description.fingerprint,
            )
        return target

    def _other(
        self, index: int, node: nodes.Node, target: Area | Pick, identity: Hashable
    ) -> Area | Pick:
        verb = type(node).__name__.lower()
        if isinstance(node, nodes.Rule):
            pick = target if isinstance(target, Pick) else None
            state = self._state("rule", (identity, getattr(node.callback, "__name__", "")), dict)
            self._placed.append(((index, 0), RuleStep(node.callback, node.origin, pick, state)))
            self._last_rule = index
            return target
        if isinstance(node, nodes.Region | nodes.Tiles):
            if not isinstance(target, Area) or target.tiles:
                raise SettingsError(f"{node.origin}: {verb} works on a stream or a region")
            if isinstance(node, nodes.Region):
                return target.within(node.options)
            return replace(target, tiles=node.options)
        if not isinstance(target, Pick):
            raise SettingsError(
                f"{node.origin}: {verb} needs objects: call it on what a detector finds"
            )
        if isinstance(node, nodes.Where):
            for label in node.options.label or ():
                if label not in target.model.task.names:
                    raise SettingsError(
                        f"{node.origin}: {unknown('label', label, target.model.task.names)}"
                    )
            return target.where(node.options)
        assert isinstance(node, nodes.Track)
        return self._track(index, node, target, identity)

    def _track(self, index: int, node: nodes.Track, pick: Pick, identity: Hashable) -> Pick:
        rivals = [step.pick for step in self._track_steps.values() if step.pick.node == pick.node]
        if any((other.classes & pick.classes).any() for other in rivals):
            raise SettingsError(
                f"{node.origin}: these objects are already tracked; part them by label first"
            )
        predicts = node.options.predict
        if pick.node in self._crop_askers:
            if predicts:
                raise SettingsError(
                    f"{node.origin}: objects in crops cannot be predicted; predict their parents"
                )
            self._crop_askers[pick.node].in_step = True
        if predicts:
            self._intervals.add(1)
        tracker = self._state("tracks", (identity, pick.embedder), lambda: self._new_tracker(node))
        step = self._track_steps[index] = TrackStep(index, pick, tracker, predicts)
        self._placed.append(((index, 0), step))
        return replace(pick, tracker=index, predicts=predicts)

    def _new_tracker(self, node: nodes.Track) -> Any:
        from ..analytics.tracker import StreamTracker

        self._tracker_count += 1
        return StreamTracker(node.options, (self._tracker_count - 1) * _IDS_A_TRACKER)


def _mark(node: nodes.Node, model: LoadedModel | None) -> Hashable:
    """What a node adds to the identity of the objects after it; None if they stay the same ones."""
    if model and model.task.finds_objects:
        return model.file, model.name, model.task.names
    if isinstance(node, nodes.Region | nodes.Tiles | nodes.Track):
        return node.options
    return node.options.label if isinstance(node, nodes.Where) else None


def _check_infer(node: nodes.Infer, target: Area | Pick, model: LoadedModel) -> None:
    options, task, problem = node.options, model.settings.task, None
    tracked = isinstance(target, Pick) and target.tracker is not None
    keeps = {"classify": ("best", "vote"), "embed": ("vote",)}.get(task or "", ())
    if node.model.custom_head and not model.task.finds_objects:
        keeps = ("best", "vote")
    if isinstance(target, Area) and target.tiles and not model.task.finds_objects:
        problem = f"tiles need a model that finds objects, but the task of {model.name} is {task}"
    elif isinstance(target, Area) and options.pad:
        problem = "pad widens the crops of objects, and this runs on the frame"
    elif options.name and model.task.finds_objects:
        problem = f"name is for attributes, but {model.name} finds objects; set the model's name"
    elif options.keep != "latest" and not tracked:
        problem = f"keep = {options.keep!r} needs tracked objects; call track first"
    elif options.keep != "latest" and options.keep not in keeps:
        problem = f"keep = {options.keep!r} does not suit {model.name}, whose task is {task}"
    if problem:
        raise SettingsError(f"{node.origin}: {problem}")


def _release_pictures(burst: Burst, receiver: Receiver) -> bool:
    burst.release_pictures()
    return True
