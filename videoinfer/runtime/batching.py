"""Gathers requests from any number of sources into batches, by size or by deadline."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..frames import Picture
from ..models.loaded import LoadedModel
from ..models.roi_table import RoiTable
from ..models.tasks.base import Output


class Receiver(Protocol):
    """Is told, on a worker's thread, that its requests have outputs, or why they will have none."""

    def advance(self) -> None: ...

    def fail(self, error: BaseException) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    """Rows for one model, each with its picture. They may be spread over several batches.

    Attributes:
        depth: How many models come before this one. Deeper requests are served first, so that
            frames which have entered leave before more come in.
        outputs: What has come back, by first row.
    """

    model: LoadedModel
    size: tuple[int, int]
    rows: RoiTable
    pictures: Sequence[Picture]
    depth: int
    receiver: Receiver
    outputs: dict[int, Output] = field(default_factory=dict)
    rows_taken: int = 0
    deadline: float = 0.0

    @property
    def is_done(self) -> bool:
        return bool(self.outputs) and sum(map(len, self.outputs.copy().values())) == len(self.rows)


Part = tuple[Request, int, int]


@dataclass(slots=True, eq=False)
class _Queue:
    model: LoadedModel
    requests: deque[Request] = field(default_factory=deque)
    row_count: int = 0


class Batcher:
    """One queue for each model and input size. Adding never blocks: callers bound their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[tuple[LoadedModel, tuple[int, int]], _Queue] = {}
        self._closed = False
        self._discarding = False

    def waiting_rows(self) -> Counter[LoadedModel]:
        counts = Counter[LoadedModel]()
        with self._changed:
            for queue in self._queues.values():
                counts[queue.model] += queue.row_count
        return counts

    def add(self, request: Request) -> None:
        model = request.model
        request.deadline = time.monotonic() + model.batch_timeout_seconds
        with self._changed:
            if self._discarding:
                return
            queue = self._queues.get((model, request.size))
            if queue is None:
                queue = self._queues[model, request.size] = _Queue(model)
            queue.requests.append(request)
            queue.row_count += len(request.rows)
            # A worker needs waking only for a new deadline or a full batch.
            if len(queue.requests) == 1 or queue.row_count >= model.batch_size:
                self._changed.notify()

    def take(self) -> list[Part] | None:
        """Wait for a batch that is full or overdue: the deepest, then the oldest. None at the end.

        A batch is whatever has gathered, so batches grow with the load.
        """
        with self._changed:
            while self._queues or not self._closed:
                queue, wait = self._choose(time.monotonic())
                if queue:
                    return self._pop(queue)
                self._changed.wait(wait)
            return None

    def _choose(self, now: float) -> tuple[_Queue | None, float | None]:
        best, best_rank, wait = None, None, None
        for queue in self._queues.values():
            first = queue.requests[0]
            if first.deadline <= now or queue.row_count >= queue.model.batch_size or self._closed:
                rank = -first.depth, first.deadline
                if best_rank is None or rank < best_rank:
                    best, best_rank = queue, rank
            elif wait is None or first.deadline - now < wait:
                wait = first.deadline - now
        return best, wait

    def _pop(self, queue: _Queue) -> list[Part]:
        parts: list[Part] = []
        room = min(queue.model.batch_size, queue.row_count)
        queue.row_count -= room
        while room:
            request = queue.requests[0]
            start = request.rows_taken
            end = request.rows_taken = min(len(request.rows), start + room)
            parts.append((request, start, end))
            room -= end - start
            if end == len(request.rows):
                queue.requests.popleft()
        if not queue.requests:
            del self._queues[queue.model, parts[0][0].size]
        if self._queues:
            # This worker may have been the one watching the clock for what is left.
            self._changed.notify()
        return parts

    def close(self, *, discard: bool) -> None:
        """Let the workers go, after what is queued unless that is discarded."""
        with self._changed:
            self._closed = True
            if discard:
                self._discarding = True
                self._queues.clear()
            self._changed.notify_all()
