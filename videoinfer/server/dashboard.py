"""The pages, and the routes that only they use, which may change in any release."""

import time
import uuid
from collections import defaultdict
from functools import cache
from importlib import resources
from pathlib import PurePath
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response

from ..results import encoder
from ..sources.names import printable
from .api import json_response, read_json
from .errors import HttpError
from .http import Pools, answers, on
from .links import ShardLink
from .service import Service
from .shard import Shard
from .snapshots import offered_width
from .totals import model_totals, publisher_totals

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
        await answers(service.shards.refresh())
        cameras = service.shards.cameras
        running = (
            camera for camera in cameras.values() if not (camera.has_ended or camera.is_down)
        )
        example = cameras.get(source) or next(running, None)
        name, steps = example.source.name if example else None, []
        if example and example.link.is_responsive:
            steps = await answers([example.link.call(Shard.steps, example.source.name)])

        def respond() -> Response:
            state = _state(service, after, name, steps[0] if steps else [])
            return json_response({"instance": instance} | state)

        return await on(pools.reports, respond)

    @router.get("/wall/files")
    async def offered_files() -> Response:
        return json_response(await on(pools.reports, service.registry.files.listing))

    @router.post("/wall/pictures")
    async def pictures(request: Request) -> Response:
        """All that are new, at once, since a browser has few connections and a request is costly.

        A line of JSON lists them, each with its record and size. The JPEGs follow, end to end.
        """
        wanted = await read_json(request, _Wanted)
        shards, width, index, jpegs = service.shards, offered_width(wanted.width), [], []
        revision, cameras = shards.revision, shards.cameras
        shown = defaultdict[ShardLink, dict[str, int]](dict)
        for name, number in wanted.shown.items():
            if name in cameras and cameras[name].link.is_responsive:
                shown[cameras[name].link][name] = number
        room = _MAX_BYTES // max(len(shown), 1)
        calls = (link.call(Shard.pictures, own, width, room) for link, own in shown.items())
        for states in await answers(calls):
            for name, state in states.items():
                if shot := state.shot:
                    shards.keep_shot(cameras[name], shot, revision)
                    entry = {"number": shot.number, "size": len(shot.jpeg)}
                    index.append(entry | {"record": msgspec.Raw(shot.record)})
                    jpegs.append(shot.jpeg)
        content = b"".join([encoder.encode(index), b"\n", *jpegs])
        return Response(content, media_type="application/octet-stream")

    return router


def _state(
    service: Service, after: int, example: str | None, steps: list[dict[str, Any]]
) -> dict[str, Any]:
    shards, reloader, script = service.shards, service.reloader, service.reloader.files.script
    reports = service.registry.describe()
    for name, camera in shards.cameras.items():
        if report := reports.get(name):
            report["delays"] = sum(camera.report.latency_counts), camera.report.latency_seconds
    devices = (link.report.summary.device for link in service.processes.links)
    named = dict.fromkeys(f"{own['name']} ({own['description']})" for own in devices if own)
    return {
        "time": time.time(),
        "device": ", ".join(named),
        "has_folder": service.folder is not None,
        "is_indexing": service.is_indexing,
        "has_index": bool(service.index and service.index.path.exists()),
        "list_error": service.registry.list_error,
        "disk_warning": service.disk_warning,
        # Not by name, since JavaScript would put names that are numbers first.
        "sources": [report | {"name": name} for name, report in reports.items()],
        "graph": {
            "script": script and printable(script.name),
            "revision": shards.revision,
            "error": reloader.error,
            "unchecked": None if shards.cameras else reloader.unchecked,
            "source": example,
            "steps": steps,
            "models": [
                {"name": model.name, "task": model.task, "engine": model.engine}
                for model in model_totals(service.processes).values()
            ],
        },
        "publishers": publisher_totals(service.processes),
        "events": service.sse.recent_events(after),
    }
