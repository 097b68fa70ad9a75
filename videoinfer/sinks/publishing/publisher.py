"""One destination: its queue, and the thread that connects to it again and again."""

from __future__ import annotations

import logging
import random
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from ...errors import SettingsError
from ...util.threads import start_thread
from ..base import ResultBatch
from .health import Health
from .messages import messages_for
from .options import PublishOptions
from .outbox import SLICE_SECONDS, Outbox
from .transport import LoginRefused, Refused, Transport

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 5.0
_REFUSED_LOGIN_SECONDS = 120.0
# Frames that were read before a reload still come to the publishers of the old graph.
_QUIET_SECONDS = 1.0
_RETIRED_FLUSH_SECONDS = 10.0


class Publisher:
    """Made by `Publishers.open`.

    Attributes:
        retired: Its thread ends once it has nothing to do. A late `send` starts another.
    """

    def __init__(self, options: PublishOptions, interrupted: Callable[[], bool]) -> None:
        self.name = options.name
        self.retired = False
        self._options = options
        self._interrupted = interrupted
        self._link = _link_class(options)
        self._health = Health(self.name)
        self.outbox = Outbox(options.queue, self._health, self._start_thread)
        self._thread: threading.Thread | None = None
        self._left = False

    def send(self, records: ResultBatch, *, wait: bool) -> None:
        """Queue a copy of the records, one message for each frame.

        Args:
            wait: With a full queue, wait for room. Otherwise the oldest message is dropped.
        """
        if messages := messages_for(records, self._options, wait):
            self.outbox.put(messages, self._interrupted)

    @property
    def is_idle(self) -> bool:
        return not (self._thread and self._thread.is_alive())

    def report(self) -> dict[str, Any]:
        health = self._health
        return {
            "connected": health.connected,
            **self.outbox.counts(),
            "connection_failures": health.connection_failures,
            "last_error": health.last_error,
        }

    def stop(self) -> None:
        if left := self.outbox.close():
            log.warning("%s: closing with %d messages undelivered", self.name, left)

    def join(self, timeout_seconds: float) -> None:
        if self._thread:
            self._thread.join(timeout_seconds)

    def _start_thread(self) -> None:
        thread = start_thread("publish", self._run, self._thread)
        self._thread = thread

    def _ending(self) -> bool:
        if self.retired and not self._left:
            self._left = self.outbox.leave(_QUIET_SECONDS, _RETIRED_FLUSH_SECONDS)
        return self._left or self.outbox.closed

    def _run(self, previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        self._left, delay = False, _FIRST_RETRY_SECONDS
        while not self._ending():
            link = self._link(self._options, self.outbox, self._health, self._ending)
            started, refused, least = time.monotonic(), False, 0.0
            try:
                link.run()
            except Exception as error:
                # What is not the network's doing would recur, and must not hang a job either.
                lasting = not isinstance(error, OSError)
                if not self._ending():
                    refused = self._health.failed(_describe(error), refused=lasting)
                if refused and isinstance(error, LoginRefused):
                    least = _REFUSED_LOGIN_SECONDS
            self.outbox.put_back()
            if link.answers or time.monotonic() - started > 3 * _LAST_RETRY_SECONDS:
                delay = _FIRST_RETRY_SECONDS
            self._pause(max(least, delay * random.uniform(0.8, 1)), refused)
            delay = min(2 * delay, _LAST_RETRY_SECONDS)
        self._health.connected = False

    def _pause(self, seconds: float, refused: bool) -> None:
        deadline = time.monotonic() + seconds
        while not self._ending() and time.monotonic() < deadline:
            if refused:
                self.outbox.settle(self.outbox.take(self._options.queue), delivered=False)
                self.outbox.rest()
            else:
                time.sleep(SLICE_SECONDS)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError | Refused):
        return getattr(error, "strerror", None) or str(error)
    return f"{type(error).__name__}: {error}"


def _link_class(options: PublishOptions) -> type[Transport]:
    """Also checks what can be checked without the network."""
    if options.ca:
        try:
            ssl.create_default_context(cafile=options.ca)
        except OSError as error:
            problem = f"ca must be a file of PEM certificates: {_describe(error)}"
            raise SettingsError(f"{options.name}: {problem}") from None
    try:
        if options.scheme == "kafka":
            from .kafka import KafkaTransport

            return KafkaTransport
        from .mqtt import MqttTransport

        return MqttTransport
    except ImportError:
        package, extra = (
            ("confluent-kafka", "kafka") if options.scheme == "kafka" else ("paho-mqtt 2", "mqtt")
        )
        raise SettingsError(
            f"publishing to {options.scheme}:// needs {package}. "
            f"Install videoinfer with its [{extra}] extra."
        ) from None
