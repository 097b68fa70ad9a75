"""Prometheus metrics, worked out when they are asked for, so that what is gone leaves no series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..devices.gpu import GpuDevice
from ..runtime.history import OUTCOMES
from ..runtime.latency import BOUNDS_SECONDS
from .service import Service

_STATES = "connecting", "running", "reconnecting", "ended", "held"
_BOUNDS = [*(str(float(bound)) for bound in BOUNDS_SECONDS), "+Inf"]


def registry_for(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Figures(service))
    ProcessCollector(registry=registry)
    return registry


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"videoinfer_{name}", meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"videoinfer_{name}", meaning, labels=labels)


def _value(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"videoinfer_{name}", meaning, value)


class _Figures(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._scheduler = service.scheduler

    def collect(self) -> Iterator[Metric]:
        reports = self._service.roster.reports()
        yield from self._sources(reports)
        yield from self._counts(reports)
        for part in (self._models, self._queues, self._publishers, self._server):
            yield from part()

    def _sources(self, reports: dict[str, dict[str, Any]]) -> Iterator[Metric]:
        frames = _counter("source_frames", "Frames by what became of them.", "source", "outcome")
        rate = _gauge("source_frames_per_second", "Processed in the last few seconds.", "source")
        reconnects = _counter("source_reconnects", "Times it was connected to again.", "source")
        state = _gauge("source_state", "1 for the state that it is in.", "source", "state")
        for name, report in reports.items():
            for outcome in OUTCOMES:
                frames.add_metric([name, outcome], report[outcome])
            rate.add_metric([name], report["processed_per_second"])
            reconnects.add_metric([name], report["reconnects"])
            for option in _STATES:
                state.add_metric([name, option], report["state"] == option)
        queued = _gauge("source_queued", "Packets and frames before the graph.", "source")
        latency = HistogramMetricFamily(
            "videoinfer_source_latency_seconds",
            "From a packet's arrival or due time to its result.",
            labels=["source"],
        )
        for run in self._service.roster.runs():
            queued.add_metric([run.name], run.queued)
            buckets = list(zip(_BOUNDS, accumulate(run.latencies.counts.copy()), strict=True))
            latency.add_metric([run.name], buckets, run.latencies.total_seconds)
        yield from (frames, rate, reconnects, state, queued, latency)

    def _counts(self, reports: dict[str, dict[str, Any]]) -> Iterator[Metric]:
        crossings = _counter(
            "line_crossings", "Tracks that crossed.", "source", "line", "direction"
        )
        entries = _counter("zone_entries", "Tracks that entered.", "source", "zone")
        occupancy = _gauge("zone_occupancy", "Objects inside now.", "source", "zone")
        for name, report in reports.items():
            for line, counts in report.get("lines", {}).items():
                for direction, count in counts.items():
                    crossings.add_metric([name, line, direction], count)
            for zone, counts in report.get("zones", {}).items():
                entries.add_metric([name, zone], counts["entered"])
                occupancy.add_metric([name, zone], counts["occupancy"])
        yield from (crossings, entries, occupancy)

    def _models(self) -> Iterator[Metric]:
        batches = _counter("model_batches", "Batches run.", "model")
        images = _counter("model_images", "Frames, crops and single images run.", "model")
        seconds = _counter("model_batch_seconds", "Time that its batches took.", "model")
        size = _gauge("model_batch_size", "The most images in one batch.", "model")
        fill = _gauge("model_batch_fill", "How full its batches have been, from 0 to 1.", "model")
        scheduler = self._scheduler
        for name, usage in scheduler.store.report(scheduler.models.values()).items():
            batches.add_metric([name], usage["batches"])
            images.add_metric([name], usage["images"])
            seconds.add_metric([name], usage["batch_seconds"])
            size.add_metric([name], usage["batch_size"])
            fill.add_metric([name], usage["images"] / (usage["batches"] * usage["batch_size"] or 1))
        yield from (batches, images, seconds, size, fill)

    def _queues(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        counts = Counter({model.name: 0 for model in scheduler.models.values()})
        for pool in scheduler.store.pools.values():
            for model, rows in pool.batcher.waiting_rows().items():
                counts[model.name] += rows
        waiting = _gauge("model_queued", "Images that wait for a batch.", "model")
        for name, count in counts.items():
            waiting.add_metric([name], count)
        yield waiting
        live = scheduler.live
        yield _value("decode_queued", "Sources that wait for a thread.", live.waiting_sources)
        yield _value("frames_in_flight", "Frames inside the graphs.", live.door.inside)
        yield _value("frames_in_flight_limit", "How many are let in.", live.door.window)
        yield _value("output_queued", "Runs of results to write.", scheduler.waiting_deliveries)

    def _publishers(self) -> Iterator[Metric]:
        messages = _counter("publisher_messages", "By what became of them.", "publisher", "outcome")
        queued = _gauge("publisher_queued", "Messages that wait.", "publisher")
        connected = _gauge("publisher_connected", "1 while it is connected.", "publisher")
        failures = _counter("publisher_connection_failures", "Lost or not made.", "publisher")
        for name, report in self._scheduler.publishers.report().items():
            for outcome in ("delivered", "dropped", "errors"):
                messages.add_metric([name, outcome], report[outcome])
            queued.add_metric([name], report["queued"])
            connected.add_metric([name], report["connected"])
            failures.add_metric([name], report["connection_failures"])
        yield from (messages, queued, connected, failures)

    def _server(self) -> Iterator[Metric]:
        scheduler, broadcast = self._scheduler, self._service.broadcast
        yield _value("graph_revision", "Times the graph has been changed.", scheduler.revision)
        failed = self._service.reloader.error is not None
        yield _value("graph_reload_failed", "1 if the last reload failed.", failed)
        yield _value("results_clients", "Clients of /results.", len(broadcast.clients))
        dropped = _counter("results_dropped", "Records that slow clients of /results have lost.")
        dropped.add_metric([], broadcast.dropped)
        yield dropped
        used = _gauge("gpu_memory_used_bytes", "By all processes.", "device")
        capacity = _gauge("gpu_memory_bytes", "All that it has.", "device")
        for name, pool in scheduler.store.pools.items():
            if isinstance(pool.device, GpuDevice):
                free, total = pool.device.memory()
                used.add_metric([name], total - free)
                capacity.add_metric([name], total)
        yield from (used, capacity)
