"""The pages, and the routes that only they use, which may change in any release."""

import uuid
from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from ..graph.ops.infer import Infer
from ..graph.plan import CompiledGraph
from ..results import encoder
from ..runtime.live_source import LiveSource
from ..sources.names import printable
from ..util.options import option_words
from .api import json_response, read_json
from .http import HttpError, Pools, on
from .service import Service
from .snapshots import offered_width

# Of pictures in one response. The rest come with the next.
_MAX_BYTES = 4 * 2**20
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _Wanted(msgspec.Struct):
    """A request for pictures. `shown` has the number of the one that each source's tile has."""

    width: int
    shown: dict[str, int]


@cache
def _static_files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "static"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES}


def dashboard_routes(service: Service, pools: Pools) -> APIRouter:
    router, files, instance = APIRouter(include_in_schema=False), _static_files(), uuid.uuid4().hex

    @router.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise HttpError(404, "Not Found")
        return Response(files[name], media_type=_TYPES[PurePath(name).suffix])

    @router.get("/")
    async def wall_page() -> Response:
        return await static("wall.html")

    @router.get("/docs")
    async def docs_page() -> Response:
        return await static("docs.html")

    @router.get("/wall/state")
    async def state(after: int = 0, source: str = "") -> Response:
        def respond() -> Response:
            return json_response({"instance": instance} | _state(service, after, source))

        return await on(pools.reports, respond)

    @router.post("/wall/pictures")
    async def pictures(request: Request) -> Response:
        """All that are new, at once, since a browser has few connections and a request is costly.

        A line of JSON lists them, each with its record and size. The JPEGs follow, end to end.
        """
        wanted = await read_json(request, _Wanted)
        width, index, jpegs, room = offered_width(wanted.width), [], [], _MAX_BYTES
        for name, number in wanted.shown.items():
            if isinstance(camera := service.core.sources.get(name), LiveSource):
                service.snapshots.ask(camera, width)
                shot = service.snapshots.last(camera, width)
                if shot and shot.number > number and room > 0:
                    room -= len(shot.jpeg)
                    entry = {"number": shot.number, "size": len(shot.jpeg)}
                    index.append(entry | {"record": msgspec.Raw(shot.record)})
                    jpegs.append(shot.jpeg)
        content = b"".join([encoder.encode(index), b"\n", *jpegs])
        return Response(content, media_type="application/octet-stream")

    return router


def _state(service: Service, after: int, chosen: str) -> dict[str, Any]:
    core, reloader = service.core, service.reloader
    reports = {name: own.to_dict() for name, own in service.registry.stats().items()}
    cameras = core.cameras()
    for camera in cameras:
        if report := reports.get(camera.name):
            report["delays"] = sum(camera.latencies.counts), camera.latencies.total_seconds
    example = core.sources.get(chosen) or next((c for c in cameras if not c.finalized), None)
    graph, script = example and example.graph, reloader.files.script
    return {
        "device": f"{core.device.name} ({core.device.description})",
        # Not by name, since JavaScript would put names that are numbers first.
        "sources": [report | {"name": name} for name, report in reports.items()],
        "graph": {
            "script": script and printable(script.name),
            "revision": core.revision,
            "error": reloader.error,
            "unchecked": None if cameras else reloader.unchecked,
            "source": example and example.name,
            "steps": _steps(graph) if graph else [],
            "models": [
                {"name": model.name, "task": model.settings.task, "engine": model.engine.name}
                for model in core.models.values()
            ],
        },
        "publishers": core.publishers.stats(),
        "events": service.sse.recent_events(after),
    }


def _steps(graph: CompiledGraph) -> list[dict[str, Any]]:
    """The nodes in the order of a tree. The script's text is not shown: it may hold passwords."""
    nodes, below = graph.deciding_nodes, dict[int | None, list[int]]()
    for index, node in enumerate(nodes):
        below.setdefault(node.input, []).append(index)
    steps, stack = [], [(index, 0) for index in reversed(below.get(None, []))]
    while stack:
        index, depth = stack.pop()
        node = nodes[index]
        words = [graph.models[node.model].name] if isinstance(node, Infer) else []
        words += option_words(node.options)
        steps.append({"depth": depth, "verb": node.verb, "text": " ".join(words)})
        stack += [(child, depth + 1) for child in reversed(below.get(index, []))]
    return steps
