"""The routes for past events and their pictures. Their docstrings go into OpenAPI."""

import math
import os
import re
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from datetime import datetime
from typing import Annotated, Any, BinaryIO

import msgspec
from fastapi import APIRouter, Query, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from ..sources.names import THUMBNAIL_STEM, THUMBNAILS_ENDING
from ..util.timezones import zone_named
from .api import json_response
from .errors import HttpError
from .event_index import EventKey, EventQuery
from .http import Pools, answers, on
from .past_events import FoundEvents
from .service import Service

MAX_EVENTS = 1000
_MAX_SECONDS = 1e11
_CHUNK_BYTES = 2**18
_MEDIA_TYPES = {".jpg": "image/jpeg", ".mp4": "video/mp4"}
_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})", re.IGNORECASE)
_CURSOR = re.compile(r"(-?[0-9]{1,18})_([0-9]{1,18})_([0-9]{1,18})_([0-9]{1,18})")
_FILE_THUMBNAIL = re.compile(rf"(.+){re.escape(THUMBNAILS_ENDING)}/{THUMBNAIL_STEM}\.jpg")
_TIME = "Seconds since 1970, or ISO 8601."

Names = Annotated[list[str] | None, Query(description="Only these. May be repeated.")]


def evidence_routes(service: Service, pools: Pools) -> APIRouter:
    router, past = APIRouter(), service.past_events

    @router.get("/events")
    async def events(
        source: Names = None,
        type: Names = None,
        start: Annotated[str, Query(description=f"From this time on. {_TIME}")] = "",
        end: Annotated[str, Query(description=f"Before this time. {_TIME}")] = "",
        limit: Annotated[int, Query(ge=1, le=MAX_EVENTS, description="At most so many.")] = 100,
        cursor: Annotated[str, Query(description="The `next` of the answer before.")] = "",
    ) -> Response:
        """Live sources' past events, the newest first. `next` is null if there are no more."""
        zone = service.config.timezone
        start_ms = _milliseconds("start", start or str(-_MAX_SECONDS), zone)
        before = _milliseconds("end", end or str(_MAX_SECONDS), zone), 0, 0, 0
        if cursor:
            before = min(before, _key(cursor))
        sources, types = (set(names or ()) - {""} for names in (source, type))
        query = EventQuery(sources, types, start_ms, before, limit + 1)
        if not past:
            await answers(service.shards.refresh())

        def respond() -> Response:
            found = past.find(query) if past else _recent(service, query)
            following = "_".join(map(str, found[limit - 1][0])) if len(found) > limit else None
            answer: dict[str, Any] = {"events": [e for _, e in found[:limit]], "next": following}
            if past and not past.is_complete.is_set():
                answer["indexing"] = True
            return json_response(answer)

        return await on(service.queries, respond)

    content: dict[str, Any] = {kind: {} for kind in _MEDIA_TYPES.values()}

    @router.head("/files/{path:path}", include_in_schema=False)
    @router.get(
        "/files/{path:path}", response_class=Response, responses={200: {"content": content}}
    )
    async def files(path: str, request: Request) -> Response:
        """A hit's thumbnail, or a live source's crop, clip or recording, by its path."""
        media_type = _MEDIA_TYPES.get(path[-4:])

        def opened() -> BinaryIO | None:
            return past.files.open(path) if past and _is_served(service, path) else None

        if not (media_type and (file := await on(service.reads, opened))):
            raise HttpError(404, "there is no such crop, thumbnail, clip or recording")
        return _FileRange(file, media_type, request, service.reads)

    return router


def _is_served(service: Service, path: str) -> bool:
    assert service.past_events and service.index
    files = service.past_events.files
    if not (thumbnail := _FILE_THUMBNAIL.fullmatch(path)):
        return bool(files.owned(path))
    # The ledger is quicker to ask, but lacks what Python's `run` has indexed.
    return thumbnail[1] in files.folder.file_sources or thumbnail[1] in service.index.file_sources()


def restore_plus(time: str) -> str:
    """The plus before a time's offset comes as a space, unless it was percent-encoded."""
    return re.sub(r"([T ]\d\d:?\d\d[\d:.]*) (\d\d(:?\d\d)?)$", r"\1+\2", time.strip().upper())


def _milliseconds(name: str, text: str, zone: str | None) -> int:
    try:
        seconds = float(text)
    except ValueError:
        try:
            time = datetime.fromisoformat(restore_plus(text))
            seconds = time.replace(tzinfo=time.tzinfo or zone_named(zone)).timestamp()
        except (ValueError, OverflowError):
            seconds = math.nan
    if not abs(seconds) <= 3 * _MAX_SECONDS:
        raise HttpError(422, f"{name}: give seconds since 1970, or a time like 2026-12-25T14:00Z")
    # Records have whole milliseconds, which a float only comes close to.
    return math.ceil(round(seconds * 1000, 2))


def _key(cursor: str) -> EventKey:
    if not (match := _CURSOR.fullmatch(cursor)):
        raise HttpError(422, "cursor: give the `next` of an earlier answer")
    return int(match[1]), int(match[2]), int(match[3]), int(match[4])


def _recent(service: Service, query: EventQuery) -> FoundEvents:
    """From memory, for a server with no folder."""
    found: FoundEvents = []
    for own in service.sse.recent_events(0):
        event, wall_time = msgspec.json.decode(own["event"]), round(own["wall_time"], 3)
        key = round(wall_time * 1000), 0, 0, own["number"]
        is_in_time = query.start_ms <= key[0] and key < query.before
        if is_in_time and query.takes(own["source"], event["type"]):
            where = {"source": own["source"], "wall_time": wall_time, "frame": own.get("frame")}
            found.append((key, where | event | where))
    return sorted(found, key=lambda event: event[0], reverse=True)[: query.limit]


class _FileRange(StreamingResponse):
    """An open file, or one range of it, as long as it is now. It closes the file.

    Starlette's FileResponse opens a path, following links, and overruns a file that grows.
    """

    def __init__(self, file: BinaryIO, media_type: str, request: Request, pool: Executor) -> None:
        self._file, self._pool = file, pool
        size = os.fstat(file.fileno()).st_size
        start, end, status, headers = 0, size, 200, {"accept-ranges": "bytes"}
        # Several ranges, or one that is not valid, may be answered with the whole.
        match = _RANGE.fullmatch(request.headers.get("range", ""))
        first, last = match.groups() if match and "if-range" not in request.headers else ("", "")
        if (first or last) and not (first and last and int(last) < int(first)):
            start = int(first) if first else max(0, size - int(last))
            end = min(size, int(last) + 1) if first and last else size
            status, headers["content-range"] = 206, f"bytes {start}-{end - 1}/{size}"
            if start >= size:
                start, end, status, headers["content-range"] = 0, 0, 416, f"bytes */{size}"
        headers["content-length"] = str(end - start)
        chunks = self._chunks(start, start if request.method == "HEAD" else end)
        super().__init__(chunks, status, headers, media_type)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._file.close()

    async def _chunks(self, start: int, end: int) -> AsyncIterator[bytes]:
        self._file.seek(start)
        for offset in range(start, end, _CHUNK_BYTES):
            yield await on(self._pool, self._file.read, min(_CHUNK_BYTES, end - offset))
