"""Gathers requests from any number of sources into batches, and runs those on a device."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..devices.base import Device, Stream
from ..graph.batch import Request
from ..models.loaded import LoadedModel, errors_naming
from ..models.preprocess import join_rows
from ..models.tasks.base import Output
from ..stats import ModelStats
from ..util.threads import start_thread
from .pool_sizes import PoolSizes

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
        self._queues: dict[tuple[LoadedModel, tuple[int, int]], _Queue] = {}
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
            waiting = self._queues.get((model, request.size))
            if waiting is None:
                waiting = self._queues[model, request.size] = _Queue(model)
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
            del self._queues[waiting.model, parts[0][0].size]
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


class InferencePool:
    """The threads that run the batches of all the models on one device.

    A thread borrows a stream for one batch, and gives it back before it moves the results on. So
    spare threads keep the streams busy without the GPU memory that more streams would take.
    """

    def __init__(
        self, device: Device, sizes: PoolSizes, stats: Mapping[LoadedModel, ModelStats]
    ) -> None:
        self.device = device
        self.batcher = Batcher()
        self.streams = [device.stream() for _ in range(sizes.streams)]
        self._stats, self._counting = stats, threading.Lock()
        self._free = queue.SimpleQueue[int]()
        self._busy_seconds = [0.0] * sizes.streams
        for index in range(sizes.streams):
            self._free.put(index)
        threads = sizes.streams + sizes.spare_threads
        self._threads = [start_thread("inference", self._work) for _ in range(threads)]

    @property
    def busy_seconds(self) -> float:
        """How long the average stream has spent on batches."""
        return sum(self._busy_seconds) / len(self._busy_seconds)

    @property
    def is_calling(self) -> bool:
        """Whether this is one of the pool's own threads, in a user's callback."""
        return threading.current_thread() in self._threads

    def close(self, *, discard: bool) -> None:
        self.batcher.close(discard=discard)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        with self.device.activate():
            self.streams.clear()

    def _work(self) -> None:
        # A call for each batch, so that an idle thread keeps no model or frame alive.
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        index, parts = self._free.get(), None
        try:
            try:
                if (parts := self.batcher.take()) is None:
                    return False
                output = self._run(index, parts)
            finally:
                self._free.put(index)
            first = 0
            for request, start, end in parts:
                own = output if len(parts) == 1 else output[first : first + end - start]
                request.outputs[start] = own
                first += end - start
                if request.is_done:
                    request.pictures = ()
            # Only now, so that one source's slow rule keeps no other's outputs from it.
            for request, _, _ in parts:
                request.receiver.advance()
        except BaseException as error:
            for request, _, _ in parts or ():
                request.receiver.fail(error)
        return True

    def _run(self, index: int, parts: list[Slice]) -> Output:
        model, size = parts[0][0].model, parts[0][0].size
        rows = join_rows([request.rows[start:end] for request, start, end in parts])
        pictures = [item for request, start, end in parts for item in request.pictures[start:end]]
        stream = self._lock_a_stream(index)
        try:
            started = time.monotonic()
            with self.device.activate(), errors_naming(model.file):
                output = model.run(stream, pictures, rows, size)
            seconds = time.monotonic() - started
        finally:
            stream.lock.release()
        self._busy_seconds[index] += seconds
        with self._counting:
            stats = self._stats[model]
            stats.batches += 1
            stats.images += len(rows)
            stats.batch_seconds += seconds
            if (name := f"{size[1]}x{size[0]}") not in stats.input_sizes:
                stats.input_sizes = [*stats.input_sizes, name]
        return output

    def _lock_a_stream(self, index: int) -> Stream:
        """Its own, unless a model that is loading has that, which may take seconds."""
        while not self.streams[index].lock.acquire(timeout=0.002):
            index = (index + 1) % len(self.streams)
        return self.streams[index]
