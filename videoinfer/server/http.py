"""What all routes share: the checks on each request, the answer to an error, and executors."""

import asyncio
import hmac
import io
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..util.threads import executor
from ..util.urls import redact
from .errors import HttpError
from .links import RESPONSE_SECONDS
from .listening import is_loopback

Outcome = TypeVar("Outcome")
Arguments = TypeVarTuple("Arguments")
# The same for every server, or in the case of health, one bit. A browser asks with no token.
_PUBLIC = re.compile(r"/(|docs|healthz|v2/health/(live|ready)|openapi\.json|static/[\w.-]+)")
_HOST = re.compile(r"(?:\[(?P<v6>[^]]+)\]|(?P<other>[^:]+))(?::\d+)?")
_BODY_SECONDS, _LINGER_SECONDS = 30, 2
_MAX_CONNECTIONS = 512
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        b"media-src blob:; connect-src 'self'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class Pools:
    """An executor for each kind of work, so that a flood of one kind holds up no other.

    See Note [The pipeline comes first].
    """

    def __init__(self) -> None:
        self.reports = executor("reports", 2)
        self.removals = executor("removals", 1)
        self.encoder = executor("encoder", 1)
        self.parser = executor("parser", 1)

    def close(self) -> None:
        for pool in (self.reports, self.removals, self.encoder, self.parser):
            pool.shutdown(cancel_futures=True)


async def on(
    pool: Executor, function: Callable[[*Arguments], Outcome], *arguments: *Arguments
) -> Outcome:
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


async def answers(calls: Iterable[Future[Outcome]]) -> list[Outcome]:
    """Of calls to shards. Any that fails or is slow is left out, so that the others are served."""
    futures = [asyncio.wrap_future(call) for call in calls]
    if futures:
        await asyncio.wait(futures, timeout=RESPONSE_SECONDS)
    return [future.result() for future in futures if not (future.cancel() or future.exception())]


class _ClosingResponse(JSONResponse):
    """Ends the connection, or the rest of the body would be read, however long it is.

    It discards that for a moment first. Most clients read nothing until they have sent it all, and
    would see only a broken connection.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def error_response(status: int, message: str, path: str = "", *, closes: bool = False) -> Response:
    """In the form of the inference protocol, if that is what `path` belongs to."""
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if status in (429, 503):
        headers["retry-after"] = "1"
    key = "error" if f"{path}/".startswith("/v2/") else "detail"
    kind = _ClosingResponse if closes or status in (403, 408, 413, 429) else JSONResponse
    return kind({key: redact(message).encode(errors="replace").decode()}, status, headers)


@dataclass(eq=False, repr=False)
class AuthMiddleware:
    """Checks the token, host and origin of every request, and adds the security headers.

    It also limits the connections, since uvicorn's own refusal is not JSON.
    """

    app: ASGIApp
    token: str | None
    count_connections: Callable[[], int]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        try:
            self._check(scope, Headers(scope=scope))
            app = self.app
        except HttpError as refusal:
            app = error_response(refusal.status, str(refusal), scope["path"], closes=True)
        await app(scope, receive, send_with_headers)

    def _check(self, scope: Scope, headers: Headers) -> None:
        if self.count_connections() > _MAX_CONNECTIONS:
            raise HttpError(503, f"the server takes at most {_MAX_CONNECTIONS} connections")
        host = headers.get("host", "")
        # A site whose name has been pointed at this machine is "same-origin", but has no token.
        if not self.token:
            parts = _HOST.fullmatch(host)
            if not parts or not is_loopback(parts["v6"] or parts["other"]):
                raise HttpError(403, "without a token, the server answers only to localhost")
        origin = headers.get("origin")
        foreign = origin is not None and origin.lower().partition("://")[2] != host.lower()
        foreign |= headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        is_link = headers.get("sec-fetch-dest") == "document" and scope["method"] == "GET"
        if foreign and not (is_link and scope["path"] in ("/", "/docs")):
            raise HttpError(403, "requests from another site's page are refused")
        if self.token and not _PUBLIC.fullmatch(scope["path"]):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self.token.encode())
            if scheme.lower() != "bearer" or not matches:
                raise HttpError(401, "send the server's token, as Authorization: Bearer TOKEN")


async def read_body(
    request: Request, max_bytes: int, reserve: Callable[[int], None] = lambda size: None
) -> bytes:
    """The only way in which a route may read a body. `reserve` is told its size as that grows."""

    def check(size: int) -> None:
        if size > max_bytes:
            raise HttpError(413, f"the body may have at most {max_bytes:,} bytes")
        reserve(size)

    check(declared := int(request.headers.get("content-length", 0)))
    body = io.BytesIO()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > declared:
                    check(body.tell())
    except (TimeoutError, ClientDisconnect):
        raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    # Unlike a bytearray, it gives its bytes without a copy.
    return body.getvalue()
