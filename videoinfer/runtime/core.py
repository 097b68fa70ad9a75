"""Joins sources, models and sinks, and has the one consumer loop."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import partial

from ..config import RunConfig
from ..devices import open_device
from ..devices.base import CopyCounter, Device, cpu_count
from ..errors import SettingsError, call_all, describe_error
from ..graph.batch import FrameBatch
from ..graph.builder import Graph
from ..graph.ops.output import options_for
from ..graph.plan import CompiledGraph, Models
from ..media.arrays import ArrayReader
from ..media.decode.hardware import choose_decoders
from ..media.decode.live.packets import Timer
from ..media.decode.live.reader import LiveReader
from ..media.decode.session import DecodeOptions
from ..models.converter import FrameConverter
from ..results import Result
from ..sinks.base import Sink, SinkContext
from ..sinks.encoder_pool import EncoderPool
from ..sinks.history import CameraHistory
from ..sinks.index.store import IndexStore
from ..sinks.publish import PublishSink
from ..sinks.publishing import Publishers
from ..sources.spec import SourceSpec
from ..stats import STOPPED, RunSummary
from ..util.threads import SourcePool, is_own_thread
from .admission import AdmissionController
from .array_source import ArraySource
from .compiler import compile_graph
from .file_queue import FileQueue
from .file_source import FileSource, FileStart
from .joined_source import JoinedSource
from .live_source import LiveSource
from .muxer import StreamMuxer
from .pool_sizes import PoolSizes
from .sink_chain import SinkChain
from .source import Delivery, RuntimeContext, Source, SourcePools
from .store import ModelStore
from .summary import SummaryBuilder

log = logging.getLogger(__name__)

# What a source starts from: a file's checkpoint, a camera's history, or the reader of its arrays.
Start = FileStart | CameraHistory | ArrayReader

MAX_LIVE_SOURCES = 1024
# What a graph is built for while there is no source.
PLACEHOLDER_SOURCE = SourceSpec("stream", "")
# How long publishers may take over their last messages: at a normal end, and after a signal.
PUBLISH_SECONDS, _STOP_SECONDS = 5.0, 0.7
_TICK_SECONDS, _STEP_SECONDS = 0.5, 0.1
_JOIN_SECONDS = 1.0
# So many models stay loaded with no source, for single images and for sources to come.
_SPARE_MODELS = 8
# Activating the device has a cost, but a thread that stays inside holds up CUDA graph captures.
_LIVE_TURNS_INSIDE = 8


def open_configured_device(config: RunConfig) -> Device:
    return open_device(config.device, CopyCounter(require_zero_copy=config.require_zero_copy))


def _results(source: Source, batch: FrameBatch) -> Iterator[Result]:
    """Each is counted as it is given, since the caller may remove the source meanwhile."""
    for index in range(len(batch.numbers)):
        if not source.finalized:
            source.count(batch, index, index + 1)
            yield batch.results.result(index)


class PipelineCore:
    """The pipeline behind `Pipeline`, jobs, workers and the server.

    Any thread may add or remove sources, change the graph or close it. One runs `consume`.

    Attributes:
        sources: By name, those that have been added and not removed. Other threads change it, so
            take `list(sources.values())` to go through it.
        revision: How many times the graph has been changed.
        models: Those of the current graph, which stay loaded while no source is using them.
        other_sources: How many outside this pipeline have a claim on its GPU's decoders.
        keeps_open: The consumer loop waits for more sources when all have ended.
        awaits_devices: A local camera that cannot be opened at first is waited for, as a URL is.
    """

    def __init__(self, graph: Graph, config: RunConfig, device: Device | None = None) -> None:
        self.graph, self.config = graph, config
        self.device = device = device or open_configured_device(config)
        self.sizes = sizes = PoolSizes.for_device(device, config.open_sources, config.cores)
        decoders, reason = choose_decoders(
            config.decoder, device, capacity=sizes.open_sources, credits=sizes.credits
        )
        self.sources: dict[str, Source] = {}
        self.revision = self.other_sources = 0
        self.last_delivery = 0.0
        self.models: Models = {}
        self.keeps_open = self.awaits_devices = self.interrupted = False
        # Held while models load, which must not hold up the consumer.
        self._changing = threading.RLock()
        self._lock, self._closing = threading.Lock(), threading.Lock()
        self._closed = self._has_files = False
        # Those whose end has yet to be delivered, even if they have been removed.
        self._active: set[Source] = set()
        # A reader's own thread may outlast its source.
        self._readers: list[LiveReader | ArrayReader] = []
        # It needs no limit, since every batch in it holds credits. None wakes the consumer.
        self._deliveries = queue.SimpleQueue[Delivery | BaseException | None]()
        self.fail: Callable[[BaseException], None] = self._deliveries.put

        self.store = ModelStore(device, config, sizes)
        sinks = SinkContext(config, device, FrameConverter(device), self.fail)
        self.publishers = sinks.service(Publishers)
        self._encoders = EncoderPool(sinks, decoders, sizes.open_sources, self._active.__len__)
        sinks.services[EncoderPool] = self._encoders
        reading = config.untagged_matrix, config.sampling, config.rate
        pool, sink_threads = partial(SourcePool, on_error=self.fail), cpu_count()
        decode_pool = partial(pool, activate=device.activate)
        admission = AdmissionController(sizes.streams)
        self.context = RuntimeContext(
            config=config,
            device=device,
            sizes=sizes,
            decoding=DecodeOptions(sizes.codec_threads, decoders, *reading),
            software_reason=reason,
            store=self.store,
            sinks=sinks,
            deliver=self._deliveries.put,
            sources_left=lambda: len(self._active) + self.other_sources,
            file_pools=SourcePools(
                decode_pool("decode", sizes.decode_threads, on_stall=self._note_stall),
                pool("sink", max(sizes.open_sources, sink_threads)),
            ),
            live_pools=SourcePools(
                decode_pool("live", sizes.live_threads, turns_inside=_LIVE_TURNS_INSIDE),
                pool("live-sink", sink_threads),
            ),
            files=FileQueue(sizes.open_sources),
            admission=admission,
            muxer=StreamMuxer(admission, self.store, self.fail),
            timer=Timer(),
        )
        self._summary = SummaryBuilder(self.store, self.context.files, self._encoders)

    def _note_stall(self, is_stalled: bool) -> None:
        for pool in self.store.pools.values():
            pool.batcher.set_stalled(is_stalled)

    def compile(self, specs: Sequence[SourceSpec]) -> list[CompiledGraph]:
        """Build and check the sources' graphs, and load their models."""
        with self._changing:
            self._require_open()
            given = self.graph, self.revision, specs, self.models, self.context
            graphs, models = compile_graph(*given)
            with self._lock:
                self._require_open()
                self.models = models
            return graphs

    def add(
        self,
        specs: Sequence[SourceSpec],
        graphs: Sequence[CompiledGraph] | None = None,
        starts: Mapping[str, Start | None] | None = None,
    ) -> None:
        """Queue all of the sources, or none. `starts` has each one's `Start`, by name."""
        with self._changing:
            self._require_room(specs)
            graphs = self.compile(specs) if graphs is None else graphs
            with self._lock:
                self._require_open()
                self._summary.start()
                self._readers = [old for old in self._readers if not (old.ended and old.join(0))]
                self._reopen_publishers(graphs)
                for spec, graph in zip(specs, graphs, strict=True):
                    source = self._new_source(spec, graph, (starts or {}).get(spec.name))
                    self.sources[spec.name] = source
                    self._active.add(source)

    def _new_source(self, spec: SourceSpec, graph: CompiledGraph, start: Start | None) -> Source:
        if not spec.is_live:
            self._has_files = True
            if isinstance(start, ArrayReader):
                self._readers.append(start)
                return ArraySource(spec, graph, self.context, start)
            kind = JoinedSource if spec.parts else FileSource
            return kind(spec, graph, self.context, start if isinstance(start, tuple) else None)
        history = start if isinstance(start, CameraHistory) else CameraHistory()
        source = LiveSource(spec, graph, self.context, history, self.awaits_devices)
        self._readers.append(source.reader)
        return source

    def _require_room(self, specs: Sequence[SourceSpec]) -> None:
        for spec in specs:
            if spec.name in self.sources:
                raise SettingsError(f"there is already a source named {spec.name!r}")
        live = sum(spec.is_live for spec in specs)
        if live and live + len(self.cameras()) > MAX_LIVE_SOURCES:
            raise SettingsError(f"a pipeline takes at most {MAX_LIVE_SOURCES} live sources")

    def cameras(self) -> list[LiveSource]:
        return [source for source in list(self.sources.values()) if isinstance(source, LiveSource)]

    def _require_open(self) -> None:
        if self._closed:
            raise SettingsError("the pipeline is closed")

    def remove(self, name: str) -> Source:
        """No result of it is taken from now on, and its name is free. It does not wait."""
        with self._lock:
            if name not in self.sources:
                raise SettingsError(f"there is no source named {name!r}")
            source = self.sources.pop(name)
            self._summary.retire(source)
            source.cancel("it was removed")
        return source

    def change(self, changes: Sequence[tuple[Source, SourceSpec, CompiledGraph]]) -> None:
        """Give each source the params and drawings of its spec, whose graph `compile` has made.

        It reads on, and nodes that are the same keep their state.
        """
        with self._changing, self._lock:
            self._reopen_publishers([graph for *_, graph in changes])
            replaced = {source.graph for source, *_ in changes}
            for source, spec, graph in changes:
                source.spec = spec
                source.change_graph(graph)
            for graph in filter(None, replaced):
                self._free_unused(graph)

    def reconfigure(
        self, graph: Graph, placeholders: Sequence[SourceSpec] = (PLACEHOLDER_SOURCE,)
    ) -> None:
        """Nothing changes until every source's new graph has been checked and its models loaded.

        With no source running, the graph is checked on the last one, or else on `placeholders`.
        """
        with self._changing:
            self.prepare_graph(graph, placeholders)(True)

    def prepare_graph(
        self, graph: Graph, placeholders: Sequence[SourceSpec]
    ) -> Callable[[bool], None]:
        """The part of `reconfigure` that can fail. Add no source before the rest is done.

        Returns:
            The rest: with True it changes the graph, and with False it gives the new one up.
        """
        self._require_open()
        known = list(self.sources.values())
        running = [source for source in known if not source.finalized]
        specs = [source.spec for source in running or known[-1:]] or placeholders
        try:
            graphs, models = compile_graph(graph, self.revision + 1, specs, {}, self.context)
            for source, compiled in zip(running, graphs, strict=False):
                source.prepare_for(compiled)
        except BaseException as error:
            self.retain_publishers()
            if isinstance(error, CancelledError | RuntimeError):
                # Closing has shut down the threads that prepare models.
                self._require_open()
            raise

        def decide(commits: bool) -> None:
            if commits:
                with self._lock:
                    self._require_open()
                    self.graph, self.models = graph, models
                    self.revision += 1
                    self._reopen_publishers(graphs)
                    for source, compiled in zip(running, graphs, strict=False):
                        source.change_graph(compiled)
                self.store.put_first(models.values())
            self.retain_publishers(graphs if commits else None)

        return decide

    def _reopen_publishers(self, graphs: Sequence[CompiledGraph]) -> None:
        """A camera that ended since the graphs were compiled may have closed their publishers."""
        for graph in set(graphs):
            for options in options_for(PublishSink, graph.nodes):
                self.publishers.open(options)

    def retain_publishers(self, graphs: Sequence[CompiledGraph] | None = None) -> None:
        """Keep those of these graphs, or by default of the sources that have yet to end."""
        in_use = {source.graph for source in self._active.copy()} if graphs is None else set(graphs)
        nodes = (node for graph in in_use if graph for node in graph.nodes)
        self.publishers.retain(set(map(self.publishers.get, options_for(PublishSink, nodes))))

    @property
    def idle(self) -> bool:
        """Whether every source has ended."""
        return not self._active

    @property
    def waiting_deliveries(self) -> int:
        return self._deliveries.qsize()

    def consume(
        self, sinks: Sequence[Sink], tick: Callable[[], None] | None = None, *, yields: bool = False
    ) -> Iterator[Result]:
        """The consumer loop: gives each batch to the sinks, counts it and acknowledges it.

        It ends when all sources have, or on `interrupt`. It raises what has stopped any thread.

        Args:
            tick: Called about twice a second, unless a sink or the caller is stuck.
            yields: Also give the caller each result, before its batch is acknowledged.
        """
        return (result for result in self.steps(sinks, tick, yields=yields) if result)

    def steps(
        self, sinks: Sequence[Sink], tick: Callable[[], None] | None = None, *, yields: bool
    ) -> Iterator[Result | None]:
        """As `consume`. If it `yields`, None comes between, as in Note [Steps that may wait]."""
        tick_due, timeout = 0.0, _STEP_SECONDS if yields else _TICK_SECONDS if tick else None
        # Even a call that does nothing costs the GIL, for every frame of a camera.
        writers = [sink for sink in sinks if type(sink).write is not Sink.write]
        while not self.interrupted and (self._active or self.keeps_open):
            if tick and time.monotonic() > tick_due:
                tick_due = time.monotonic() + _TICK_SECONDS
                tick()
            if yields and self._deliveries.empty():
                yield None
            if not (delivery := self.take(timeout)):
                continue
            source, batch = delivery
            if batch is None:
                if yields:
                    yield None
                    if self._closed:
                        return
                self._finish(source)
                for sink in sinks:
                    sink.end(source)
                continue
            if not source.finalized:
                for sink in writers:
                    sink.write(source, batch.results)
                if yields:
                    yield from _results(source, batch)
                else:
                    source.count(batch, 0, len(batch.numbers))
                if batch.checkpoint:
                    for sink in sinks:
                        sink.checkpoint(source, batch.checkpoint)
            if self._closed:
                return
            now = self.last_delivery = time.monotonic()
            source.ack(batch, now)
            # So that a loop which waits holds no frame, model or source.
            del delivery, source, batch
        if self._has_files and self.idle:
            self.publishers.flush(None)

    def take(self, timeout_seconds: float | None) -> Delivery | None:
        try:
            delivery = self._deliveries.get(timeout=timeout_seconds)
        except queue.Empty:
            return None
        if isinstance(delivery, BaseException):
            self.halt(f"the run failed: {describe_error(delivery)}")
            raise delivery
        return None if self.interrupted else delivery

    def _finish(self, source: Source) -> None:
        now = self.last_delivery = time.monotonic()
        source.ack(None, now)
        with self._lock:
            self._active.discard(source)
            was_cancelled, graph = source.finalized, source.graph
            source.finalize()
            source.release()
            if graph and source.spec.is_live:
                self._free_unused(graph)
        if source.message and not was_cancelled:
            log.warning("%s: %s", source.name, source.message)

    def _free_unused(self, ended: CompiledGraph) -> None:
        """Scripts may give each camera publishers and models of its own."""
        if options_for(PublishSink, ended.nodes):
            self.retain_publishers()
        if len(self.models) > _SPARE_MODELS:
            used = {spec for source in self._active if source.graph for spec in source.graph.models}
            kept = {*used, *[spec for spec in self.models if spec not in used][:_SPARE_MODELS]}
            self.models = {spec: model for spec, model in self.models.items() if spec in kept}

    def run(
        self,
        sinks: Sequence[Sink],
        tick: Callable[[], None] | None = None,
        finally_: Callable[[], None] = lambda: None,
    ) -> None:
        """Consume to the end, close the sinks, halt, and call `finally_`, whatever has failed.

        It then raises the first failure. Batches may still be running: `close` waits for them.
        """
        failures: list[Exception] = []

        def close_publishers() -> None:
            self.publishers.close(_STOP_SECONDS if self.interrupted else PUBLISH_SECONDS)

        def close_source_sinks() -> None:
            self._close_source_sinks(lambda: self.interrupted)

        def halt() -> None:
            self.halt(f"the run failed: {describe_error(failures[0])}" if failures else STOPPED)

        # Publishers first, since a checkpoint is stored only once the brokers have its results.
        closing = close_publishers, *(sink.close for sink in sinks), close_source_sinks
        consume: Callable[[], object] = partial(list, self.consume(sinks, tick))
        call_all([consume, *closing, halt, finally_], failures)

    def wake(self) -> None:
        """Have the consumer loop look again at whether it should end."""
        self._deliveries.put(None)

    def interrupt(self) -> None:
        """End the consumer loop after the write in hand. Safe in a signal handler."""
        self.interrupted = True
        self.publishers.interrupt()
        self.wake()

    def halt(self, interruption: str = STOPPED) -> None:
        """Make the summary final at once, without waiting for the batches that are running."""
        self._closed = True
        if not self.interrupted:
            self.interrupt()
        with self._lock:
            self.context.file_pools.decode.stop()
            self.context.live_pools.decode.stop()
            self.context.muxer.stop()
            for reader in self._readers:
                reader.stop()
            for source in self._active:
                source.finalize(interruption)

    def _close_source_sinks(self, interrupted: Callable[[], bool]) -> None:
        """Drop the frames that wait, end cameras' videos, and leave files' at their checkpoints."""
        self.context.sinks.closed = True
        for pool in (self.context.file_pools.sinks, self.context.live_pools.sinks):
            pool.drain(lambda chain: chain.abandon() if isinstance(chain, SinkChain) else None)
            pool.close()
        self._encoders.close()
        if index := self.context.sinks.services.pop(IndexStore, None):
            index.close(interrupted=interrupted)

    def close(self) -> None:
        """Stop every thread, drop the work in flight, and free decoders and models.

        It returns when that is done, except in a rule, whose own thread must first be let go.
        """
        if is_own_thread():
            self._closed = True
            self.interrupt()
            threading.Thread(target=self.close, daemon=False).start()
            return
        with self._closing:
            self.halt()
            self.publishers.close(PUBLISH_SECONDS)
            self._close_source_sinks(lambda: bool(self._active))
            self._close_inputs()
            self.store.close(discard=True)
            with self._lock, self.device.activate():
                for source in self._active:
                    source.release()
                self.models = {}
                while not self._deliveries.empty():
                    self._deliveries.get()
            self.wake()

    def _close_inputs(self) -> None:
        self.context.file_pools.decode.close()
        self.context.live_pools.decode.close()
        self.context.muxer.close()
        self.context.timer.close()
        with self.device.activate():
            for source in self._active.copy():
                source.close_input()
            if decoders := self.context.decoding.hardware:
                decoders.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        while self._readers:
            self._readers.pop().join(max(0, deadline - time.monotonic()))

    def summary(self) -> RunSummary:
        with self._lock:
            sources = list(self.sources.values())
        summary = self._summary.build(sources, self.last_delivery)
        summary.publishers = self.publishers.stats()
        return summary
