"""The public routes. See docs/reference/http.md. Their docstrings go into OpenAPI."""

import asyncio
import io
import struct
import time
import warnings
from concurrent.futures import Future
from email.utils import formatdate
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from fastapi import APIRouter, Query, Request, Response
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ..errors import CopyForbidden
from ..frames import DEEP_GREY, HostPicture, picture_format, rgb_picture, stretched_grey
from ..results import Result, encoder
from ..sinks.jsonl import encode_result
from ..util.options import unknown
from .http import HttpError, Pools, on, read_body
from .metrics import registry_for
from .service import Service
from .snapshots import offered_width
from .source_registry import NewSource
from .sse import ResultStream

MAX_JSON_BYTES = 2**18
MAX_WAITING_IMAGES = 64
# What the decoded images that wait may take together, beyond the two that are being decoded.
_MAX_WAITING_PIXELS = 200_000_000
_SNAPSHOT_SECONDS = 2.0
_IMAGE_TYPES = "image/jpeg", "image/png", "image/webp"

Body = TypeVar("Body")
MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
_TOO_LARGE = f"an image may have at most {MAX_PIXELS:,} pixels"
# What is wrong with an image is for its sender, and not for the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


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


def _gives(kind: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {kind: {}}}}}


def status_routes(service: Service, pools: Pools) -> APIRouter:
    router, registry = APIRouter(), registry_for(service)

    @router.get("/healthz")
    async def health() -> Response:
        """`{"ok": true}`, or status 503 if the pipeline has stopped or is stuck. Needs no token."""
        healthy = service.healthy
        return json_response({"ok": healthy}, 200 if healthy else 503)

    @router.get("/metrics", **_gives("text/plain"))
    async def metrics() -> Response:
        """Figures for Prometheus."""
        content = await on(pools.reports, generate_latest, registry)
        return Response(content, media_type=CONTENT_TYPE_LATEST)

    @router.get("/results", **_gives("text/event-stream"))
    async def results(
        source: Annotated[
            list[str] | None, Query(description="Only this source. May be repeated.")
        ] = None,
        events: Annotated[bool, Query(description="Only records that have events.")] = False,
    ) -> Response:
        """Server-sent events, one record each. An event named `dropped` counts any lost."""
        return ResultStream(service.sse, pools.encoder, source or (), events)

    return router


def source_routes(service: Service, pools: Pools) -> APIRouter:
    router, registry = APIRouter(), service.registry
    schema = msgspec.json.schema(NewSource)["$defs"]["NewSource"]

    @router.get("/sources")
    async def list_sources() -> Response:
        """Each source's state and counts, by name."""
        return await on(
            pools.reports,
            lambda: json_response({name: own.to_dict() for name, own in registry.stats().items()}),
        )

    @router.post("/sources", status_code=201, openapi_extra=_takes({"application/json": schema}))
    async def add_source(request: Request) -> Response:
        """Add a camera, which is connected to in the background. Gives its `name` and state."""
        camera = await on(service.changes, registry.add, await read_json(request, NewSource))
        return json_response({"name": camera.name} | camera.stats().to_dict(), 201)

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
        slot = service.snapshots.ask(camera, width)
        old, deadline = slot.shot, time.monotonic() + _SNAPSHOT_SECONDS
        while slot.pending and slot.shot is old and time.monotonic() < deadline:
            is_starting = camera.state == "connecting" and not camera.stats().message
            if camera.state != "running" and not is_starting:
                break
            await asyncio.sleep(0.02)
        if not (shot := service.snapshots.last(camera, width)):
            cause = slot.error or f"the source's state is {camera.state}"
            raise HttpError(503, f"there is no picture yet: {cause}")
        headers = {"last-modified": formatdate(shot.wall_time, usegmt=True)}
        return Response(shot.jpeg, 200, headers, "image/jpeg")

    return router


def graph_routes(service: Service, pools: Pools) -> APIRouter:
    router, core = APIRouter(), service.core
    # For each image that waits, its pixels once it is decoded.
    waiting: dict[object, int] = {}
    binary = {"type": "string", "format": "binary"}

    @router.post("/graph/reload")
    async def reload_graph() -> Response:
        """Read the script and plugins again. If that fails, the old graph runs on."""
        return json_response({"revision": await on(service.changes, service.reload)})

    def submit(name: str, content: bytes, ticket: object) -> Future[Result]:
        picture = decode_image(content)
        waiting[ticket] = picture.format.width * picture.format.height
        if sum(list(waiting.values())) > _MAX_WAITING_PIXELS:
            raise HttpError(429, "too many large images are waiting")
        try:
            return core.infer(name, picture)
        except CopyForbidden as error:
            raise HttpError(409, str(error)) from error

    @router.post(
        "/models/{name:path}/infer", openapi_extra=_takes(dict.fromkeys(_IMAGE_TYPES, binary))
    )
    async def infer(name: str, request: Request) -> Response:
        """Run one of the graph's models on the image that is the body. Gives its record."""
        if name not in (names := dict.fromkeys(m.name for m in core.models.values())):
            raise HttpError(404, unknown("model", name[:200], names))
        if len(waiting) >= MAX_WAITING_IMAGES:
            raise HttpError(429, f"at most {MAX_WAITING_IMAGES} images may wait at once")
        waiting[ticket := object()] = 0
        try:
            content = await read_body(request, MAX_IMAGE_BYTES)
            future = await on(pools.images, submit, name, content, ticket)
            record = await on(pools.images, encode_result, await asyncio.wrap_future(future))
        finally:
            del waiting[ticket]
        return Response(record, media_type="application/json")

    return router


def decode_image(content: bytes) -> HostPicture:
    """Upright, as its EXIF data says. Its size is checked from its header."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise HttpError(413, _TOO_LARGE)
            # Pillow writes the other tags anew, and fails on those that cameras get wrong.
            exif = image.getexif()
            for tag in set(exif) - {ExifTags.Base.Orientation}:
                del exif[tag]
            ImageOps.exif_transpose(image, in_place=True)
            upright: Image.Image = image
            if upright.mode.startswith("I"):
                format = picture_format(DEEP_GREY, upright.size, np.eye(3, 4))
                if stretched := stretched_grey(format, np.asarray(upright, np.uint16), 16):
                    return stretched
                # Pillow would clip 16-bit grey, not scale it.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return rgb_picture(np.asarray(upright.convert("RGB")))
    except Image.DecompressionBombError:
        raise HttpError(413, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise HttpError(
            415, "the body must be a JPEG, PNG or WebP file, as from curl --data-binary @a.jpg"
        ) from None
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise HttpError(422, f"the image is damaged: {error}") from None
