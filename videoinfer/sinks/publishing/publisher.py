"""A publisher: one destination's queue, and a thread that reconnects."""

import logging
import ssl
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from ...errors import SettingsError
from ...util.backoff import Backoff
from ...util.threads import start_thread
from ..base import ResultBatch
from .messages import messages_for
from .options import SCHEMES, PublishOptions
from .outbox import POLL_SECONDS, Outbox
from .spool import EventSpool
from .status import BrokerRefused, BrokerStatus, LoginRefused
from .transport import Transport

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 5.0
_REFUSED_LOGIN_SECONDS = 120.0
# Frames that were read before a reload still come to the publishers of the old graph.
_QUIET_SECONDS = 1.0
_RETIRED_FLUSH_SECONDS = 10.0
_CLOSING_SYNC_SECONDS = 0.2


class Publisher:
    """Sends records to one destination, from a thread of its own. Made by `Publishers.open`.

    Attributes:
        retired: Its thread ends once it has nothing to do. A late `send` starts another.
    """

    def __init__(
        self, options: PublishOptions, interrupted: Callable[[], bool], out: Path | None
    ) -> None:
        self.name, self.destination = options.name, options.destination
        self.retired = False
        self.options = options
        self._interrupted = interrupted
        self.transport = _transport_class(options)
        self._status = BrokerStatus(self.name, stores_events=bool(out))
        self.spool = EventSpool(out, options) if out else None
        self.outbox = Outbox(options.queue, self._status, self._start_thread, self.spool)
        self._thread: threading.Thread | None = None
        self._released = False

    def send(self, records: ResultBatch, *, wait: bool, seed: bytes | None = None) -> None:
        """Queue a copy of each frame's record. If full, `wait` for room or else drop the oldest.

        With a spool, events are on disk when it returns. `seed` is as for `messages_for`.
        """
        if messages := messages_for(records, self.options, wait, seed):
            self.outbox.put(messages, self._interrupted)

    @property
    def is_idle(self) -> bool:
        return not (self._thread and self._thread.is_alive())

    def stop(self) -> None:
        self.outbox.sweep()
        if left := self.outbox.close():
            log.warning("%s: closing with %d messages undelivered", self.name, left)
        if spool := self.spool:
            deadline = time.monotonic() + _CLOSING_SYNC_SECONDS
            spool.sync(lambda: time.monotonic() > deadline)
            with spool.lock:
                if spool.folders and (count := self.outbox.stored):
                    text = "%s: %d events wait in %s for the next run"
                    log.warning(text, self.name, count, spool.path)
                spool.release(spool.folders)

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
            transport = self.transport(self.options, self.outbox, self._should_stop)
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
            self._pause(max(delay(), transport.retry_seconds), refused)
        self._status.connected = False

    def _pause(self, seconds: float, refused: bool) -> None:
        """While the broker refuses the connection, only stored events wait."""
        deadline = time.monotonic() + seconds
        while not self._should_stop() and time.monotonic() < deadline:
            if refused:
                self.outbox.fail_unstored()
            else:
                time.sleep(POLL_SECONDS)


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
