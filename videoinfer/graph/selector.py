"""Which of a source's frames enter its graph: those that are due, and are not still."""

import numpy as np

from ..analytics.motion import MotionGate
from ..models.converter import FrameConverter
from .batch import FrameBatch


class FrameSelector:
    """Chooses frames as they are read, so its motion gates are ahead of the rest of the plan.

    Attributes:
        gates: By their nodes.
        needs_all: Frames that do not enter the graph are needed all the same, for a video.
    """

    def __init__(self) -> None:
        self.gates: dict[int, MotionGate] = {}
        self.needs_all = False
        self._intervals: dict[int | None, set[int]] = {}
        self._all_intervals: set[int] = set()
        self._predicting: set[int | None] = set()

    def add(self, every: int, gate: int | None) -> None:
        """Something behind this gate, or behind none, runs on every so many frames."""
        self._intervals.setdefault(gate, set()).add(every)
        self._all_intervals.add(every)

    def add_if_unused(self, gate: int | None) -> None:
        """Something makes do with the frames that others want, and takes all if there are none."""
        if not self._intervals or (gate is not None and gate not in self._intervals):
            self.add(1, gate)

    def add_predictions(self, gate: int | None) -> None:
        """A tracker fills in the frames between.

        They only follow the gate: if they were put to it, they could use up a change or a refresh
        that no model then sees.
        """
        self._predicting.add(gate)
        self._all_intervals.add(1)

    @property
    def takes_all(self) -> bool:
        """Whether every frame enters the graph, so that there is nothing to choose."""
        return 1 in self._all_intervals and not self.gates

    def bypasses(self, gate: int | None) -> bool:
        """Whether frames that this gate stops may enter the graph for another branch."""
        return gate is not None and len(self._intervals) > 1

    def wants(self, frame: int) -> bool:
        """Whether the picture of the frame with this number is needed."""
        return self.needs_all or self.is_due(frame)

    def is_due(self, frame: int) -> bool:
        """Whether the graph needs it, and not only a video."""
        return _is_due(frame, self._all_intervals)

    def thin(self, batch: FrameBatch, converter: FrameConverter) -> None:
        """Leave in it only the frames that enter the graph."""
        if not (self.gates or self.needs_all):
            return
        due = [frame for frame, number in enumerate(batch.numbers) if self.is_due(number)]
        if not (self.gates and due):
            batch.keep_only(due)
            return
        cells = converter.cells([batch.decoded_pictures[frame] for frame in due])
        passed = {node: dict[int, float]() for node in self._intervals}
        for frame, grid in zip(due, cells, strict=True):
            for node, intervals in self._intervals.items():
                gate = None if node is None else self.gates[node]
                if _is_due(batch.numbers[frame], intervals):
                    if not gate or gate.passes(batch.format, grid, batch.times[frame]):
                        passed[node][frame] = gate.rest_seconds if gate else 0.0
                elif node in self._predicting and (not gate or gate.is_open):
                    passed[node][frame] = 0.0
        entering = sorted(set().union(*passed.values()))
        batch.moving = {node: [f in own for f in entering] for node, own in passed.items()}
        batch.still_seconds = {
            node: np.array([own.get(frame, 0.0) for frame in entering])
            for node, own in passed.items()
            if any(own.values())
        }
        batch.still = len(due) - len(entering)
        batch.keep_only(entering)


def _is_due(frame: int, intervals: set[int]) -> bool:
    return 1 in intervals or any(frame % every == 0 for every in intervals)
