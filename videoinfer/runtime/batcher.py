"""Gathers requests from any number of sources into batches."""

import threading
import time
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from ..graph.batch import Request
from ..models.loaded import LoadedModel

# Some rows of a request: from the first number up to the second.
Slice = tuple[Request, int, int]


@dataclass(slots=True, eq=False)
class _Queue:
    """The requests for one model and input size."""

    model: LoadedModel
    requests: deque[Request] = field(default_factory=deque)
    row_count: int = 0


class Batcher:
    """One queue for each model and input size. Adding never blocks: callers bound their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[tuple[Hashable, tuple[int, int]], _Queue] = {}
        self._closed = self._discarding = False

    def waiting_rows(self) -> Counter[str]:
        counts = Counter[str]()
        with self._changed:
            for waiting in self._queues.values():
                counts[waiting.model.name] += waiting.row_count
        return counts

    def add(self, request: Request) -> None:
        model = request.model
        request.deadline = time.monotonic() + model.batch_timeout_seconds
        with self._changed:
            if self._discarding:
                return
            waiting = self._queues.get((model.batch_key, request.size))
            if waiting is None:
                waiting = self._queues[model.batch_key, request.size] = _Queue(model)
            waiting.requests.append(request)
            waiting.row_count += len(request.rows)
            # A thread needs waking only for a new deadline or a full batch.
            if len(waiting.requests) == 1 or waiting.row_count >= model.batch_size:
                self._changed.notify()

    def take(self) -> list[Slice] | None:
        """Wait for a batch that is full or overdue: the deepest, then the oldest. None at the end.

        A batch is whatever has gathered, so batches grow with the load.
        """
        with self._changed:
            while self._queues or not self._closed:
                waiting, wait = self._choose(time.monotonic())
                if waiting:
                    return self._pop(waiting)
                self._changed.wait(wait)
            return None

    def _choose(self, now: float) -> tuple[_Queue | None, float | None]:
        best, best_rank, wait = None, None, None
        for waiting in self._queues.values():
            first = waiting.requests[0]
            is_full = waiting.row_count >= waiting.model.batch_size
            if is_full or first.deadline <= now or self._closed:
                rank = -first.depth, first.deadline
                if best_rank is None or rank < best_rank:
                    best, best_rank = waiting, rank
            elif wait is None or first.deadline - now < wait:
                wait = first.deadline - now
        return best, wait

    def _pop(self, waiting: _Queue) -> list[Slice]:
        parts: list[Slice] = []
        room = min(waiting.model.batch_size, waiting.row_count)
        waiting.row_count -= room
        while room:
            request = waiting.requests[0]
            start = request.rows_taken
            end = request.rows_taken = min(len(request.rows), start + room)
            parts.append((request, start, end))
            room -= end - start
            if end == len(request.rows):
                waiting.requests.popleft()
        if not waiting.requests:
            del self._queues[waiting.model.batch_key, parts[0][0].size]
        if self._queues:
            # This thread may have been the one watching the clock for what is left.
            self._changed.notify()
        return parts

    def close(self, *, discard: bool) -> None:
        """Let the inference threads go, after what is queued unless that is discarded."""
        with self._changed:
            self._closed = True
            if discard:
                self._discarding = True
                self._queues.clear()
            self._changed.notify_all()
