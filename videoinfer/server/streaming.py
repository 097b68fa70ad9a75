"""The response of /results."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Executor

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .broadcast import MAX_RECORDS_A_TURN, Client
from .service import Service

_POLL_SECONDS = 0.05
# A comment now and then keeps proxies from hanging up.
_QUIET_SECONDS = 15


class ResultStream(Response):
    """Holds its place among the clients for exactly as long as it is being sent."""

    media_type = "text/event-stream"

    def __init__(
        self, service: Service, encoder: Executor, sources: Collection[str], events_only: bool
    ) -> None:
        super().__init__()
        self._service = service
        self._encoder = encoder
        self._sources = sources
        self._events_only = events_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        broadcast, headers = self._service.broadcast, {"x-accel-buffering": "no"}
        with broadcast.listening(self._sources, events_only=self._events_only) as client:
            response = StreamingResponse(self._chunks(client), 200, headers, self.media_type)
            await response(scope, receive, send)

    async def _chunks(self, client: Client) -> AsyncIterator[bytes]:
        loop, sent_at = asyncio.get_running_loop(), -float("inf")
        while not self._service.over.is_set() or client.queued:
            if client.queued:
                backlog = client.queued
                yield await loop.run_in_executor(self._encoder, client.take)
                sent_at = time.monotonic()
                if backlog > MAX_RECORDS_A_TURN:
                    continue
            elif time.monotonic() - sent_at > _QUIET_SECONDS:
                yield b":\n\n"
                sent_at = time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
