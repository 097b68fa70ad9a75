"""The public routes. See docs/reference/http.md. Their docstrings go into OpenAPI."""

import asyncio
import time
from email.utils import formatdate
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST

from ..results import encoder
from .errors import HttpError
from .http import Pools, answers, on, read_body
from .image_requests import ImageRequests
from .images import MAX_IMAGE_BYTES, first_record
from .metrics import exposition
from .placed_camera import PlacedCamera
from .result_stream import ResultStream
from .service import Service
from .shard import Shard
from .snapshots import SnapshotState, offered_width
from .source_registry import SourceChange
from .stored_sources import NewSource
from .totals import model_totals

MAX_JSON_BYTES = 2**18
_SNAPSHOT_SECONDS = 2.0
_IMAGE_TYPES = "image/jpeg", "image/png", "image/webp"

Body = TypeVar("Body")


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encoder.encode(content), status, media_type="application/json")


async def read_json(request: Request, kind: type[Body]) -> Body:
    """Unlike FastAPI's own, its errors quote no value, which might hold a password."""
    body = await read_body(request, MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(body.decode("utf-8-sig"), type=kind)
    except UnicodeDecodeError:
        raise HttpError(422, "the body must be JSON in UTF-8") from None
    except msgspec.DecodeError as error:
        # It does quote a key that it does not know.
        cause = str(error)
        if len(cause) > 200 or "@" in cause or "://" in cause:
            cause = "it has an unknown field"
        raise HttpError(422, f"the body is not valid: {cause}") from None


def _takes(schemas: dict[str, Any]) -> dict[str, Any]:
    content = {kind: {"schema": schema} for kind, schema in schemas.items()}
    return {"requestBody": {"required": True, "content": content}}


TAKES_IMAGE = _takes({kind: {"type": "string", "format": "binary"} for kind in _IMAGE_TYPES})


def _takes_json(kind: type) -> dict[str, Any]:
    definitions = msgspec.json.schema(kind)["$defs"]
    schema = definitions[kind.__name__]
    # In place of a reference, which would lead nowhere in the whole document.
    schema["properties"]["drawings"] = {"type": "array", "items": definitions["Drawing"]}
    return _takes({"application/json": schema})


def _gives(kind: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {kind: {}}}}}


def status_routes(service: Service, pools: Pools) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def health() -> Response:
        """`{"ok": true}`, or status 503 if it has stopped, is stuck or loses records. No token."""
        healthy = service.processes.is_healthy
        return json_response({"ok": healthy}, 200 if healthy else 503)

    @router.get("/metrics", **_gives("text/plain"))
    async def metrics() -> Response:
        """Figures for Prometheus."""
        links = [link for link in service.processes.links if link.is_responsive]
        gpus, _ = await asyncio.gather(
            answers(link.call(Shard.gpu_memory) for link in links),
            answers(service.shards.refresh()),
        )
        memory = {device: figures for own in gpus for device, figures in own.items()}
        content = await on(pools.reports, exposition, service, memory)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    @router.get("/results", **_gives("text/event-stream"))
    async def results(
        source: Annotated[
            list[str] | None, Query(description="Only this source. May be repeated.")
        ] = None,
        events: Annotated[bool, Query(description="Only records that have events.")] = False,
    ) -> Response:
        """Server-sent events, one record each. An event named `dropped` counts any lost."""
        return ResultStream(service, pools.encoder, source or (), events)

    return router


