"""Workers as the actors of a Ray cluster, which places them and starts them again."""

from __future__ import annotations

import logging
import math
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from ...errors import DeviceError, SettingsError
from .messages import Command, Death, Done, Event
from .worker import Worker

# Longer than a local worker's, since one coordinator may have hundreds.
_POLL_SECONDS = 0.25
# More would add no streams. See `Tuning`.
_MAX_CORES = 8
_KNOCKING_SECONDS = _LEAVING_SECONDS = 5


class Actor:
    def __init__(self) -> None:
        self._worker: Worker | None = None

    def begin(self) -> list[Event]:
        if self._worker:
            # It was only out of reach, but its sources have gone to others. Ray starts it afresh.
            os._exit(1)
        self._worker = Worker(_POLL_SECONDS)
        return []

    def exchange(self, orders: list[Command]) -> list[Event] | Death:
        return self._worker.exchange(orders) if self._worker else Death("Ray restarted it")

    def leave(self) -> None:
        import ray

        assert self._worker
        self._worker.leave()
        ray.actor.exit_actor()


class RayLauncher:
    """The `Hosts` of a cluster: a worker for each GPU, or without any for each slot of cores.

    Args:
        count: Another number of workers, which then share the GPUs or cores evenly.
    """

    def __init__(self, address: str, device: str, count: int | None) -> None:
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
            _knock(address)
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
        self._class = self._ray.remote(max_restarts=-1, scheduling_strategy="SPREAD", **needs)(
            Actor
        )
        self._actors: dict[int, Any] = {}
        self._calls: dict[Any, int] = {}
        self._has_finished: set[int] = set()
        self._leaving: list[Any] = []

    def start(self, slot: int) -> None:
        if slot not in self._actors:
            self._actors[slot] = self._class.remote()
        # Only this call waits for a restart. Any other must fail, since the worker's state is lost.
        self._calls[self._actors[slot].begin.options(max_task_retries=-1).remote()] = slot

    def send(self, slot: int, orders: list[Command]) -> None:
        self._calls[self._actors[slot].exchange.remote(orders)] = slot

    def receive(self, timeout_seconds: float) -> list[tuple[int, list[Event] | Death]]:
        if not (calls := list(self._calls)):
            return []
        self._ray.wait(calls, timeout=timeout_seconds)
        ready, _ = self._ray.wait(calls, num_returns=len(calls), timeout=0)
        return [self._read(call) for call in ready]

    def _read(self, call: Any) -> tuple[int, list[Event] | Death]:
        slot = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return slot, Death(f"Ray: {str(error).strip().splitlines()[-1][:200]}")
        if not isinstance(answer, Death) and any(isinstance(news, Done) for news in answer):
            self._has_finished.add(slot)
        return slot, answer

    def dismiss(self, slot: int) -> None:
        self._calls = {call: own for call, own in self._calls.items() if own != slot}
        if actor := self._actors.pop(slot, None):
            if slot in self._has_finished:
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


def _knock(address: str) -> None:
    """Ray would go on trying a mistyped address for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _KNOCKING_SECONDS).close()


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
