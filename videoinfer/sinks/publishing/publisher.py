"""The publishers of a pipeline: for each destination, a queue and a thread that reconnects."""

import logging
import math
import ssl
import threading
import time
from collections.abc import Callable, Collection
from importlib import import_module

from ...errors import SettingsError
from ...stats import PublisherStats
from ...util.backoff import Backoff
from ...util.threads import start_thread
from ..base import ResultBatch
from .options import SCHEMES, PublishOptions
from .transport import (
    POLL_SECONDS,
    BrokerRefused,
    BrokerStatus,
    LoginRefused,
    Outbox,
    Transport,
    messages_for,
)

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 5.0
_REFUSED_LOGIN_SECONDS = 120.0
# Frames that were read before a reload still come to the publishers of the old graph.
_QUIET_SECONDS = 1.0
_RETIRED_FLUSH_SECONDS = 10.0
_MAX_RETIRED = 100


class Publisher:
    """Sends records to one destination, from a thread of its own. Made by `Publishers.open`.

    Attributes:
        retired: Its thread ends once it has nothing to do. A late `send` starts another.
    """

    def __init__(self, options: PublishOptions, interrupted: Callable[[], bool]) -> None:
        self.name = options.name
        self.retired = False
        self._options = options
        self._interrupted = interrupted
        self.transport = _transport_class(options)
        self._status = BrokerStatus(self.name)
        self.outbox = Outbox(options.queue, self._status, self._start_thread)
        self._thread: threading.Thread | None = None
        self._released = False

    def send(self, records: ResultBatch, *, wait: bool) -> None:
        """Queue a copy of each frame's record. If full, `wait` for room or else drop the oldest."""
        if messages := messages_for(records, self._options, wait):
            self.outbox.put(messages, self._interrupted)

    @property
    def is_idle(self) -> bool:
        return not (self._thread and self._thread.is_alive())

    def stop(self) -> None:
        if left := self.outbox.close():
            log.warning("%s: closing with %d messages undelivered", self.name, left)

    def join(self, timeout_seconds: float) -> None:
        if self._thread:
            self._thread.join(timeout_seconds)

    def _start_thread(self) -> None:
        self._thread = start_thread("publish", self._run, self._thread)

    def _should_stop(self) -> bool:
        if self.retired and not self._released:
            self._released = self.outbox.release_thread(_QUIET_SECONDS, _RETIRED_FLUSH_SECONDS)
        return self._released or self.outbox.closed

    def _run(self, previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        self._released = False
        backoff = Backoff(_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS, _REFUSED_LOGIN_SECONDS)
        while not self._should_stop():
            transport = self.transport(self._options, self.outbox, self._should_stop)
            started, refused, delay = time.monotonic(), False, backoff.after_failure
            try:
                transport.run()
            except Exception as error:
                # What is not the network's doing would recur, and must not hang a job either.
                lasting = not isinstance(error, OSError)
                if not self._should_stop():
                    refused = self._status.note_failure(_describe(error), refused=lasting)
                if refused and isinstance(error, LoginRefused):
                    delay = backoff.after_refusal
            self.outbox.requeue()
            if transport.answers or time.monotonic() - started > 3 * _MAX_RETRY_SECONDS:
                backoff.reset()
            self._pause(delay(), refused)
        self._status.connected = False

    def _pause(self, seconds: float, refused: bool) -> None:
        """While the broker refuses the connection, messages fail instead of waiting."""
        deadline = time.monotonic() + seconds
        while not self._should_stop() and time.monotonic() < deadline:
            if refused:
                self.outbox.finalize(self.outbox.take(self._options.queue), delivered=False)
                self.outbox.linger()
            else:
                time.sleep(POLL_SECONDS)


class Publishers:
    """All the publishers of one pipeline. Thread-safe. Nothing starts until the first `open`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The last retired ones stay, without thread or connection, for their counts.
        self._publishers: dict[PublishOptions, Publisher] = {}
        self._interrupts = 0
        self._closed = False

    def open(self, options: PublishOptions) -> Publisher:
        """The one for these options, which connects in the background. Raises SettingsError."""
        with self._lock:
            if options not in self._publishers:
                self._publishers[options] = Publisher(options, lambda: self._interrupts > 0)
            publisher = self._publishers[options]
            publisher.retired = False
            if self._closed:
                publisher.stop()
            publisher.outbox.open()
            return publisher

    def get(self, options: PublishOptions) -> Publisher:
        """As `open`, but one that has been retired stays so."""
        return self._publishers.get(options) or self.open(options)

    def retain(self, wanted: Collection[Publisher]) -> None:
        """Let the others deliver what they have and disconnect, in the background.

        Records that are still on their way to one of them are delivered all the same.
        """
        with self._lock:
            for publisher in self._publishers.values():
                if publisher not in wanted:
                    publisher.retired = True
            retired = [key for key, item in self._publishers.items() if item.retired]
            for key in retired[:-_MAX_RETIRED]:
                if self._publishers[key].is_idle:
                    del self._publishers[key]

    def interrupt(self) -> None:
        """From now on no `send` or `flush` waits. Takes no lock, so a signal handler may call it.

        A `close` that is under way stops flushing; a later one still has its `flush_seconds`.
        """
        self._interrupts += 1

    def flush(self, timeout_seconds: float | None) -> bool:
        """Whether all that was sent before this call has left the queues, in the time given.

        What a broker refused, and what was dropped of live sources, shows only in `stats`. Once a
        message sent with `wait` has been dropped, by `interrupt` or `close`, this is always False.
        """
        return self._flush(timeout_seconds, lambda: self._interrupts > 0)

    def close(self, flush_seconds: float) -> None:
        """Flush, count what is left as dropped, and join the threads."""
        with self._lock:
            self._closed = True
        interrupts = self._interrupts
        try:
            self._flush(flush_seconds, lambda: self._interrupts > interrupts)
        finally:
            for publisher in self._all():
                publisher.stop()
            stopped_at = time.monotonic()
            for publisher in self._all():
                publisher.join(stopped_at + publisher.transport.stop_seconds - time.monotonic())

    def stats(self) -> dict[str, PublisherStats]:
        """By URL without its login."""
        stats: dict[str, PublisherStats] = {}
        for publisher in self._all():
            # Two may differ only in their logins.
            name, count = publisher.name, 1
            while name in stats:
                count += 1
                name = f"{publisher.name}~{count}"
            stats[name] = publisher.outbox.stats()
        return stats

    def _all(self) -> list[Publisher]:
        with self._lock:
            return list(self._publishers.values())

    def _flush(self, timeout_seconds: float | None, interrupted: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)

        def give_up() -> bool:
            return interrupted() or time.monotonic() >= deadline

        marks = [(publisher.outbox, publisher.outbox.sent) for publisher in self._all()]
        flushed = [outbox.flush(count, give_up) for outbox, count in marks]
        return all(flushed)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError | BrokerRefused):
        return getattr(error, "strerror", None) or str(error)
    return f"{type(error).__name__}: {error}"


def _transport_class(options: PublishOptions) -> type[Transport]:
    """Also checks what can be checked without the network."""
    if options.ca:
        try:
            ssl.create_default_context(cafile=options.ca)
        except OSError as error:
            problem = f"ca must be a file of PEM certificates: {_describe(error)}"
            raise SettingsError(f"{options.name}: {problem}") from None
    module, _, name = SCHEMES[options.scheme].transport.partition(":")
    try:
        transport: type[Transport] = getattr(import_module(module, __package__), name)
    except ImportError as error:
        raise SettingsError(
            f"publishing to {options.scheme}:// needs a client library ({error}). "
            f"Install videoinfer with its [{module.lstrip('.')}] extra."
        ) from None
    return transport