def source_routes(service: Service, pools: Pools) -> APIRouter:
    router, registry = APIRouter(), service.registry

    async def described(name: str, status: int) -> Response:
        own = (await on(pools.reports, registry.describe)).get(name, {})
        return json_response({"name": name} | own, status)

    @router.get("/sources")
    async def list_sources() -> Response:
        """Each source's state, counts, params and drawings, by name. Secrets are `***`."""
        await answers(service.shards.refresh())
        return await on(pools.reports, lambda: json_response(registry.describe()))

    @router.post("/sources", status_code=201, openapi_extra=_takes_json(NewSource))
    async def add_source(request: Request) -> Response:
        """Add a camera, which is connected to in the background. Gives its `name` and state."""
        name = await on(service.changes, registry.add, await read_json(request, NewSource))
        return await described(name, 201)

    @router.patch("/sources/{name:path}", openapi_extra=_takes_json(SourceChange))
    async def change_source(name: str, request: Request) -> Response:
        """Change a source's URL, params or drawings. Only a new URL makes it connect again."""
        await on(service.changes, registry.change, name, await read_json(request, SourceChange))
        return await described(name, 200)

    @router.delete("/sources/{name:path}", status_code=204)
    async def remove_source(name: str) -> None:
        """Stop a source, and take it off the stored list. Its result files stay."""
        await on(pools.removals, registry.remove, name)

    @router.get("/sources/{name:path}/snapshot.jpg", **_gives("image/jpeg"))
    async def snapshot(
        name: str,
        width: Annotated[int, Query(ge=1, description="Raised to 320, 640, 1280 or 1920.")] = 640,
    ) -> Response:
        """The next frame, or if none comes, the last that was made. Last-Modified is its time."""
        camera, width = registry.find(name), offered_width(width)
        revision = service.shards.revision
        state = await _look_at(camera, width, 0)
        shot, number, deadline = state.shot, state.number, time.monotonic() + _SNAPSHOT_SECONDS
        while state.is_coming and state.number == number and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            state = await _look_at(camera, width, shot.number if shot else 0)
            shot = state.shot or shot
        if not (shot := shot or camera.shot):
            raise HttpError(503, f"there is no picture yet: {state.cause}")
        service.shards.keep_shot(camera, shot, revision)
        headers = {"last-modified": formatdate(shot.wall_time, usegmt=True)}
        return Response(shot.jpeg, 200, headers, "image/jpeg")

    return router


async def _look_at(camera: PlacedCamera, width: int, shown: int) -> SnapshotState:
    name, link = camera.source.name, camera.link
    calls = [link.call(Shard.pictures, {name: shown}, width, 1)] if link.is_responsive else []
    states = [own[name] for own in await answers(calls) if name in own]
    return states[0] if states else SnapshotState(None, cause="its worker does not answer")


def graph_routes(service: Service, pools: Pools) -> APIRouter:
    router = APIRouter()
    # Kept, for while a model's worker does not answer.
    traits: dict[tuple[str, str], dict[str, Any]] = {}

    @router.post("/graph/reload")
    async def reload_graph() -> Response:
        """Read the script and plugins again. If that fails, the old graph runs on."""
        return json_response({"revision": await on(service.changes, service.reload)})

    @router.get("/models")
    async def list_models() -> Response:
        """The graph's models, by name: what each is, its labels, and how much it has done."""
        links = [link for link in service.processes.links if link.is_responsive]
        answered, _ = await asyncio.gather(
            answers(link.call(Shard.model_traits) for link in links),
            answers(service.shards.refresh()),
        )
        for own in answered:
            traits.update(own)
        models = model_totals(service.processes)
        kinds = {name: (model.name, model.fingerprint) for name, model in models.items()}
        for kind in traits.keys() - kinds.values():
            del traits[kind]
        return json_response(
            {name: asdict(model) | traits.get(kinds[name], {}) for name, model in models.items()}
        )

    return router


def image_routes(images: ImageRequests) -> APIRouter:
    router = APIRouter()

    @router.post("/models/{name:path}/infer", openapi_extra=TAKES_IMAGE)
    async def infer(name: str, request: Request) -> Response:
        """Run one of the graph's models on the image that is the body. Gives its record."""
        with images.admit(name) as admitted:
            content = await read_body(request, MAX_IMAGE_BYTES, admitted.reserve)
            record = await admitted.infer([np.frombuffer(content, np.uint8)], first_record)
        return Response(record, media_type="application/json")

    return router
