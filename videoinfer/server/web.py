"""The application, and the thread that serves it."""

import asyncio
import logging
import socket

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..errors import SettingsError, SourceError, VideoInferError
from ..util.threads import start_thread
from .api import graph_routes, image_routes, source_routes, status_routes
from .dashboard import dashboard_routes
from .errors import explain
from .evidence import evidence_routes
from .http import AuthMiddleware, Pools, error_response
from .image_requests import ImageRequests
from .protocol.routes import protocol_routes
from .search import search_routes
from .service import Service

_GRACE_SECONDS = 0.15


def _application(service: Service, pools: Pools, images: ImageRequests) -> FastAPI:
    app = FastAPI(
        title="videoinfer",
        version="1",
        description="If the server has a token, send it as `Authorization: Bearer TOKEN`. "
        'An error is `{"detail": "what went wrong"}`, or below /v2 `{"error": ...}`.',
        # FastAPI's own pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    # First, since routes are tried in turn and these get the most requests.
    app.include_router(protocol_routes(service, pools, images))
    app.include_router(image_routes(images))
    api = source_routes, graph_routes, status_routes, evidence_routes, search_routes
    for routes in (*api, dashboard_routes):
        app.include_router(routes(service, pools))

    async def refuse(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, RequestValidationError):
            problems = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
            return error_response(422, "; ".join(problems), path)
        if isinstance(error, HTTPException):
            response = error_response(error.status_code, error.detail, path)
            response.headers.update(error.headers or {})
            return response
        if service.processes.is_stopped:
            return error_response(503, "the server is stopping", path)
        status = 422 if isinstance(error, SettingsError | SourceError) else 500
        return error_response(getattr(error, "status", status), explain(error), path)

    for kind in (VideoInferError, MemoryError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


class Web:
    """Serves from its creation until `close`."""

    def __init__(self, service: Service, listener: socket.socket, token: str | None) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
        self._service = service
        self._pools, self._images = Pools(), ImageRequests(service)
        app = _application(service, self._pools, self._images)
        config = uvicorn.Config(
            AuthMiddleware(app, token, lambda: len(self._server.server_state.connections)),
            # httptools is a little faster, but keeps headers of any size, from anyone.
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
        )
        config.load()
        self._server: uvicorn.Server = uvicorn.Server(config)
        self._closing = False
        self._log = logging.getLogger("uvicorn.error")
        self._log.setLevel(logging.ERROR)
        self._thread = start_thread("web", lambda: asyncio.run(self._serve(listener)))

    async def _serve(self, listener: socket.socket) -> None:
        server = self._server
        serving = asyncio.create_task(server.serve([listener]))
        while not self._closing:
            await asyncio.wait([serving], timeout=0.1)
            self._images.cancel_stuck()
            if serving.done():
                cause = serving.exception()
                return self._service.stop(VideoInferError(f"the web server stopped: {cause!r}"))
        self._images.cancel_stuck()
        # Streams and cancelled requests end meanwhile. Any connection that is left is cut.
        await asyncio.sleep(_GRACE_SECONDS)
        self._log.setLevel(logging.CRITICAL)
        server.should_exit = server.force_exit = True
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([serving], timeout=2 * _GRACE_SECONDS)

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._pools.close()
