"""Joins the decode pool, the models and the consumer, and keeps the run's accounts."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..errors import SettingsError, describe_error
from ..graph.builder import Graph, nodes_for
from ..graph.nodes import Infer, Node
from ..media.nvdec import NvdecPool
from ..media.sources import Source
from ..media.stamps import Stamp
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from ..pictures import UntaggedMatrix
from .blueprint import Blueprint
from .checkpoint import Checkpoint
from .decoding import DecodePool
from .file_run import FileRun
from .plan import Plan
from .source import Delivery, Shared
from .store import ModelStore
from .tuning import Tuning

log = logging.getLogger(__name__)

SUMMARY_FORMAT = 1
STOPPED = "the run was stopped before its end"
Models = dict[ModelSpec, LoadedModel]


class Scheduler:
    """Any thread may add sources, change the graph or close it. One at a time takes deliveries.

    Args:
        untagged: The colour matrix of video that names none, if not the one that its size suggests.
        checkpoints: Add a checkpoint to a file's deliveries now and then.
        with_params: Put each source's params into its records.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        engine: str,
        tuning: Tuning,
        *,
        untagged: UntaggedMatrix | None = None,
        checkpoints: bool = False,
        with_params: bool = False,
    ) -> None:
        if untagged not in (None, *get_args(UntaggedMatrix)):
            raise SettingsError(f"the untagged matrix is bt601 or bt709, not {untagged!r}")
        self.sources: dict[str, FileRun] = {}
        self._graph = graph
        self._revision = 0
        self._device = device
        # Held while models load, which must not hold up the consumer.
        self._changing = threading.RLock()
        self._lock = threading.Lock()
        self._closing = threading.Lock()
        self._closed = False
        self._interrupted = False
        self._unfinished = 0
        self._created = time.monotonic()
        self._started: float | None = None
        self._stopped: float | None = None
        # Unbounded in form only: everything in it holds a credit. None wakes the consumer.
        self._deliveries = queue.SimpleQueue[Delivery | BaseException | None]()
        self._store = ModelStore(device, engine, tuning)
        # Keeps the current graph's models loaded while no source is using them.
        self._models: Models = {}
        nvdec = None
        if isinstance(device, GpuDevice):
            nvdec = NvdecPool(device.index, capacity=tuning.open_sources)
        self._shared = Shared(
            device, tuning, nvdec, self._deliveries.put, untagged, checkpoints, with_params
        )
        self._decoders = DecodePool(self._shared)

    def blueprints(self, sources: Sequence[Source]) -> list[Blueprint]:
        """Build and check the sources' graphs, and load their models."""
        with self._changing:
            blueprints, models = self._draw(self._graph, self._revision, sources, self._models)
            with self._lock:
                self._require_open()
                self._models = models
            return blueprints

    def add(
        self,
        sources: Sequence[Source],
        blueprints: Sequence[Blueprint] | None = None,
        starts: Mapping[str, tuple[Checkpoint, Stamp]] | None = None,
    ) -> None:
        """Queue all of the sources, or none. `starts` has, by name, from where files go on."""
        with self._changing:
            for source in sources:
                if source.name in self.sources:
                    raise SettingsError(f"there is already a source named {source.name!r}")
            blueprints = self.blueprints(sources) if blueprints is None else blueprints
            with self._lock:
                self._require_open()
                self._unfinished += len(sources)
                self._started = self._started or time.monotonic()
                for source, blueprint in zip(sources, blueprints, strict=True):
                    run = self.sources[source.name] = FileRun(source, blueprint, self._shared)
                    if starts and source.name in starts:
                        run.resume(*starts[source.name])
                    self._decoders.add(run)

    def reconfigure(self, graph: Graph) -> None:
        """Nothing changes until every source's new graph has been checked and its models loaded."""
        with self._changing:
            runs = [run for run in self.sources.values() if not run.settled]
            # With no source running, the graph is checked all the same.
            last = [run.source for run in self.sources.values()][-1:] or [Source("stream", "")]
            sources = [run.source for run in runs] or last
            blueprints, models = self._draw(graph, self._revision + 1, sources, {})
            with self._lock:
                self._require_open()
                self._graph, self._models = graph, models
                self._revision += 1
                for run, blueprint in zip(runs, blueprints, strict=False):
                    run.change_graph(blueprint)

    def _draw(
        self, graph: Graph, revision: int, sources: Sequence[Source], kept: Models
    ) -> tuple[list[Blueprint], Models]:
        """`kept` models are used even if their files have changed since they were loaded."""
        self._require_open()
        # Many files with one graph hold it once. A user's callback need not be hashable.
        numbers: dict[object, int] = {}
        distinct, chosen = list[tuple[Node, ...]](), []
        for source in sources:
            nodes = nodes_for(graph, source.name, source.params)
            key = tuple(id(node.callback) if hasattr(node, "callback") else node for node in nodes)
            chosen.append(numbers.setdefault((key, *(n.input for n in nodes)), len(distinct)))
            if chosen[-1] == len(distinct):
                distinct.append(nodes)
        specs = (node.model for nodes in distinct for node in nodes if isinstance(node, Infer))
        models = kept | self._store.load(spec for spec in specs if spec not in kept)
        batchers = {name: pool.batcher for name, pool in self._store.pools.items()}
        blueprints = [Blueprint(nodes, models, batchers, revision) for nodes in distinct]
        for blueprint in blueprints:
            Plan(blueprint)
        return [blueprints[number] for number in chosen], models

    def _require_open(self) -> None:
        if self._closed:
            raise SettingsError("the pipeline is closed")

    def take(self) -> Delivery | None:
        """Wait for results; None when every source has ended. Raises what stopped a worker."""
        if self._interrupted or not self._unfinished:
            return None
        delivery = self._deliveries.get()
        if isinstance(delivery, BaseException):
            self.halt(f"the run failed: {describe_error(delivery)}")
            raise delivery
        return None if self._interrupted else delivery

    def acknowledge(self, delivery: Delivery) -> None:
        """Return the delivery's credits. Its results must already have been counted."""
        source, now = delivery.source, time.monotonic()
        assert isinstance(source, FileRun)
        self._decoders.consumed(source, last=delivery.records is None)
        self._stopped = now
        if delivery.records:
            source.output_seconds += (now - delivery.made_at) * len(delivery.records.frames)
            return
        with self._lock:
            self._unfinished -= 1
            source.settle()
            source.release()
        if source.message:
            log.warning("%s: %s", source.name, source.message)

    def interrupt(self) -> None:
        """Make `take` return None from now on. With no lock, it suits a signal handler."""
        self._interrupted = True
        self._deliveries.put(None)

    def halt(self, interruption: str = STOPPED) -> None:
        """Make the summary final at once, without waiting for the batches that are running."""
        self._closed = True
        self.interrupt()
        self._decoders.stop()
        with self._lock:
            for source in self.sources.values():
                source.settle(interruption)

    def close(self, interruption: str = STOPPED) -> None:
        """Stop every thread, drop the work in flight, and free decoders and models.

        It returns when that is done, except in a rule, whose own thread must first be let go.
        """
        self._closed = True
        self.interrupt()
        if threading.current_thread().name.startswith("videoinfer-"):
            threading.Thread(target=self.close, args=(interruption,), daemon=False).start()
            return
        with self._closing:
            self.halt(interruption)
            self._decoders.close()
            self._store.close(discard=True)
            with self._lock, self._device.working():
                for source in self.sources.values():
                    source.release()
                self._models = {}

    def summary(self) -> dict[str, Any]:
        with self._lock:
            sources = list(self.sources.values())
        processed = sum(source.processed - source.processed_before for source in sources)
        started = self._started or self._created
        seconds = (self._stopped or started) - started
        return {
            "format": SUMMARY_FORMAT,
            "device": {"name": self._device.name, "description": self._device.description},
            "models": self._store.report(),
            "startup_seconds": round(started - self._created, 3),
            "seconds": round(seconds, 3),
            "processed": processed,
            "processed_per_second": round(processed / seconds, 1) if seconds else 0.0,
            "limited_by": self._limiting_stage(sources, seconds) if processed else None,
            "copies": self._device.copies.totals(),
            "sources": {source.name: source.report() for source in sources},
        }

    def _limiting_stage(self, sources: list[FileRun], seconds: float) -> str:
        """Busy workers; else decoding, unless it waited for credits; else where frames waited."""
        if max(pool.busy_seconds for pool in self._store.pools.values()) > 0.9 * seconds:
            return "inference"
        if self._decoders.stalled_seconds < self._decoders.reading_seconds / 4:
            return "decode"
        in_models = sum(source.inference_seconds for source in sources)
        return "inference" if in_models >= sum(s.output_seconds for s in sources) else "output"
