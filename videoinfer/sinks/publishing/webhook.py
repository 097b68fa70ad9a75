"""A webhook: each message is a POST, and the next is sent when that has been answered.

It uses httpx2's transport and not its client, which logs each URL and keeps cookies. No error
quotes the receiver, which may echo the request.

Note [A message that fails]: a 5xx may mean that the receiver is broken, or that it crashes on this
one message, which would hold up all later ones for ever. So after many, the next message is tried.
Only if that is accepted, and the first then fails once more, is the first given up.
"""

import re
import ssl
import time
from base64 import b64encode
from contextlib import closing, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses
from urllib.request import getproxies, proxy_bypass

import httpx2

from .messages import Message
from .status import BrokerRefused, LoginRefused
from .transport import Transport

_TIMEOUT = httpx2.Timeout(30.0, connect=10.0)
_MAX_RETRY_AFTER_SECONDS = 600.0
_MAX_REDIRECTS = 5
# So many tries take about two minutes.
_PROBE_EVERY = 28
# An answer's body is read only so that its connection can be used again.
_MAX_BODY_BYTES, _MAX_BODY_SECONDS = 65536, 1.0
_BUSY = 408, 425, 429
# These are about the URL or the login, so no other message would fare better.
_NOT_ALLOWED, _NOT_THERE = (401, 403, 407), (404, 405, 410)
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class WebhookTransport(Transport):
    """Posts to an HTTP or HTTPS URL."""

    # A request cannot be interrupted. If it takes longer, its event stays on disk.
    stop_seconds = 1.0

    def run(self) -> None:
        options = self._options
        assert options.request
        ((host, port),) = options.brokers
        self._url = httpx2.URL(f"{options.scheme}://{host}:{port}{options.request.target}")
        self._headers = {"content-type": "application/json", "user-agent": "videoinfer"}
        if login := options.login:
            secret = b64encode(f"{login.user}:{login.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {secret}"
        self._headers |= options.request.headers
        if options.only == "all" and {"events", "only"} & set(self._url.params):
            self._status.warn_once(
                "it gets every record, since a query is the receiver's own. "
                "To choose events, end the URL with #events=TYPE"
            )
        # Nothing is known of a receiver until there is something to send.
        self._status.connected = not self._status.connection_failures
        trusted = options.scheme == "http" or ssl.create_default_context(cafile=options.ca)
        with httpx2.HTTPTransport(verify=trusted, proxy=_proxy(self._url)) as self._http:
            while not self._should_stop():
                self._send_next()
                self._outbox.linger()

    def _send_next(self, failing: int = 0) -> bool:
        """Whether one after the `failing` ones was taken. See Note [A message that fails]."""
        for message, payload in self._take(failing + 1):
            response = self._post(payload)
            message.failures += _is_server_error(response)
            is_suspect = _is_server_error(response) and message.failures % _PROBE_EVERY == 0
            if is_suspect and self._send_next(failing + 1):
                response = self._post(payload)
                if _is_server_error(response):
                    self._refuse(message, f"{_answer(response)} to it, but takes others")
                    return True
            self._settle(message, response)
            return response.is_success
        return False

    def _post(self, payload: bytes) -> httpx2.Response:
        """Only 307 and 308 ask for the POST again, and only its own origin may have it."""
        url = self._url
        for _ in range(1 + _MAX_REDIRECTS):
            response = self._request(url, payload)
            if response.status_code not in (307, 308) or "location" not in response.headers:
                break
            try:
                url = url.join(response.headers["location"])
            except (httpx2.InvalidURL, ValueError):
                break
            if (url.scheme, url.netloc) != (self._url.scheme, self._url.netloc):
                break
        return response

    def _request(self, url: httpx2.URL, payload: bytes) -> httpx2.Response:
        timeout = {"timeout": _TIMEOUT.as_dict()}
        request = httpx2.Request(
            "POST", url, headers=self._headers, content=payload, extensions=timeout
        )
        try:
            response = self._http.handle_request(request)
        except httpx2.TransportError as error:
            raise _failure(error) from None
        size, deadline = 0, time.monotonic() + _MAX_BODY_SECONDS
        with closing(response), suppress(httpx2.TransportError):
            for chunk in response.iter_raw():
                size += len(chunk)
                if size > _MAX_BODY_BYTES or time.monotonic() > deadline:
                    break
        return response

    def _settle(self, message: Message, response: httpx2.Response) -> None:
        code, answer = response.status_code, _answer(response)
        if code in _BUSY or code >= 500:
            self.retry_seconds = _retry_after(response.headers.get("retry-after", ""))
            raise ConnectionError(answer)
        if code in _NOT_ALLOWED and self._options.login:
            raise LoginRefused(answer)
        if code in _NOT_ALLOWED or code in _NOT_THERE:
            raise BrokerRefused(answer)
        if 300 <= code < 400:
            raise BrokerRefused(f"{answer}, which is not followed; give the URL that it leads to")
        self._status.connected = True
        if response.is_success:
            self._deliver([message])
        else:
            self._status.note_working()
            self._refuse(message, answer)


def _answer(response: httpx2.Response) -> str:
    code = response.status_code
    return f"the receiver answers {code} {responses.get(code, '')}".rstrip()


def _is_server_error(response: httpx2.Response) -> bool:
    """503 says that the receiver is away, whatever it is sent."""
    return response.status_code >= 500 and response.status_code != 503


def _proxy(url: httpx2.URL) -> str | None:
    """As `https_proxy`, `http_proxy` and `no_proxy` say."""
    proxy = getproxies().get(url.scheme)
    if not proxy or _LOOPBACK.fullmatch(url.host) or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _failure(error: httpx2.TransportError) -> Exception:
    if isinstance(error, httpx2.TimeoutException):
        return TimeoutError("the receiver does not answer")
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return BrokerRefused(f"its certificate is not trusted: {cause.verify_message}")
    if isinstance(error, httpx2.ProxyError):
        return ConnectionError(f"the proxy answers {error}")
    if isinstance(cause, OSError):
        return cause
    return ConnectionError("the receiver hung up, or its answer is not valid HTTP")


def _retry_after(text: str) -> float:
    """The header's seconds, or those until its date."""
    try:
        if text.isdecimal():
            return min(float(text), _MAX_RETRY_AFTER_SECONDS)
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return 0
    wait = date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)
    return min(wait.total_seconds(), _MAX_RETRY_AFTER_SECONDS)
