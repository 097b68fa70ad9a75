"""Gathers requests from any number of sources into batches.

Note [Waiting for a batch]: a fuller batch takes the device less time for each row, and its first
row longer. So unless a model has a timeout of its own, live frames wait in proportion to how busy
the device is: hardly at all while it is idle, and up to a budget as it fills. Whatever the timeout,
no batch waits for frames that backpressure is holding back.

Note [Background requests]: no frame waits for the index's crops, so they wait longer for a full
batch. While one such batch runs, others go first. On a CPU the crops of one frame can take seconds,
and a camera would otherwise lose every frame until they were done.
"""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from ..graph.batch import Request

# Some rows of a request: from the first number up to the second.
Slice = tuple[Request, int, int]

_DEFAULT_TIMEOUT_SECONDS, _BACKGROUND_TIMEOUT_SECONDS = 0.01, 0.1
_MAX_LIVE_WAIT_SECONDS = 0.04
# The load is the share of about so long in which some batch was running.
_LOAD_SECONDS = 0.5


@dataclass(slots=True, eq=False)
class _Queue:
    """The requests that can share a batch, and the earliest of their deadlines."""

    batch_size: int
    deadline: float = math.inf
    requests: deque[Request] = field(default_factory=deque)
    row_count: int = 0


class Batcher:
    """A queue for each batch key and input size. Adding never blocks: callers bound their work."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[tuple[Hashable, tuple[int, int]], _Queue] = {}
        self._closed = self._discarding = self._is_refusing = self._is_stalled = False
        # By its id, when each running batch began.
        self._running: dict[int, float] = {}
        self._running_in_background = 0
        self._load, self._load_at = 0.0, clock()

    def waiting_rows(self) -> Counter[str]:
        counts = Counter[str]()
        with self._changed:
            for request in (own for queue in self._queues.values() for own in queue.requests):
                counts[request.model.name] += len(request.rows) - request.rows_taken
        return counts

    def add(self, request: Request) -> None:
        model = request.model
        with self._changed:
            if self._discarding:
                return
            now = request.queued_at = self._clock()
            if (timeout := model.settings.batch_timeout_seconds) is None:
                live_wait = _MAX_LIVE_WAIT_SECONDS * self._update_load(now)
                timeout = live_wait if request.is_live else _DEFAULT_TIMEOUT_SECONDS
                if request.is_background:
                    timeout = _BACKGROUND_TIMEOUT_SECONDS
            request.deadline = now if request.is_live and self._is_refusing else now + timeout
            if not (waiting := self._queues.get(key := (model.batch_key, request.size))):
                waiting = self._queues[key] = _Queue(model.batch_size)
            waiting.requests.append(request)
            waiting.row_count += len(request.rows)
            # A thread needs waking only for a new deadline or a full batch.
            if request.deadline < waiting.deadline or waiting.row_count >= waiting.batch_size:
                waiting.deadline = min(waiting.deadline, request.deadline)
                self._changed.notify()

    def set_refusing(self, is_refusing: bool) -> None:
        """Whether admission is holding live frames back. Those inside then wait no longer."""
        if self._is_refusing != is_refusing:
            with self._changed:
                self._is_refusing, now = is_refusing, self._clock()
                for waiting in self._queues.values() if is_refusing else ():
                    for request in filter(attrgetter("is_live"), waiting.requests):
                        waiting.deadline = min(waiting.deadline, now)
                        request.deadline = min(request.deadline, now)
                self._changed.notify()

    def set_stalled(self, is_stalled: bool) -> None:
        """Whether every open file waits for credits. An idle device then takes what there is."""
        if self._is_stalled != is_stalled:
            with self._changed:
                self._is_stalled = is_stalled
                if is_stalled and self._queues:
                    self._changed.notify()

    def take(self, *, block: bool = True) -> list[Slice] | None:
        """A batch that is full or overdue: the deepest, then the oldest. None at the end.

        A batch is whatever has gathered, so batches grow with the load. Call `done` after its run.
        """
        with self._changed:
            while self._queues or not self._closed:
                waiting, wait = self._choose(now := self._clock())
                if waiting:
                    return self._pop(waiting, now)
                if not block:
                    break
                self._changed.wait(wait)
            return None

    def done(self, parts: list[Slice]) -> None:
        """The batch has run, or has failed. Tells its requests how long that took."""
        with self._changed:
            self._update_load(now := self._clock())
            seconds = now - self._running.pop(id(parts))
            self._running_in_background -= parts[0][0].is_background
            if self._queues and not self._running and self._is_stalled:
                self._changed.notify()
        for request, _, _ in parts:
            request.run_seconds = seconds

    def _update_load(self, now: float) -> float:
        weight = 1 - math.exp((self._load_at - now) / _LOAD_SECONDS)
        self._load += (bool(self._running) - self._load) * weight
        self._load_at = now
        return self._load

    def _choose(self, now: float) -> tuple[_Queue | None, float | None]:
        best, best_rank, wait = None, None, None
        for waiting in self._queues.values():
            first, left = waiting.requests[0], waiting.deadline - now
            is_stalled = self._is_stalled and not (self._running or first.is_live)
            if waiting.row_count >= waiting.batch_size or left <= 0 or is_stalled or self._closed:
                gives_way = first.is_background and self._running_in_background > 0
                rank = gives_way, -first.depth, first.queued_at
                if best_rank is None or rank < best_rank:
                    best, best_rank = waiting, rank
            elif wait is None or left < wait:
                wait = left
        return best, wait

    def _pop(self, waiting: _Queue, now: float) -> list[Slice]:
        parts: list[Slice] = []
        is_full = waiting.row_count >= waiting.batch_size
        room = min(waiting.batch_size, waiting.row_count)
        waiting.row_count -= room
        while room:
            request = waiting.requests[0]
            start = request.rows_taken
            end = request.rows_taken = min(len(request.rows), start + room)
            parts.append((request, start, end))
            room -= end - start
            if end == len(request.rows):
                waiting.requests.popleft()
        # From then on it has waited for the device, which is queueing.
        ready_at = min(request.queued_at if is_full else now, waiting.deadline)
        for own, _, _ in parts:
            own.gather_seconds = max(own.gather_seconds, ready_at - own.queued_at)
        if waiting.requests:
            # Models that share a batch may differ in their timeouts.
            next_batch = islice(waiting.requests, waiting.batch_size)
            waiting.deadline = min(own.deadline for own in next_batch)
        else:
            del self._queues[request.model.batch_key, request.size]
        if self._queues:
            # This thread may have been the one watching the clock for what is left.
            self._changed.notify()
        self._update_load(now)
        self._running[id(parts)] = now
        self._running_in_background += parts[0][0].is_background
        return parts

    def close(self, *, discard: bool) -> None:
        """Let the inference threads go, after what is queued unless that is discarded."""
        with self._changed:
            self._closed = True
            if discard:
                self._discarding = True
                self._queues.clear()
            self._changed.notify_all()
