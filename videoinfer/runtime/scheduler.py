"""Joins the decode pool, the models and the consumer, and keeps the run's accounts."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..devices.base import Device
from ..errors import SettingsError
from ..graph.builder import Graph, nodes_for
from ..graph.nodes import Infer
from ..media.sources import Source
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from .decoding import DecodePool
from .plan import Plan
from .source import Delivery, SourceRun
from .store import ModelStore
from .tuning import Tuning

log = logging.getLogger(__name__)

SUMMARY_FORMAT = 1
Models = dict[ModelSpec, LoadedModel]


class Scheduler:
    """Any thread may add sources, change the graph or close it. One at a time takes deliveries."""

    def __init__(self, graph: Graph, device: Device, engine: str, tuning: Tuning) -> None:
        self.sources: dict[str, SourceRun] = {}
        self._graph = graph
        self._revision = 0
        self._device = device
        # Held while models load, which must not hold up the consumer.
        self._changing = threading.Lock()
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
        self._decoders = DecodePool(device, tuning, self._deliveries.put)

    def add(self, sources: Sequence[Source]) -> None:
        """Load the models that the sources' graphs need, then queue them: all, or none."""
        with self._changing:
            for source in sources:
                if source.name in self.sources:
                    raise SettingsError(f"there is already a source named {source.name!r}")
            names = dict.fromkeys(source.name for source in sources)
            plans, models = self._plan(self._graph, self._revision, names, self._models)
            with self._lock:
                self._require_open()
                self._models = models
                self._unfinished += len(sources)
                self._started = self._started or time.monotonic()
                for source in sources:
                    run = SourceRun(source, plans[source.name], self._deliveries.put)
                    self.sources[source.name] = run
                    self._decoders.add(run)

    def reconfigure(self, graph: Graph) -> None:
        """Nothing changes until every source's new graph has been checked and its models loaded."""
        with self._changing:
            current = {name: run.plan for name, run in self.sources.items() if not run.settled}
            # With no source running, the graph is checked all the same.
            checked = current or {next(reversed(self.sources), "stream"): None}
            plans, models = self._plan(graph, self._revision + 1, checked, {})
            with self._lock:
                self._require_open()
                self._graph, self._models = graph, models
                self._revision += 1
                for name in current:
                    if not self.sources[name].settled:
                        self.sources[name].plan = plans[name]

    def _plan(
        self, graph: Graph, revision: int, previous: dict[str, Plan | None], kept: Models
    ) -> tuple[dict[str, Plan], Models]:
        """`kept` models are used even if their files have changed since they were loaded."""
        self._require_open()
        graphs = {name: nodes_for(graph, name) for name in previous}
        specs = (
            node.model for nodes in graphs.values() for node in nodes if isinstance(node, Infer)
        )
        models = kept | self._store.load(spec for spec in specs if spec not in kept)
        batchers = {name: pool.batcher for name, pool in self._store.pools.items()}
        plans = {
            name: Plan(nodes, models, batchers, revision, previous[name])
            for name, nodes in graphs.items()
        }
        return plans, models

    def _require_open(self) -> None:
        if self._closed:
            raise SettingsError("the pipeline is closed")

    def take(self) -> Delivery | None:
        """Wait for results; None when every source has ended. Raises what stopped a worker."""
        if self._interrupted or not self._unfinished:
            return None
        delivery = self._deliveries.get()
        if isinstance(delivery, BaseException):
            self.close(f"the run failed: {delivery}")
            raise delivery
        return None if self._interrupted else delivery

    def acknowledge(self, delivery: Delivery) -> None:
        """Return the delivery's credits. Its results must already have been counted."""
        source, now = delivery.source, time.monotonic()
        self._decoders.consumed(source, last=delivery.records is None)
        self._stopped = now
        if delivery.records:
            source.output_seconds += (now - delivery.made_at) * len(delivery.records.frames)
            return
        with self._lock:
            self._unfinished -= 1
            source.settle()
        if source.message:
            log.warning("%s: %s", source.name, source.message)

    def interrupt(self) -> None:
        """Make `take` return None from now on. With no lock, it suits a signal handler."""
        self._interrupted = True
        self._deliveries.put(None)

    def close(self, interruption: str = "the run was stopped before its end") -> None:
        """Stop every thread, drop the work in flight, and free decoders and models.

        It returns when that is done, except in a rule, whose own thread must first be let go.
        """
        self._closed = True
        self.interrupt()
        if threading.current_thread().name.startswith("videoinfer-"):
            threading.Thread(target=self.close, args=(interruption,), daemon=False).start()
            return
        with self._closing:
            self._decoders.close()
            self._store.close(discard=True)
            with self._lock, self._device.working():
                for source in self.sources.values():
                    source.settle(interruption)
                self._models = {}

    def summary(self) -> dict[str, Any]:
        with self._lock:
            sources = list(self.sources.values())
        processed = sum(source.processed for source in sources)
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

    def _limiting_stage(self, sources: list[SourceRun], seconds: float) -> str:
        """Busy workers; else decoding, unless it waited for credits; else where frames waited."""
        if max(pool.busy_seconds for pool in self._store.pools.values()) > 0.9 * seconds:
            return "inference"
        if self._decoders.stalled_seconds < self._decoders.reading_seconds / 4:
            return "decode"
        in_models = sum(source.inference_seconds for source in sources)
        return "inference" if in_models >= sum(s.output_seconds for s in sources) else "output"
