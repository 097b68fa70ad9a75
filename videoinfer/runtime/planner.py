"""Lays a source's nodes out as steps, and checks that each fits what it is called on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from ..analytics.motion import MotionGate
from ..errors import SettingsError
from ..graph import nodes
from ..models.loaded import LoadedModel
from ..models.tasks.vectors import EmbedTask
from ..util.options import unknown
from .batching import Batcher, Receiver
from .blueprint import CompiledGraph
from .burst import FrameBatch
from .checks import check_infer
from .history import IDS_A_TRACKER
from .saving import StateKind
from .selection import Selection
from .steps.asking import SubmitCrops, SubmitFrames
from .steps.carrying import TrackAttributeCache
from .steps.collecting import GatherObjects, GatherPredictions
from .steps.counting import CountStep
from .steps.ruling import RuleStep
from .steps.targets import ObjectFilter, Roi
from .steps.tracking import TrackStep

# False means that the step must be tried again when more has come back from the models.
Step = Callable[[FrameBatch, Receiver], bool]
States = dict[tuple[StateKind, Hashable], Any]


class Planner:
    """Making one does the work. Raises SettingsError, with the line of the node.

    Args:
        inherited: The states of the plan before. Nodes that are the same take theirs over.
        tracker_count: How many trackers the source has had.
    """

    def __init__(self, blueprint: CompiledGraph, inherited: States, tracker_count: int) -> None:
        graph, models, batchers = blueprint.nodes, blueprint.models, blueprint.batchers
        self.selection = Selection()
        self.states: States = {}
        self.tracker_count = tracker_count
        self.finders: dict[int, str] = {}
        self._graph = graph
        self._usual_size = blueprint.usual_size
        self._history = blueprint.history
        self._inherited = inherited
        # Each step's place is the node that it follows, and 1 if it only asks.
        self._placed: list[tuple[tuple[int, int], Step]] = []
        self._last_rule = -1
        self._crop_askers: dict[int, SubmitCrops] = {}
        self._track_steps: dict[int, TrackStep] = {}
        self._names: set[tuple[int | None, str]] = set()
        # By kind and name, the node whose objects each zone and line counts.
        self._figures: dict[tuple[str, str], int] = {}

        targets: dict[int | None, Roi | ObjectFilter] = {None: Roi()}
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

    def _state(self, kind: StateKind, identity: Hashable, create: Callable[[], Any]) -> Any:
        while (key := (kind, identity)) in self.states:
            identity = identity, "twin"
        state = self.states[key] = self._inherited[key] if key in self._inherited else create()
        return state

    def _infer(
        self,
        index: int,
        node: nodes.Infer,
        target: Roi | ObjectFilter,
        identity: Hashable,
        model: LoadedModel,
        batcher: Batcher,
    ) -> Roi | ObjectFilter:
        options, finds_objects = node.options, model.task.finds_objects
        check_infer(node, target, model)
        identity = identity, node.model, model.description.fingerprint, options.name, options.keep
        # Asking comes as early as it can, so that parallel branches run at the same time.
        if isinstance(target, Roi):
            self.selection.add(options.every, target.gate)
            ask_frames = SubmitFrames(index, model, options, batcher, target, self._usual_size)
            self._placed.append(((-1, 1), ask_frames))
        else:
            if target.tracker is not None:
                self._track_steps[target.tracker].lists_tracks = True
            last_asked = self._state("asked", identity, dict)
            ask = self._crop_askers[index] = SubmitCrops(
                index, model, options, batcher, target, last_asked
            )
            self._placed.append(((max(node.input or 0, self._last_rule), 1), ask))
        if finds_objects:
            self._placed.append(((index, 0), GatherObjects(index, model, options, target)))
            name = model.name
            while name in self.finders.values():
                name += "'"
            self.finders[index] = name
            depth = 1 + (target.depth if isinstance(target, ObjectFilter) else 0)
            return ObjectFilter(index, model, depth, target.gate)

        name = options.name or model.name
        owner = target.node if isinstance(target, ObjectFilter) else None
        # Objects that filters keep apart may well share a name, such as "colour".
        if (owner, name) in self._names and not (
            isinstance(target, ObjectFilter) and target.filters
        ):
            raise SettingsError(f"{node.origin}: two nodes give the attribute {name!r}; set name")
        self._names.add((owner, name))
        memories = self._state("answers", identity, lambda: defaultdict(TrackAttributeCache))
        self._placed.append(
            ((index, 0), GatherPredictions(index, model, options, target, name, memories))
        )
        if isinstance(target, ObjectFilter) and isinstance(model.task, EmbedTask):
            return replace(
                target,
                embedding=name,
                embedding_length=model.task.length,
                embedder=model.description.fingerprint,
            )
        return target

    def _other(
        self, index: int, node: nodes.Node, target: Roi | ObjectFilter, identity: Hashable
    ) -> Roi | ObjectFilter:
        verb = type(node).__name__.lower()
        if isinstance(node, nodes.Rule):
            pick = target if isinstance(target, ObjectFilter) else None
            state = self._state("rule", (identity, getattr(node.callback, "__name__", "")), dict)
            self._placed.append(((index, 0), RuleStep(node.callback, node.origin, pick, state)))
            self._last_rule = index
            return target
        if isinstance(node, nodes.Frames):
            self.selection.add(node.options.every, None)
        if isinstance(node, nodes.Video | nodes.Crops | nodes.Snapshots | nodes.Frames):
            return target
        if isinstance(node, nodes.Region | nodes.Tiles | nodes.Motion):
            if not isinstance(target, Roi) or target.tiles:
                raise SettingsError(f"{node.origin}: {verb} works on a stream or a region")
            if isinstance(node, nodes.Motion):
                return self._motion(index, node, target, identity)
            if isinstance(node, nodes.Region):
                return target.within(node.options)
            return replace(target, tiles=node.options)
        if not isinstance(target, ObjectFilter):
            raise SettingsError(
                f"{node.origin}: {verb} needs objects: call it on what a detector finds"
            )
        if isinstance(node, nodes.Where):
            for label in node.options.label or ():
                if label not in target.model.task.names:
                    raise SettingsError(
                        f"{node.origin}: {unknown('label', label, target.model.task.names)}"
                    )
            zones = [
                n for (kind, n), of in self._figures.items() if (kind, of) == ("zone", target.node)
            ]
            if (zone := node.options.zone) is not None and zone not in zones:
                raise SettingsError(f"{node.origin}: {unknown('zone', zone, zones)}")
            return target.where(node.options)
        if isinstance(node, nodes.Zone | nodes.Line):
            self._count(index, node, target)
            return target
        assert isinstance(node, nodes.Track)
        return self._track(index, node, target, identity)

    def _track(
        self, index: int, node: nodes.Track, pick: ObjectFilter, identity: Hashable
    ) -> ObjectFilter:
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
            self.selection.add_guesses(pick.gate)
        tracker = self._state("tracks", (identity, pick.embedder), lambda: self._new_tracker(node))
        step = self._track_steps[index] = TrackStep(index, pick, tracker, predicts)
        self._placed.append(((index, 0), step))
        return replace(pick, tracker=index, predicts=predicts)

    def _motion(self, index: int, node: nodes.Motion, area: Roi, identity: Hashable) -> Roi:
        if area.gate is not None:
            raise SettingsError(f"{node.origin}: these frames have already been through motion")
        self.selection.gates[index] = self._state(
            "motion", (identity, node.options), lambda: MotionGate(node.options, area.box)
        )
        return replace(area, gate=index)

    def _count(self, index: int, node: nodes.Zone | nodes.Line, pick: ObjectFilter) -> None:
        from ..analytics.counting import TrackCounter

        figure, labels, lost_seconds = node.options, pick.model.task.names, None
        if (figure.KIND, figure.name) in self._figures:
            raise SettingsError(f"{node.origin}: there is already a {figure.KIND} {figure.name!r}")
        self._figures[figure.KIND, figure.name] = pick.node
        if isinstance(track := pick.tracker and self._graph[pick.tracker], nodes.Track):
            lost_seconds = track.options.timeouts[0]
        elif isinstance(node, nodes.Line):
            raise SettingsError(f"{node.origin}: line needs tracked objects; call track first")

        def new_counter() -> TrackCounter:
            counter = TrackCounter(figure, labels, lost_seconds)
            if counts := self._history.counts_of(figure):
                data = counter.to_data()
                counter.restore(data | {"totals": data["totals"] | counts})
            return counter

        # Totals outlast a change of model, since a source never gives a track's id to another.
        identity = figure, labels, lost_seconds is None
        counter = self._state("counts", identity, new_counter)
        tracker = None
        if pick.tracker:
            self._track_steps[pick.tracker].is_counted = True
            tracker = self._track_steps[pick.tracker].tracker
        self._placed.append(((index, 0), CountStep(pick, counter, tracker)))

    def _new_tracker(self, node: nodes.Track) -> Any:
        from ..analytics.tracker import StreamTracker

        self.tracker_count += 1
        first_id = (self.tracker_count - 1) * IDS_A_TRACKER + self._history.next_id
        return StreamTracker(node.options, first_id)


def _mark(node: nodes.Node, model: LoadedModel | None) -> Hashable:
    """What a node adds to the identity of the objects after it; None if they stay the same ones."""
    if model and model.task.finds_objects:
        return model.file, model.name, model.task.names
    if isinstance(node, nodes.Region | nodes.Tiles | nodes.Track):
        return node.options
    return node.options.label if isinstance(node, nodes.Where) else None
