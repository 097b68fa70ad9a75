"""A pipeline with some or all of a server's cameras, in the server's process or in a worker.

Note [Calls to a shard]: the server reaches a shard only through `ShardLink.call`. So the methods
that it calls take and give what can be pickled, return a future, and never wait.
"""

import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from itertools import count
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from ..devices.gpu import GpuDevice
from ..errors import SettingsError, VideoInferError
from ..graph.builder import Graph
from ..graph.ops.base import ModelOp
from ..graph.plan import CompiledGraph
from ..jobs.cluster.sizing import workers_that_fit
from ..runtime.core import PipelineCore
from ..runtime.live_source import LiveSource
from ..sinks.base import Sink
from ..sinks.index.store import IndexStore
from ..sinks.live_jsonl import LiveJsonlSink
from ..sinks.output_dir import OutputDir
from ..sources.spec import SourceSpec
from ..stats import SourceStats
from ..util.options import option_words
from ..util.threads import executor
from .feed import HistorySampler, Interest, RecordFeed
from .reports import CameraReport, ShardReport, carry_over, history_of, inherited_counts, spec_key
from .snapshots import SnapshotCache, SnapshotState

if TYPE_CHECKING:
    from .images import ImageData, ImageInference, Reply

STUCK_SECONDS = 30.0
# How long a camera that is restarted may take over its last frames.
_ENDING_SECONDS = 2.0
Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")


def _on(
    pool: str | None,
) -> Callable[
    [Callable[Concatenate["Shard", Arguments], Outcome]],
    Callable[Concatenate["Shard", Arguments], Future[Outcome]],
]:
    """Makes a method return a future. It runs on that pool, or with None at once."""

    def decorate(method: Callable[..., Outcome]) -> Callable[..., Future[Outcome]]:
        @wraps(method)
        def submit(shard: "Shard", *arguments: object) -> Future[Outcome]:
            if pool:
                return shard._pools[pool].submit(method, shard, *arguments)
            future = Future[Outcome]()
            future.set_result(method(shard, *arguments))
            return future

        return submit

    return decorate


