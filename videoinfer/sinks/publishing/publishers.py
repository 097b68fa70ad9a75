"""All the publishers of one pipeline."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from .options import PublishOptions
from .publisher import Publisher

# Only a name lookup takes longer. It cannot be interrupted, and its thread ends when it returns.
_JOIN_SECONDS = 5.0
_MAX_RETIRED = 100


class Publishers:
    """Thread-safe. Nothing is imported or started until the first `open`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The last retired ones stay, without thread or connection, for their counts.
        self._publishers: dict[PublishOptions, Publisher] = {}
        self._interrupts = 0
        self._closed = False

    def open(self, options: PublishOptions) -> Publisher:
        """The one publisher for these options. It connects in the background.

        Raises:
            SettingsError: If the client library is missing, or the CA file is not one.
        """
        with self._lock:
            if options not in self._publishers:
                self._publishers[options] = Publisher(options, lambda: self._interrupts > 0)
            publisher = self._publishers[options]
            publisher.retired = False
            if self._closed:
                publisher.stop()
            publisher.outbox.open()
            return publisher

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

        What a broker refused, and what was dropped of live sources, shows only in `report`. Once a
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
            deadline = time.monotonic() + _JOIN_SECONDS
            for publisher in self._all():
                publisher.join(deadline - time.monotonic())

    def report(self) -> dict[str, dict[str, Any]]:
        """By URL without its login. In each, sent = delivered + dropped + errors + queued."""
        reports: dict[str, dict[str, Any]] = {}
        for publisher in self._all():
            # Two that differ only in their logins.
            name, twins = publisher.name, 1
            while name in reports:
                twins += 1
                name = f"{publisher.name}~{twins}"
            reports[name] = publisher.report()
        return reports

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
