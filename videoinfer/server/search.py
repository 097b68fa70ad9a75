"""The routes that search the index. Their docstrings go into OpenAPI."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from ..errors import SettingsError
from ..sinks.index.store import IndexStore
from .api import TAKES_IMAGE, json_response
from .errors import HttpError
from .evidence import Names, restore_plus
from .http import Pools, on, read_body
from .images import MAX_IMAGE_BYTES
from .search_process import Question, find_appearances, find_entry, find_hits
from .service import Service

MAX_HITS = 500
MAX_WAITING_SEARCHES = 16
_MAX_TEXT_LENGTH = 1000
_CHECK_SECONDS = 0.2
_TIME = "Seconds since 1970, ISO 8601, or seconds into a file."
_HOW = "Start the server with --index and --out."


def search_routes(service: Service, pools: Pools) -> APIRouter:
    router, waiting = APIRouter(), set[Request]()

    async def options(
        top: Annotated[int, Query(ge=1, le=MAX_HITS, description="At most so many hits.")] = 10,
        source: Names = None,
        label: Names = None,
        start: Annotated[str, Query(description=f"Seen from this time on. {_TIME}")] = "",
        end: Annotated[str, Query(description=f"Seen until this time. {_TIME}")] = "",
        model: Annotated[str, Query(description="Which of the index's models, by name.")] = "",
    ) -> dict[str, Any]:
        sources, labels = (list(filter(None, names or ())) or None for names in (source, label))
        first, last = restore_plus(start) or None, restore_plus(end) or None
        chosen = {"top": top, "source": sources, "label": labels, "model": model or None}
        return chosen | {"start": first, "end": last}

    @asynccontextmanager
    async def admitted(request: Request) -> AsyncIterator[None]:
        """A place among those that wait."""
        if len(waiting) >= MAX_WAITING_SEARCHES:
            raise HttpError(429, f"at most {MAX_WAITING_SEARCHES} searches may wait at once")
        waiting.add(request)
        try:
            await on(service.reads, _require_index, service)
            yield
        finally:
            waiting.remove(request)

    async def ask(request: Request, question: Question) -> Response:
        assert service.searches
        answer = asyncio.wrap_future(service.searches.submit(question))
        while not (await asyncio.wait([answer], timeout=_CHECK_SECONDS))[0]:
            # Whoever types again during a slow first search must not wait for the earlier ones.
            if await request.is_disconnected() and answer.cancel():
                raise HttpError(408, "the client has gone")
        return json_response(answer.result())

    @router.get("/search")
    async def search(
        request: Request,
        q: Annotated[str, Query(max_length=_MAX_TEXT_LENGTH, description="Words.")] = "",
        like: Annotated[str, Query(description="In place of words, the `id` of a hit.")] = "",
        chosen: dict[str, Any] = Depends(options),  # noqa: B008
    ) -> Response:
        """The indexed objects and scenes that match, the best first. `hits` may be empty."""
        if bool(q.strip()) == bool(like):
            raise HttpError(422, "give either words as q or a hit's id as like, or POST a picture")
        find = partial(find_hits, text=None if like else q, like=like or None, options=chosen)
        async with admitted(request):
            return await ask(request, find)

    @router.post("/search", openapi_extra=TAKES_IMAGE)
    async def search_by_picture(
        request: Request,
        chosen: dict[str, Any] = Depends(options),  # noqa: B008
    ) -> Response:
        """The indexed objects and scenes that look like the image that is the body."""
        if request.query_params.get("q") or request.query_params.get("like"):
            raise HttpError(422, "a search by picture takes neither q nor like")
        async with admitted(request):
            picture = await read_body(request, MAX_IMAGE_BYTES)
            return await ask(request, partial(find_hits, text=None, like=picture, options=chosen))

    @router.get("/search/appearances")
    async def appearances(
        request: Request, id: Annotated[str, Query(description="That of a hit.")]
    ) -> Response:
        """That hit and those that seem to be the same object, in any source, the earliest first."""
        async with admitted(request):
            return await ask(request, partial(find_appearances, id=id))

    @router.get("/search/entry")
    async def entry(
        request: Request,
        source: Annotated[str, Query(description="As in an event.")],
        track_id: Annotated[int, Query(description="As in an event.")],
        wall_time: Annotated[float | None, Query(description="As in an event.")] = None,
    ) -> Response:
        """The hit for a track, such as an event's."""
        find = partial(find_entry, source=source, track_id=track_id, wall_time=wall_time)
        async with admitted(request):
            return await ask(request, find)

    @router.get("/wall/index", include_in_schema=False)
    async def contents() -> Response:
        """For the page's filters. It does not wait behind a search."""
        return json_response(await on(service.queries, _contents, service))

    return router


def _require_index(service: Service) -> None:
    """Raises HttpError if it has no entry and will get none, or cannot be searched."""
    if not service.index:
        raise HttpError(409, f"this server has no output folder to search. {_HOW}")
    if not (service.is_indexing or service.index.models()):
        raise HttpError(409, f"this server indexes nothing. {_HOW}")
    try:
        IndexStore.require()
    except SettingsError as error:
        raise HttpError(409, str(error)) from None


def _contents(service: Service) -> dict[str, Any]:
    index = service.index
    models = index.models() if index else []
    counts = [count for model in models if index for count in index.counts(model.fingerprint)]
    return {
        "models": list(dict.fromkeys(model.name for model in models)),
        "sources": list({count.source for count in counts}),
        "labels": list({count.label for count in counts}),
    }
