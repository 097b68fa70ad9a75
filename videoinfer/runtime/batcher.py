"""Gathers requests from any number of sources into batches.

Note [Waiting for a batch]: a fuller batch takes the device less time for each row, and its first
row longer. So unless a model has a timeout of its own, live frames wait in proportion to how busy
the device is: hardly at all while it is idle, and up to a budget as it fills. Whatever the timeout,
no batch waits for frames that backpressure is holding back.

Note [Background requests]: no frame waits for the index's crops, so they wait longer for a full
batch. While one such batch runs, others go first. On a CPU the crops of one frame can take seconds,
and a camera would otherwise lose every frame until they were done.

Note [Clients' images]: nothing slows a server's clients as admission slows cameras, so their images
have queues of their own. Frames go first, and images take the room that is left, in a batch or on
the device. While frames are coming, one stream is kept free of images. So that they cannot starve,
images do go first once they have been passed over for a few times as long as their last batch ran.
They wait for a fuller batch while other images are running, and until half of the model's clients
have an image in it, since each batch costs time with the GIL. A lone client never waits.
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
_Key = tuple[Hashable, tuple[int, int]]

_DEFAULT_TIMEOUT_SECONDS, _BACKGROUND_TIMEOUT_SECONDS = 0.01, 0.1
_MAX_LIVE_WAIT_SECONDS = 0.04
# The load is the share of about so long in which some batch was running.
_LOAD_SECONDS = 0.5
# Images wait so much longer for each client, up to `_MAX_LIVE_WAIT_SECONDS`.
_WAIT_PER_CLIENT_SECONDS = 0.001
# Under overload, this leaves clients' images a fifth of one stream.
_IMAGES_PAUSE_FACTOR = 4
# How long after the last frame a stream is still kept for frames.
_RESERVED_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class _Queue:
    """The requests that can share a batch, and the earliest of their deadlines."""

    batch_size: int
    deadline: float = math.inf
    requests: deque[Request] = field(default_factory=deque)
    row_count: int = 0
    # Of clients' images: fewer rows are not run before the deadline, even on an idle device.
    min_rows: int = 0


class Batcher:
    """A queue for each batch key and input size. Adding never blocks: callers bound their work."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, streams: int = 1) -> None:
        self._clock, self._streams = clock, streams
        self._changed = threading.Condition(threading.Lock())
        self._queues: dict[_Key, _Queue] = {}
        self._image_queues: dict[_Key, _Queue] = {}
        self._closed = self._discarding = self._is_refusing = self._is_stalled = False
        # By its id, when each running batch began.
        self._running: dict[int, float] = {}
        self._running_in_background = 0
        self._running_with_images: set[int] = set()
        self._images_turn_at = self._frame_at = -math.inf
        self._load, self._load_at = 0.0, clock()

    def waiting_rows(self) -> Counter[str]:
        counts = Counter[str]()
        with self._changed:
            queues = *self._queues.values(), *self._image_queues.values()
            for request in (own for queue in queues for own in queue.requests):
                counts[request.model.name] += len(request.rows) - request.rows_taken
        return counts

    def add(self, request: Request) -> None:
        model = request.model
        with self._changed:
            if self._discarding:
                return
            now = self._frame_at = request.queued_at = self._clock()
            if (timeout := model.settings.batch_timeout_seconds) is None:
                live_wait = _MAX_LIVE_WAIT_SECONDS * self._update_load(now)
                timeout = live_wait if request.is_live else _DEFAULT_TIMEOUT_SECONDS
                if request.is_background:
                    timeout = _BACKGROUND_TIMEOUT_SECONDS
            request.deadline = now if request.is_live and self._is_refusing else now + timeout
            self._append(self._queues, request)

    def add_image(self, request: Request, clients: int = 1) -> None:
        """For one of so many clients that wait for its model. See Note [Clients' images]."""
        if (timeout := request.model.settings.batch_timeout_seconds) is None:
            timeout = _DEFAULT_TIMEOUT_SECONDS + _WAIT_PER_CLIENT_SECONDS * (clients - 1)
            timeout, min_rows = min(timeout, _MAX_LIVE_WAIT_SECONDS), clients // 2
        else:
            min_rows = request.model.batch_size
        with self._changed:
            if self._discarding:
                return
            request.queued_at = self._clock()
            request.deadline = request.queued_at + timeout
            waiting = self._append(self._image_queues, request)
            waiting.min_rows = min_rows
            if waiting.row_count >= min_rows and not self._running_with_images:
                self._changed.notify()

    def _append(self, queues: dict[_Key, _Queue], request: Request) -> _Queue:
        if not (waiting := queues.get(key := (request.model.batch_key, request.size))):
            waiting = queues[key] = _Queue(request.model.batch_size)
        waiting.requests.append(request)
        waiting.row_count += len(request.rows)
        # A thread needs waking only for a new deadline or a full batch.
        if request.deadline < waiting.deadline or waiting.row_count >= waiting.batch_size:
            waiting.deadline = min(waiting.deadline, request.deadline)
            self._changed.notify()
        return waiting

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
            while self._queues or self._image_queues or not self._closed:
                waiting, wait = self._choose(now := self._clock())
                order = [self._queues]
                if self._image_queues and self._has_stream_for_images(now):
                    images, images_wait = self._choose_images(now)
                    wait = min(wait, images_wait)
                    order.append(self._image_queues)
                    if images and (not waiting or self._is_images_turn(images, waiting, now)):
                        waiting, order = images, order[::-1]
                if waiting:
                    return self._pop_batch(waiting, order, now)
                if not block:
                    break
                self._changed.wait(None if wait == math.inf else wait)
            return None

    def done(self, parts: list[Slice]) -> None:
        """The batch has run, or has failed. Tells its requests how long that took."""
        with self._changed:
            self._update_load(now := self._clock())
            seconds = now - self._running.pop(id(parts))
            self._running_in_background -= parts[0][0].is_background
            if id(parts) in self._running_with_images:
                self._running_with_images.remove(id(parts))
                self._images_turn_at = now + _IMAGES_PAUSE_FACTOR * seconds
            if self._image_queues or (self._queues and not self._running and self._is_stalled):
                self._changed.notify()
        for request, _, _ in parts:
            request.run_seconds = seconds

    def _update_load(self, now: float) -> float:
        weight = 1 - math.exp((self._load_at - now) / _LOAD_SECONDS)
        self._load += (bool(self._running) - self._load) * weight
        self._load_at = now
        return self._load

    def _choose(self, now: float) -> tuple[_Queue | None, float]:
        best, best_rank, wait = None, None, math.inf
        for waiting in self._queues.values():
            first, left = waiting.requests[0], waiting.deadline - now
            is_stalled = self._is_stalled and not (self._running or first.is_live)
            if waiting.row_count >= waiting.batch_size or left <= 0 or is_stalled or self._closed:
                gives_way = first.is_background and self._running_in_background > 0
                rank = gives_way, -first.depth, first.queued_at
                if best_rank is None or rank < best_rank:
                    best, best_rank = waiting, rank
            elif left < wait:
                wait = left
        return best, wait

    def _has_stream_for_images(self, now: float) -> bool:
        is_reserved = now < self._frame_at + _RESERVED_SECONDS and not self._closed
        return not is_reserved or len(self._running_with_images) < max(1, self._streams - 1)

    def _choose_images(self, now: float) -> tuple[_Queue | None, float]:
        due, wait = [], math.inf
        for waiting in self._image_queues.values():
            rows = waiting.batch_size if self._running_with_images else waiting.min_rows
            is_enough = waiting.row_count >= min(rows, waiting.batch_size)
            if is_enough or waiting.deadline <= now or self._closed:
                due.append(waiting)
            else:
                wait = min(wait, waiting.deadline - now)
        return min(due, key=lambda own: own.requests[0].queued_at, default=None), wait

    def _is_images_turn(self, images: _Queue, others: _Queue, now: float) -> bool:
        if (first := others.requests[0]).is_background:
            return images.requests[0].queued_at < first.queued_at
        return not self._running_with_images and now >= self._images_turn_at

    def _pop_batch(self, first: _Queue, order: list[dict[_Key, _Queue]], now: float) -> list[Slice]:
        """With as many rows as fit from the queue of its key in each of `order`."""
        parts: list[Slice] = []
        key, room = (first.requests[0].model.batch_key, first.requests[0].size), first.batch_size
        for queues in order:
            if room and (waiting := queues.get(key)):
                room -= self._pop(waiting, room, parts, now)
                if not waiting.requests:
                    del queues[key]
                if queues is self._image_queues:
                    self._running_with_images.add(id(parts))
        if self._queues or self._image_queues:
            # This thread may have been the one watching the clock for what is left.
            self._changed.notify()
        self._update_load(now)
        self._running[id(parts)] = now
        self._running_in_background += parts[0][0].is_background
        return parts

    def _pop(self, waiting: _Queue, room: int, parts: list[Slice], now: float) -> int:
        """Adds up to `room` rows to `parts`, and gives their number."""
        is_full, earlier = waiting.row_count >= waiting.batch_size, len(parts)
        taken = room = min(room, waiting.row_count)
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
        for own, _, _ in parts[earlier:]:
            own.gather_seconds = max(own.gather_seconds, ready_at - own.queued_at)
        if waiting.requests:
            # Models that share a batch may differ in their timeouts.
            next_batch = islice(waiting.requests, waiting.batch_size)
            waiting.deadline = min(own.deadline for own in next_batch)
        return taken

    def close(self, *, discard: bool) -> None:
        """Let the inference threads go, after what is queued unless that is discarded."""
        with self._changed:
            self._closed = True
            if discard:
                self._discarding = True
                self._queues.clear()
                self._image_queues.clear()
            self._changed.notify_all()
