"""Keeps a pipeline's records for the server's clients, as far as any wants them."""

import threading
import time
from collections import Counter, deque
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct

from ..results import encoder
from ..sinks.base import ResultBatch, Sink, SinkSource
from ..sinks.history import CameraHistory
from ..sinks.jsonl import encode_lines

RECENT_EVENTS = 100
# For one source, if nobody comes for them.
_MAX_WAITING_BATCHES = 1000
_SAMPLE_SECONDS = 30.0


class Interest(Struct, frozen=True):
    """The records that clients want between them: all, those of some sources, those with events."""

    everything: bool = False
    sources: frozenset[str] = frozenset()
    events: bool = False


class EncodedRecords(Struct):
    """Some of a source's records, the places of those with events, and how many were lost."""

    source: str
    lines: list[bytes]
    with_events: list[int]
    dropped: int


class EncodedEvent(Struct):
    """An event for the page, as JSON."""

    source: str
    wall_time: float
    frame: int
    event: bytes


class RecordFeed(Sink):
    """The sink behind /results and the page's events. Whoever takes them encodes them."""

    def __init__(self) -> None:
        self.interest = Interest()
        self._lock = threading.Lock()
        self._waiting: dict[str, list[ResultBatch]] = {}
        self._dropped = Counter[str]()
        self._events: deque[tuple[str, float, int, dict[str, Any]]] = deque(maxlen=RECENT_EVENTS)

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        interest, name = self.interest, batch.source
        is_wanted = interest.everything or name in interest.sources
        for index in _with_events(batch) if batch.extras else ():
            assert batch.wall_times
            is_wanted |= interest.events
            events = batch.extras[index]["events"][-RECENT_EVENTS:]
            where = name, batch.wall_times[index], batch.frames[index]
            with self._lock:
                self._events.extend((*where, event) for event in events)
        if is_wanted:
            with self._lock:
                waiting = self._waiting.setdefault(name, [])
                waiting.append(batch)
                if len(waiting) > _MAX_WAITING_BATCHES:
                    self._dropped[name] += len(waiting.pop(0).frames)

    def take_records(self) -> list[EncodedRecords]:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
            dropped, self._dropped = self._dropped, Counter()
        taken = [EncodedRecords(name, [], [], dropped[name]) for name in waiting]
        for records in taken:
            for batch in waiting[records.source]:
                records.with_events += [len(records.lines) + at for at in _with_events(batch)]
                records.lines += encode_lines(batch).splitlines()
        return taken

    def take_events(self) -> list[EncodedEvent]:
        with self._lock:
            events = list(self._events)
            self._events.clear()
        return [EncodedEvent(*own[:3], encoder.encode(own[3])) for own in events]


def _with_events(batch: ResultBatch) -> list[int]:
    return sorted(index for index, extra in batch.extras.items() if extra.get("events"))


class HistorySampler(Sink):
    """Gives cameras a history where there is no folder, for a new URL or worker to go on from.

    It sees only the latest batch with objects each time that it is asked. The ids that are skipped
    after a crash cover those that it misses.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: dict[SinkSource, ResultBatch] = {}
        self._histories = WeakKeyDictionary[SinkSource, CameraHistory]()
        self._due = 0.0

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        if batch.extras or (batch.ends and batch.ends[-1]):
            self._latest[source] = batch

    def end(self, source: SinkSource) -> None:
        self.history(source)

    def keep_up(self) -> None:
        """Call it now and then, since nobody may ask for hours."""
        if time.monotonic() > self._due:
            self._due = time.monotonic() + _SAMPLE_SECONDS
            for source in list(self._latest):
                self.history(source)

    def history(self, source: SinkSource) -> CameraHistory:
        """A copy, without its report. Safe from any thread."""
        with self._lock:
            history = self._histories.get(source, source.history)
            if batch := self._latest.pop(source, None):
                history = self._histories[source] = deepcopy(history)
                history.add(batch.objects, batch.extras, batch.totals)
            return history
