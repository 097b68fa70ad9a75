"""Hands records to the clients of /results, and keeps the latest events for the page."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..sinks.base import ResultBatch, Sink, SinkSource
from ..sinks.jsonl import encode_lines
from .http import HttpError

MAX_CLIENTS = 32
MAX_QUEUED_RECORDS = 8192
MAX_RECORDS_PER_TURN = 512
_RECENT_EVENTS = 100
_POLL_SECONDS = 0.05
# A comment now and then keeps proxies from hanging up.
_QUIET_SECONDS = 15


@dataclass(slots=True)
class _Item:
    """A batch for clients. It is encoded once, by the first that gets to it."""

    batch: ResultBatch
    with_events: list[int]
    lines: list[bytes] | None = None


class Client:
    """One client's queue, which drops its oldest records when it is full."""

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
            while self._items and taken < MAX_RECORDS_PER_TURN:
                item, count = self._items.popleft()
                items.append(item)
                taken += count
            self.queued -= taken
            dropped, self._dropped = self._dropped, 0
        lines: list[bytes] = []
        for item in items:
            own = item.lines = item.lines or encode_lines(item.batch).splitlines()
            lines += [own[index] for index in item.with_events] if self.events_only else own
        notice = b'event: dropped\ndata: {"records":%d}\n\n' % dropped if dropped else b""
        return notice + b"".join([b"data: %b\n\n" % line for line in lines])


class SseHub(Sink):
    """The sink behind /results and the page's events. The event loop calls `listening`.

    Attributes:
        dropped: Records that slow clients have lost, in all.
    """

    def __init__(self) -> None:
        self.clients: tuple[Client, ...] = ()
        self.dropped = 0
        self.closed = False
        self._event_count = 0
        self._recent: deque[tuple[int, str, float, dict[str, Any]]] = deque(maxlen=_RECENT_EVENTS)

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        clients, extras = self.clients, batch.extras
        if not clients and not extras:
            return
        item = _Item(batch, sorted(index for index in extras if extras[index].get("events")))
        for index in item.with_events:
            assert batch.wall_times
            for event in extras[index]["events"][-_RECENT_EVENTS:]:
                self._event_count += 1
                entry = self._event_count, batch.source, batch.wall_times[index], event
                self._recent.append(entry)
        for client in clients:
            if not client.sources or batch.source in client.sources:
                count = len(item.with_events if client.events_only else batch.frames)
                if count:
                    self.dropped += client.put(item, count)

    def close(self) -> None:
        self.closed = True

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


class ResultStream(Response):
    """The response of /results. It is among the clients exactly as long as it is being sent."""

    media_type = "text/event-stream"

    def __init__(
        self, hub: SseHub, encoder: Executor, sources: Collection[str], events_only: bool
    ) -> None:
        super().__init__()
        self._hub, self._encoder = hub, encoder
        self._sources, self._events_only = sources, events_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"x-accel-buffering": "no"}
        with self._hub.listening(self._sources, events_only=self._events_only) as client:
            response = StreamingResponse(self._chunks(client), 200, headers, self.media_type)
            await response(scope, receive, send)

    async def _chunks(self, client: Client) -> AsyncIterator[bytes]:
        loop, sent_at = asyncio.get_running_loop(), -float("inf")
        while not self._hub.closed or client.queued:
            if client.queued:
                backlog = client.queued
                yield await loop.run_in_executor(self._encoder, client.take)
                sent_at = time.monotonic()
                if backlog > MAX_RECORDS_PER_TURN:
                    continue
            elif time.monotonic() - sent_at > _QUIET_SECONDS:
                yield b":\n\n"
                sent_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
