"""What takes a server's output: an MQTT broker that only counts, and the open page."""

import http.client
import json
import multiprocessing
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int64

from ..command import in_background

_CONNECT, _PUBLISH, _PING = 1, 3, 12
# What the page shows of many cameras on a screen of 1920x1080, and the width that it asks for.
VISIBLE_TILES, TILE_WIDTH = 72, 147


def _acknowledge(client: socket.socket, messages: c_int64, lock: threading.Lock) -> None:
    with client, client.makefile("rb") as stream, suppress(ConnectionError, IndexError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while first := stream.read(1):
            length = 0
            for shift in range(0, 28, 7):
                byte = stream.read(1)[0]
                length |= (byte & 127) << shift
                if byte < 128:
                    break
            kind, body = first[0] >> 4, stream.read(length)
            if kind == _CONNECT:
                client.sendall(b"\x20\3\0\0\0" if body[6] == 5 else b"\x20\2\0\0")
            elif kind == _PING:
                client.sendall(b"\xd0\0")
            elif kind == _PUBLISH:
                with lock:
                    messages.value += 1
                if first[0] & 6:  # At QoS 1, the packet's id follows its topic.
                    at = 2 + int.from_bytes(body[:2])
                    client.sendall(b"\x40\2" + body[at : at + 2])


def _accept(listener: socket.socket, messages: c_int64) -> None:
    lock = threading.Lock()
    while True:
        threading.Thread(target=_acknowledge, args=(listener.accept()[0], messages, lock)).start()


@contextmanager
def broker() -> Iterator[tuple[str, c_int64]]:
    """Its URL, and the count of messages so far."""
    messages = multiprocessing.RawValue(c_int64)
    listener = socket.create_server(("127.0.0.1", 0))
    with listener, in_background(_accept, listener, messages):
        yield f"mqtt://127.0.0.1:{listener.getsockname()[1]}", messages


def _browse(port: int, pictures: c_int64, errors: c_int64) -> None:
    """The two loops of videoinfer/server/static/wall.js."""
    shown: dict[str, int] = {}

    def state(ask: Callable) -> float:
        sources = json.loads(ask("GET", "/wall/state?after=0&source="))["sources"]
        for source in sources[:VISIBLE_TILES]:
            shown.setdefault(source["name"], 0)
        return 1

    def refresh(ask: Callable) -> float:
        if shown:
            wanted = json.dumps({"width": TILE_WIDTH, "shown": shown.copy()})
            for shot in json.loads(ask("POST", "/wall/pictures", wanted).partition(b"\n")[0]):
                shown[shot["record"]["source"]] = shot["number"]
                pictures.value += 1
        return 0.25 if len(shown) > 6 else 0.09

    def repeat(step: Callable) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=8)

        def ask(method: str, path: str, body: str | None = None) -> bytes:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            if (response := connection.getresponse()).status != 200:
                raise http.client.HTTPException(response.status)
            return response.read()

        while True:
            try:
                time.sleep(step(ask))
            except (OSError, http.client.HTTPException):
                errors.value += 1
                connection.close()
                time.sleep(1)

    threading.Thread(target=repeat, args=[state]).start()
    repeat(refresh)


@contextmanager
def open_page(port: int) -> Iterator[tuple[c_int64, c_int64]]:
    """Makes the page's requests. Gives the counts of pictures and of failed requests so far."""
    counts = multiprocessing.RawValue(c_int64), multiprocessing.RawValue(c_int64)
    with in_background(_browse, port, *counts):
        yield counts
