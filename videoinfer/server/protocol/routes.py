"""The routes below /v2. Their docstrings go into OpenAPI."""

import re
from functools import partial

from fastapi import APIRouter, Request, Response

from ...version import __version__
from ..api import json_response
from ..errors import HttpError
from ..http import Pools, on, read_body
from ..image_requests import ImageRequests
from ..service import Service
from .request import MAX_BODY_BYTES, decompress, parse_request
from .response import VERSION, inference_reply, metadata_reply

_JSON_LENGTH = "inference-header-content-length"
# So little JSON takes less time to parse than to hand to another thread.
_INLINE_JSON_BYTES = 2**12
_VERSIONED = re.compile(r"(.+)/versions/([^/]*)")
_TRITON_ROUTES = "/config", "/stats", "/trace/setting"


def _model_name(path: str) -> str:
    """From `NAME` or `NAME/versions/V`. A name may hold slashes."""
    parts = _VERSIONED.fullmatch(path)
    if parts and parts[2] != VERSION:
        raise HttpError(404, f"a model has only the version {VERSION}")
    return parts[1] if parts else path


def _json_bytes(request: Request) -> int | None:
    text = request.headers.get(_JSON_LENGTH)
    if text is not None and not re.fullmatch(r"[0-9]{1,18}", text):
        raise HttpError(400, "Inference-Header-Content-Length must be a number of bytes")
    return int(text) if text else None


def protocol_routes(service: Service, pools: Pools, images: ImageRequests) -> APIRouter:
    router = APIRouter(prefix="/v2")
    server = {"name": "videoinfer", "version": __version__}

    @router.post("/models/{name:path}/infer")
    async def inference(name: str, request: Request) -> Response:
        """The Open Inference Protocol's request and response, in JSON or with binary tensors."""
        name, json_bytes = _model_name(name), _json_bytes(request)
        encoding = request.headers.get("content-encoding", "identity").lower()
        with images.admit(name) as admitted:
            body = await read_body(request, MAX_BODY_BYTES, admitted.reserve)
            if encoding != "identity":
                body = await on(pools.parser, decompress, body, encoding)
                admitted.reserve(len(body))
            # A body that ends as JSON does may be all JSON, whatever its header says.
            if json_bytes and json_bytes <= _INLINE_JSON_BYTES and not body.endswith(b"}"):
                inputs, wanted = parse_request(body, json_bytes)
            else:
                inputs, wanted = await on(pools.parser, parse_request, body, json_bytes)
            # What came as JSON has been copied out of it.
            del body
            content, length = await admitted.infer(inputs, partial(inference_reply, name, wanted))
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {_JSON_LENGTH: str(length)}, "application/octet-stream")

    @router.get("")
    @router.get("/", include_in_schema=False)
    async def server_metadata() -> Response:
        """The server's name, version and extensions."""
        return json_response(server | {"extensions": ["binary_tensor_data"]})

    @router.get("/health/live")
    async def server_live() -> Response:
        """As /healthz. No token."""
        if not service.processes.is_healthy:
            raise HttpError(503, "the server has stopped, is stuck or is losing records")
        return json_response({"live": True})

    @router.get("/health/ready")
    async def server_ready() -> Response:
        """Status 200 if it is live and every model can be reached. No token."""
        await server_live()
        links, cameras = service.processes.links, service.shards.cameras.values()
        up = {name for link in links if link.is_responsive for name in link.report.spec_keys}
        needed = [*links, *(camera.link for camera in cameras if not camera.refusal)]
        is_missing = any(not up.issuperset(link.report.spec_keys) for link in needed)
        if is_missing or not any(link.is_responsive for link in links):
            raise HttpError(503, "a worker does not answer, or is being replaced")
        return json_response({"live": True, "ready": True})

    @router.get("/models/{name:path}/ready")
    async def model_ready(name: str) -> Response:
        """Status 200 if the model can be reached. The name may end in /versions/1, as anywhere."""
        if not images.find(name := _model_name(name)).link.is_responsive:
            raise HttpError(503, "the model's worker does not answer")
        return json_response({"name": name, "ready": True})

    @router.get("/models/{name:path}")
    async def model_metadata(name: str) -> Response:
        """The model's input and outputs."""
        try:
            found = images.find(name := _model_name(name))
        except HttpError as error:
            if error.status == 404 and name.endswith("/infer"):
                raise HttpError(405, "inference takes a POST") from None
            if error.status == 404 and f"/{name}".endswith(_TRITON_ROUTES):
                raise HttpError(404, "the only extension here is binary_tensor_data") from None
            raise
        return json_response(await found.infer([], partial(metadata_reply, name)))

    return router
