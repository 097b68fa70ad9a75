"""Puts progress on the disk from a thread of its own, since waiting for a disk would slow a job.

Note [The order of storing]: results reach the disk and the brokers, then comes the ledger that
accounts for them, and only then does a file get its finished name. So after a crash or a power cut
the ledger never claims more than there is, and what lies beyond is cut off and made again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection

from ..sinks.output_dir import OutputDir
from ..util.threads import start_thread
from .checkpoint_store import SourceEntry

# Past this the job waits for the disk. It also bounds the time that a stop takes.
_MAX_WAITING = 64


class CheckpointWriter:
    """
    Args:
        store: Returns when the entries are in the ledger.
        published: Waits until the brokers have all the results so far. False if they may not.
        on_error: Called once, on its thread; nothing more is stored after that.
    """

    def __init__(
        self,
        folder: OutputDir,
        store: Callable[[Collection[SourceEntry]], None],
        published: Callable[[], bool],
        on_error: Callable[[], None],
    ) -> None:
        self.error: Exception | None = None
        self._unstored: dict[str, SourceEntry] = {}
        self._published = published
        self._folder = folder
        self._enter = store
        self._on_error = on_error
        self._changed = threading.Condition()
        self._waiting: list[SourceEntry] = []
        self._at_brokers = self._closing = False
        self._thread = start_thread("keeper", self._work)

    def keep(self, entry: SourceEntry) -> None:
        """Its results must have been written."""
        with self._changed:
            # Cameras share the caller's thread. A broker's own queue bounds what waits for it.
            self._changed.wait_for(lambda: len(self._waiting) < _MAX_WAITING or self._at_brokers)
            self._waiting.append(entry)
            self._changed.notify_all()

    def close(self) -> None:
        """Store what is waiting."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                self._unstored |= {entry.name: entry for entry in self._waiting}
                self._waiting, self._at_brokers, is_last = [], True, self._closing
                self._changed.notify_all()
            is_ready = self._unstored and not self.error and self._published()
            self._at_brokers = False
            if is_ready:
                try:
                    self._store(self._unstored)
                    self._unstored = {}
                except Exception as error:
                    self.error = error
                    self._on_error()

    def _store(self, entries: dict[str, SourceEntry]) -> None:
        for name, entry in entries.items():
            with_video = bool(entry.checkpoint and entry.checkpoint.video_bytes is not None)
            if entry.checkpoint or entry.finished:
                self._folder.make_durable(name, with_video=with_video)
        self._enter(entries.values())
        for name, entry in entries.items():
            if entry.finished:
                self._folder.mark_finished(name)
