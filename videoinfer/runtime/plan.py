"""One source's graph as steps with their state."""

from __future__ import annotations

from typing import Any

from ..analytics.figures import CountTotals
from ..frames import PictureFormat
from ..graph.nodes import pixelated_labels, snapshot_labels
from ..models.loaded import LoadedModel
from .batching import Receiver
from .blueprint import CompiledGraph
from .burst import FrameBatch
from .checkpoint import GraphState
from .checks import finders_of, outputs_of
from .planner import Planner, States
from .saving import StateKind, restore_graph, save_graph
from .steps.asking import SubmitCrops, SubmitFrames
from .steps.counting import CountStep
from .steps.ruling import RuleStep

InputSizes = list[tuple[LoadedModel, tuple[int, int]]]


class ExecutionPlan:
    """One source's graph, ready to run. Every step sees the source's bursts in order.

    Args:
        previous: The plan that this one replaces. Nodes that are the same keep their state.

    Attributes:
        stateless_steps: How many of the first steps remember nothing of a burst.
        limits: By the step that a burst is at, how far the one behind it may come.
        finders: For each node that finds objects, its model's name, made distinct.
        pixelated: The labels that any of its videos covers.
        pixelated_finders: For each node that finds any of those, the frames between its turns.
    """

    def __init__(self, blueprint: CompiledGraph, previous: ExecutionPlan | None = None) -> None:
        inherited = (previous._states, previous._tracker_count) if previous else ({}, 0)
        planner = Planner(blueprint, *inherited)
        self.revision = blueprint.revision
        self.publishers = blueprint.publishers
        self.steps, self.selection, self.finders = planner.steps, planner.selection, planner.finders
        self.videos, self.crops = outputs_of(blueprint, self.steps)
        self.pixelated = pixelated_labels(blueprint.nodes)
        self.pixelated_finders = finders_of(blueprint, self.pixelated)
        self.snapshot_labels = snapshot_labels(blueprint.nodes)
        self.selection.needs_all = bool(self.videos)
        self._script_memory = blueprint.script_memory
        self._states: States = planner.states
        self._tracker_count: int = planner.tracker_count

        asking = [
            n for n, step in enumerate(self.steps) if isinstance(step, SubmitFrames | SubmitCrops)
        ]
        self.steps.insert(max(asking, default=-1) + 1, _release_pictures)
        self.stateless_steps = sum(isinstance(step, SubmitFrames) for step in self.steps)
        # Rules may share variables, so one burst goes through them all before the next comes.
        rules = [place for place, step in enumerate(self.steps) if isinstance(step, RuleStep)]
        self.limits = [
            rules[0] if rules and rules[0] < place <= rules[-1] else place
            for place in range(len(self.steps))
        ]

    def input_sizes(self, format: PictureFormat) -> InputSizes:
        """What its models will be given for frames of this format."""
        askers = [step for step in self.steps if isinstance(step, SubmitFrames | SubmitCrops)]
        return [(step.model, step.input_size(format)) for step in askers]

    def tallies(self) -> list[CountTotals]:
        """Between two bursts."""
        return [step.counter.tally() for step in self.steps if isinstance(step, CountStep)]

    def save(self, gates: list[dict[str, Any]]) -> GraphState:
        """Between two bursts, with the gates' data from when the first was read.

        Raises UnsavableState.
        """
        states = [pair for pair in self._kinds_and_states() if pair[0] != "motion"]
        return save_graph([*states, *(("motion", data) for data in gates)], self._script_memory)

    def restore(self, saved: GraphState) -> None:
        """Before the first burst, from a plan of an equal graph."""
        restore_graph(self._kinds_and_states(), self._script_memory, saved)

    def _kinds_and_states(self) -> list[tuple[StateKind, Any]]:
        return [(key[0], state) for key, state in self._states.items()]


def _release_pictures(burst: FrameBatch, receiver: Receiver) -> bool:
    burst.release_pictures()
    return True
