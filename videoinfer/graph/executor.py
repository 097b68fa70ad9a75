"""Moves each source's batches through their plans, none ever overtaking another.

Note [Muxing]: a camera gives one frame at a time, and what Python does for a batch costs about as
much for one frame as for thirty. So the frames of a tick make one request and one call to the
tracker. From the first step that is a source's own, such as a rule, a line or a cascade, each
source's frames go on in its own executor. They wait there meanwhile, which keeps their order.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Self, cast

import numpy as np

from .batch import Detections, FrameBatch, ends_before
from .ops.infer_steps import Submit
from .ops.track import TrackStep
from .plan import ExecutionPlan


@dataclass(slots=True, eq=False)
class InFlight:
    """A batch in an executor, and the step that it has reached.

    Attributes:
        is_parked: Its first steps are being run elsewhere. See Note [Muxing].
    """

    batch: FrameBatch
    plan: ExecutionPlan
    executor: "GraphExecutor"
    is_barrier: bool = False
    is_parked: bool = False
    step: int = 0


@dataclass(eq=False, repr=False)
class GraphExecutor:
    """Runs a step on the thread that finished its input: a decode thread or an inference thread.

    It has no thread of its own, and only one thread is inside at a time. `on_done` gets the
    finished batches in order, and `fail` what stopped a model's batch.
    """

    on_done: Callable[[FrameBatch, ExecutionPlan], None]
    fail: Callable[[BaseException], None]
    _on_end: Callable[[], None] | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _in_flight: deque[InFlight] = field(default_factory=deque)
    _has_work: bool = False

    def enter(self, batch: FrameBatch, plan: ExecutionPlan, *, is_barrier: bool = False) -> None:
        """While a barrier is under way, no later batch changes any state of the plan."""
        batch.receiver = self
        self._in_flight.append(InFlight(batch, plan, self, is_barrier))
        self._has_work = True
        self.resume()

    def park(self, batch: FrameBatch, plan: ExecutionPlan) -> InFlight:
        """Keep its place in the order until `unpark`. No batch of another plan may be in flight."""
        self._in_flight.append(item := InFlight(batch, plan, self, is_parked=True))
        return item

    def unpark(self, item: InFlight, step: int) -> Self:
        """It goes on from that step at the next `resume`."""
        item.batch.receiver, item.step = self, step
        item.is_parked, self._has_work = False, True
        return self

    def holds_other_than(self, plan: ExecutionPlan) -> bool:
        """Whether a batch of an earlier plan is in flight."""
        try:
            return self._in_flight[0].plan is not plan
        except IndexError:
            return False

    def end(self, on_end: Callable[[], None]) -> None:
        """No more will enter. `on_end` is called after the last has come out."""
        self._on_end, self._has_work = on_end, True
        self.resume()

    def collect(self) -> None:
        self._has_work = True

    def resume(self) -> None:
        """Never waits: if another thread is inside, perhaps in a slow rule, that one goes on."""
        while self._has_work and self._lock.acquire(blocking=False):
            try:
                self._has_work = False
                self._advance()
            finally:
                self._lock.release()

    def discard(self) -> None:
        """Let go of the frames in flight, once no thread will move them on."""
        self._in_flight.clear()

    def _advance(self) -> None:
        ahead = None
        for item in self._in_flight.copy():
            if item.is_parked:
                break
            batch, plan, steps = item.batch, item.plan, item.plan.steps
            if ahead is None:
                limit = len(steps)
            elif ahead.plan is not plan:
                # A new plan may share state with the old, so it waits for the old one to empty.
                limit = 0
            elif ahead.is_barrier:
                limit = min(ahead.step, plan.stateless_steps)
            else:
                limit = plan.limits[ahead.step]
            if not batch.numbers:
                item.step = limit
            while item.step < limit and not steps[item.step](batch):
                item.step += 1
                if item.step == plan.picture_steps:
                    batch.release_pictures()
            if ahead is None and item.step == len(steps):
                self._in_flight.popleft()
                self.on_done(batch, plan)
            else:
                ahead = item
        if self._on_end and not self._in_flight:
            on_end, self._on_end = self._on_end, None
            on_end()


class MuxedBatch(FrameBatch):
    """The batches of several sources, of equal formats, end to end."""

    def __init__(self, members: Sequence[FrameBatch]) -> None:
        first = members[0]
        numbers = [number for member in members for number in member.numbers]
        times = [seconds for member in members for seconds in member.times]
        pictures = [picture for member in members for picture in member._pictures]
        super().__init__("", numbers, times, pictures, first._device)
        self.members, self.is_live = members, True
        self.starts = [0, *accumulate(map(len, members))]

    def demux(self) -> None:
        """Give each member what was found in its frames."""
        spans = list(zip(self.members, pairwise(self.starts), strict=True))
        for node, found in self.detections.items():
            objects, frames, infos = found.objects, found.frames, found.track_infos
            if objects.predicted is not None:
                # Predictions follow at the end, and must stay behind their own source's objects.
                owners = np.searchsorted(self.starts, frames, "right")
                order = np.argsort(owners, kind="stable")
                objects, frames = objects[order], frames[order]
                infos = {tracker: own[order] for tracker, own in infos.items()}
            rows = pairwise([0, *ends_before(frames, self.starts[1:])])
            for (member, (first, end)), (top, bottom) in zip(spans, rows, strict=True):
                own = Detections(
                    objects[top:bottom], frames[top:bottom] - first, found.ran[first:end]
                )
                for tracker, all_infos in infos.items():
                    own.track_infos[tracker] = all_infos[top:bottom]
                member.detections[node] = own
        for member, (first, end) in spans:
            member.fixed_seconds = self.fixed_seconds.copy()
            for frame in range(first, end) if self.extras or self.at_max_objects else ():
                member.at_max_objects += [frame - first] * self.at_max_objects.count(frame)
                if frame in self.extras:
                    member.extras[frame - first] = self.extras[frame]


class MuxedExecutor:
    """Runs the first steps for all the sources whose plans have one `mux_key`, in order."""

    def __init__(self) -> None:
        self._finished: deque[GraphExecutor] = deque()
        self._lock = threading.Lock()
        self._in_flight: deque[tuple[InFlight, Sequence[InFlight]]] = deque()

    def enter(self, members: Sequence[InFlight]) -> bool:
        """Take parked batches of different sources, and submit them as one.

        True if they are back at once, as when no model is due. Their sources must move them on.
        """
        first = members[0]
        batch = MuxedBatch([own.batch for own in members]) if len(members) > 1 else first.batch
        batch.receiver, self.fail = self, first.executor.fail
        item = InFlight(batch, first.plan, first.executor)
        with self._lock:
            while isinstance(step := first.plan.steps[item.step], Submit):
                step(batch)
                item.step += 1
            self._in_flight.append((item, members))
            return len(self._in_flight) == 1 and bool(self._run_steps())

    def collect(self) -> None:
        with self._lock:
            self._finished += self._run_steps()

    def resume(self) -> None:
        # One at a time, so that a source's slow rule leaves the others to another thread.
        while True:
            try:
                executor = self._finished.popleft()
            except IndexError:
                return
            executor.resume()

    def discard(self) -> None:
        """Let go of the frames in flight, which would otherwise wait for the garbage collector."""
        with self._lock:
            self._in_flight.clear()

    def _run_steps(self) -> list[GraphExecutor]:
        """Gives the executors that have got frames back."""
        finished: list[GraphExecutor] = []
        while self._in_flight:
            item, members = self._in_flight[0]
            while (place := item.step) < item.plan.muxed_steps:
                # The tracker is the one muxed step that has a state for each source.
                if isinstance(step := item.plan.steps[place], TrackStep):
                    peers = [(cast(TrackStep, own.plan.steps[place]), own.batch) for own in members]
                    step.run_muxed(item.batch, peers)
                elif step(item.batch):
                    return finished
                item.step += 1
            self._in_flight.popleft()
            if isinstance(item.batch, MuxedBatch):
                item.batch.demux()
            finished += [own.executor.unpark(own, item.step) for own in members]
        return finished
