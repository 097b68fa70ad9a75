"""A publisher's bounded queue, and the one place where its messages are counted."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from .health import Health
from .messages import Message

# No wait is longer, so that a flag which a signal handler sets is soon seen.
SLICE_SECONDS = 0.05
# Each time the thread wakes it must win the GIL back, so it lets messages gather.
_GATHER_SECONDS = 0.004
_PATIENCE_SECONDS = 2.0


class Outbox:
    """Messages are pending, then flying (with the client library), then settled. Thread-safe.

    Args:
        limit: The most that may be pending and flying together.
        attend: Starts the thread that takes messages, whenever there is none.
    """

    def __init__(self, limit: int, health: Health, attend: Callable[[], None]) -> None:
        self.closed = False
        self._limit = limit
        self._health = health
        self._attend = attend
        self._attended = False
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._progress = threading.Condition(self._lock)
        self._pending: deque[Message] = deque()
        self._flying: dict[int, Message] = {}
        self._sent = self._delivered = self._dropped = self._errors = 0
        self._kept_limit = limit
        self._lost_kept = False
        self._idle = False
        self._waiters = 0
        self._last_put = 0.0

    def __len__(self) -> int:
        return len(self._pending) + len(self._flying)

    @property
    def sent(self) -> int:
        return self._sent

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {
                "sent": self._sent,
                "queued": len(self),
                "delivered": self._delivered,
                "dropped": self._dropped,
                "errors": self._errors,
            }

    def open(self) -> None:
        with self._lock:
            self._call_thread()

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
                message.number = self._sent
                self._sent += 1
                if self.closed or (len(self) >= self._limit and not self._drop_oldest()):
                    self._drop(message)
                else:
                    self._pending.append(message)
                    if self._idle or not self._attended:
                        self._call_thread()
        if self._dropped and not dropped and not self.closed:
            self._health.say_once(f"dropping messages, for {self._limit} are already queued")

    def flush(self, count: int, give_up: Callable[[], bool]) -> bool:
        """Wait until the first `count` are settled. False too if one to keep was ever dropped."""

        def done() -> bool:
            first = self._pending[0].number if self._pending else count
            return next(iter(self._flying), first) >= count

        with self._lock:
            return self._wait(done, give_up) and not self._lost_kept

    def close(self) -> int:
        """Drop what is left, and all that comes later. Gives how many were left."""
        with self._lock:
            self.closed = True
            left = len(self)
            for message in (*self._flying.values(), *self._pending):
                self._drop(message)
            self._flying.clear()
            self._pending.clear()
            self._arrival.notify()
            self._progress.notify_all()
            return left

    # The rest is for the publisher's thread.

    def take(self, window: int) -> list[Message]:
        """The next messages, so that at most `window` fly. One that has had losses flies alone."""
        with self._lock:
            taken, pending, flying = [], self._pending, self._flying
            while pending and len(flying) < window:
                if flying and (pending[0].losses or next(iter(flying.values())).losses):
                    break
                message = pending.popleft()
                flying[message.number] = message
                taken.append(message)
            return taken

    def settle(self, messages: Sequence[Message], *, delivered: bool) -> None:
        with self._lock:
            count = sum(self._flying.pop(m.number, None) is not None for m in messages)
            if delivered:
                self._delivered += count
            else:
                self._errors += count
            if self._waiters:
                self._progress.notify_all()

    def put_back(self) -> None:
        """What was flying is sent again, first and in order."""
        with self._lock:
            self._pending.extendleft(reversed(self._flying.values()))
            self._flying.clear()

    def is_pressed(self) -> bool:
        """Whether only an answer from the broker can move things on."""
        return bool(self._flying and (self._pending or self._waiters))

    def rest(self) -> None:
        """Let a few messages gather or, with none on their way, wait for the next."""
        with self._lock:
            if not self and not self.closed:
                self._idle = True
                self._arrival.wait(2 * SLICE_SECONDS)
                self._idle = False
                return
            if self._waiters or (self._pending and not self._flying):
                return
        time.sleep(_GATHER_SECONDS)

    def leave(self, quiet_seconds: float, patience_seconds: float) -> bool:
        """Whether the thread may end, since nothing more came and nothing is worth waiting for."""
        with self._lock:
            quiet = time.monotonic() - self._last_put
            if quiet < (patience_seconds if self else quiet_seconds):
                return False
            left = (*self._flying.values(), *self._pending)
            if any(message.keep for message in left):
                return False
            self._dropped += len(left)
            self._flying.clear()
            self._pending.clear()
            self._attended = False
            return True

    def _call_thread(self) -> None:
        if self._attended:
            self._idle = False
            self._arrival.notify()
        elif not self.closed:
            self._attend()
            self._attended = True

    def _wait(self, done: Callable[[], bool], give_up: Callable[[], bool]) -> bool:
        complain_at = time.monotonic() + _PATIENCE_SECONDS
        self._waiters += 1
        try:
            while not done():
                if give_up():
                    return False
                if time.monotonic() > complain_at:
                    complain_at = math.inf
                    self._say_waiting()
                else:
                    self._progress.wait(SLICE_SECONDS)
            return True
        finally:
            self._waiters -= 1

    def _say_waiting(self) -> None:
        # A log handler may wait for a display that is asking for the counts.
        self._lock.release()
        try:
            self._health.say_once("waiting for the broker to take messages")
        finally:
            self._lock.acquire()

    def _drop_oldest(self) -> bool:
        for position, message in enumerate(self._pending):
            if not message.keep:
                del self._pending[position]
                self._drop(message)
                return True
        return False

    def _drop(self, message: Message) -> None:
        self._dropped += 1
        self._lost_kept |= message.keep
