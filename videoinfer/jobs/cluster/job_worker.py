"""The worker of a job, which reads the sources that its coordinator hands it."""

import queue
import threading
from collections.abc import Callable, Collection

from msgspec.structs import replace

from ...devices.gpu import GpuDevice
from ...errors import SettingsError
from ...runtime.core import PipelineCore
from ...runtime.file_source import FileSource
from ...sinks.base import OnEnd, ResultBatch, Sink, SinkSource
from ...sinks.checkpoint import Checkpoint
from ...sinks.output_dir import OutputDir
from ...util.threads import start_thread
from ..checkpoint_store import SourceEntry
from ..checkpoint_writer import is_whole
from ..early_decoders import opening_decoders
from ..pipeline import JobPipeline, parquet_sink
from ..process import at_speed
from . import messages as m
from .sizing import workers_that_fit
from .worker import Worker, prepare_process, require_shared


class ForwardingSink(Sink):
    """Sends results and checkpoints to the coordinator, for a caller who iterates over them."""

    def __init__(self, post: Callable[[m.Event], None]) -> None:
        self._post = post

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        self._post(m.Results(source.name, batch))

    def checkpoint(self, source: SinkSource, checkpoint: Checkpoint) -> None:
        self._post(m.Progress(source.name, checkpoint, source.signature))


class JobWorker(Worker):
    """A job's worker. It writes its sources' results, or sends them back."""

    def __init__(self, poll_seconds: float) -> None:
        super().__init__(poll_seconds)
        self._commands = queue.SimpleQueue[m.Open | m.Describe | m.Take]()
        # Released for each `Store` that has reached the ledger.
        self._stored = threading.Semaphore(0)
        self._pipeline: JobPipeline | None = None
        self._free_at_first, self._has_taken = 0, False
        self._failure: BaseException | None = None
        start_thread("commands", self._run_commands)

    def _obey(self, command: m.Command) -> None:
        match command:
            case m.Stored():
                self._stored.release()
            case m.DecoderDemand(count) if self._core:
                self._core.other_sources = count
            case m.Open() | m.Describe() | m.Take():
                self._commands.put(command)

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
        self._config, self._writes = command.config, command.writes
        self.has_callers_code, self._opens_early = not command.writes, command.opens_early
        self._graph, self._device = prepare_process(command)
        device = self._device if command.measures else None
        self._post(m.Opened(device.memory()[0] if isinstance(device, GpuDevice) else None))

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
        self._pipeline, self._core = pipeline, core
        start_thread("results", self._consume, pipeline, sinks)
        return pipeline

    def _describe(self, pipeline: JobPipeline, command: m.Describe) -> None:
        core, fitting = pipeline.core, None
        names = core.store.names
        names.by_file |= command.model_names
        if command.strictly:
            first = command.sources if self._opens_early and not core.models else ()
            with opening_decoders(first, core.context):
                graphs = [fingerprint for _, fingerprint in pipeline.compile(command.sources)]
        else:
            graphs = list(map(pipeline.fingerprint_if_buildable, command.sources))
        if isinstance(core.device, GpuDevice):
            fitting = workers_that_fit(
                self._free_at_first,
                core.device.memory()[0],
                core.sizes,
                cameras=command.cameras,
                has_files=command.has_files,
            )
        publishes, places = bool(core.publishers.stats()), core.sizes.open_sources
        loaded = len(core.models), dict(names.by_file), dict(pipeline.index_uses)
        self._post(m.Described(graphs, places, fitting, publishes, *loaded))

    def _take(self, command: m.Take) -> None:
        pipeline, out = self._pipeline, self._config.out
        assert pipeline
        if self._writes and out and not self._has_taken:
            require_shared(out)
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
            self._speed.enter_context(at_speed())
        pipeline.add(command.sources, [graph for graph, _ in compiled], entries)

    def _store(self, entries: Collection[SourceEntry]) -> None:
        self._post(m.Store(list(entries)))
        self._stored.acquire()

    def _consume(self, pipeline: JobPipeline, sinks: list[Sink]) -> None:
        try:
            pipeline.core.run(sinks, pipeline.watch_cameras)
        except BaseException as error:
            self._failure = self._failure or error
        self._post(self._status())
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

    def _status(self) -> m.WorkerStatus:
        pipeline = self._pipeline
        assert pipeline
        sources, summary = pipeline.core.sources.copy(), pipeline.core.summary()
        summary.sources = {name: own for name, own in summary.sources.items() if name in sources}
        shares = {name: s.share_done for name, s in sources.items() if isinstance(s, FileSource)}
        counts = pipeline.jsonl.label_counts.copy() if pipeline.jsonl else {}
        return m.WorkerStatus(summary, shares, {name: dict(own) for name, own in counts.items()})
