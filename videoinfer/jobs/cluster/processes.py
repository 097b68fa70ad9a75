"""Workers as processes of this machine."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait

import cloudpickle

from ...devices.base import cpu_count
from ...errors import DeviceError
from .messages import Command, Death, Done, Event
from .worker import Worker

_POLL_SECONDS = 0.05
# Not by multiprocessing, which would run the caller's own script again in each worker. Ctrl-C
# reaches the whole group, and is the coordinator's to handle.
_PROGRAM = f"""\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
descriptor, *sys.path[:] = sys.argv[1:]
from {__name__} import serve
serve(int(descriptor))
"""


def serve(descriptor: int) -> None:
    worker, news = Worker(_POLL_SECONDS), list[Event]()
    connection = Connection(descriptor)
    # A compiler that outlived this process would otherwise hide its death.
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(news)
            news = worker.exchange(pickle.loads(connection.recv_bytes()))
    worker.leave()


class ProcessLauncher:
    """The `Hosts` of so many workers, dealt out over the devices."""

    def __init__(self, devices: Sequence[str], count: int) -> None:
        self.devices = list(islice(cycle(devices), count))
        # A GPU's threads mostly sleep, so they need no dividing.
        self.cores = max(1, cpu_count() // count) if "cpu" in devices else cpu_count()
        self._connections: dict[int, Connection] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._has_finished: set[int] = set()

    def start(self, slot: int) -> None:
        try:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                command = [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path]
                self._processes[slot] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
                self._connections[slot] = Connection(ours.detach())
        except OSError as error:
            raise DeviceError(f"a worker cannot be started: {error.strerror}") from error

    def send(self, slot: int, orders: list[Command]) -> None:
        # `receive` tells of a death. cloudpickle can send a head that the caller's script defines.
        with suppress(ConnectionError):
            self._connections[slot].send_bytes(cloudpickle.dumps(orders))

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]:
        ready = wait(list(self._connections.values()), timeout_seconds)
        return [
            (slot, self._read(slot)) for slot, c in list(self._connections.items()) if c in ready
        ]

    def _read(self, slot: int) -> list[Event] | Death:
        try:
            news: list[Event] = self._connections[slot].recv()
        except (EOFError, OSError):
            self._connections.pop(slot).close()
            # Its files must not be written again before it has really gone.
            status = self._processes[slot].wait()
            return Death(signal.strsignal(-status) or "" if status < 0 else f"exit status {status}")
        if any(isinstance(item, Done) for item in news):
            self._has_finished.add(slot)
        return news

    def dismiss(self, slot: int) -> None:
        if connection := self._connections.pop(slot, None):
            if slot not in self._has_finished:
                self._processes[slot].kill()
            connection.close()

    def close(self) -> None:
        for slot in self._processes:
            self.dismiss(slot)
        for process in self._processes.values():
            process.wait()
