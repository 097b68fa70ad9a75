"""The sink that enters files' progress in the ledger.

Note [The order of storing]: results reach the disk and the brokers, then comes the ledger that
accounts for them, and only then does a file get its finished name. So after a crash or a power cut
the ledger never claims more than there is, and what lies beyond is cut off and made again.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from ..sinks.base import Sink, SinkSource
from ..sinks.checkpoint import Checkpoint, encrypt
from ..sinks.clips import ClipSink
from ..sinks.index.sink import IndexSink
from ..sinks.jsonl import JsonlSink
from ..sinks.output_dir import OutputDir
from ..stats import STOPPED, SourceStats
from ..util.threads import start_thread
from .checkpoint_store import SourceEntry

# Past this the job waits for the disk. It also bounds the time that a stop takes.
_MAX_WAITING = 64
# The last frames of a file that is still being written may be incomplete or out of order.
_UNSAFE_FRAMES = 32
_RECENT_CHECKPOINTS = 8
# Of a file's records. That takes some minutes of video, and less is soon read again.
_MAX_VIEWS_SHARE = 0.01


def is_whole(source: SinkSource) -> bool:
    """Whether a source that has ended will be entered as finished."""
    return source.finished and not source.spec.is_live and source.consumed > 0


def _is_worth_keeping(point: SourceEntry) -> bool:
    """Whether to keep it in the ledger for good, in case a finished file grows."""
    if not (own := point.checkpoint):
        return False
    # The packets of clips take megabytes for every file, and an open track's views more than its
    # entry in the index.
    is_small = len(own.sinks.get(IndexSink.verb, b"")) <= _MAX_VIEWS_SHARE * point.size
    return bool(own.resume_point.joined) or (ClipSink.verb not in own.sinks and is_small)


class CheckpointWriter(Sink):
    """Makes an entry of each checkpoint and end, and stores it from a thread of its own.

    Args:
        jsonl: The sink whose files the entries account for. It must get each end after this one.
        store: Returns when the entries are in the ledger.
        published: Waits until the brokers have all the results so far. False if they may not.
        on_error: Called once, on its thread, when `close` has something to raise.
    """

    def __init__(
        self,
        folder: OutputDir,
        jsonl: JsonlSink,
        store: Callable[[Collection[SourceEntry]], None],
        published: Callable[[], bool],
        on_error: Callable[[], None],
    ) -> None:
        self._folder, self._jsonl = folder, jsonl
        self._enter, self._published, self._on_error = store, published, on_error
        self._starts: dict[str, SourceEntry] = {}
        # For each file, its latest entries, each with the frames that it covers.
        self._recent: dict[str, deque[tuple[int, SourceEntry]]] = {}
        self._error: Exception | None = None
        self._unstored: dict[str, SourceEntry] = {}
        self._changed = threading.Condition()
        self._waiting: list[SourceEntry] = []
        self._at_brokers = self._closing = False
        self._thread = start_thread("checkpoints", self._work)

    def expect(self, entry: SourceEntry) -> None:
        """A file is about to be read from where this entry leaves off."""
        self._starts[entry.name] = entry

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        # From one at the end, a file that has grown would give nothing more.
        if checkpoint.resume_point.ended:
            return
        counts, lost = checkpoint.counts, checkpoint.resume_point.lost
        stats = source.stats().cut_short(f"{source.name}: {STOPPED}")
        stats.frames = counts.entered + counts.skipped + lost
        stats.failed, stats.skipped = counts.errors + lost, counts.skipped
        entry = self._entry(source, stats, checkpoint=encrypt(checkpoint, source.spec.params))
        recent = self._recent.setdefault(source.name, deque(maxlen=_RECENT_CHECKPOINTS))
        recent.append((stats.frames, entry))
        # No earlier one than the last safe one is needed, and with clips each holds megabytes.
        while len(recent) > 1 and recent[1][0] <= stats.frames - _UNSAFE_FRAMES:
            recent.popleft()
        self._queue(entry)

    def end(self, source: SinkSource) -> None:
        if source.spec.is_live:
            return
        recent, stats = self._recent.pop(source.name, ()), source.stats()
        safe = [entry for frames, entry in recent if frames <= stats.frames - _UNSAFE_FRAMES]
        point = safe[-1] if safe else self._starts[source.name]
        if is_whole(source):
            resume_point = point if _is_worth_keeping(point) else None
            changes = {"checkpoint": None, "resume_point": resume_point}
            self._queue(self._entry(source, stats, finished=True, **changes))
        elif stats.status == "failed" and not point.checkpoint:
            # For `videoinfer report`: this run's summary may come late, never, or be replaced.
            self._queue(replace(point, report=stats))
        elif recent:
            self._queue(point)
        del self._starts[source.name]

    def _entry(self, source: SinkSource, stats: SourceStats, **changes: Any) -> SourceEntry:
        name, jsonl = source.name, self._jsonl
        changes |= {"size": jsonl.file(name).size, "labels": dict(jsonl.label_counts[name])}
        start, stamp = self._starts[name], source.signature
        # The sink writes a thumbnail for each entry, and has flushed those up to here.
        changes["has_entries"] = start.has_entries or self._folder.has_thumbnails(name)
        if stamp and start.earlier_stamp and len(stamp.placed) >= len(start.earlier_stamp.placed):
            changes["earlier_stamp"] = None
        return replace(start, stamp=stamp, report=stats, **changes)

    def _queue(self, entry: SourceEntry) -> None:
        with self._changed:
            # Cameras share the caller's thread. A broker's own queue bounds what waits for it.
            self._changed.wait_for(lambda: len(self._waiting) < _MAX_WAITING or self._at_brokers)
            self._waiting.append(entry)
            self._changed.notify_all()

    def close(self) -> None:
        """Store what is waiting. Raises OutputError, once, if some of it could not be stored."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def _work(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                self._unstored |= {entry.name: entry for entry in self._waiting}
                self._waiting, self._at_brokers, is_last = [], True, self._closing
                self._changed.notify_all()
            is_ready = self._unstored and not self._error and self._published()
            self._at_brokers = False
            if is_ready:
                try:
                    self._store(self._unstored)
                    self._unstored = {}
                except Exception as error:
                    self._error = error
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
