"""A worker process: it answers its coordinator at once, and does the work on other threads."""

import logging
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ...devices.base import Device
from ...engines import preload
from ...errors import OutputError
from ...graph.builder import Graph
from ...media.decode.live.login import LoginLimiter
from ...runtime.core import PipelineCore, open_configured_device
from ...util.progress import PROGRESS
from ..checkpoint_store import CheckpointStore
from ..process import allow_many_descriptors
from . import messages as m
from .logins import LoginTurn, RemoteLimiter

_STATUS_SECONDS = 0.5
# Past this, results that are sent back wait for the caller to take them.
_MAX_WAITING_EVENTS = 32
# How long libraries and plugins may take to end, after a stop and otherwise.
_HASTY_SECONDS, _LEAVING_SECONDS = 0.5, 20.0


class LogForwarder(logging.Handler):
    """Sends the package's log to the coordinator."""

    def __init__(self, post: Callable[[m.Event], None]) -> None:
        super().__init__()
        self._post = post

    def emit(self, record: logging.LogRecord) -> None:
        self._post(m.LogRecord(record.levelno, record.getMessage()))


class Worker(ABC):
    """A whole pipeline under a coordinator. It takes over the process's log, folder and exit."""

    # Whether its graph may hold heads of a Python program's own, which may have files open.
    has_callers_code = False

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._changed = threading.Condition()
        self._events: list[m.Event] = []
        self._core: PipelineCore | None = None
        self._speed = ExitStack()
        self._status_due = 0.0
        self._is_done = self._is_stopped = False
        LoginLimiter.remote = partial(RemoteLimiter, self._post)
        logger = logging.getLogger("videoinfer")
        logger.addHandler(LogForwarder(self._post))
        logger.setLevel(PROGRESS)
        logger.propagate = False

    @abstractmethod
    def _obey(self, command: m.Command) -> None:
        """Any but `Finish` and `LoginTurn`. It must not wait."""

    @abstractmethod
    def _status(self) -> m.Event:
        """What the coordinator is told twice a second, once there is a pipeline."""

    def exchange(self, commands: list[m.Command]) -> list[m.Event]:
        for command in commands:
            if isinstance(command, LoginTurn):
                RemoteLimiter.answer(command)
            elif not isinstance(command, m.Finish):
                self._obey(command)
            elif core := self._core:
                self._is_stopped |= command.at_once
                core.keeps_open = False
                core.interrupt() if command.at_once else core.wake()
        with self._changed:
            self._changed.wait_for(lambda: self._events, self._poll_seconds)
            events, self._events = self._events, []
            is_done = self._is_done
            self._changed.notify_all()
        if self._core and not is_done and time.monotonic() > self._status_due:
            self._status_due = time.monotonic() + _STATUS_SECONDS
            events.append(self._status())
        return events

    def _post(self, event: m.Event) -> None:
        with self._changed:
            if isinstance(event, m.Results):
                while len(self._events) >= _MAX_WAITING_EVENTS and not self._is_stopped:
                    self._changed.wait()
            self._is_done |= isinstance(event, m.Done)
            self._events.append(event)
            self._changed.notify_all()

    def leave(self) -> None:
        """The coordinator has gone. Returns only if the process may end as programs do."""
        if not (self._is_done and self._core):
            # Another run may be about to take over its files.
            os._exit(1)
        seconds = _HASTY_SECONDS if self._is_stopped else _LEAVING_SECONDS
        timer = threading.Timer(seconds, os._exit, [0])
        timer.daemon = True
        timer.start()
        self._speed.close()
        self._core.close()


def prepare_process(command: m.Open) -> tuple[Graph, Device]:
    """Read the graph and import the engine's library, which can take seconds."""
    # A node may lack it, and then absolute paths serve all the same.
    with suppress(OSError):
        os.chdir(command.folder)
    graph, device = command.make_graph(), open_configured_device(command.config)
    if not command.opens_early:
        preload(command.config.engine, device)
    allow_many_descriptors()
    return graph, device


def require_shared(out: Path) -> None:
    """The coordinator has put a ledger there."""
    if not CheckpointStore.path_in(out).exists():
        raise OutputError(
            f"{socket.gethostname()} does not share the folder {out}. Every node needs the "
            "videos, models and results at the same paths."
        )
