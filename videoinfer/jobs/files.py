"""The results of a job's files: written under an unfinished name, and entered in the ledger."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import VideoInferError
from ..media.sources import Source
from ..outputs.jsonl import encode_lines
from ..runtime.blueprint import Blueprint
from ..runtime.file_run import FileRun, unread_report
from ..runtime.scheduler import Scheduler
from ..runtime.source import STOPPED, Delivery
from .fingerprint import Fingerprints
from .folder import LineFile, OutputFolder, size_of
from .keeper import Keeper
from .ledger import Entry, Ledger
from .survey import Survey, keep_names

log = logging.getLogger(__name__)


class FileResults:
    """Creating it loads the models and decides what to do, but changes nothing in the folder.

    Attributes:
        sources: The job's files, under the names that they have in this folder.
        finished_before: How many of them earlier runs have finished.
        label_counts: For each source, how many objects of each label have been written.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        folder: OutputFolder,
        earlier: dict[str, Entry],
        scheduler: Scheduler,
        fingerprints: Fingerprints,
        *,
        overwrite: bool,
    ) -> None:
        self.sources = keep_names(sources, earlier, folder)
        self.label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._folder = folder
        self._scheduler = scheduler
        self._overwrite = overwrite
        self._files: dict[str, LineFile] = {}
        self._keeper: Keeper | None = None
        self._entries: dict[str, Entry] = {}
        self._to_run: list[tuple[Source, Blueprint]] = []
        self._forgotten: list[str] = []
        self._unstored: set[str] = set()
        self._spared: dict[str, dict[str, Any]] = {}

        survey = Survey(folder, earlier)
        for source, blueprint in zip(self.sources, scheduler.blueprints(self.sources), strict=True):
            if (
                overwrite
                and folder.has_results(source.name)
                and not os.path.isfile(source.location)
            ):
                self._spare(source.name)
                continue
            graph, path = fingerprints.of(blueprint, source.params), os.fsencode(source.location)
            kept = None if overwrite else survey.progress(source, graph)
            entry = kept or Entry(source.name, path, graph)
            self._entries[source.name] = replace(entry, path=path, params=dict(source.params))
            if kept:
                self.label_counts[source.name].update(kept.labels)
            if not entry.finished:
                self._to_run.append((source, blueprint))
        self.finished_before = len(self.sources) - len(self._to_run) - len(self._spared)
        # The summary goes on covering earlier runs' files, so they must have the same graph.
        for name, entry in earlier.items():
            if name in self._entries or name in self._spared or not folder.has_results(name):
                continue
            if self._graph_now(entry, fingerprints) == entry.graph:
                self._entries[name] = entry
            elif overwrite:
                self._forgotten.append(name)
            else:
                survey.other_graph(name)
        survey.require_no_conflict()

    def _spare(self, name: str) -> None:
        """Results that could not be made again are not removed."""
        message = f"{name}: no such file; its earlier results are left as they are"
        log.warning("%s", message)
        self._spared[name] = unread_report(message)

    def _graph_now(self, entry: Entry, fingerprints: Fingerprints) -> str | None:
        try:
            [blueprint] = self._scheduler.blueprints([Source(entry.name, Path(), entry.params)])
        except VideoInferError:
            return None
        return fingerprints.of(blueprint, entry.params)

    def start(self, ledger: Ledger, on_error: Callable[[], None]) -> None:
        """`on_error` is called, from any thread, when `close` has something to raise."""
        folder, entries, starts = self._folder, self._entries, {}
        for source, _ in self._to_run:
            entry = entries[source.name]
            if entry.checkpoint and entry.stamp:
                starts[source.name] = entry.checkpoint, entry.stamp
            elif self._overwrite:
                folder.remove_results(source.name)
        ledger.store(entries.values(), self._forgotten)
        for name, entry in entries.items():
            if entry.finished and size_of(folder.finished_path(name)) is None:
                folder.mark_finished(name)
            elif entry.finished:
                folder.tabulate(folder.finished_path(name))
        if self._forgotten:
            log.warning(
                "The results of %d other source(s), such as %s, are from another model or graph. "
                "They stay in the folder, but not in the summary.",
                len(self._forgotten),
                self._forgotten[0],
            )
        if starts or self.finished_before:
            log.info(
                "Resuming: %d of %d files are finished, and %d go on from a checkpoint.",
                self.finished_before,
                len(self.sources),
                len(starts),
            )
        if self.finished_before and self._scheduler.publishers.report():
            log.warning("The records of finished files are not published again.")
        self._keeper = Keeper(
            folder, ledger, partial(self._scheduler.publishers.flush, None), on_error
        )
        sources, blueprints = [pair[0] for pair in self._to_run], [pair[1] for pair in self._to_run]
        self._to_run = []
        self._scheduler.add(sources, blueprints, starts)

    def write(self, run: FileRun, delivery: Delivery) -> None:
        records = delivery.records
        assert records
        file = self._files.get(run.name) or self._open(run.name)
        file.append(encode_lines(records))
        run.count(records, 0, len(records.frames))
        self.label_counts[run.name].update(records.objects.labels.tolist())
        if delivery.checkpoint:
            checkpoint = run.with_errors(delivery.checkpoint)
            counts = checkpoint.counts
            report = run.report() | {
                "status": "partial",
                "message": f"{run.name}: {STOPPED}",
                "frames": counts.entered + counts.skipped,
                "skipped": counts.skipped,
            }
            self._keep(run, file.size, checkpoint=checkpoint, report=report)

    def end(self, run: FileRun) -> None:
        """Call when it has settled. A source that gave no result gets no file."""
        if run.finished and run.consumed:
            file = self._files.get(run.name) or self._open(run.name)
            self._keep(run, file.size, finished=True, checkpoint=None, report=run.report())
        elif run.status == "failed" and not (entry := self._entries[run.name]).checkpoint:
            # For `videoinfer report`: this run's summary may come late, never, or be replaced.
            assert self._keeper
            self._keeper.keep(replace(entry, report=run.report()))
        if run.name in self._files:
            self._files.pop(run.name).close()

    def _open(self, name: str) -> LineFile:
        file = LineFile(self._folder.unfinished_path(name), self._entries[name].size)
        return self._files.setdefault(name, file)

    def _keep(self, run: FileRun, size: int, **changes: Any) -> None:
        assert self._keeper
        labels = dict(self.label_counts[run.name])
        entry = self._entries[run.name]
        self._keeper.keep(replace(entry, size=size, stamp=run.stamp, labels=labels, **changes))

    def close(self) -> None:
        """Raises OutputError if some progress could not be stored."""
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.close()
            self._unstored = set(keeper.unstored)
        while self._files:
            self._files.popitem()[1].close()
        if keeper and keeper.error:
            raise keeper.error

    def reports(self, running: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Those of this run, among those of the files that earlier runs have read."""
        running = running | self._spared
        reports = {name: running.get(name, entry.report) for name, entry in self._entries.items()}
        for name in self._unstored:
            if reports[name]["finished"]:
                message = f"{name}: {STOPPED}"
                reports[name] |= {"status": "partial", "message": message, "finished": False}
        return {name: report for name, report in reports.items() if report} | {
            name: report for name, report in running.items() if name not in reports
        }
