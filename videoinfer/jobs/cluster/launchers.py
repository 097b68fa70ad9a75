"""Where workers run: as processes of this machine, or as the actors of a Ray cluster."""

import logging
import math
import os
import pickle
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from pkgutil import resolve_name
from typing import Any
from urllib.parse import urlsplit

import cloudpickle

from ...devices.base import cpu_count
from ...errors import DeviceError, SettingsError
from ...util.process import describe_exit, start_helper
from ...util.teardown import skip_teardown
from .messages import Command, Death, Event

# A `Worker` is named, and not imported, so that it can be launched before this process has imported
# all that a pipeline needs.
JOB_WORKER = "videoinfer.jobs.cluster.job_worker:JobWorker"
# Ray's is longer, since one coordinator may have hundreds of workers.
_POLL_SECONDS, _RAY_POLL_SECONDS = 0.05, 0.25
# For a worker on CPUs. More would add no streams. See `PoolSizes`.
_MAX_CORES = 8
_CONNECT_SECONDS = _LEAVING_SECONDS = 5

StartHelper = Callable[[Callable[[Connection], object]], tuple[subprocess.Popen[bytes], Connection]]


def serve(connection: Connection) -> None:
    """The program of a worker process."""
    try:
        worker, events = resolve_name(connection.recv())(_POLL_SECONDS), list[Event]()
    except (EOFError, ConnectionError):
        return
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(events)
            events = worker.exchange(pickle.loads(connection.recv_bytes()))
    if not worker.has_callers_code:
        skip_teardown(0)
    worker.leave()


class ProcessLauncher:
    """The `Launcher` of so many processes, spread over the devices."""

    def __init__(
        self,
        devices: Sequence[str],
        count: int,
        worker: str = JOB_WORKER,
        *,
        start: StartHelper = start_helper,
    ) -> None:
        self._worker, self._start = worker, start
        self.devices = list(islice(cycle(devices), count))
        # A GPU's threads mostly sleep, so they need no dividing.
        self.cores = max(1, cpu_count() // count) if "cpu" in devices else cpu_count()
        self._connections: dict[int, Connection] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self, slot: int) -> None:
        try:
            self._processes[slot], self._connections[slot] = self._start(serve)
        except OSError as error:
            raise DeviceError(f"a worker cannot be started: {error.strerror}") from error
        with suppress(ConnectionError):
            self._connections[slot].send(self._worker)

    def send(self, slot: int, commands: list[Command]) -> None:
        # `receive` tells of a death. cloudpickle can send a head that the caller's script defines.
        with suppress(ConnectionError):
            self._connections[slot].send_bytes(cloudpickle.dumps(commands))

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]:
        ready = wait(list(self._connections.values()), timeout_seconds)
        slots = [slot for slot, connection in self._connections.items() if connection in ready]
        return [(slot, self._read(slot)) for slot in slots]

    def _read(self, slot: int) -> list[Event] | Death:
        try:
            events: list[Event] = self._connections[slot].recv()
        except (EOFError, OSError):
            self._connections.pop(slot).close()
            # Its files must not be written again before it has really gone.
            return Death(describe_exit(self._processes[slot].wait()))
        return events

    def dismiss(self, slot: int, *, is_done: bool = False) -> None:
        if connection := self._connections.pop(slot, None):
            if not is_done:
                self._processes[slot].kill()
            connection.close()

    def close(self) -> None:
        for slot in self._processes:
            self.dismiss(slot)
        for process in self._processes.values():
            process.wait()


class Actor:
    """A worker as a Ray actor, which Ray places and starts again."""

    _worker: Any = None

    def begin(self, worker: str) -> list[Event]:
        if self._worker:
            # It was only out of reach, but its sources have gone to others. Ray starts it afresh.
            os._exit(1)
        self._worker = resolve_name(worker)(_RAY_POLL_SECONDS)
        return []

    def exchange(self, commands: list[Command]) -> list[Event] | Death:
        return self._worker.exchange(commands) if self._worker else Death("Ray restarted it")

    def leave(self) -> None:
        import ray

        assert self._worker
        self._worker.leave()
        ray.actor.exit_actor()


