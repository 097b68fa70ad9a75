"""A buffered TCP or TLS connection, for paho to use as its socket.

On a real socket paho makes four system calls for each message, and each gives up the GIL, which a
busy pipeline is slow to give back. It also connects in a call that nothing can interrupt.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import socket
import ssl
import time
from collections.abc import Callable

from .outbox import SLICE_SECONDS

CONNECT_SECONDS = 10.0
_READ_BYTES = 65536
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Wire:
    """`send` and `recv` only touch buffers, which `push` and `pull` exchange with the network."""

    def __init__(self, ending: Callable[[], bool]) -> None:
        self._ending = ending
        self._socket: socket.socket
        self._selector = selectors.DefaultSelector()
        self._resources = contextlib.ExitStack()
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def unread(self) -> bool:
        return bool(self._incoming)

    @property
    def unsent(self) -> bool:
        return bool(self._outgoing)

    def connect(self, host: str, port: int, context: ssl.SSLContext | None) -> None:
        failure = OSError("the host has no address")
        for family, kind, protocol, _, address in socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        ):
            try:
                self._socket = self._resources.enter_context(socket.socket(family, kind, protocol))
                self._reach(address)
                break
            except OSError as error:
                failure = error
                self._resources.close()
        else:
            raise failure
        if context:
            self._secure(context, host)

    def _reach(self, address: tuple[object, ...]) -> None:
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # By number, which stays the same when the socket is wrapped for TLS.
        self._selector.register(self._socket.fileno(), selectors.EVENT_WRITE)
        self._resources.callback(self._selector.unregister, self._socket.fileno())
        with contextlib.suppress(BlockingIOError):
            self._socket.connect(address)
        self._await(selectors.EVENT_WRITE, time.monotonic() + CONNECT_SECONDS)
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))

    def _secure(self, context: ssl.SSLContext, host: str) -> None:
        secured = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._socket = self._resources.enter_context(secured)
        deadline = time.monotonic() + CONNECT_SECONDS
        while True:
            try:
                return secured.do_handshake()
            except ssl.SSLWantReadError:
                self._await(selectors.EVENT_READ, deadline)
            except ssl.SSLWantWriteError:
                self._await(selectors.EVENT_WRITE, deadline)

    def _await(self, events: int, deadline: float) -> None:
        while not self._select(events):
            if self._ending() or time.monotonic() > deadline:
                raise TimeoutError("the broker does not answer")

    def _select(self, events: int) -> bool:
        self._selector.modify(self._socket.fileno(), events)
        return bool(self._selector.select(SLICE_SECONDS))

    def wait(self) -> None:
        """For a short while at most, until `push` or `pull` can move something."""
        self._select(selectors.EVENT_READ | (selectors.EVENT_WRITE if self._outgoing else 0))

    def push(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self._socket.send(self._outgoing)]
        except _NOT_READY:
            pass

    def pull(self) -> bool:
        """Whether anything came."""
        before = len(self._incoming)
        try:
            while data := self._socket.recv(_READ_BYTES):
                self._incoming += data
                # TLS gives one record at a time, which is often one acknowledgement.
                if not isinstance(self._socket, ssl.SSLSocket) or len(self._incoming) > _READ_BYTES:
                    break
            else:
                raise ConnectionResetError("the broker closed the connection")
        except _NOT_READY:
            pass
        except OSError:
            # The broker's last words come first. The next call fails again.
            if len(self._incoming) == before:
                raise
        return len(self._incoming) > before

    def release(self) -> None:
        self._resources.close()
        self._selector.close()

    # What paho asks of a socket.

    def send(self, data: bytes) -> int:
        self._outgoing += data
        return len(data)

    def recv(self, size: int) -> bytearray:
        if not self._incoming:
            raise BlockingIOError
        data = self._incoming[:size]
        del self._incoming[:size]
        return data

    def setblocking(self, blocking: bool) -> None:
        """It never blocks."""

    def close(self) -> None:
        """Left to `release`, for paho closes before its last bytes have been pushed."""
