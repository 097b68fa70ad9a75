"""Joins the decode pools, the models and the consumer, and keeps the run's accounts."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, get_args

from ..config import RunConfig, Sampling
from ..devices.base import Device
from ..errors import SettingsError, describe_error
from ..frames import HostPicture, UntaggedMatrix
from ..graph.builder import Graph
from ..graph.nodes import Infer, InferOptions
from ..media.decode.hardware import choose_decoders
from ..models.converter import FrameConverter
from ..results import Result
from ..sinks.publishing import Publisher, Publishers
from ..sources.signature import FileSignature
from ..sources.spec import SourceSpec
from ..util.options import unknown
from ..util.threads import is_own_thread
from .accounts import Accounts
from .blueprint import CompiledGraph
from .checkpoint import Checkpoint
from .decoding import DecodePool
from .drawing import Models, draw
from .file_source import FileSource
from .history import CameraHistory
from .images import submit_image
from .live_pool import LivePool
from .live_source import LiveSource
from .pool_sizes import PoolSizes
from .relay import Relay
from .source import STOPPED, Delivery, RuntimeContext, Source
from .store import ModelStore
from .studio import Studio

log = logging.getLogger(__name__)

# From where a file or a live source goes on.
Start = tuple[Checkpoint, FileSignature] | CameraHistory

MAX_LIVE_SOURCES = 1024
# What a graph is built for while there is no source.
PLACEHOLDER_SOURCE = SourceSpec("stream", "")
# How long publishers may take over their last messages, where nothing presses.
PUBLISH_SECONDS = 5.0
# So many stay loaded with no source, for single images and for sources to come.
_SPARE_MODELS = 8


def _keep_publishers(blueprints: Sequence[CompiledGraph]) -> None:
    """A camera that ended since they were drawn has retired them, as no source was using them."""
    for blueprint in blueprints:
        for publisher in blueprint.publishers:
            publisher.retired = False


class PipelineCore:
    """Any thread may add or remove sources, change the graph or close it. One takes deliveries.

    Args:
        decoder: As `--decoder`.
        untagged: The colour matrix of video that names none, if not the one that its size suggests.
        sampling: Which frames the graph sees, if not all.
        rate: Frames a second of sources that state none.
        checkpoints: Add a checkpoint to a file's deliveries now and then.
        with_params: Put each source's params into its records.
        with_images: Give records their frames.
        out: The folder for videos and crops.
        rotate_seconds: How often a live source's video goes to a new file.

    Attributes:
        sources: By name, those that have been added and not removed. Other threads change it, so
            take `list(sources.values())` to go through it.
        revision: How many times the graph has been changed.
        models: Those of the current graph, which stay loaded while no source is using them.
        rivals: How many sources outside this pipeline have a claim on its GPU's decoders.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        engine: str,
        tuning: PoolSizes,
        *,
        decoder: str = "auto",
        untagged: UntaggedMatrix | None = None,
        sampling: Sampling | None = None,
        rate: float | None = None,
        checkpoints: bool = False,
        with_params: bool = False,
        with_images: bool = False,
        out: Path | None = None,
        rotate_seconds: int = 3600,
    ) -> None:
        if untagged not in (None, *get_args(UntaggedMatrix)):
            raise SettingsError(f"the untagged matrix is bt601 or bt709, not {untagged!r}")
        rate = RunConfig(rate=rate).rate
        decoders, software_reason = choose_decoders(decoder, device, capacity=tuning.open_sources)
        self.sources: dict[str, Source] = {}
        self.revision = self.rivals = 0
        self.models: Models = {}
        self.graph = graph
        self.device = device
        self.store = ModelStore(device, engine, tuning)
        self.publishers = Publishers()
        # Held while models load, which must not hold up the consumer.
        self._changing = threading.RLock()
        self._lock = threading.Lock()
        self._closing = threading.Lock()
        self._closed = False
        self._interrupted = False
        # Those whose end has yet to be delivered, even if they have been removed.
        self._active: set[Source] = set()
        self._accounts = Accounts()
        # Unbounded in form only: everything in it holds a credit. None wakes the consumer.
        self._deliveries = queue.SimpleQueue[Delivery | BaseException | None]()
        self._relay = Relay(self._deliveries.put)
        self.studio = Studio(
            device,
            tuning,
            out,
            decoders=decoders,
            resumable=checkpoints,
            rotate_seconds=rotate_seconds,
            source_count=self._active.__len__,
            on_error=self._deliveries.put,
        )
        self._shared = RuntimeContext(
            device,
            tuning,
            decoders,
            software_reason,
            self._deliveries.put,
            self._relay.put,
            self.store.prepare,
            untagged,
            sampling,
            rate,
            checkpoints,
            with_params,
            with_images,
            self.studio,
            FrameConverter(device),
        )
        self._files = DecodePool(self._shared, lambda: len(self._active) + self.rivals)
        self.live = LivePool(self._shared)

    def blueprints(self, sources: Sequence[SourceSpec]) -> list[CompiledGraph]:
        """Build and check the sources' graphs, and load their models."""
        with self._changing:
            self._require_open()
            blueprints, models = self._draw(self.graph, self.revision, sources, self.models)
            with self._lock:
                self._require_open()
                self.models = models
            return blueprints

    def _draw(
        self, graph: Graph, revision: int, sources: Sequence[SourceSpec], kept: Models
    ) -> tuple[list[CompiledGraph], Models]:
        parts = self.store, self.publishers, self.studio
        return draw(graph, revision, sources, *parts, kept, sampled=bool(self._shared.sampling))

    def add(
        self,
        sources: Sequence[SourceSpec],
        blueprints: Sequence[CompiledGraph] | None = None,
        starts: Mapping[str, Start | None] | None = None,
    ) -> None:
        """Queue all of the sources, or none. `starts` has, by name, from where they go on."""
        with self._changing:
            self._require_room(sources)
            blueprints = self.blueprints(sources) if blueprints is None else blueprints
            with self._lock:
                self._require_open()
                self._accounts.start()
                _keep_publishers(blueprints)
                for source, blueprint in zip(sources, blueprints, strict=True):
                    run: Source
                    start = starts.get(source.name) if starts else None
                    if source.is_live:
                        earlier = start if isinstance(start, CameraHistory) else CameraHistory()
                        run = LiveSource(source, blueprint, self._shared, self.live, earlier)
                    else:
                        run = FileSource(source, blueprint, self._shared, self._files.notice)
                        if isinstance(start, tuple):
                            run.resume(*start)
                        self._files.add(run)
                    self.sources[source.name] = run
                    self._active.add(run)

    def _require_room(self, sources: Sequence[SourceSpec]) -> None:
        for source in sources:
            if source.name in self.sources:
                raise SettingsError(f"there is already a source named {source.name!r}")
        if live := sum(source.is_live for source in sources):
            live += sum(run.source.is_live for run in list(self.sources.values()))
            if live > MAX_LIVE_SOURCES:
                raise SettingsError(f"a pipeline takes at most {MAX_LIVE_SOURCES} live sources")

    def remove(self, name: str) -> Source:
        """No result of it is taken from now on, and its name is free. It does not wait."""
        with self._lock:
            if name not in self.sources:
                raise SettingsError(f"there is no source named {name!r}")
            run = self.sources.pop(name)
            self._accounts.retire(run)
            run.cancel("it was removed")
        return run

    def reconfigure(
        self, graph: Graph, stand_ins: Sequence[SourceSpec] = (PLACEHOLDER_SOURCE,)
    ) -> None:
        """Nothing changes until every source's new graph has been checked and its models loaded.

        With no source running, the graph is checked on the last one, or else on `stand_ins`.
        """
        with self._changing:
            self._require_open()
            known = list(self.sources.values())
            runs = [run for run in known if not run.settled]
            sources = [run.source for run in runs or known[-1:]] or stand_ins
            try:
                blueprints, models = self._draw(graph, self.revision + 1, sources, {})
                for run, blueprint in zip(runs, blueprints, strict=False):
                    run.prepare_for(blueprint)
            except BaseException:
                self.publishers.retain(self._publishers_in_use())
                raise
            with self._lock:
                self._require_open()
                self.graph, self.models = graph, models
                self.revision += 1
                _keep_publishers(blueprints)
                for run, blueprint in zip(runs, blueprints, strict=False):
                    run.change_graph(blueprint)
            self.store.put_first(models.values())
            self.publishers.retain({item for drawn in blueprints for item in drawn.publishers})

    def infer(self, model_name: str, picture: HostPicture) -> Future[Result]:
        """Run one of the graph's models on an image. The caller bounds how many wait at once.

        The future is left open if the scheduler closes first.
        """
        self._require_open()
        by_name = {model.name: (spec, model) for spec, model in reversed(self.models.items())}
        if model_name not in by_name:
            raise SettingsError(unknown("model", model_name, by_name))
        spec, model = by_name[model_name]
        batchers = {model.device.name: self.store.pools[model.device.name].batcher}
        nodes = (Infer(None, "infer", spec, InferOptions()),)
        blueprint = CompiledGraph(nodes, {spec: model}, batchers, usual_size=True)
        return submit_image(blueprint, picture, model.device, lambda: None)

    def _require_open(self) -> None:
        if self._closed:
            raise SettingsError("the pipeline is closed")

    @property
    def idle(self) -> bool:
        """Whether every source has ended."""
        return not self._active

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    @property
    def waiting_deliveries(self) -> int:
        return self._deliveries.qsize()

    def take(self, timeout_seconds: float | None = None) -> Delivery | None:
        """Wait for results, and publish them. Raises what stopped a worker.

        Returns:
            None once interrupted. Without a timeout also when idle, and with one when it passes.
        """
        while not self._interrupted and (self._active or timeout_seconds is not None):
            try:
                delivery = self._deliveries.get(timeout=timeout_seconds)
            except queue.Empty:
                break
            if isinstance(delivery, BaseException):
                self.halt(f"the run failed: {describe_error(delivery)}")
                raise delivery
            if delivery is None or self._interrupted:
                break
            if delivery.records and delivery.source.settled:
                self.acknowledge(delivery)
                continue
            for publisher in delivery.publishers:
                assert delivery.records
                publisher.send(delivery.records, wait=False)
            return delivery
        return None

    def acknowledge(self, delivery: Delivery) -> None:
        """Return the delivery's credits. Its results must already have been counted."""
        source, now = delivery.source, time.monotonic()
        source.return_credits(delivery, now)
        self._accounts.last_delivery = now
        if delivery.records:
            source.output_seconds += (now - delivery.made_at) * len(delivery.records.frames)
            return
        with self._lock:
            self._active.discard(source)
            removed = source.settled
            source.settle()
            had = source.blueprint
            source.release()
            if had and source.source.is_live:
                self._free_unused(had)
        if source.message and not removed:
            log.warning("%s: %s", source.name, source.message)

    def _free_unused(self, ended: CompiledGraph) -> None:
        """Scripts may give each camera publishers and models of its own."""
        if ended.publishers:
            self.publishers.retain(self._publishers_in_use())
        if len(self.models) > _SPARE_MODELS:
            used = {spec for run in self._active if run.blueprint for spec in run.blueprint.models}
            spare = [spec for spec in self.models if spec not in used][:_SPARE_MODELS]
            self.models = {
                spec: self.models[spec] for spec in self.models if spec in used or spec in spare
            }

    def _publishers_in_use(self) -> set[Publisher]:
        blueprints = {run.blueprint for run in self._active.copy()}
        return {item for blueprint in blueprints if blueprint for item in blueprint.publishers}

    def interrupt(self) -> None:
        """Make `take` return None from now on. With no lock, it suits a signal handler."""
        self._interrupted = True
        self.publishers.interrupt()
        self._deliveries.put(None)

    def halt(self, interruption: str = STOPPED) -> None:
        """Make the summary final at once, without waiting for the batches that are running."""
        self._closed = True
        if not self._interrupted:
            self.interrupt()
        with self._lock:
            self._files.stop()
            self.live.stop()
            for source in self._active:
                source.settle(interruption)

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
            self.studio.close()
            self.live.close()
            self._files.close()
            self.store.close(discard=True)
            self._relay.close()
            with self._lock, self.device.activate():
                for source in self._active:
                    source.release()
                self.models = {}
                while not self._deliveries.empty():
                    self._deliveries.get()
                self._deliveries.put(None)

    def summary(self) -> dict[str, Any]:
        with self._lock:
            runs = list(self.sources.values())
        summary = self._accounts.summary(runs, self.device, self.store, self._files, self.studio)
        if publishers := self.publishers.report():
            summary["publishers"] = publishers
        return summary
