"""Moves one source's batches through their plans, none ever overtaking another."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from .batch import FrameBatch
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
        self.advance()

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
        self._on_end = on_end
        self.advance()

    def advance(self) -> None:
        """Never waits: if another thread is inside, perhaps in a slow rule, that one goes on."""
        self._has_work = True
        self.resume()

    def resume(self) -> None:
        """As `advance`, if any batch has been unparked since."""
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
