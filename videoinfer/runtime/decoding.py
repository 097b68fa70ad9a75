"""The fixed pool of threads that takes turns at reading the open files."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from ..util.threads import start_thread
from .file_source import FileSource
from .source import RuntimeContext


class DecodePool:
    """
    Args:
        sources_left: How many have a claim on the GPU's decoders.

    Attributes:
        reading_seconds: Summed over files: time spent decoding or waiting for a thread.
        stalled_seconds: Likewise, time spent waiting for credits.
    """

    def __init__(self, shared: RuntimeContext, sources_left: Callable[[], int]) -> None:
        self.reading_seconds = 0.0
        self.stalled_seconds = 0.0
        self._shared, self._sources_left = shared, sources_left
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[FileSource] = deque()
        # For each open file, since when it has been waiting for credits.
        self._open: dict[FileSource, float | None] = {}
        self._ready: deque[FileSource] = deque()
        # The open files that wait for a compiler.
        self._parked: set[FileSource] = set()
        self._unconsumed = 0
        self._closed = False
        self._threads: list[threading.Thread] = []

    def add(self, file: FileSource) -> None:
        with self._changed:
            self._waiting.append(file)
            if len(self._threads) < self._shared.tuning.decode_threads:
                thread = start_thread("decoder", self._work)
                self._threads.append(thread)
            self._changed.notify()

    def notice(self, file: FileSource, last: bool) -> None:
        """The file may have room again. `last` means that its end has been consumed."""
        with self._changed:
            if last:
                self._unconsumed -= 1
                self._changed.notify()
            if (stalled_since := self._open.get(file)) is not None and file.has_room:
                self.stalled_seconds += time.monotonic() - stalled_since
                self._open[file] = None
                self._parked.discard(file)
                self._ready.append(file)
                self._changed.notify()

    def stop(self) -> None:
        """Begin no further turn."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
        with self._shared.device.activate():
            for file in self._open:
                file.close_input()
            self._open.clear()
            self._ready.clear()
            self._parked.clear()
            self._waiting.clear()
            if self._shared.decoders:
                self._shared.decoders.close()

    def _work(self) -> None:
        try:
            while file := self._next():
                started = time.monotonic()
                with self._shared.device.activate():
                    more = file.turn(max(1, self._sources_left()))
                self._put_back(file, more, started)
        except BaseException as error:
            self._shared.deliver(error)

    def _next(self) -> FileSource | None:
        with self._changed:
            while not self._closed:
                limit = self._shared.tuning.open_sources
                # Parked files give up their places, but not without end: each keeps its decoder.
                places = limit + min(len(self._parked), limit)
                # Files shorter than their credits end at once, and would otherwise pile up.
                if self._waiting and len(self._open) < places and self._unconsumed < 4 * limit:
                    self._unconsumed += 1
                    file = self._waiting.popleft()
                    self._open[file] = None
                    return file
                if self._ready:
                    return self._ready.popleft()
                self._changed.wait()
            return None

    def _put_back(self, file: FileSource, more: bool, started: float) -> None:
        # Nobody needs waking: this thread is about to look for work itself.
        with self._changed:
            now = time.monotonic()
            self.reading_seconds += now - started
            if not more:
                del self._open[file]
            elif file.has_room:
                self._ready.append(file)
            else:
                self._open[file] = now
                if file.awaits_compiler:
                    self._parked.add(file)
