"""A worker process: it answers its coordinator at once, and does the work on other threads."""

import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress

from msgspec.structs import replace

from ...devices.gpu import GpuDevice
from ...engines import preload
from ...errors import OutputError, SettingsError
from ...runtime.core import PipelineCore, open_configured_device
from ...runtime.file_source import FileSource
from ...sinks.base import OnEnd, ResultBatch, Sink, SinkSource
from ...sinks.checkpoint import Checkpoint
from ...sinks.output_dir import OutputDir
from ...util.threads import start_thread
from ..checkpoint_store import CheckpointStore, SourceEntry
from ..checkpoint_writer import is_whole
from ..pipeline import JobPipeline, parquet_sink
from ..process import allow_many_descriptors, at_speed
from . import messages as m
from .sizing import workers_that_fit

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


class ForwardingSink(Sink):
    """Sends results and checkpoints to the coordinator, for a caller who iterates over them."""

    def __init__(self, post: Callable[[m.Event], None]) -> None:
        self._post = post

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        self._post(m.Results(source.name, batch))

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        self._post(m.Progress(source.name, checkpoint, source.signature))


class Worker:
    """A whole pipeline under a coordinator. It takes over the process's log, folder and exit."""

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._changed = threading.Condition()
        self._events: list[m.Event] = []
        self._commands = queue.SimpleQueue[m.Open | m.Describe | m.Take]()
        # Released for each `Store` that has reached the ledger.
        self._stored = threading.Semaphore(0)
        self._pipeline: JobPipeline | None = None
        self._speed = ExitStack()
        self._status_due, self._free_at_first = 0.0, 0
        self._has_taken = self._is_done = self._is_stopped = False
        self._failure: BaseException | None = None
        logger = logging.getLogger("videoinfer")
        logger.addHandler(LogForwarder(self._post))
        logger.setLevel(logging.INFO)
        logger.propagate = False
        start_thread("commands", self._run_commands)

    def exchange(self, commands: list[m.Command]) -> list[m.Event]:
        core = self._pipeline and self._pipeline.core
        for command in commands:
            if isinstance(command, m.Stored):
                self._stored.release()
            elif not isinstance(command, m.DecoderDemand | m.Finish):
                self._commands.put(command)
            elif core and isinstance(command, m.DecoderDemand):
                core.other_sources = command.count
            elif core and isinstance(command, m.Finish):
                self._is_stopped |= command.at_once
                core.keeps_open = False
                core.interrupt() if command.at_once else core.wake()
        with self._changed:
            self._changed.wait_for(lambda: self._events, self._poll_seconds)
            events, self._events = self._events, []
            is_done = self._is_done
            self._changed.notify_all()
        if self._pipeline and not is_done and time.monotonic() > self._status_due:
            self._status_due = time.monotonic() + _STATUS_SECONDS
            events.append(self._status(self._pipeline))
        return events

    def _post(self, event: m.Event) -> None:
        with self._changed:
            if isinstance(event, m.Results):
                while len(self._events) >= _MAX_WAITING_EVENTS and not self._is_stopped:
                    self._changed.wait()
            self._is_done |= isinstance(event, m.Done)
            self._events.append(event)
            self._changed.notify_all()

    def _run_commands(self) -> None:
        while True:
            command = self._commands.get()
            try:
                if isinstance(command, m.Open):
                    self._open(command)
                elif isinstance(command, m.Describe):
                    self._describe(self._pipeline or self._start(), command)
                else:
                    self._take(command)
            except BaseException as error:
                if not (self._pipeline and isinstance(command, m.Take)):
                    self._post(m.Refused(m.portable(error)))
                    continue
                if self._pipeline.core.keeps_open:
                    self._failure = error
                self._pipeline.core.keeps_open = False
                self._pipeline.core.interrupt()

    def _open(self, command: m.Open) -> None:
        # A node may lack it, and then absolute paths serve all the same.
        with suppress(OSError):
            os.chdir(command.folder)
        self._config, self._writes = command.config, command.writes
        self._graph = command.make_graph()
        self._device = open_configured_device(self._config)
        # It can take seconds, which pass while the first worker loads its models.
        preload(self._config.engine, self._device)
        allow_many_descriptors()
        self._post(m.Opened())

    def _start(self) -> JobPipeline:
        config, device = self._config, self._device
        if isinstance(device, GpuDevice):
            self._free_at_first = device.memory()[0]
        pipeline = JobPipeline(core := PipelineCore(self._graph, config, device))
        core.keeps_open = True
        sinks: list[Sink] = [ForwardingSink(self._post), OnEnd(self._tell_of_end)]
        if self._writes and config.out:
            pipeline.write_to(folder := OutputDir(config.out), self._store, locking=True)
            # The coordinator must hear of an end before the entry that finishes the source.
            sinks = [OnEnd(self._tell_of_end), *pipeline.sinks, OnEnd(self._forget)]
            if config.parquet:
                sinks.append(parquet_sink(folder, core.interrupt, lambda: core.interrupted))
        self._pipeline = pipeline
        start_thread("results", self._consume, pipeline, sinks)
        return pipeline

    def _describe(self, pipeline: JobPipeline, command: m.Describe) -> None:
        core, fitting = pipeline.core, None
        names = core.store.names
        names.by_file |= command.model_names
        if command.strictly:
            graphs = [fingerprint for _, fingerprint in pipeline.compile(command.sources)]
        else:
            graphs = list(map(pipeline.fingerprint_if_buildable, command.sources))
        if isinstance(core.device, GpuDevice):
            fitting = workers_that_fit(self._free_at_first, core.device.memory()[0], core.sizes)
        publishes, places = bool(core.publishers.stats()), core.sizes.open_sources
        models = len(core.models)
        self._post(m.Described(graphs, places, fitting, publishes, models, dict(names.by_file)))

    def _take(self, command: m.Take) -> None:
        pipeline, out = self._pipeline, self._config.out
        assert pipeline
        if self._writes and out and not (self._has_taken or CheckpointStore.path_in(out).exists()):
            raise OutputError(
                f"{socket.gethostname()} does not share the folder {out}. Every node needs the "
                "videos, models and results at the same paths."
            )
        compiled, entries = pipeline.compile(command.sources), []
        for entry, (_, fingerprint) in zip(command.entries, compiled, strict=True):
            if entry.graph and entry.graph != fingerprint:
                raise SettingsError(
                    f"a worker finds another graph for {entry.name} than the job began with: "
                    "its script, plugin or model has changed, or differs between nodes"
                )
            entries.append(replace(entry, graph=fingerprint))
        if not self._has_taken:
            self._has_taken = True
            self._speed.enter_context(at_speed(self._device.name))
        pipeline.add(command.sources, [graph for graph, _ in compiled], entries)

    def _store(self, entries: Collection[SourceEntry]) -> None:
        self._post(m.Store(list(entries)))
        self._stored.acquire()

    def _consume(self, pipeline: JobPipeline, sinks: list[Sink]) -> None:
        try:
            pipeline.core.run(sinks)
        except BaseException as error:
            self._failure = self._failure or error
        self._post(self._status(pipeline))
        self._post(m.Done(m.portable(self._failure) if self._failure else None))

    def _tell_of_end(self, source: SinkSource) -> None:
        assert self._pipeline
        jsonl = self._pipeline.jsonl
        labels = dict(jsonl.label_counts[source.name]) if jsonl else {}
        self._pipeline.core.remove(source.name)
        self._post(m.Ended(source.name, source.stats(), labels, bool(jsonl) and is_whole(source)))

    def _forget(self, source: SinkSource) -> None:
        if self._pipeline and self._pipeline.jsonl:
            del self._pipeline.jsonl.label_counts[source.name]

    @staticmethod
    def _status(pipeline: JobPipeline) -> m.WorkerStatus:
        sources, summary = pipeline.core.sources.copy(), pipeline.core.summary()
        summary.sources = {name: own for name, own in summary.sources.items() if name in sources}
        shares = {name: s.share_done for name, s in sources.items() if isinstance(s, FileSource)}
        counts = pipeline.jsonl.label_counts.copy() if pipeline.jsonl else {}
        return m.WorkerStatus(summary, shares, {name: dict(own) for name, own in counts.items()})

    def leave(self) -> None:
        """The coordinator has gone. Returns only if the process may end as programs do."""
        if not (self._is_done and self._pipeline):
            # Another run may be about to take over its files.
            os._exit(1)
        seconds = _HASTY_SECONDS if self._is_stopped else _LEAVING_SECONDS
        timer = threading.Timer(seconds, os._exit, [0])
        timer.daemon = True
        timer.start()
        self._speed.close()
        self._pipeline.core.close()
