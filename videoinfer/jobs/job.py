"""Runs a graph over sources into an output folder, going on from where it last stopped."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..devices.base import Device
from ..errors import OutputError
from ..graph.builder import Graph
from ..media.sources import Source
from ..pictures import UntaggedMatrix
from ..runtime.file_run import FileRun
from ..runtime.scheduler import PUBLISH_SECONDS, Scheduler
from ..runtime.tuning import Tuning
from .ending import STOP_SECONDS, finish_tables, run_to_summary
from .files import FileResults
from .fingerprint import Fingerprints
from .folder import OutputFolder
from .ledger import Ledger
from .rotation import FLUSH_SECONDS, LiveResults
from .tables import Tables


class Job:
    """`start` raises if nothing can run, and then leaves the folder alone. `finish` does the work.

    Args:
        rotate_seconds: How often a live source's results go to a new file.
        parquet: Also write a table for each file of results.
        notes: Further fields for the summary.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        graph: Graph,
        out: Path,
        *,
        device: Device,
        engine: str = "auto",
        decoder: str = "auto",
        overwrite: bool = False,
        tuning: Tuning | None = None,
        untagged: UntaggedMatrix | None = None,
        with_params: bool = False,
        rotate_seconds: int = 3600,
        parquet: bool = False,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self._sources = [source for source in sources if not source.is_live]
        self._live_sources = [source for source in sources if source.is_live]
        self._folder = OutputFolder(out)
        self._folder.tables = Tables(self.stop) if parquet else None
        self._live = LiveResults(self._folder, rotate_seconds)
        self._live_labels: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._overwrite = overwrite
        self._notes = dict(notes or {})
        self._settings: dict[str, Any] = {"untagged": untagged, "with_params": with_params}
        self._ledger: Ledger | None = None
        tuning = tuning or Tuning.for_device(device)
        self._scheduler = Scheduler(
            graph,
            device,
            engine,
            tuning,
            decoder=decoder,
            checkpoints=True,
            out=out,
            rotate_seconds=rotate_seconds,
            **self._settings,
        )

    def start(self) -> None:
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        folder = self._folder
        if os.path.lexists(Ledger.path_in(folder.path)):
            self._ledger = Ledger(folder.path)
        elif os.path.lexists(folder.summary_path) and not self._overwrite:
            raise OutputError(
                f"{folder.summary_path} exists, and there is no record of what made it. "
                "Choose another --out, or replace it with --overwrite."
            )
        live_blueprints = self._scheduler.blueprints(self._live_sources)
        self._files = FileResults(
            self._sources,
            folder,
            self._ledger.entries() if self._ledger else {},
            self._scheduler,
            Fingerprints(self._settings),
            overwrite=self._overwrite,
        )
        self._sources = self._files.sources
        if not self._ledger:
            self._ledger = Ledger(folder.path)
            if self._ledger.entries():
                raise OutputError(f"another run has just used {folder.path}. Start this one again.")
        # It would describe files that are about to change.
        folder.remove(folder.summary_path)
        self._files.start(self._ledger, self._scheduler.interrupt)
        if self._live_sources:
            self._live.tabulate_earlier()
        self._scheduler.add(self._live_sources, live_blueprints)

    def finish(self) -> None:
        """Write results until every source has ended, and then the summary, whatever happens.

        Batches may still be running when it returns; `close` waits for them.
        """
        stages = self._write_results, self._live.close, self._flush, self._files.close
        run_to_summary(self._scheduler, (*stages, self._finish_tables), self._write_summary)

    def _finish_tables(self) -> None:
        finish_tables(self._folder, self._scheduler)

    def _write_summary(self) -> None:
        self._folder.write_summary(self.summary())

    def _write_results(self) -> None:
        scheduler, files = self._scheduler, self._files
        timeout = FLUSH_SECONDS / 2 if self._live_sources else None
        while not scheduler.idle and not scheduler.interrupted:
            if delivery := scheduler.take(timeout):
                run, records = delivery.source, delivery.records
                if records and isinstance(run, FileRun):
                    files.write(run, delivery)
                elif records:
                    self._live.write(run, records)
                    run.count(records, 0, len(records.frames))
                    self._live_labels[run.name].update(records.objects.labels.tolist())
                scheduler.acknowledge(delivery)
                if not records:
                    files.end(run) if isinstance(run, FileRun) else self._live.end(run)
            self._live.check()

    def _flush(self) -> None:
        scheduler = self._scheduler
        if self._sources and scheduler.idle:
            scheduler.publishers.flush(None)
        scheduler.publishers.close(STOP_SECONDS if scheduler.interrupted else PUBLISH_SECONDS)

    def stop(self) -> None:
        """Make `finish` return after the write in hand. Safe in a signal handler."""
        self._scheduler.interrupt()

    def close(self) -> None:
        self._scheduler.close()
        if hasattr(self, "_files"):
            self._files.close()
        self._finish_tables()
        if self._ledger:
            self._ledger.close()

    @property
    def source_names(self) -> list[str]:
        """This job's own. The summary also has those of earlier jobs in the folder."""
        return [source.name for source in (*self._sources, *self._live_sources)]

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        """For each source, how many objects of each label have been written."""
        return self._files.label_counts | self._live_labels

    def progress(self) -> tuple[float | None, int]:
        """The share of the files that is done, and the frames written. Safe from any thread."""
        runs = list(self._scheduler.sources.values())
        done = sum(run.share_done for run in runs if isinstance(run, FileRun))
        share = (self._files.finished_before + done) / len(self._sources) if self._sources else None
        return share, sum(run.processed - run.processed_before for run in runs)

    def summary(self) -> dict[str, Any]:
        summary = self._scheduler.summary()
        reports = self._files.reports(summary.pop("sources"))
        return summary | self._notes | {"sources": reports}
