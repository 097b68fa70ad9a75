"""The response of /results."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Executor

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .http import answers
from .service import Service
from .sse import MAX_RECORDS_PER_TURN, Client

_POLL_SECONDS = 0.05
# A comment now and then keeps proxies from hanging up.
_QUIET_SECONDS = 15


class ResultStream(Response):
    """The response of /results. It is among the clients exactly as long as it is being sent."""

    media_type = "text/event-stream"

    def __init__(
        self, service: Service, encoder: Executor, sources: Collection[str], events_only: bool
    ) -> None:
        super().__init__()
        self._hub, self._shards, self._encoder = service.sse, service.shards, encoder
        self._sources, self._events_only = sources, events_only

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {"x-accel-buffering": "no"}
        hub, shards = self._hub, self._shards
        try:
            with hub.listening(self._sources, events_only=self._events_only) as client:
                # So that it has every record from when it gets the headers.
                await answers(shards.listen(hub.interest))
                response = StreamingResponse(self._chunks(client), 200, headers, self.media_type)
                await response(scope, receive, send)
        finally:
            shards.listen(hub.interest)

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
