"""A publisher's queue: records in memory, and events on disk if it has a spool."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Literal

from ...stats import PublisherStats
from .messages import Message
from .spool import EventSpool
from .spool_files import SpooledRecord, disk_bytes
from .status import BrokerStatus

log = logging.getLogger(__name__)

# No wait is longer, so that a flag which a signal handler sets is soon seen.
POLL_SECONDS = 0.05
# Of one publisher's events, in each process.
MAX_STORED_BYTES = 256 * 2**20
# Each time the thread wakes it must win the GIL back, so it lets messages gather.
_LINGER_SECONDS = 0.004
_WARN_AFTER_SECONDS = 2.0

Outcome = Literal["delivered", "error", "claimed"]


class Outbox:
    """A publisher's bounded queue, and the one place where its messages are counted. Thread-safe.

    A message is pending, then in flight (with the client library), then finalized. Pending ones
    are in three queues, so that the oldest of a kind is dropped at once, and leave in one order.
    Inference threads take its lock, so the disk is only used outside it.

    Attributes:
        numbered: How many messages it has been given, or has taken over.
        stored: How many of those that it holds are on disk.
    """

    def __init__(
        self,
        limit: int,
        status: BrokerStatus,
        start_thread: Callable[[], None],
        spool: EventSpool | None,
    ) -> None:
        self.closed = False
        self.status = status
        self.numbered = self.stored = 0
        self._limit, self._spool = limit, spool
        self._start_thread = start_thread
        self._has_thread = False
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._progress = threading.Condition(self._lock)
        self._pending = deque[Message](), deque[Message](), deque[Message]()
        self._records, self._events, self._on_disk = self._pending
        self._in_flight: dict[int, Message] = {}
        self._delivered = self._dropped = self._errors = self._stored_bytes = self._overflowed = 0
        self._kept_limit = limit
        self._lost_kept = False
        self._idle = False
        self._waiters = 0
        self._last_put = 0.0

    def __len__(self) -> int:
        return len(self._records) + len(self._events) + len(self._on_disk) + len(self._in_flight)

    def stats(self) -> PublisherStats:
        with self._lock:
            return PublisherStats(
                connected=self.status.connected,
                refused=self.status.is_refused,
                sent=self._delivered + self._dropped + self._errors + len(self),
                delivered=self._delivered,
                dropped=self._dropped,
                errors=self._errors,
                queued=len(self),
                stored=self.stored,
                connection_failures=self.status.connection_failures,
                last_error=self.status.last_error,
            )

    def open(self) -> None:
        with self._lock:
            self._wake_thread()

    def put(self, messages: Sequence[Message], give_up: Callable[[], bool]) -> None:
        """Events go to the disk. In memory, one to keep waits for room, and others make room."""
        for message in messages:
            if not (message.has_events and self._spool and self._store(message, self._spool)):
                self._hold(message, give_up)

    def _hold(self, message: Message, give_up: Callable[[], bool]) -> None:
        with self._lock:
            dropped = self._dropped
            if not message.keep:
                # Files would otherwise keep the queue full, and crowd the cameras out.
                self._kept_limit = (self._limit + 1) // 2
            elif len(self) - self.stored >= self._kept_limit:
                self._wait(lambda: len(self) - self.stored < self._kept_limit, give_up)
            is_full = len(self) - self.stored >= self._limit
            if self.closed or (is_full and not self._drop_oldest_for(message)):
                self._drop(message)
            else:
                self._append(message, self._events if message.has_events else self._records)
        if self._dropped > dropped and not self.closed:
            self.status.warn_once(f"dropping messages, for {self._limit} are already queued")

    def _append(self, message: Message, queue: deque[Message]) -> None:
        message.number, self._last_put = self.numbered, time.monotonic()
        self.numbered += 1
        queue.append(message)
        if self._idle or not self._has_thread:
            self._wake_thread()

    def _store(self, message: Message, spool: EventSpool) -> bool:
        """False leaves it to the queue in memory."""
        try:
            payload = message.batch.payload(message.position)
        except (TypeError, ValueError, OverflowError):
            # The transport fails on it likewise, and counts it.
            return False
        with spool.lock:
            if not self._make_room(disk_bytes(len(payload)), message.keep):
                return False
            try:
                message.batch = record = spool.write(message.batch.source, payload)
            except OSError as error:
                self.status.warn_once(
                    f"cannot write to {spool.path}: {error.strerror}. Events wait in memory"
                )
                return False
            with self._lock:
                self._count_stored(record, 1)
                self._append(message, self._on_disk)
            if self.closed:
                # It was on its way at the stop, and waits for the next run.
                spool.release(spool.folders)
        return True

    def _make_room(self, size: int, keep: bool) -> bool:
        """On the disk. A camera's event pushes out the oldest, and a file's would rather wait."""
        # After a takeover it may hold more than its limit. Then it only must not grow.
        limit = max(MAX_STORED_BYTES, self._stored_bytes)
        while self._stored_bytes + size > limit:
            with self._lock:
                if keep or size > limit or not self._on_disk or self._on_disk[0].keep:
                    return False
                record = _record(oldest := self._on_disk.popleft())
                self._count_stored(record, -1)
                self._drop(oldest)
            record.remove()
            self._overflowed += 1
            if self._overflowed == 10 ** int(math.log10(self._overflowed)):
                self.status.note_overflow(self._overflowed, MAX_STORED_BYTES)
        return True

    def _count_stored(self, record: SpooledRecord, sign: int) -> None:
        self.stored += sign
        self._stored_bytes += sign * record.size

    def take_over(self) -> None:
        """See `EventSpool.take_over`."""
        self._add_stored(EventSpool.take_over)

    def claim(self, sources: Mapping[str, bool], *, are_running: bool) -> None:
        """See `EventSpool.claim`."""
        self._add_stored(lambda spool: spool.claim(sources, are_running=are_running))

    def _add_stored(self, find: Callable[[EventSpool], list[SpooledRecord]]) -> None:
        if not (spool := self._spool):
            return
        with spool.lock:
            if self.closed or not (records := find(spool)):
                return
            messages = [Message(record, has_events=True) for record in records]
            with self._lock:
                for message in messages:
                    self.numbered += 1
                    message.number = -self.numbered
                    self._count_stored(_record(message), 1)
                self._set_on_disk(sorted([*self._on_disk, *messages], key=attrgetter("batch.name")))
                self._wake_thread()
        log.info("%s: sending %d events that waited on disk", self.status.name, len(records))

    def sweep(self, *, release: bool = False) -> None:
        """Stop counting the events that another publisher has claimed or, with `release`, may."""
        if not (spool := self._spool):
            return
        with spool.lock:
            if self.closed:
                return
            if release:
                spool.release(spool.folders)
            left = spool.sweep()
            with self._lock:
                if sum(map(len, left.values())) == self.stored:
                    return
                kept = []
                for message in self._on_disk:
                    if (record := _record(message)).name in left.get(record.folder, ()):
                        kept.append(message)
                    else:
                        self._count_stored(record, -1)
                self._set_on_disk(kept)

    def _set_on_disk(self, messages: list[Message]) -> None:
        self._on_disk.clear()
        self._on_disk += messages

    def flush(self, count: int, give_up: Callable[[], bool]) -> bool:
        """Wait until the first `count` are finalized. False too if one to keep was ever dropped.

        Where waiting is of no use, it is enough that an event is on disk.
        """

        def done() -> bool:
            is_final = self.closed or self.status.is_refused
            first = chain(self._in_flight.values(), self._heads())
            return not any(m.number < count and not (is_final and _is_stored(m)) for m in first)

        with self._lock:
            return self._wait(done, give_up) and not self._lost_kept

    def close(self) -> int:
        """Drop what is left in memory, and the like that comes later. Gives how many that was."""
        with self._lock:
            self.closed = True
            left = len(self) - self.stored
            self._drop_unstored()
            self._arrival.notify()
            self._progress.notify_all()
            return left

    # The rest is for the publisher's thread.

    def take(self, window: int) -> list[Message]:
        """The next messages, up to `window` in flight. One that has had losses goes alone."""
        with self._lock:
            taken, in_flight = [], self._in_flight
            while len(in_flight) < window and (queue := self._next_queue()):
                if in_flight and (queue[0].losses or next(iter(in_flight.values())).losses):
                    break
                message = queue.popleft()
                in_flight[message.number] = message
                taken.append(message)
            return taken

    def finalize(self, messages: Sequence[Message], outcome: Outcome) -> None:
        """Of messages in flight. One that has been claimed is for its new publisher to count."""
        if self.stored and outcome != "claimed":
            for message in filter(_is_stored, messages):
                _record(message).remove()
        with self._lock:
            # Closing takes them back, and an answer may come after that.
            messages = [own for own in messages if self._in_flight.pop(own.number, None)]
            for message in filter(_is_stored, messages if self.stored else ()):
                self._count_stored(_record(message), -1)
            if outcome == "delivered":
                self._delivered += len(messages)
            elif outcome == "error":
                self._errors += len(messages)
            if self._waiters:
                self._progress.notify_all()

    def fail_unstored(self) -> None:
        """Count the pending messages that are not on disk as errors, and wait a moment for more."""
        with self._lock:
            self._errors += len(self._records) + len(self._events)
            self._records.clear()
            self._events.clear()
            self._progress.notify_all()
            self._await_arrival()

    def requeue(self) -> None:
        """What was in flight is sent again, first and in order."""
        with self._lock:
            self._requeue()

    def awaits_broker(self) -> bool:
        """Whether only an answer from the broker can move things on."""
        return bool(self._in_flight and (any(self._pending) or self._waiters))

    def linger(self) -> None:
        """Let a few messages gather or, with none on their way, wait for the next."""
        with self._lock:
            if not self._in_flight:
                if not self._next_queue():
                    self._await_arrival()
                return
            if self._waiters:
                return
        time.sleep(_LINGER_SECONDS)

    def release_thread(self, quiet_seconds: float, flush_seconds: float) -> bool:
        """Whether the thread may end, since nothing more came and nothing is worth waiting for."""
        with self._lock:
            quiet = time.monotonic() - self._last_put
            if self.stored or quiet < (flush_seconds if self else quiet_seconds):
                return False
            if any(message.keep for message in chain(self._in_flight.values(), *self._pending)):
                return False
            self._drop_unstored()
            self._has_thread = False
            return True

    def _heads(self) -> Iterator[Message]:
        return (queue[0] for queue in self._pending if queue)

    def _next_queue(self) -> deque[Message] | None:
        """That of the oldest pending message."""
        if not self._events and not self._on_disk:
            return self._records or None
        return min(filter(None, self._pending), key=lambda queue: queue[0].number)

    def _requeue(self) -> None:
        while self._in_flight:
            message = self._in_flight.popitem()[1]
            in_memory = self._events if message.has_events else self._records
            (self._on_disk if _is_stored(message) else in_memory).appendleft(message)

    def _await_arrival(self) -> None:
        if not self.closed:
            self._idle = True
            self._arrival.wait(2 * POLL_SECONDS)
            self._idle = False

    def _wake_thread(self) -> None:
        if self._has_thread:
            self._idle = False
            self._arrival.notify()
        elif not self.closed:
            self._start_thread()
            self._has_thread = True

    def _wait(self, done: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        warn_at = time.monotonic() + _WARN_AFTER_SECONDS
        self._waiters += 1
        try:
            while not done():
                if give_up():
                    return False
                if time.monotonic() > warn_at:
                    warn_at = math.inf
                    self._warn_waiting()
                else:
                    self._progress.wait(POLL_SECONDS)
            return True
        finally:
            self._waiters -= 1

    def _warn_waiting(self) -> None:
        # A log handler may wait for a display that is asking for the counts.
        self._lock.release()
        try:
            self.status.warn_once("waiting for the broker to take messages")
        finally:
            self._lock.acquire()

    def _drop_oldest_for(self, new: Message) -> bool:
        """Only an event can push out an event."""
        for queue in (self._records, self._events) if new.has_events else (self._records,):
            for position, message in enumerate(queue):
                if not message.keep:
                    del queue[position]
                    self._drop(message)
                    return True
        return False

    def _drop_unstored(self) -> None:
        self._requeue()
        for queue in (self._records, self._events):
            while queue:
                self._drop(queue.pop())

    def _drop(self, message: Message) -> None:
        self._dropped += 1
        self._lost_kept |= message.keep


def _is_stored(message: Message) -> bool:
    return isinstance(message.batch, SpooledRecord)


def _record(message: Message) -> SpooledRecord:
    assert isinstance(message.batch, SpooledRecord)
    return message.batch
