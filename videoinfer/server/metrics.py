"""Prometheus metrics, worked out when they are asked for, so that what is gone leaves no series."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, ProcessCollector, core, generate_latest
from prometheus_client.registry import Collector

from ..runtime.live_source import LATENCY_BOUNDS
from ..sinks.disk_space import EVIDENCE
from ..stats import OUTCOMES, SourceStats
from .placed_camera import PlacedCamera
from .reports import COUNTERS
from .service import Service
from .totals import model_totals, publisher_totals

_STATES = "connecting", "running", "reconnecting", "ended", "held"
_BOUNDS = [*(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"]
_COUNTER, _GAUGE = core.CounterMetricFamily, core.GaugeMetricFamily
# Each metric's kind, meaning and labels.
_METRICS: dict[str, tuple[Any, ...]] = {
    "healthy": (_GAUGE, "0 while /healthz fails."),
    "source_frames": (_COUNTER, "Frames by what became of them.", "source", "outcome"),
    "source_frames_per_second": (_GAUGE, "Processed in the last few seconds.", "source"),
    "source_reconnects": (_COUNTER, "Times it was connected to again.", "source"),
    "source_state": (_GAUGE, "1 for the state that it is in.", "source", "state"),
    "source_queued": (_GAUGE, "Packets and frames before the graph.", "source"),
    "source_latency_seconds": (
        core.HistogramMetricFamily,
        "From a packet's arrival or due time to its result.",
        "source",
    ),
    "line_crossings": (_COUNTER, "Tracks that crossed.", "source", "line", "direction"),
    "zone_entries": (_COUNTER, "Tracks that entered.", "source", "zone"),
    "zone_occupancy": (_GAUGE, "Objects inside now.", "source", "zone"),
    "model_batches": (_COUNTER, "Batches run.", "model"),
    "model_images": (_COUNTER, "Frames, crops and single images run.", "model"),
    "model_batch_seconds": (_COUNTER, "Time that its batches took.", "model"),
    "model_batch_size": (_GAUGE, "The most images in one batch.", "model"),
    "model_batch_fill": (_GAUGE, "How full its batches have been, from 0 to 1.", "model"),
    "model_queued": (_GAUGE, "Images that wait for a batch.", "model"),
    "decode_queued": (_GAUGE, "Sources that wait for a thread."),
    "frames_in_flight": (_GAUGE, "Frames inside the graphs."),
    "frames_in_flight_limit": (_GAUGE, "How many are let in."),
    "output_queued": (_GAUGE, "Batches of results that wait to be written."),
    "publisher_messages": (_COUNTER, "By what became of them.", "publisher", "outcome"),
    "publisher_queued": (_GAUGE, "Messages that wait.", "publisher"),
    "publisher_stored": (_GAUGE, "Those of them that wait on disk.", "publisher"),
    "publisher_connected": (_GAUGE, "1 while it is connected.", "publisher"),
    "publisher_connection_failures": (_COUNTER, "Lost or not made.", "publisher"),
    "graph_revision": (_GAUGE, "Times the graph has been changed."),
    "graph_reload_failed": (_GAUGE, "1 if the last reload failed."),
    "source_list_failed": (_GAUGE, "1 while the --sources list, as it was saved, cannot be used."),
    "results_clients": (_GAUGE, "Clients of /results."),
    "results_dropped": (_COUNTER, "Records that slow clients of /results have lost."),
    "worker_up": (_GAUGE, "0 while it starts or is being replaced.", "worker"),
    "worker_sources": (_GAUGE, "Sources that are placed on it.", "worker"),
    "worker_cpu_seconds": (_COUNTER, "Of its present process.", "worker"),
    "worker_deaths": (_COUNTER, "Workers that have died."),
    "disk_bytes": (_GAUGE, "The size of the output folder's disk."),
    "disk_free_bytes": (_GAUGE, "What is left of it."),
    "disk_low": (_GAUGE, "1 while it is nearly full."),
    "disk_paused": (_GAUGE, "1 while these are not saved, for want of room.", "output"),
    "records_unwritten": (_COUNTER, "Records that a full disk had no room for.", "source"),
    "retention_kept_bytes": (_GAUGE, "Live sources' output, with --keep or --max-disk."),
    "retention_deleted_bytes": (_COUNTER, "Deleted for --keep or --max-disk."),
    "retention_failed": (_GAUGE, "1 while a file that is due cannot be deleted."),
    "gpu_memory_used_bytes": (_GAUGE, "By all processes.", "device"),
    "gpu_memory_bytes": (_GAUGE, "All that it has.", "device"),
}
# Each has a metric's name, the values of its labels, and its number or its buckets and sum.
_Samples = Iterator[tuple[Any, ...]]


def exposition(service: Service, gpu_memory: dict[str, tuple[int, int]]) -> bytes:
    """From the shards' latest reports, and each GPU's free and total bytes."""
    registry = CollectorRegistry()
    registry.register(_Collector(service, gpu_memory))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def _own_counts(camera: PlacedCamera) -> dict[str, int]:
    """Since this server began to run it, and no less than its dead worker had told.

    Earlier runs are left out. After a crash, their stored totals are below what was last scraped,
    and Prometheus takes a counter that fell to have risen from zero.
    """
    reports = camera.report, camera.earlier
    return {
        key: max(getattr(own.stats, key) - own.inherited.get(key, 0) for own in reports)
        for key in COUNTERS
    }


@dataclass(eq=False)
class _Collector(Collector):
    """Reads the metrics off the service."""

    service: Service
    gpu_memory: dict[str, tuple[int, int]]

    def collect(self) -> Iterable[core.Metric]:
        families = {
            name: kind(f"videoinfer_{name}", meaning, labels=labels)
            for name, (kind, meaning, *labels) in _METRICS.items()
        }
        parts = self._sources(), self._models(), self._shards(), self._server(), self._disk()
        for name, *sample in chain(*parts):
            families[name].add_metric(*sample)
        return families.values()

    def _sources(self) -> _Samples:
        cameras = self.service.shards.cameras
        for name, stats in self.service.registry.stats().items():
            least = self._least(cameras[name]) if name in cameras else stats
            own = _own_counts(cameras[name]) if name in cameras else dict.fromkeys(COUNTERS, 0)
            for outcome in OUTCOMES:
                yield "source_frames", [name, outcome], own[outcome]
            yield "records_unwritten", [name], own["unwritten"]
            yield "source_frames_per_second", [name], stats.processed_per_second
            yield "source_reconnects", [name], own["reconnects"]
            for state in _STATES:
                yield "source_state", [name, state], stats.state == state
            for line, counts in stats.lines.items():
                for direction, count in counts.items():
                    before = least.lines.get(line, {}).get(direction, 0)
                    yield "line_crossings", [name, line, direction], max(count, before)
            for zone, counts in stats.zones.items():
                before = least.zones.get(zone, {}).get("entered", 0)
                yield "zone_entries", [name, zone], max(counts["entered"], before)
                yield "zone_occupancy", [name, zone], counts["occupancy"]
        for name, camera in cameras.items():
            report = camera.report
            yield "source_queued", [name], 0 if camera.is_down else report.queued
            below = accumulate(report.latency_counts or [0] * len(_BOUNDS))
            buckets = list(zip(_BOUNDS, below, strict=True))
            yield "source_latency_seconds", [name], buckets, report.latency_seconds

    def _least(self, camera: PlacedCamera) -> SourceStats:
        """Totals go on from the records that a dead worker had written, which may be fewer.

        A counter that fell would be taken to have risen from zero, so it stands until they catch
        up. But a new graph may have moved a line or zone, which does count from zero.
        """
        if camera.earlier.good_revision == self.service.shards.revision:
            return camera.earlier.stats
        return replace(camera.earlier.stats, lines={}, zones={})

    def _models(self) -> _Samples:
        for name, stats in model_totals(self.service.processes).items():
            yield "model_batches", [name], stats.batches
            yield "model_images", [name], stats.images
            yield "model_batch_seconds", [name], stats.batch_seconds
            yield "model_batch_size", [name], stats.batch_size
            yield "model_batch_fill", [name], stats.images / (stats.batches * stats.batch_size or 1)
        for name, (free, total) in self.gpu_memory.items():
            yield "gpu_memory_used_bytes", [name], total - free
            yield "gpu_memory_bytes", [name], total

    def _shards(self) -> _Samples:
        processes, images, queues = self.service.processes, Counter[str](), Counter[str]()
        placed = Counter(camera.link.slot for camera in self.service.shards.cameras.values())
        for link in processes.links:
            images.update(link.report.queued_images)
            queues.update(link.report.queues)
            if processes.has_workers:
                yield "worker_up", [str(link.slot)], link.is_up
                yield "worker_sources", [str(link.slot)], placed[link.slot]
                yield "worker_cpu_seconds", [str(link.slot)], link.report.cpu_seconds
        yield "worker_deaths", [], processes.coordinator.deaths
        for name, count in images.items():
            yield "model_queued", [name], count
        for name, count in queues.items():
            yield name, [], count

    def _disk(self) -> _Samples:
        if not (retention := self.service.retention):
            return
        usage, shortages = retention.disk
        if usage:
            yield "disk_bytes", [], usage.total_bytes
            yield "disk_free_bytes", [], usage.free_bytes
        yield "disk_low", [], bool(shortages)
        for kind in EVIDENCE:
            yield "disk_paused", [kind], kind in shortages
        if (kept := retention.kept_bytes) is not None:
            yield "retention_kept_bytes", [], kept
            yield "retention_deleted_bytes", [], retention.deleter.deleted_bytes
            yield "retention_failed", [], retention.failure is not None

    def _server(self) -> _Samples:
        sse = self.service.sse
        yield "healthy", [], self.service.processes.is_healthy
        yield "graph_revision", [], self.service.shards.revision
        yield "graph_reload_failed", [], self.service.reloader.error is not None
        yield "source_list_failed", [], self.service.registry.list_error is not None
        yield "results_clients", [], len(sse.clients)
        yield "results_dropped", [], sse.dropped
        for name, stats in publisher_totals(self.service.processes).items():
            for outcome in ("delivered", "dropped", "errors"):
                yield "publisher_messages", [name, outcome], getattr(stats, outcome)
            yield "publisher_queued", [name], stats.queued
            yield "publisher_stored", [name], stats.stored
            yield "publisher_connected", [name], stats.connected
            yield "publisher_connection_failures", [name], stats.connection_failures