class RayLauncher:
    """The `Launcher` for a cluster: a worker for each GPU, or without any for each slot of cores.

    Args:
        count: Another number of workers, which then share the GPUs or cores evenly.
    """

    def __init__(
        self, address: str, device: str, count: int | None, worker: str = JOB_WORKER
    ) -> None:
        self._worker = worker
        if device not in ("auto", "cpu", "cuda", "hip"):
            raise SettingsError("Ray chooses the GPUs, so the device is auto, cpu, cuda or hip")
        try:
            import ray
        except ImportError as error:
            raise SettingsError(
                "--ray needs Ray. Install videoinfer with its [ray] extra."
            ) from error
        self._ray: Any = ray
        try:
            _try_connecting(address)
            ray.init(address, logging_level=logging.ERROR)
        except (OSError, RuntimeError, ValueError) as error:
            raise DeviceError(f"cannot reach a Ray cluster at {address}: {error}") from error
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        try:
            device, count, self.cores, needs = placement(nodes, device, count)
        except DeviceError:
            ray.shutdown()
            raise
        self.devices = [device] * count
        remote = self._ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **needs)
        self._class = remote(Actor)
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._leaving: list[Any] = []

    def start(self, slot: int) -> None:
        if slot not in self._actors:
            self._actors[slot] = self._class.remote()
        # Only this call waits for a restart. Any other must fail, since the worker's state is lost.
        begin = self._actors[slot].begin.options(max_task_retries=-1)
        self._calls[begin.remote(self._worker)] = slot

    def send(self, slot: int, commands: list[Command]) -> None:
        self._calls[self._actors[slot].exchange.remote(commands)] = slot

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]:
        if not (calls := list(self._calls)):
            time.sleep(timeout_seconds)
            return []
        self._ray.wait(calls, timeout=timeout_seconds)
        ready, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return [self._read(call) for call in ready]

    def _read(self, call: Any) -> tuple[int, list[Event] | Death]:
        slot = self._calls.pop(call)
        try:
            return slot, self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return slot, Death(f"Ray: {str(error).strip().splitlines()[-1][:200]}")

    def dismiss(self, slot: int, *, is_done: bool = False) -> None:
        self._calls = {call: own for call, own in self._calls.items() if own != slot}
        if actor := self._actors.pop(slot, None):
            if is_done:
                self._leaving.append(actor.leave.remote())
            else:
                self._ray.kill(actor)

    def close(self) -> None:
        for slot in list(self._actors):
            self.dismiss(slot)
        if self._leaving:
            self._ray.wait(self._leaving, num_returns=len(self._leaving), timeout=_LEAVING_SECONDS)
        self._leaving = []
        self._ray.shutdown()


def _try_connecting(address: str) -> None:
    """Ray would go on trying a mistyped address for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


def placement(
    nodes: list[dict[str, float]], device: str, count: int | None
) -> tuple[str, int, int, dict[str, float]]:
    """The device, how many workers, the cores of each, and what each asks of Ray."""
    with_gpus = [node for node in nodes if node.get("GPU")]
    if with_gpus and device != "cpu":
        gpus = int(sum(node["GPU"] for node in with_gpus))
        sharing = math.ceil((count or gpus) / gpus)
        cores = min(node.get("CPU", 0) / node["GPU"] for node in with_gpus) / sharing
        needs = {"num_gpus": _share(sharing), "num_cpus": min(1, int(cores))}
        return device, count or gpus, max(1, int(cores)), needs
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cpus or device in ("cuda", "hip"):
        raise DeviceError(f"the Ray cluster has no {'GPU' if cpus else 'CPU'} at present")
    if count is None:
        each = min(_MAX_CORES, *cpus)
        return "cpu", sum(own // each for own in cpus), each, {"num_cpus": each}
    each = max(
        (n for n in range(1, max(cpus) + 1) if sum(c // n for c in cpus) >= count), default=0
    )
    return "cpu", count, each or 1, {"num_cpus": each or _share(math.ceil(count / sum(cpus)))}


def _share(sharing: int) -> float:
    """Rounded down to Ray's precision, so that all of them fit."""
    return math.floor(10_000 / sharing) / 10_000
