"""Joins the decode pool, the workers and the consumer, and keeps the run's accounts."""

from __future__ import annotations

import logging
import queue
import threading
import time
from typing import Any

from ..devices.base import Device
from ..errors import SettingsError
from ..graph.builder import Graph, nodes_for
from ..media.discovery import Source
from .decoding import DecodePool
from .source import Delivery, SourceRun
from .tuning import Tuning
from .workers import InferencePool

log = logging.getLogger(__name__)

SUMMARY_FORMAT = 1


class Scheduler:
    """Any thread may add sources or close it. One thread at a time takes deliveries."""

    def __init__(
        self, graph: Graph, device: Device, engine: str, tuning: Tuning | None = None
    ) -> None:
        tuning = tuning or Tuning.for_device(device)
        self.sources: dict[str, SourceRun] = {}
        self._graph = graph
        self._device = device
        self._lock = threading.Lock()
        self._closed = False
        self._interrupted = False
        self._unfinished = 0
        self._created = time.monotonic()
        self._started: float | None = None
        self._stopped: float | None = None
        # Unbounded in form only: everything in it holds a credit. None wakes the consumer.
        self._deliveries = queue.SimpleQueue[Delivery | BaseException | None]()
        self._workers = InferencePool(device, engine, tuning)
        self._decoders = DecodePool(device, self._workers.batcher, tuning, self._deliveries.put)

    def add(self, source: Source) -> None:
        """Load the models that the source's graph needs, then queue it."""
        self._check_can_add(source)
        nodes = [
            (self._workers.load(n.model), n.every) for n in nodes_for(self._graph, source.name)
        ]
        with self._lock:
            self._check_can_add(source)
            run = self.sources[source.name] = SourceRun(source, nodes, self._deliveries.put)
            self._unfinished += 1
            self._started = self._started or time.monotonic()
            self._decoders.add(run)

    def _check_can_add(self, source: Source) -> None:
        if self._closed:
            raise SettingsError("the pipeline is closed")
        if source.name in self.sources:
            raise SettingsError(f"there is already a source named {source.name!r}")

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
        """Return the delivery's credits. Its results must already be counted as processed."""
        source, now = delivery.source, time.monotonic()
        source.output_seconds += (now - delivery.made_at) * len(delivery.results)
        self._decoders.consumed(source, last=delivery.last)
        self._stopped = now
        if delivery.last:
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
        """Stop every thread, drop the work in flight, and free decoders and models."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self.interrupt()
        self._decoders.close()
        for source in self.sources.values():
            source.settle(interruption)
        self._workers.close(discard=True)

    def summary(self) -> dict[str, Any]:
        with self._lock:
            sources = list(self.sources.values())
        processed = sum(source.processed for source in sources)
        started = self._started or self._created
        seconds = (self._stopped or started) - started
        return {
            "format": SUMMARY_FORMAT,
            "device": {"name": self._device.name, "description": self._device.description},
            "models": self._workers.report(),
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
        if self._workers.busy_seconds > 0.8 * seconds:
            return "inference"
        if self._decoders.stalled_seconds < self._decoders.reading_seconds / 4:
            return "decode"
        in_models = sum(source.inference_seconds for source in sources)
        return "inference" if in_models >= sum(s.output_seconds for s in sources) else "output"
