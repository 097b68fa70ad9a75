"""One worker's share of a job: its models, its sources, and the thread that takes their results."""

from __future__ import annotations

import socket
import threading
from collections.abc import Collection
from contextlib import ExitStack
from importlib import import_module
from typing import Protocol

from msgspec.structs import replace

from ...devices import open_device
from ...devices.base import CopyCounter
from ...devices.gpu import GpuDevice
from ...engines import engine_candidates
from ...errors import OutputError, SettingsError
from ...runtime.core import PipelineCore
from ...runtime.file_source import FileSource
from ...runtime.pool_sizes import PoolSizes
from ...runtime.source import Source
from ...sinks.output_dir import OutputDir
from ..checkpoint_store import CheckpointStore, SourceEntry
from ..ending import run_to_summary
from ..files import is_whole
from ..process import allow_many_descriptors, at_speed
from ..recorder import Recorder
from ..tables import ParquetSink
from .messages import (
    Describe,
    Described,
    Done,
    Ended,
    Event,
    Open,
    Results,
    Status,
    Store,
    Take,
    portable,
)
from .sizing import workers_that_fit

_POLL_SECONDS = 0.05


class Post(Protocol):
    def __call__(self, news: Event, *, may_wait: bool = False) -> None: ...


class Shift:
    """`describe` and `take` are for one thread, and come in that order.

    Attributes:
        stored: Released for each `Store` that has reached the ledger.
    """

    def __init__(self, order: Open, post: Post) -> None:
        self.stored = threading.Semaphore(0)
        self._brief, self._writes, self._post = order.brief, order.writes, post
        self._graph = order.brief.make_graph()
        self._fingerprints = order.brief.fingerprints()
        copies = CopyCounter(require_zero_copy=order.brief.require_zero_copy)
        self._device = device = open_device(order.device, copies)
        self._tuning = PoolSizes.for_device(device, order.brief.open_sources, order.cores)
        if engine_candidates(order.brief.engine, device)[0] == "torch":
            # It takes seconds, which can pass while the first worker loads its models.
            import_module("torch")
        allow_many_descriptors()
        self._scheduler: PipelineCore | None = None
        self._recorder: Recorder | None = None
        self._free_at_first = 0
        self._speed = ExitStack()
        self._has_taken = self._is_finishing = False
        self._failure: BaseException | None = None

    def describe(self, order: Describe) -> Described:
        scheduler, device = self._scheduler or self._begin(), self._device
        names = scheduler.store.names
        names.by_file |= order.model_names
        if order.strictly:
            drawn = zip(order.sources, scheduler.blueprints(order.sources), strict=True)
            graphs: list[str | None] = [self._fingerprints.of(b, s.params) for s, b in drawn]
        else:
            graphs = [self._fingerprints.if_buildable(scheduler, s) for s in order.sources]
        fitting = None
        if isinstance(device, GpuDevice):
            fitting = workers_that_fit(self._free_at_first, device.memory()[0], self._tuning)
        publishes = bool(scheduler.publishers.report())
        places, models = self._tuning.open_sources, len(scheduler.models)
        return Described(graphs, places, fitting, publishes, models, dict(names.by_file))

    def _begin(self) -> PipelineCore:
        brief, device = self._brief, self._device
        if isinstance(device, GpuDevice):
            self._free_at_first = device.memory()[0]
        # Only a job clears away what a video leaves for its checkpoints.
        checkpoints = self._writes or not brief.out
        scheduler = brief.scheduler(self._graph, device, self._tuning, checkpoints=checkpoints)
        scheduler.store.legacy = brief.legacy
        if self._writes:
            assert brief.out
            folder = OutputDir(brief.out)
            folder.tables = ParquetSink(scheduler.interrupt) if brief.parquet else None
            self._recorder = Recorder(
                scheduler, folder, self._store, brief.rotate_seconds, locking=True
            )
        self._scheduler = scheduler
        threading.Thread(target=self._work, args=[scheduler], name="results", daemon=True).start()
        return scheduler

    def take(self, order: Take) -> None:
        scheduler, out = self._scheduler, self._brief.out
        assert scheduler
        if (
            not self._has_taken
            and self._writes
            and out
            and not CheckpointStore.path_in(out).exists()
        ):
            raise OutputError(
                f"{socket.gethostname()} does not share the folder {out}. Every node needs the "
                "videos, models and results at the same paths."
            )
        blueprints = scheduler.blueprints(order.sources)
        for at, (source, blueprint) in enumerate(zip(order.sources, blueprints, strict=True)):
            graph, entry = self._fingerprints.of(blueprint, source.params), order.entries[at]
            order.entries[at] = replace(entry, graph=graph)
            if entry.graph and entry.graph != graph:
                raise SettingsError(
                    f"a worker finds another graph for {source.name} than the job began with: "
                    "its script, plugin or model has changed, or differs between nodes"
                )
        if not self._has_taken:
            self._has_taken = True
            self._speed.enter_context(at_speed(self._device.name))
        if self._recorder:
            self._recorder.add(order.sources, blueprints, order.entries)
        else:
            scheduler.add(order.sources, blueprints, {e.name: e.start for e in order.entries})

    def share_decoders(self, rivals: int) -> None:
        if self._scheduler:
            self._scheduler.rivals = rivals

    def _store(self, entries: Collection[SourceEntry]) -> None:
        self._post(Store(list(entries)))
        self.stored.acquire()

    def _work(self, scheduler: PipelineCore) -> None:
        def is_over() -> bool:
            return self._is_finishing and scheduler.idle

        try:
            if self._recorder:
                self._recorder.run(is_over, _POLL_SECONDS, lambda: None, self._end)
            else:
                run_to_summary(scheduler, [lambda: self._send_back(scheduler)], lambda: None)
        except BaseException as error:
            self._failure = self._failure or error
        self._post(*self.status())
        self._post(Done(portable(self._failure) if self._failure else None))

    def _send_back(self, scheduler: PipelineCore) -> None:
        while not self._is_finishing and not scheduler.interrupted:
            if not (delivery := scheduler.take(_POLL_SECONDS)):
                continue
            run, records, start = delivery.source, delivery.records, None
            if records:
                run.count(records, 0, len(records.frames))
                if delivery.checkpoint and isinstance(run, FileSource) and run.stamp:
                    start = run.with_errors(delivery.checkpoint), run.stamp
                self._post(Results(run.name, records, start), may_wait=True)
            scheduler.acknowledge(delivery)
            if not records:
                self._end(run)

    def _end(self, run: Source) -> None:
        assert self._scheduler
        recorder = self._recorder
        labels = dict(recorder.label_counts.pop(run.name, {})) if recorder else {}
        awaits_store = bool(recorder) and isinstance(run, FileSource) and is_whole(run)
        self._scheduler.remove(run.name)
        self._post(Ended(run.name, run.report(), labels, awaits_store))

    def status(self) -> list[Status]:
        """None before the models load. Safe from any thread."""
        if not self._scheduler:
            return []
        runs, summary = self._scheduler.sources.copy(), self._scheduler.summary()
        summary["sources"] = {n: report for n, report in summary["sources"].items() if n in runs}
        shares = {name: run.share_done for name, run in runs.items() if isinstance(run, FileSource)}
        counts = self._recorder.label_counts.copy() if self._recorder else {}
        return [Status(summary, shares, {name: dict(own) for name, own in counts.items()})]

    def finish(self, *, at_once: bool) -> None:
        self._is_finishing = True
        if at_once and self._scheduler:
            self._scheduler.interrupt()

    def fail(self, error: BaseException) -> None:
        if not self._is_finishing:
            self._failure = error
        self.finish(at_once=True)

    def close(self) -> None:
        self._speed.close()
        if self._scheduler:
            self._scheduler.close()
