"""The fixed pool of threads that decodes the live sources, and what else those share."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Protocol

from ..media.decode.live import LiveReader, Timer
from ..util.threads import start_thread
from .admission import AdmissionController
from .source import RuntimeContext

log = logging.getLogger(__name__)

_JOIN_SECONDS = 1.0
_TURNS_INSIDE = 8


class Turner(Protocol):
    def take_turn(self) -> None: ...


class LivePool:
    """Its threads start with the first source.

    Attributes:
        schedule: Gives a source a turn. The source sees to it that it has one at a time.
    """

    def __init__(self, shared: RuntimeContext) -> None:
        self.door = AdmissionController(least=shared.tuning.streams)
        self.pacer = Timer()
        self._shared = shared
        self._ready = queue.SimpleQueue[Turner | None]()
        self.schedule: Callable[[Turner], None] = self._ready.put
        self._threads: list[threading.Thread] = []
        self._feeds: list[LiveReader] = []
        self._stopped = False

    @property
    def waiting_sources(self) -> int:
        return self._ready.qsize()

    def adopt(self, feed: LiveReader) -> None:
        """For one thread at a time."""
        self._feeds = [*(old for old in self._feeds if not (old.ended and old.join(0))), feed]
        while len(self._threads) < min(len(self._feeds), self._shared.tuning.live_threads):
            thread = start_thread("live", self._work)
            self._threads.append(thread)

    def stop(self) -> None:
        """Begin no further turn."""
        self._stopped = True
        for feed in self._feeds:
            feed.stop()
        for _ in self._threads:
            self._ready.put(None)

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
        self.pacer.close()
        with self._shared.device.activate():
            for feed in self._feeds:
                feed.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        for feed in self._feeds:
            feed.join(max(0, deadline - time.monotonic()))
        self._feeds, self._threads = [], []
        while not self._ready.empty():
            self._ready.get()

    def _work(self) -> None:
        try:
            # A call for each turn, so that an idle thread keeps no source alive.
            while self._serve_one():
                pass
        except BaseException as error:
            self._shared.deliver(error)

    def _serve_one(self) -> bool:
        source = self._ready.get()
        if source is None or self._stopped:
            return False
        with self._shared.device.activate():
            source.take_turn()
            # Entering has a cost, but a thread that stays inside holds up recordings.
            for _ in range(_TURNS_INSIDE - 1):
                try:
                    source = self._ready.get_nowait()
                except queue.Empty:
                    break
                if source is None or self._stopped:
                    return False
                source.take_turn()
        return True
