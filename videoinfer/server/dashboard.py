"""The pages, and the routes that only they use, which may change in any release."""

import uuid
from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from ..graph.nodes import Infer
from ..results import encoder
from ..runtime.blueprint import CompiledGraph
from ..runtime.live_source import LiveSource
from ..sources.names import printable
from ..util.options import as_shown
from .api import json_response, read_json
from .pools import Pools, on
from .refusal import HttpError
from .service import Service
from .snapshots import offered_width

# Of pictures in one answer. The rest come with the next.
_MAX_BYTES = 4 * 2**20
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


class _Wanted(msgspec.Struct):
    """`shown` has, for each source in view, the number of the shot that the page has."""

    width: int
    shown: dict[str, int]


@cache
def _static_files() -> dict[str, bytes]:
    folder = resources.files(__package__) / "static"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES}


def wall_routes(service: Service, pools: Pools) -> APIRouter:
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
            if isinstance(run := service.scheduler.sources.get(name), LiveSource):
                service.snapshots.ask(run, width)
                shot = service.snapshots.last(run, width)
                if shot and shot.number > number and room > 0:
                    room -= len(shot.jpeg)
                    entry = {"number": shot.number, "size": len(shot.jpeg)}
                    index.append(entry | {"record": msgspec.Raw(shot.record)})
                    jpegs.append(shot.jpeg)
        content = b"".join([encoder.encode(index), b"\n", *jpegs])
        return Response(content, media_type="application/octet-stream")

    return router


def _state(service: Service, after: int, chosen: str) -> dict[str, Any]:
    scheduler, reloader = service.scheduler, service.reloader
    reports, runs = service.roster.reports(), service.roster.runs()
    for run in runs:
        if report := reports.get(run.name):
            report["delays"] = sum(run.latencies.counts), run.latencies.total_seconds
    example = scheduler.sources.get(chosen) or next((r for r in runs if not r.settled), None)
    blueprint, script = example and example.blueprint, reloader.files.script
    return {
        "device": f"{scheduler.device.name} ({scheduler.device.description})",
        # Not by name, since JavaScript would put names that are numbers first.
        "sources": [report | {"name": name} for name, report in reports.items()],
        "graph": {
            "script": script and printable(script.name),
            "revision": scheduler.revision,
            "error": reloader.error,
            "unchecked": None if runs else reloader.unchecked,
            "source": example and example.name,
            "steps": _steps(blueprint) if blueprint else [],
            "models": [
                {"name": model.name, "task": model.settings.task, "engine": model.engine.name}
                for model in scheduler.models.values()
            ],
        },
        "publishers": scheduler.publishers.report(),
        "events": service.broadcast.recent_events(after),
    }


def _steps(blueprint: CompiledGraph) -> list[dict[str, Any]]:
    """The nodes in the order of a tree. The script's text is not shown: it may hold passwords."""
    below: dict[int | None, list[int]] = {}
    for index, node in enumerate(blueprint.nodes):
        below.setdefault(node.input, []).append(index)
    steps, stack = [], [(index, 0) for index in reversed(below.get(None, []))]
    while stack:
        index, depth = stack.pop()
        node = blueprint.nodes[index]
        words = [blueprint.models[node.model].name] if isinstance(node, Infer) else []
        if options := getattr(node, "options", None):
            chosen = as_shown(options)
            words += [f"{name}={encoder.encode(value).decode()}" for name, value in chosen.items()]
        steps.append({"depth": depth, "verb": type(node).__name__.lower(), "text": " ".join(words)})
        stack += [(child, depth + 1) for child in reversed(below.get(index, []))]
    return steps
