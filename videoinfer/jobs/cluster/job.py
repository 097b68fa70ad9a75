"""A job whose sources are read by workers. See Note [The coordinator decodes nothing]."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from ...errors import VideoInferError, describe_error
from ...runtime.source import STOPPED
from ...sources.spec import SourceSpec
from ..base import FolderJob
from ..brief import Brief
from ..checkpoint_store import SourceEntry
from ..ending import finish_tables
from ..rotation import tabulate_recordings
from .coordinator import Coordinator, CoordinatorEvent, WorkerLost
from .messages import Ended, Launcher, Status, Store
from .summaries import joined
from .tallies import Tallies

log = logging.getLogger(__name__)


class DistributedJob(FolderJob):
    """
    Args:
        make_hosts: Called once the folder is known to be free.
        automatic: As for `Coordinator`.
    """

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        brief: Brief,
        make_hosts: Callable[[], Launcher],
        *,
        automatic: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(sources, brief, **options)
        self._created = self._started = self._ended = time.monotonic()
        self._make_hosts, self._automatic = make_hosts, automatic
        self._entries: dict[str, SourceEntry] = {}
        self._tallies = Tallies({})
        self._hosts: Launcher | None = None
        self._crew: Coordinator | None = None

    def _start(self) -> None:
        agenda, cameras = self._agenda, self._cameras
        self._hosts = self._make_hosts()
        brief = dataclasses.replace(self._brief, legacy=agenda.legacy)
        self._crew = crew = Coordinator(self._hosts, brief, writes=True, automatic=self._automatic)
        graphs = zip(cameras, crew.describe(cameras).graphs, strict=True)
        live = {c.name: self._camera_entry(c.name, graph or "") for c, graph in graphs}
        agenda.decide(lambda sources, strictly: crew.describe(sources, strictly).graphs)
        loaded = crew.describe([])
        agenda.begin(publishes=loaded.publishes)
        self._entries = {source.name: agenda.entries[source.name] for source in agenda.to_run}
        self._entries |= live
        self._tallies = Tallies(self._entries)
        crew.begin([*agenda.to_run, *cameras], self._entries)
        self._started = self._ended = time.monotonic()

    def finish(self) -> None:
        crew = self._crew
        assert crew
        while crew.is_at_work:
            crew.step(self._handle)
        try:
            finish_tables(self._folder, lambda: crew.is_stopped)
        except VideoInferError as error:
            crew.fail(error)
        try:
            self._write_summary()
        except VideoInferError as error:
            crew.fail(error)
        if crew.failure:
            raise crew.failure

    def _handle(self, events: list[CoordinatorEvent]) -> None:
        self._hold_folder()
        # All at once, since the wait for the disk is shared too.
        self._store([e for event in events if isinstance(event, Store) for e in event.entries])
        tallies, before = self._tallies, self._tallies.processed
        for event in events:
            match event:
                case Status():
                    tallies.update(event)
                case Ended():
                    tallies.end(event.name, event.report, event.labels)
                    self._add_tracks(event)
                case WorkerLost():
                    self._recover(event)
        if tallies.processed != before or any(isinstance(event, Ended) for event in events):
            self._ended = time.monotonic()

    def _add_tracks(self, ended: Ended) -> None:
        assert self._crew
        tracks = self._agenda.add_tracks(ended.name, ended.report)
        for source in tracks:
            self._entries[source.name] = self._agenda.entries[source.name]
            self._tallies.add_file(source.name)
        self._crew.add(tracks)

    def _store(self, entries: list[SourceEntry]) -> None:
        if entries:
            self._agenda.store(entries)
            self._entries.update((entry.name, entry) for entry in entries)

    def _recover(self, lost: WorkerLost) -> None:
        self._agenda.complete(lost.finished)
        for source in (*lost.again, *lost.given_up):
            name = source.name
            if source.is_live:
                self._entries[name] = self._camera_entry(name, self._entries[name].graph)
                tabulate_recordings(self._folder, name)
            self._tallies.rewind(source, self._entries[name])
        for source in lost.given_up:
            log.warning("%s", message := lost.verdict(source))
            report = self._tallies.give_up(source.name, message)
            if not source.is_live:
                self._store([replace(self._entries[source.name], report=report)])

    def stop(self) -> None:
        if self._crew:
            self._crew.stop()

    def close(self) -> None:
        if self._hosts:
            self._hosts.close()
        super().close()

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        return {**self._agenda.label_counts, **self._tallies.labels}

    def progress(self) -> tuple[float | None, int]:
        return self._agenda.share(self._tallies.files_done), self._tallies.processed

    def summary(self) -> dict[str, Any]:
        crew = self._crew
        assert crew
        why = f"the run failed: {describe_error(crew.failure)}" if crew.failure else STOPPED
        summary = joined(
            [status.summary for status in crew.statuses.values()],
            startup_seconds=self._started - self._created,
            seconds=self._ended - self._started,
            processed=self._tallies.processed,
        )
        workers = {"count": len({slot for slot, _ in crew.statuses}), "deaths": crew.deaths}
        reports = self._agenda.reports(self._tallies.final(self._entries, why))
        return summary | {"workers": workers} | self._notes | {"sources": reports}
