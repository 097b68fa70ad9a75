"""Prometheus metrics, worked out when they are asked for, so that what is gone leaves no series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ..devices.gpu import GpuDevice
from ..runtime.live_source import LATENCY_BOUNDS
from ..stats import OUTCOMES, SourceStats
from .service import Service

_STATES = "connecting", "running", "reconnecting", "ended", "held"
_BOUNDS = [*(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"]


def registry_for(service: Service) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(service))
    ProcessCollector(registry=registry)
    return registry


def _counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"videoinfer_{name}", meaning, labels=labels)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"videoinfer_{name}", meaning, labels=labels)


def _value(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"videoinfer_{name}", meaning, value)


class _Collector(Collector):
    """Reads the metrics off the service."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._core = service.core

    def collect(self) -> Iterator[Metric]:
        sources = self._service.registry.stats()
        yield from self._sources(sources)
        yield from self._counts(sources)
        for part in (self._models, self._queues, self._publishers, self._server):
            yield from part()

    def _sources(self, sources: dict[str, SourceStats]) -> Iterator[Metric]:
        frames = _counter("source_frames", "Frames by what became of them.", "source", "outcome")
        rate = _gauge("source_frames_per_second", "Processed in the last few seconds.", "source")
        reconnects = _counter("source_reconnects", "Times it was connected to again.", "source")
        state = _gauge("source_state", "1 for the state that it is in.", "source", "state")
        for name, stats in sources.items():
            for outcome in OUTCOMES:
                frames.add_metric([name, outcome], getattr(stats, outcome))
            rate.add_metric([name], stats.processed_per_second)
            reconnects.add_metric([name], stats.reconnects)
            for option in _STATES:
                state.add_metric([name, option], stats.state == option)
        queued = _gauge("source_queued", "Packets and frames before the graph.", "source")
        latency = HistogramMetricFamily(
            "videoinfer_source_latency_seconds",
            "From a packet's arrival or due time to its result.",
            labels=["source"],
        )
        for camera in self._service.registry.cameras():
            queued.add_metric([camera.name], camera.queued)
            buckets = list(zip(_BOUNDS, accumulate(camera.latencies.counts.copy()), strict=True))
            latency.add_metric([camera.name], buckets, camera.latencies.total_seconds)
        yield from (frames, rate, reconnects, state, queued, latency)

    def _counts(self, sources: dict[str, SourceStats]) -> Iterator[Metric]:
        crossings = _counter(
            "line_crossings", "Tracks that crossed.", "source", "line", "direction"
        )
        entries = _counter("zone_entries", "Tracks that entered.", "source", "zone")
        occupancy = _gauge("zone_occupancy", "Objects inside now.", "source", "zone")
        for name, stats in sources.items():
            for line, counts in stats.lines.items():
                for direction, count in counts.items():
                    crossings.add_metric([name, line, direction], count)
            for zone, counts in stats.zones.items():
                entries.add_metric([name, zone], counts["entered"])
                occupancy.add_metric([name, zone], counts["occupancy"])
        yield from (crossings, entries, occupancy)

    def _models(self) -> Iterator[Metric]:
        batches = _counter("model_batches", "Batches run.", "model")
        images = _counter("model_images", "Frames, crops and single images run.", "model")
        seconds = _counter("model_batch_seconds", "Time that its batches took.", "model")
        size = _gauge("model_batch_size", "The most images in one batch.", "model")
        fill = _gauge("model_batch_fill", "How full its batches have been, from 0 to 1.", "model")
        core = self._core
        for name, stats in core.store.stats(core.models.values()).items():
            batches.add_metric([name], stats.batches)
            images.add_metric([name], stats.images)
            seconds.add_metric([name], stats.batch_seconds)
            size.add_metric([name], stats.batch_size)
            fill.add_metric([name], stats.images / (stats.batches * stats.batch_size or 1))
        yield from (batches, images, seconds, size, fill)

    def _queues(self) -> Iterator[Metric]:
        core = self._core
        counts = Counter({model.name: 0 for model in core.models.values()})
        for pool in core.store.pools.values():
            for model, rows in pool.batcher.waiting_rows().items():
                counts[model.name] += rows
        waiting = _gauge("model_queued", "Images that wait for a batch.", "model")
        for name, count in counts.items():
            waiting.add_metric([name], count)
        yield waiting
        admission, decoders = core.admission, core.live_pools.decode
        yield _value("decode_queued", "Sources that wait for a thread.", decoders.waiting)
        yield _value("frames_in_flight", "Frames inside the graphs.", admission.inside)
        yield _value("frames_in_flight_limit", "How many are let in.", admission.window)
        yield _value("output_queued", "Runs of results to write.", core.waiting_deliveries)

    def _publishers(self) -> Iterator[Metric]:
        messages = _counter("publisher_messages", "By what became of them.", "publisher", "outcome")
        queued = _gauge("publisher_queued", "Messages that wait.", "publisher")
        connected = _gauge("publisher_connected", "1 while it is connected.", "publisher")
        failures = _counter("publisher_connection_failures", "Lost or not made.", "publisher")
        for name, stats in self._core.publishers.stats().items():
            for outcome in ("delivered", "dropped", "errors"):
                messages.add_metric([name, outcome], getattr(stats, outcome))
            queued.add_metric([name], stats.queued)
            connected.add_metric([name], stats.connected)
            failures.add_metric([name], stats.connection_failures)
        yield from (messages, queued, connected, failures)

    def _server(self) -> Iterator[Metric]:
        core, sse = self._core, self._service.sse
        yield _value("graph_revision", "Times the graph has been changed.", core.revision)
        failed = self._service.reloader.error is not None
        yield _value("graph_reload_failed", "1 if the last reload failed.", failed)
        yield _value("results_clients", "Clients of /results.", len(sse.clients))
        dropped = _counter("results_dropped", "Records that slow clients of /results have lost.")
        dropped.add_metric([], sse.dropped)
        yield dropped
        used = _gauge("gpu_memory_used_bytes", "By all processes.", "device")
        capacity = _gauge("gpu_memory_bytes", "All that it has.", "device")
        for name, pool in core.store.pools.items():
            if isinstance(pool.device, GpuDevice):
                free, total = pool.device.memory()
                used.add_metric([name], total - free)
                capacity.add_metric([name], total)
        yield from (used, capacity)