class Shard:
    """A pipeline of cameras, with its sinks and snapshots. See Note [Calls to a shard]."""

    def __init__(self, core: PipelineCore, folder: OutputDir | None) -> None:
        self.core, core.keeps_open, core.awaits_devices = core, True, True
        self.feed = RecordFeed()
        self._jsonl = (
            LiveJsonlSink(folder, core.config, core.fail, outlasts_full_disk=True)
            if folder
            else None
        )
        self._sampler = None if folder else HistorySampler()
        self._inherited: dict[str, dict[str, int]] = {}
        self._sinks: list[Sink] = [*filter(None, (self.feed, self._jsonl, self._sampler))]
        self._snapshots = SnapshotCache(core.device)
        threads = {"changes": 1, "reports": 1, "pictures": 1}
        self._pools = {name: executor(f"shard-{name}", size) for name, size in threads.items()}
        self._loaded: dict[str, CompiledGraph] = {}
        self._images: ImageInference | None = None
        self._decide: Callable[[bool], None] | None = None
        self._heartbeat = time.monotonic()
        self._reporting, self._report_numbers = threading.Lock(), count(1)

    # For its own process.

    def call(self, method: Callable[..., Future[Outcome]], *arguments: object) -> Future[Outcome]:
        """Whatever the method raises is in the future."""
        try:
            return method(self, *arguments)
        except Exception as error:
            future = Future[Outcome]()
            future.set_exception(error)
            return future

    def run(self) -> None:
        """Consume results, until the pipeline is interrupted or raises."""
        self.core.run(self._sinks, self._beat)

    def _beat(self) -> None:
        # Frames that went in and never come out mean that a rule or a model hangs.
        latest = self.core.last_delivery if self.core.context.admission.inside else time.monotonic()
        self._heartbeat = max(self._heartbeat, latest)
        if self._sampler:
            self._sampler.keep_up()
        if self._jsonl:
            self._jsonl.watch(self.core.cameras())

    @property
    def is_healthy(self) -> bool:
        if self._jsonl and self._jsonl.is_losing_records:
            return False
        writing_since = self._jsonl.writing_since if self._jsonl else None
        return time.monotonic() - min(writing_since or math.inf, self._heartbeat) <= STUCK_SECONDS

    def make_report(self) -> ShardReport:
        with self._reporting:
            return self._report(next(self._report_numbers))

    def _report(self, number: int) -> ShardReport:
        core = self.core
        cameras, by_spec, summary = core.cameras(), dict(core.models), core.summary()
        models = list(by_spec.values())
        report = ShardReport(summary, number, models=core.store.stats(models))
        for spec, model in by_spec.items():
            report.spec_keys.setdefault(model.name, []).append(spec_key(spec))
        for camera in cameras:
            if stats := summary.sources.get(camera.name):
                report.cameras[camera.name] = self._camera_report(camera, stats)
        report.queued_images = queued = Counter({model.name: 0 for model in models})
        for pool in core.store.pools.values():
            queued.update(pool.batcher.waiting_rows())
        report.queues = {
            "decode_queued": core.context.live_pools.decode.waiting,
            "frames_in_flight": core.context.admission.inside,
            "frames_in_flight_limit": core.context.admission.window,
            "output_queued": core.waiting_deliveries,
        }
        report.events, report.is_healthy = self.feed.take_events(), self.is_healthy
        report.is_losing_records = bool(self._jsonl and self._jsonl.is_losing_records)
        report.is_indexing = IndexStore in core.context.sinks.services
        report.cpu_seconds, report.is_stopped = time.process_time(), core.interrupted
        return report

    def _camera_report(self, camera: LiveSource, stats: SourceStats) -> CameraReport:
        latencies = camera.latencies.counts.copy(), camera.latencies.total_seconds
        history = self._sampler.history(camera) if self._sampler else None
        revision, inherited = camera.good_revision, self._inherited.get(camera.name, {})
        return CameraReport(stats, camera.queued, *latencies, history, revision, inherited)

    def close(self) -> None:
        self._snapshots.close()
        if self._images:
            self._images.close()
        self.core.close()
        for sink in self._sinks:
            with suppress(VideoInferError):
                sink.close()
        for pool in self._pools.values():
            pool.shutdown()

    # Changes, of which the server makes one at a time.

    @_on("changes")
    def load(
        self,
        make_graph: Callable[[], Graph],
        revision: int,
        sources: Sequence[SourceSpec],
        model_names: dict[str, str],
    ) -> None:
        """Check these sources' graphs and load their models, for `start`."""
        core = self.core
        if core.revision != revision:
            # It was started after a reload, and so has no camera yet.
            core.graph, core.revision, core.models = make_graph(), revision, {}
        core.store.names.by_file = dict(model_names)
        self._loaded = dict(zip((s.name for s in sources), core.compile(sources), strict=True))

    @_on("changes")
    def start(self, sources: Sequence[SourceSpec], earlier: Mapping[str, CameraReport]) -> None:
        """All or none. `earlier` has the last reports of those whose worker has died."""
        loaded, self._loaded = self._loaded, {}
        self._add(sources, loaded, earlier)

    def _add(
        self,
        sources: Sequence[SourceSpec],
        loaded: Mapping[str, CompiledGraph],
        earlier: Mapping[str, CameraReport],
    ) -> None:
        histories = {s.name: history_of(s.name, earlier.get(s.name), self._jsonl) for s in sources}
        self._inherited = {
            name: inherited_counts(history, earlier.get(name))
            for name, history in histories.items()
        } | {own.name: self._inherited[own.name] for own in self.core.cameras()}
        self.core.add(sources, [loaded[source.name] for source in sources], histories)
        for camera in self.core.cameras():
            if last := earlier.get(camera.name):
                carry_over(last, camera)

    @_on("changes")
    def prepare_change(self, sources: Sequence[SourceSpec], restarted: Collection[str]) -> None:
        """After `load`, the rest of a change that can fail. `decide` must follow.

        It passes over any source that it does not have.
        """
        core, loaded, self._loaded = self.core, self._loaded, {}
        own = [(camera, spec) for spec in sources if (camera := core.sources.get(spec.name))]
        for camera, spec in own:
            camera.prepare_for(loaded[spec.name])

        def decide(commits: bool) -> None:
            if commits:
                core.change([(c, s, loaded[s.name]) for c, s in own if s.name not in restarted])
                self._restart([spec for _, spec in own if spec.name in restarted], loaded)
            core.retain_publishers()

        self._decide = decide

    def _restart(self, sources: Sequence[SourceSpec], loaded: Mapping[str, CompiledGraph]) -> None:
        """Their ids, totals and counters go on."""
        names, earlier = {source.name for source in sources}, {}
        cameras = [camera for camera in self.core.cameras() if camera.name in names]
        for camera in cameras:
            with suppress(SettingsError):
                # Unless a client has just done so.
                self.core.remove(camera.name)
        deadline = time.monotonic() + _ENDING_SECONDS
        for camera in cameras:
            while camera.graph and time.monotonic() < deadline:
                time.sleep(0.01)
            earlier[camera.name] = self._camera_report(camera, camera.stats())
        if cameras:
            self._add([source for source in sources if source.name in earlier], loaded, earlier)

    @_on(None)
    def remove(self, name: str) -> None:
        self.core.remove(name)

    @_on("changes")
    def hand_over(self, name: str) -> None:
        """Done once a removed camera's history is final, so that another shard may go on."""
        if self._jsonl:
            self._jsonl.load_history(name)

    @_on("changes")
    def prepare(
        self,
        make_graph: Callable[[], Graph],
        revision: int,
        placeholders: Sequence[SourceSpec],
        model_names: dict[str, str],
    ) -> None:
        """The half of a reload that can fail. `decide` must follow."""
        core, self._loaded = self.core, {}
        if core.revision != revision - 1:
            # It has no camera yet, and `load` will bring it up to date.
            return
        core.store.names.by_file = dict(model_names)
        self._decide = core.prepare_graph(make_graph(), placeholders)

    @_on("changes")
    def decide(self, commits: bool) -> None:
        decide, self._decide = self._decide, None
        if decide:
            decide(commits)
        else:
            # A change that has failed may have opened some.
            self.core.retain_publishers()

    # Questions.

    @_on("reports")
    def report(self) -> ShardReport:
        return self.make_report()

    @_on("reports")
    def verdicts(self) -> dict[str, tuple[int, str | None]]:
        """For each running camera, its `good_revision` and any `lasting_failure`."""
        return {
            camera.name: (camera.good_revision, camera.lasting_failure(self.core.revision))
            for camera in self.core.cameras()
            if not camera.finalized
        }

    @_on("reports")
    def model_traits(self) -> dict[tuple[str, str], dict[str, Any]]:
        """What no report has of each model, by its name and fingerprint."""
        return {
            (model.name, model.description.fingerprint): {
                "labels": model.task.names,
                "input_size": model.description.sizes.largest[::-1],
            }
            for model in list(self.core.models.values())
        }

    @_on("reports")
    def gpu_memory(self) -> dict[str, tuple[int, int]]:
        """By device, its free and total bytes."""
        gpus = [p.device for p in self.core.store.pools.values() if isinstance(p.device, GpuDevice)]
        if self.core.config.ray:
            # Ray shows each worker its GPU as the first.
            return {f"{socket.gethostname()}/{gpu.pci_address}": gpu.memory() for gpu in gpus}
        return {gpu.name: gpu.memory() for gpu in gpus}

    @_on("reports")
    def room_for_workers(self, cameras: int) -> int | None:
        """How many, itself included, its GPU has memory for beside so many further cameras."""
        if not isinstance(device := self.core.device, GpuDevice):
            return None
        free = device.memory()[0]
        return workers_that_fit(free, free, self.core.sizes, cameras=cameras, has_files=False)

    @_on("reports")
    def steps(self, name: str) -> list[dict[str, Any]]:
        source = self.core.sources.get(name)
        return _steps(graph) if (graph := source and source.graph) else []

    @_on(None)
    def listen(self, interest: Interest) -> None:
        self.feed.interest = interest

    @_on("pictures")
    def pictures(
        self, shown: Mapping[str, int], width: int, max_bytes: int
    ) -> dict[str, SnapshotState]:
        """`shown` has, for each source that is wanted, the number of the shot that a viewer has."""
        sources = ((self.core.sources.get(name), number) for name, number in shown.items())
        cameras = [(source, number) for source, number in sources if isinstance(source, LiveSource)]
        return self._snapshots.states(cameras, width, max_bytes)

    def infer(
        self,
        name: str,
        key: str | None,
        images: Sequence["ImageData"],
        reply: "Reply[Outcome]",
        clients: int,
    ) -> Future[Outcome]:
        """See `ImageInference.submit`. Only one thread calls it."""
        if not self._images:
            from .images import ImageInference

            self._images = ImageInference(self.core)
        return self._images.submit(name, key, images, reply, clients)


def _steps(graph: CompiledGraph) -> list[dict[str, Any]]:
    """The nodes in the order of a tree. The script's text is not shown: it may hold passwords."""
    nodes, below = graph.deciding_nodes, dict[int | None, list[int]]()
    for index, node in enumerate(nodes):
        below.setdefault(node.input, []).append(index)
    steps, stack = [], [(index, 0) for index in reversed(below.get(None, []))]
    while stack:
        index, depth = stack.pop()
        node = nodes[index]
        words = [graph.models[node.model].name] if isinstance(node, ModelOp) else []
        words += option_words(node.options)
        steps.append({"depth": depth, "verb": node.verb, "text": " ".join(words)})
        stack += [(child, depth + 1) for child in reversed(below.get(index, []))]
    return steps
