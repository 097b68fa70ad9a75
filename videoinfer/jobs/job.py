"""A job that reads its sources in this process."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ..devices.base import Device
from ..graph.builder import Graph
from ..runtime.blueprint import CompiledGraph
from ..runtime.file_source import FileSource
from ..runtime.pool_sizes import PoolSizes
from ..runtime.source import Source
from ..sources.spec import SourceSpec
from .base import FolderJob
from .brief import Brief
from .process import at_speed
from .recorder import Recorder
from .rotation import FLUSH_SECONDS


class Job(FolderJob):
    def __init__(
        self,
        sources: Sequence[SourceSpec],
        graph: Graph,
        brief: Brief,
        device: Device,
        **options: Any,
    ) -> None:
        super().__init__(sources, brief, **options)
        self._recorder: Recorder | None = None
        tuning = PoolSizes.for_device(device, brief.open_sources)
        self._scheduler = brief.scheduler(graph, device, tuning)

    def _start(self) -> None:
        agenda, scheduler, fingerprints = self._agenda, self._scheduler, self._brief.fingerprints()
        blueprints: dict[str, CompiledGraph] = {}
        scheduler.store.legacy = agenda.legacy

        def graphs_of(sources: Sequence[SourceSpec], strictly: bool) -> Sequence[str | None]:
            if not strictly:
                return [fingerprints.if_buildable(scheduler, source) for source in sources]
            drawn = list(zip(sources, scheduler.blueprints(sources), strict=True))
            blueprints.update((source.name, blueprint) for source, blueprint in drawn)
            return [fingerprints.of(blueprint, source.params) for source, blueprint in drawn]

        live_blueprints = scheduler.blueprints(self._cameras)
        cameras = [self._camera_entry(camera.name) for camera in self._cameras]
        agenda.decide(graphs_of)
        agenda.begin(publishes=bool(scheduler.publishers.report()))
        recorder = Recorder(scheduler, self._folder, agenda.store, self._brief.rotate_seconds)
        self._recorder, names = recorder, [source.name for source in agenda.to_run]
        recorder.add(
            [*agenda.to_run, *self._cameras],
            [*(blueprints[name] for name in names), *live_blueprints],
            [*(agenda.entries[name] for name in names), *cameras],
        )

    def finish(self) -> None:
        def is_over() -> bool:
            self._hold_folder()
            return self._scheduler.idle

        assert self._recorder
        with at_speed(self._scheduler.device.name):
            poll_seconds = FLUSH_SECONDS / 2 if self._cameras else None
            self._recorder.run(is_over, poll_seconds, self._write_summary, self._add_tracks)

    def _add_tracks(self, ended: Source) -> None:
        assert self._recorder
        for source in self._agenda.add_tracks(ended.name, ended.report()):
            [blueprint] = self._scheduler.blueprints([source])
            graph = self._brief.fingerprints().of(blueprint, source.params)
            entry = replace(self._agenda.entries[source.name], graph=graph)
            self._recorder.add([source], [blueprint], [entry])

    def stop(self) -> None:
        self._scheduler.interrupt()

    def close(self) -> None:
        self._scheduler.close()
        if self._recorder:
            self._recorder.close()
        super().close()

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        return self._agenda.label_counts | (self._recorder.label_counts if self._recorder else {})

    def progress(self) -> tuple[float | None, int]:
        runs = list(self._scheduler.sources.values())
        done = sum(run.share_done for run in runs if isinstance(run, FileSource))
        return self._agenda.share(done), sum(run.processed - run.processed_before for run in runs)

    def summary(self) -> dict[str, Any]:
        summary = self._scheduler.summary()
        reports = self._agenda.reports(summary.pop("sources"))
        return summary | self._notes | {"sources": reports}
