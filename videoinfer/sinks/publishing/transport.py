"""A publisher's queue, and the base class of the transports that empty it into a broker."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ...results import copy_objects
from ...stats import PublisherStats
from ...util.urls import redact
from .. import dlstreamer
from ..base import ResultBatch
from ..jsonl import encode_lines
from .options import PublishOptions

log = logging.getLogger(__name__)

# No wait is longer, so that a flag which a signal handler sets is soon seen.
POLL_SECONDS = 0.05
# Each time the thread wakes it must win the GIL back, so it lets messages gather.
_LINGER_SECONDS = 0.004
_WARN_AFTER_SECONDS = 2.0
_MAX_WARNINGS = 20
# A broker that is starting up may refuse a login that it has accepted before.
_REFUSAL_GRACE_SECONDS = 30.0
_MUTABLE = frozenset([dict, list, tuple, np.ndarray])


class BrokerRefused(Exception):
    """A failure that waiting will not cure, such as a wrong password or certificate."""


class LoginRefused(BrokerRefused):
    """The broker refuses the login, and may lock out a client that keeps trying it."""


class BrokerStatus:
    """The state of the connection to a broker, and the few lines that the log gets about it.

    The publisher's thread writes it, apart from `warn_once`, and any thread may read it.
    """

    def __init__(self, name: str) -> None:
        self.connected = False
        self.connection_failures = 0
        self.last_error: str | None = None
        self._name = name
        self._outage: str | None = None
        self._warned: set[str] = set()
        self._refusals_count_from = -math.inf

    def note_failure(self, reason: str, *, refused: bool = False) -> bool:
        """A connection was lost, or could not be made. Gives whether waiting is of no use."""
        if refused:
            now = time.monotonic()
            self._refusals_count_from = min(self._refusals_count_from, now + _REFUSAL_GRACE_SECONDS)
            refused = now >= self._refusals_count_from
        self.connected = False
        self.connection_failures += 1
        self.last_error = reason = redact(reason)
        if refused and self._outage != "refused":
            log.warning("%s: %s. Its messages count as errors for now", self._name, reason)
            self._outage = "refused"
        elif not self._outage:
            log.warning("%s: no connection: %s. Trying again", self._name, reason)
            self._outage = "away"
        return refused

    def note_working(self) -> None:
        """More than connected: a broker that hangs up at each message has not returned."""
        self._refusals_count_from = math.inf
        if self._outage:
            self._outage = None
            # At the level of the loss, so that whoever saw that sees this.
            log.warning("%s: connected", self._name)

    def note_refusal(self, reason: str) -> None:
        """A message will never be delivered."""
        self.last_error = reason = redact(reason)
        self.warn_once(f"a message was not delivered: {reason}")

    def warn_once(self, warning: str) -> None:
        if warning not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(warning)
            log.warning("%s: %s", self._name, warning)


class MessageBatch:
    """The frames to publish from one `ResultBatch`.

    The caller's arrays and predictions go on to users, who may change them, so it keeps a copy.
    That costs the caller far less than encoding would, and what is dropped is never encoded.
    """

    __slots__ = ("_encoded", "_format", "_indices", "_records", "source")

    def __init__(self, records: ResultBatch, indices: list[int], format: str) -> None:
        self.source = records.source
        self._records = _copy_records(records)
        self._indices = indices
        self._format = format
        self._encoded: list[bytes] | None = None

    def payload(self, position: int) -> bytes:
        if self._encoded is None:
            if self._format == "dlstreamer":
                self._encoded = dlstreamer.encode_messages(self._records, self._indices)
            else:
                lines = encode_lines(self._records).split(b"\n")
                self._encoded = [lines[index] for index in self._indices]
            del self._records
        return self._encoded[position]


class Message(msgspec.Struct, gc=False, eq=False):
    """One frame's record in a publisher's queue.

    Attributes:
        keep: Whether its sender waits for room, in which case it is never dropped for another.
        number: Its place among all that the outbox was given.
        losses: How many connections the broker closed before acknowledging it.
    """

    batch: MessageBatch
    position: int
    keep: bool
    number: int = 0
    losses: int = 0


class Outbox:
    """A publisher's bounded queue, and the one place where its messages are counted. Thread-safe.

    A message is pending, then in flight (with the client library), then finalized.
    """

    def __init__(self, limit: int, status: BrokerStatus, start_thread: Callable[[], None]) -> None:
        self.closed = False
        self._limit = limit
        self.status = status
        self._start_thread = start_thread
        self._has_thread = False
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._progress = threading.Condition(self._lock)
        self._pending: deque[Message] = deque()
        self._in_flight: dict[int, Message] = {}
        self.sent = self._delivered = self._dropped = self._errors = 0
        self._kept_limit = limit
        self._lost_kept = False
        self._idle = False
        self._waiters = 0
        self._last_put = 0.0

    def __len__(self) -> int:
        return len(self._pending) + len(self._in_flight)

    def stats(self) -> PublisherStats:
        with self._lock:
            return PublisherStats(
                connected=self.status.connected,
                sent=self.sent,
                delivered=self._delivered,
                dropped=self._dropped,
                errors=self._errors,
                queued=len(self),
                connection_failures=self.status.connection_failures,
                last_error=self.status.last_error,
            )

    def open(self) -> None:
        with self._lock:
            self._wake_thread()

    def put(self, messages: Sequence[Message], give_up: Callable[[], bool]) -> None:
        """A message to keep waits for room, until `give_up`. Any other makes room."""
        with self._lock:
            dropped = self._dropped
            self._last_put = time.monotonic()
            for message in messages:
                if not message.keep:
                    # Files would otherwise keep the queue full, and crowd the cameras out.
                    self._kept_limit = (self._limit + 1) // 2
                elif len(self) >= self._kept_limit:
                    self._wait(lambda: len(self) < self._kept_limit, give_up)
                message.number = self.sent
                self.sent += 1
                if self.closed or (len(self) >= self._limit and not self._drop_oldest()):
                    self._drop(message)
                else:
                    self._pending.append(message)
                    if self._idle or not self._has_thread:
                        self._wake_thread()
        if self._dropped and not dropped and not self.closed:
            self.status.warn_once(f"dropping messages, for {self._limit} are already queued")

    def flush(self, count: int, give_up: Callable[[], bool]) -> bool:
        """Wait until the first `count` are finalized. False too if one to keep was ever dropped."""

        def done() -> bool:
            first = self._pending[0].number if self._pending else count
            return next(iter(self._in_flight), first) >= count

        with self._lock:
            return self._wait(done, give_up) and not self._lost_kept

    def close(self) -> int:
        """Drop what is left, and all that comes later. Gives how many were left."""
        with self._lock:
            self.closed = True
            left = len(self)
            self._drop_all()
            self._arrival.notify()
            self._progress.notify_all()
            return left

    # The rest is for the publisher's thread.

    def take(self, window: int) -> list[Message]:
        """The next messages, up to `window` in flight. One that has had losses goes alone."""
        with self._lock:
            taken, pending, in_flight = [], self._pending, self._in_flight
            while pending and len(in_flight) < window:
                if in_flight and (pending[0].losses or next(iter(in_flight.values())).losses):
                    break
                message = pending.popleft()
                in_flight[message.number] = message
                taken.append(message)
            return taken

    def finalize(self, messages: Sequence[Message], *, delivered: bool) -> None:
        """Count messages in flight as delivered or as errors."""
        with self._lock:
            count = sum(self._in_flight.pop(m.number, None) is not None for m in messages)
            if delivered:
                self._delivered += count
            else:
                self._errors += count
            if self._waiters:
                self._progress.notify_all()

    def requeue(self) -> None:
        """What was in flight is sent again, first and in order."""
        with self._lock:
            self._pending.extendleft(reversed(self._in_flight.values()))
            self._in_flight.clear()

    def awaits_broker(self) -> bool:
        """Whether only an answer from the broker can move things on."""
        return bool(self._in_flight and (self._pending or self._waiters))

    def linger(self) -> None:
        """Let a few messages gather or, with none on their way, wait for the next."""
        with self._lock:
            if not self and not self.closed:
                self._idle = True
                self._arrival.wait(2 * POLL_SECONDS)
                self._idle = False
                return
            if self._waiters or (self._pending and not self._in_flight):
                return
        time.sleep(_LINGER_SECONDS)

    def release_thread(self, quiet_seconds: float, flush_seconds: float) -> bool:
        """Whether the thread may end, since nothing more came and nothing is worth waiting for."""
        with self._lock:
            quiet = time.monotonic() - self._last_put
            if quiet < (flush_seconds if self else quiet_seconds):
                return False
            if any(message.keep for message in (*self._in_flight.values(), *self._pending)):
                return False
            self._drop_all()
            self._has_thread = False
            return True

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

    def _drop_oldest(self) -> bool:
        for position, message in enumerate(self._pending):
            if not message.keep:
                del self._pending[position]
                self._drop(message)
                return True
        return False

    def _drop_all(self) -> None:
        for message in (*self._in_flight.values(), *self._pending):
            self._drop(message)
        self._in_flight.clear()
        self._pending.clear()

    def _drop(self, message: Message) -> None:
        self._dropped += 1
        self._lost_kept |= message.keep


class Transport(ABC):
    """Moves messages from an outbox to a broker, over one connection. See `options.SCHEMES`.

    Args:
        should_stop: Whether the thread is to end. No call may go long without asking.

    Attributes:
        answers: How many messages the broker has accepted or refused.
        stop_seconds: How long closing waits for the thread, which a call that cannot be
            interrupted may hold up. After that it ends in the background.
    """

    stop_seconds = 5.0

    def __init__(
        self, options: PublishOptions, outbox: Outbox, should_stop: Callable[[], bool]
    ) -> None:
        self.answers = 0
        self._options, self._should_stop = options, should_stop
        self._outbox, self._status = outbox, outbox.status
        # The other half of the queue stays where a newer message can replace an older one.
        self._window = (options.queue + 1) // 2

    @abstractmethod
    def run(self) -> None:
        """Connect, and send until the thread is to end. Leaves nothing open.

        Raises:
            OSError: The connection failed, and a new one may do.
            BrokerRefused: A new connection would fail too.
        """

    def _take(self, window: int) -> Iterator[tuple[Message, bytes]]:
        for message in self._outbox.take(window):
            try:
                payload = message.batch.payload(message.position)
            except (TypeError, ValueError, OverflowError) as error:
                self._refuse(message, f"it cannot be written as JSON: {error}")
            else:
                yield message, payload

    def _deliver(self, messages: list[Message]) -> None:
        if messages:
            self.answers += len(messages)
            self._status.note_working()
            self._outbox.finalize(messages, delivered=True)
            messages.clear()

    def _refuse(self, message: Message, reason: str) -> None:
        self.answers += 1
        self._status.note_refusal(reason)
        self._outbox.finalize([message], delivered=False)

    def _note_connected(self) -> None:
        self._status.connected = True
        if not self._outbox:
            self._status.note_working()


def messages_for(records: ResultBatch, options: PublishOptions, keep: bool) -> list[Message]:
    if options.only == "events":
        indices = sorted(index for index, extra in records.extras.items() if extra.get("events"))
    else:
        indices = list(range(len(records.frames)))
    if options.format == "dlstreamer":
        indices = [index for index in indices if dlstreamer.has_message(records, index)]
    if not indices:
        return []
    batch = MessageBatch(records, indices, options.format)
    return [Message(batch, position, keep) for position in range(len(indices))]


def _copy_records(batch: ResultBatch) -> ResultBatch:
    objects = copy_objects(batch.objects)
    for name, column in objects.attributes.items():
        objects.attributes[name] = np.fromiter(map(_copy, column.tolist()), object, len(column))
    # The lists of numbers and the params never reach users.
    where = batch.source, batch.frames, batch.times, batch.width, batch.height
    rest = batch.revision, batch.wall_times, batch.params
    return ResultBatch(*where, objects, batch.ends, _copy(batch.extras), *rest)


def _copy(value: Any) -> Any:
    """`deepcopy` for what JSON can hold, at a fraction of its cost."""
    if isinstance(value, dict):
        if _MUTABLE.isdisjoint(map(type, value.values())):
            return value.copy()
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value
