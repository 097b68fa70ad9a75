"""A server's worker: a shard in a process of its own, and the messages that reach it."""

import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ..jobs.cluster import messages as m
from ..jobs.cluster.worker import Worker, prepare_process, require_shared
from ..jobs.pipeline import parquet_sink
from ..jobs.process import at_speed
from ..runtime.core import PipelineCore
from ..sinks.output_dir import OutputDir
from ..util.threads import start_thread
from .errors import HttpError
from .feed import EncodedRecords
from .shard import Shard

# A call waits for the end of the exchange in hand. Calls come in runs, so after one it is short.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.003, 0.05


class ShardCall(m.Command):
    """Call a method of the `Shard`, and send a `ShardAnswer` of the same number."""

    number: int
    method: Callable[..., Future[Any]]
    arguments: tuple[Any, ...]


class ShardAnswer(m.Event):
    """What a `ShardCall` gave or raised."""

    number: int
    outcome: Any
    error: Exception | None


class NewRecords(m.Event):
    """The records that clients want, since the last exchange."""

    records: list[EncodedRecords]


class ShardWorker(Worker):
    """A server's worker. If its pipeline stops by itself, it says `Done` and then dies."""

    def __init__(self, poll_seconds: float) -> None:
        super().__init__(_MIN_POLL_SECONDS)
        self._shard: Shard | None = None
        self._has_cameras = self._has_said_done = False
        if threading.current_thread() is threading.main_thread():
            # A service manager signals the whole group, and results must still be flushed.
            signal.signal(signal.SIGTERM, self._terminate)

    def _terminate(self, *_: object) -> None:
        self._is_stopped = True
        self._core.interrupt() if self._core else os._exit(1)

    def exchange(self, commands: list[m.Command]) -> list[m.Event]:
        if self._has_said_done:
            os._exit(1)
        events = super().exchange(commands)
        kinds = set(map(type, events))
        self._has_said_done = m.Done in kinds
        longer = min(2 * self._poll_seconds, _MAX_POLL_SECONDS)
        self._poll_seconds = _MIN_POLL_SECONDS if ShardAnswer in kinds else longer
        if self._shard and (records := self._shard.feed.take_records()):
            events.insert(0, NewRecords(records))
        return events

    def _obey(self, command: m.Command) -> None:
        if isinstance(command, m.Open):
            start_thread("results", self._run, command)
            return
        assert isinstance(command, ShardCall) and self._shard
        if command.method is Shard.start and not self._has_cameras:
            self._has_cameras = True
            self._speed.enter_context(at_speed())
        future = self._shard.call(command.method, *command.arguments)
        future.add_done_callback(partial(self._answer, command.number))

    def _answer(self, number: int, future: Future[Any]) -> None:
        if error := future.exception():
            self._post(
                ShardAnswer(number, None, error if type(error) is HttpError else m.portable(error))
            )
        else:
            self._post(ShardAnswer(number, future.result(), None))

    def _run(self, command: m.Open) -> None:
        try:
            self._open_and_run(command)
            self._post(m.Done(None))
        except BaseException as error:
            self._post(m.Done(m.portable(error)))

    def _open_and_run(self, command: m.Open) -> None:
        config, tables = command.config, None
        graph, device = prepare_process(command)
        core = PipelineCore(graph, config, device)
        folder = OutputDir(config.out) if config.out else None
        if folder:
            require_shared(folder.path)
            if config.parquet:
                tables = parquet_sink(folder, core.interrupt, lambda: core.interrupted)
        self._shard = shard = Shard(core, folder)
        self._core = core
        self._post(m.Opened())
        try:
            shard.run()
        finally:
            self._post(shard.make_report())
            if tables:
                tables.close()

    def _status(self) -> m.Event:
        assert self._shard
        return self._shard.make_report()
