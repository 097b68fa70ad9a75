"""Refused camera passwords: the limit on further attempts, and a likely cause."""

import http.client
import re
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import ClassVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from ....util.urls import credentials, split_flags
from .packets import LiveTimeouts

# More than one, since a good password may be refused for one channel. Recorders allow five or so.
MAX_REFUSALS = 3
_POLL_SECONDS = 0.05
_PROBE_TIMEOUT_SECONDS = 2.0
_PORTS = {"rtsp": 554, "rtsps": 322, "http": 80, "https": 443}


class LoginLimiter:
    """Limits the attempts of all the cameras that have one password on one host. Thread-safe.

    A recorder locks out a host that keeps sending a wrong password. While none of the cameras is
    connected, the password is in doubt. They then try one at a time, and after `MAX_REFUSALS` the
    rest wait too.

    Attributes:
        remote: Set in a worker to make its limiters, since the coordinator keeps the count for all.
    """

    remote: ClassVar[Callable[[str, LiveTimeouts], "LoginLimiter"] | None] = None
    _shared: ClassVar[WeakValueDictionary[object, "LoginLimiter"]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __init__(self, timeouts: LiveTimeouts) -> None:
        self._timeouts = timeouts
        self._trying = self._connected = 0
        self._refused_at: deque[float] = deque(maxlen=MAX_REFUSALS)

    @classmethod
    def of(cls, url: str, timeouts: LiveTimeouts) -> "LoginLimiter":
        """The limiter for its host and password. A URL without a password gets its own."""
        if not (secrets := credentials(url)):
            return cls(timeouts)
        if cls.remote:
            return cls.remote(url, timeouts)
        host = re.split(r"[/?#]", url)[2]
        with cls._lock:
            return cls._shared.setdefault((host, secrets), cls(timeouts))

    @property
    def is_locked_out(self) -> bool:
        with self._lock:
            since = time.monotonic() - self._timeouts.refused_seconds
            return (
                sum(at > since for at in self._refused_at) == MAX_REFUSALS and not self._connected
            )

    def begin_attempt(self, stopped: threading.Event) -> bool:
        """Waits for a turn. If this gives True, call `end_attempt`."""
        started = time.monotonic()
        while not stopped.is_set():
            if (has_turn := self.take_turn(started)) is not None:
                return has_turn
            stopped.wait(_POLL_SECONDS)
        return False

    def take_turn(self, waiting_since: float) -> bool | None:
        """As `begin_attempt`, but None where that would wait."""
        with self._lock:
            if self.is_locked_out:
                return False
            # A channel that hangs must not keep the others waiting.
            waited = time.monotonic() - max([waiting_since, *self._refused_at])
            if self._connected or not self._trying or waited > self._timeouts.read_seconds:
                self._trying += 1
                return True
            return None

    def end_attempt(self, *, connected: bool, refused: bool) -> None:
        """If `connected`, call `disconnect` later."""
        with self._lock:
            self._trying -= 1
            self._connected += connected
            if connected:
                self._refused_at.clear()
            elif refused:
                self._refused_at.append(time.monotonic())

    def disconnect(self) -> None:
        with self._lock:
            self._connected -= 1


def offers_sha256(url: str) -> bool:
    """Asks the camera for its challenge, which FFmpeg does not pass on. It sends no login."""
    url, flags = split_flags(url)
    parts = urlsplit(url)
    # Other secrets are part of the request, and would make it one more refused attempt.
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2])
    if parts.scheme not in _PORTS or credentials(address.geturl()):
        return False
    if parts.scheme.startswith("rtsp"):
        request = f"DESCRIBE {address.geturl()} RTSP/1.0\r\nCSeq: 1\r\nAccept: application/sdp"
    else:
        target = address._replace(scheme="", netloc="", path=parts.path or "/").geturl()
        request = f"GET {target} HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close"
    with suppress(OSError, ValueError, http.client.HTTPException), ExitStack() as stack:
        host = parts.hostname, parts.port or _PORTS[parts.scheme]
        link = stack.enter_context(socket.create_connection(host, _PROBE_TIMEOUT_SECONDS))
        if parts.scheme in ("rtsps", "https"):
            context = ssl.create_default_context()
            if "unverified" in flags:
                context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            link = stack.enter_context(context.wrap_socket(link, server_hostname=parts.hostname))
        link.sendall(f"{request}\r\n\r\n".encode())
        reply = stack.enter_context(link.makefile("rb"))
        reply.readline(1024)
        challenges = http.client.parse_headers(reply).get_all("WWW-Authenticate", [])
        return any(re.search(r'(?i)algorithm="?SHA-256', str(line)) for line in challenges)
    return False
