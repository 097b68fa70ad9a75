"""Moves one source's bursts through their plans, none ever overtaking another."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .burst import FrameBatch
from .plan import ExecutionPlan


@dataclass(slots=True, eq=False)
class Passage:
    """
    Attributes:
        note: Whatever the source wants back with it.
        barrier: While it is under way, no later one changes any state of the plan.
    """

    burst: FrameBatch
    plan: ExecutionPlan
    entered_at: float
    note: Any = None
    barrier: bool = False
    step: int = 0


class GraphExecutor:
    """Steps run on whichever thread has news, a decoder's or a worker's, one at a time.

    Args:
        on_done: Called in order with each burst that has been through all its steps, and with
            None after the last.
        on_error: Called with what stopped a batch.
    """

    def __init__(
        self, on_done: Callable[[Passage | None], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self._on_done = on_done
        self._on_error = on_error
        self._lock = threading.Lock()
        self._passages: deque[Passage] = deque()
        self._ending = False
        self._has_news = False

    def enter(self, passage: Passage) -> None:
        self._passages.append(passage)
        self.advance()

    def end(self) -> None:
        self._ending = True
        self.advance()

    def advance(self) -> None:
        """Never waits: if another thread is at it, perhaps in a slow rule, that one goes on."""
        self._has_news = True
        while self._has_news and self._lock.acquire(blocking=False):
            try:
                self._has_news = False
                self._advance()
            finally:
                self._lock.release()

    def fail(self, error: BaseException) -> None:
        self._on_error(error)

    def discard(self) -> None:
        """Let go of the frames in flight, once no thread will move them on."""
        self._passages.clear()

    def _advance(self) -> None:
        ahead = None
        for passage in self._passages.copy():
            plan, steps = passage.plan, passage.plan.steps
            if ahead is None:
                limit = len(steps)
            elif ahead.plan is not plan:
                # A new plan may share state with the old, so it waits for the old one to empty.
                limit = 0
            elif ahead.barrier:
                limit = min(ahead.step, plan.stateless_steps)
            else:
                limit = plan.limits[ahead.step]
            if not passage.burst.numbers:
                passage.step = limit
            while passage.step < limit and steps[passage.step](passage.burst, self):
                passage.step += 1
            if passage.step == len(steps):
                self._on_done(self._passages.popleft())
            else:
                ahead = passage
        if self._ending and not self._passages:
            self._ending = False
            self._on_done(None)
