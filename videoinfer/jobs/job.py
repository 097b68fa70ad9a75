"""Runs a graph over sources into an output folder, going on from where it last stopped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..devices.base import Device
from ..graph.builder import Graph
from ..media.sources import Source
from ..runtime.blueprint import Blueprint
from ..runtime.file_run import FileRun
from ..runtime.tuning import Tuning
from .agenda import Agenda
from .brief import Brief
from .ending import finish_tables
from .folder import OutputFolder
from .process import at_speed
from .recorder import Recorder
from .rotation import FLUSH_SECONDS, tabulate_recordings
from .tables import Tables


class Job:
    """All in this process. `start` raises if nothing can run, and then leaves the folder alone.

    Args:
        notes: Further fields for the summary.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        graph: Graph,
        brief: Brief,
        device: Device,
        *,
        overwrite: bool = False,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        assert brief.out
        self._brief = brief
        self._live_sources = [source for source in sources if source.is_live]
        self._folder = OutputFolder(brief.out)
        self._folder.tables = Tables(self.stop) if brief.parquet else None
        files = [source for source in sources if not source.is_live]
        self._agenda = Agenda(files, self._folder, overwrite=overwrite)
        self._notes = dict(notes or {})
        self._recorder: Recorder | None = None
        tuning = Tuning.for_device(device, brief.open_sources)
        self._scheduler = brief.scheduler(graph, device, tuning)

    def start(self) -> None:
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        agenda, scheduler, fingerprints = self._agenda, self._scheduler, self._brief.fingerprints()
        blueprints: dict[str, Blueprint] = {}

        def graphs_of(sources: Sequence[Source], strictly: bool) -> Sequence[str | None]:
            if not strictly:
                return [fingerprints.if_buildable(scheduler, source) for source in sources]
            drawn = list(zip(sources, scheduler.blueprints(sources), strict=True))
            blueprints.update((source.name, blueprint) for source, blueprint in drawn)
            return [fingerprints.of(blueprint, source.params) for source, blueprint in drawn]

        agenda.claim()
        live_blueprints = scheduler.blueprints(self._live_sources)
        agenda.decide(graphs_of)
        agenda.begin(publishes=bool(scheduler.publishers.report()))
        if self._live_sources:
            tabulate_recordings(self._folder)
        recorder = Recorder(scheduler, self._folder, agenda.store, self._brief.rotate_seconds)
        self._recorder, names = recorder, [source.name for source in agenda.to_run]
        recorder.add(
            [*agenda.to_run, *self._live_sources],
            [*(blueprints[name] for name in names), *live_blueprints],
            [agenda.entries[name] for name in names],
        )

    def finish(self) -> None:
        """Write results until every source has ended, and then the summary, whatever happens.

        Batches may still be running when it returns; `close` waits for them.
        """
        assert self._recorder
        with at_speed(self._scheduler.device.name):
            self._recorder.run(
                lambda: self._scheduler.idle,
                FLUSH_SECONDS / 2 if self._live_sources else None,
                lambda: self._folder.write_summary(self.summary()),
            )

    def stop(self) -> None:
        """Make `finish` return after the write in hand. Safe in a signal handler."""
        self._scheduler.interrupt()

    def close(self) -> None:
        self._scheduler.close()
        if self._recorder:
            self._recorder.close()
        finish_tables(self._folder, lambda: True)
        self._agenda.close()

    @property
    def source_names(self) -> list[str]:
        """This job's own. The summary also has those of earlier jobs in the folder."""
        return [source.name for source in (*self._agenda.sources, *self._live_sources)]

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        """For each source, how many objects of each label have been written."""
        return self._agenda.label_counts | (self._recorder.label_counts if self._recorder else {})

    def progress(self) -> tuple[float | None, int]:
        """The share of the files that is done, and the frames written. Safe from any thread."""
        runs = list(self._scheduler.sources.values())
        done = sum(run.share_done for run in runs if isinstance(run, FileRun))
        return self._agenda.share(done), sum(run.processed - run.processed_before for run in runs)

    def summary(self) -> dict[str, Any]:
        summary = self._scheduler.summary()
        reports = self._agenda.reports(summary.pop("sources"))
        return summary | self._notes | {"sources": reports}
