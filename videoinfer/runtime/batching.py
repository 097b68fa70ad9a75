"""Gathers requests from any number of sources into batches, by size or by deadline."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..models.detector import Detector
from ..models.geometry import Placement
from ..pictures import Picture
from ..results import Objects


class Receiver(Protocol):
    """Is told, on a worker's thread, what became of its requests."""

    def receive(self, tickets: Sequence[Any], found: Sequence[Objects]) -> None: ...

    def fail(self, tickets: Sequence[Any], error: BaseException) -> None: ...


@dataclass(slots=True, eq=False)
class Request:
    """One picture for one model. The ticket means something to the receiver alone."""

    detector: Detector
    picture: Picture
    placement: Placement
    receiver: Receiver
    ticket: Any
    deadline: float = field(default=0.0, init=False)


class Batcher:
    """One queue for each model and input size. Adding never blocks: callers bound their work."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[tuple[Detector, tuple[int, int]], list[Request]] = {}
        self._closed = False

    def add(self, requests: Iterable[Request]) -> None:
        now, news = time.monotonic(), 0
        with self._changed:
            for request in requests:
                detector = request.detector
                request.deadline = now + detector.batch_timeout_seconds
                queue = self._queues.setdefault((detector, request.placement.size), [])
                queue.append(request)
                # A worker needs waking only for a new deadline or a full batch.
                news += len(queue) == 1 or len(queue) % detector.batch_size == 0
            if news:
                self._changed.notify(news)

    def take(self) -> list[Request] | None:
        """Wait for the full or overdue batch with the earliest deadline. None at the end."""
        with self._changed:
            while self._queues or not self._closed:
                now = time.monotonic()
                ready = [
                    key
                    for key, queue in self._queues.items()
                    if len(queue) >= key[0].batch_size or queue[0].deadline <= now or self._closed
                ]
                if ready:
                    return self._pop(min(ready, key=lambda key: self._queues[key][0].deadline))
                waits = [queue[0].deadline - now for queue in self._queues.values()]
                self._changed.wait(min(waits, default=None))
            return None

    def _pop(self, key: tuple[Detector, tuple[int, int]]) -> list[Request]:
        queue = self._queues[key]
        batch = queue[: key[0].batch_size]
        del queue[: len(batch)]
        if not queue:
            del self._queues[key]
        if self._queues:
            # This worker may have been the one watching the clock for what is left.
            self._changed.notify()
        return batch

    def close(self, *, discard: bool) -> None:
        """Let the workers go, after what is queued unless that is discarded."""
        with self._changed:
            self._closed = True
            if discard:
                self._queues.clear()
            self._changed.notify_all()
