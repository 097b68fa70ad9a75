"""Publishes files' results on their way to the consumer, who must not wait for a broker."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from ..util.threads import start_thread
from .source import Delivery


class Relay:
    """A file waits for its brokers because its credits are held up here. Thread-safe."""

    def __init__(self, deliver: Callable[[Delivery | BaseException], None]) -> None:
        self._deliver = deliver
        self._waiting = queue.SimpleQueue[Delivery | None]()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def put(self, delivery: Delivery) -> None:
        self._waiting.put(delivery)
        with self._lock:
            if not self._thread:
                self._thread = start_thread("relay", self._work)

    def close(self) -> None:
        """Call it when nothing more can be put, and the publishers have been interrupted."""
        self._waiting.put(None)
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        try:
            while self._pass_on(self._waiting.get()):
                pass
        except BaseException as error:
            self._deliver(error)

    def _pass_on(self, delivery: Delivery | None) -> bool:
        if delivery:
            if delivery.records and not delivery.source.settled:
                for publisher in delivery.publishers:
                    publisher.send(delivery.records, wait=True)
            delivery.publishers = ()
            self._deliver(delivery)
        return delivery is not None
