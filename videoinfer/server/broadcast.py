"""Hands records to the clients of /results, and keeps the latest events for the page."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..results import Result
from ..sinks.base import ResultBatch
from ..sinks.jsonl import encode_lines
from .refusal import HttpError

MAX_CLIENTS = 32
MAX_QUEUED_RECORDS = 8192
MAX_RECORDS_A_TURN = 512
_RECENT_EVENTS = 100


def encode_result(result: Result) -> bytes:
    """Its record, as in a file of results but without the line's end."""
    further = "attributes", "segmentation", "events", "error"
    extras = {name: value for name in further if (value := getattr(result, name))}
    records = ResultBatch(
        result.source,
        [result.frame],
        [result.time],
        result.width,
        result.height,
        result.objects,
        [len(result.objects)],
        {0: extras},
        result.revision,
        None if result.wall_time is None else [result.wall_time],
    )
    return encode_lines(records).rstrip()


@dataclass(slots=True)
class _Item:
    """Encoded once, by the first client that gets to it."""

    records: ResultBatch
    with_events: list[int]
    lines: list[bytes] | None = None


class Client:
    """A queue that drops its oldest records when it is full."""

    def __init__(self, sources: Collection[str], events_only: bool) -> None:
        self.sources = frozenset(sources)
        self.events_only = events_only
        self.queued = 0
        self._dropped = 0
        self._lock = threading.Lock()
        self._items: deque[tuple[_Item, int]] = deque()

    def put(self, item: _Item, count: int) -> int:
        """Returns how many records had to go."""
        dropped = 0
        with self._lock:
            self._items.append((item, count))
            self.queued += count
            while self.queued - dropped > MAX_QUEUED_RECORDS:
                dropped += self._items.popleft()[1]
            self.queued -= dropped
            self._dropped += dropped
        return dropped

    def take(self) -> bytes:
        """The next records as server-sent events, after a notice of any that were dropped."""
        items, taken = [], 0
        with self._lock:
            while self._items and taken < MAX_RECORDS_A_TURN:
                item, count = self._items.popleft()
                items.append(item)
                taken += count
            self.queued -= taken
            dropped, self._dropped = self._dropped, 0
        lines: list[bytes] = []
        for item in items:
            own = item.lines = item.lines or encode_lines(item.records).splitlines()
            lines += [own[index] for index in item.with_events] if self.events_only else own
        notice = b'event: dropped\ndata: {"records":%d}\n\n' % dropped if dropped else b""
        return notice + b"".join([b"data: %b\n\n" % line for line in lines])


class SseHub:
    """The consumer calls `offer`, and the event loop `listening`.

    Attributes:
        dropped: Records that slow clients have lost, in all.
    """

    def __init__(self) -> None:
        self.clients: tuple[Client, ...] = ()
        self.dropped = 0
        self._event_count = 0
        self._recent: deque[tuple[int, str, float, dict[str, Any]]] = deque(maxlen=_RECENT_EVENTS)

    def offer(self, records: ResultBatch) -> None:
        clients, extras = self.clients, records.extras
        if not clients and not extras:
            return
        item = _Item(records, sorted(index for index in extras if extras[index].get("events")))
        for index in item.with_events:
            assert records.wall_times
            for event in extras[index]["events"][-_RECENT_EVENTS:]:
                self._event_count += 1
                entry = self._event_count, records.source, records.wall_times[index], event
                self._recent.append(entry)
        for client in clients:
            if not client.sources or records.source in client.sources:
                count = len(item.with_events if client.events_only else records.frames)
                if count:
                    self.dropped += client.put(item, count)

    def recent_events(self, after: int) -> list[dict[str, Any]]:
        """Those with a higher number, the oldest first."""
        return [
            {"number": number, "source": source, "wall_time": wall_time, "event": event}
            for number, source, wall_time, event in self._recent.copy()
            if number > after
        ]

    @contextmanager
    def listening(self, sources: Collection[str], *, events_only: bool) -> Iterator[Client]:
        if len(self.clients) >= MAX_CLIENTS:
            raise HttpError(429, f"at most {MAX_CLIENTS} clients may read results at once")
        client = Client(sources, events_only)
        self.clients += (client,)
        try:
            yield client
        finally:
            self.clients = tuple(other for other in self.clients if other is not client)
