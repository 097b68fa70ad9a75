"""Hands records to the clients of /results, and keeps the latest events for the page."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from .errors import HttpError
from .feed import RECENT_EVENTS, EncodedEvent, EncodedRecords, Interest

MAX_CLIENTS = 32
MAX_QUEUED_RECORDS = 8192
MAX_RECORDS_PER_TURN = 512


class Client:
    """One client's queue, which drops its oldest records when it is full."""

    def __init__(self, sources: Collection[str], events_only: bool) -> None:
        self.sources = frozenset(sources)
        self.events_only = events_only
        self._dropped = 0
        self._lock = threading.Lock()
        self._lines: deque[bytes] = deque()

    def put(self, lines: list[bytes], dropped: int) -> int:
        """`dropped` were lost before they came here. Returns how many are lost with those."""
        with self._lock:
            self._lines += lines
            while len(self._lines) > MAX_QUEUED_RECORDS:
                self._lines.popleft()
                dropped += 1
            self._dropped += dropped
        return dropped

    @property
    def queued(self) -> int:
        return len(self._lines)

    def take(self) -> bytes:
        """The next records as server-sent events, after a notice of any that were dropped."""
        with self._lock:
            lines = [self._lines.popleft() for _ in range(min(self.queued, MAX_RECORDS_PER_TURN))]
            dropped, self._dropped = self._dropped, 0
        notice = b'event: dropped\ndata: {"records":%d}\n\n' % dropped if dropped else b""
        return notice + b"".join([b"data: %b\n\n" % line for line in lines])


class SseHub:
    """Takes what the shards send for /results and the page. The event loop calls `listening`.

    Attributes:
        dropped: Records that slow clients have lost, in all.
    """

    def __init__(self) -> None:
        self.clients: tuple[Client, ...] = ()
        self.dropped = 0
        self.closed = False
        self._lock = threading.Lock()
        self._event_count = 0
        self._recent: deque[tuple[int, EncodedEvent]] = deque(maxlen=RECENT_EVENTS)

    @property
    def interest(self) -> Interest:
        whole = [client.sources for client in self.clients if not client.events_only]
        return Interest(not all(whole), frozenset().union(*whole), len(whole) < len(self.clients))

    def add_records(self, batches: Iterable[EncodedRecords]) -> None:
        for records in batches:
            for client in self.clients:
                if not client.sources or records.source in client.sources:
                    lines = records.lines
                    if client.events_only:
                        lines = [lines[index] for index in records.with_events]
                    if dropped := client.put(lines, records.dropped):
                        with self._lock:
                            self.dropped += dropped

    def add_events(self, events: Iterable[EncodedEvent]) -> None:
        with self._lock:
            for event in events:
                self._event_count += 1
                self._recent.append((self._event_count, event))

    def close(self) -> None:
        self.closed = True

    def recent_events(self, after: int) -> list[dict[str, Any]]:
        """Those with a higher number, the oldest first."""
        with self._lock:
            recent = [(number, own) for number, own in self._recent if number > after]
        return [
            {"number": number, "source": own.source, "wall_time": own.wall_time}
            | {"frame": own.frame, "event": msgspec.Raw(own.event)}
            for number, own in recent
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
