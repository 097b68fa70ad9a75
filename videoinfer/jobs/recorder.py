"""Takes one process's results, and writes them into the output folder."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial

from ..runtime.blueprint import CompiledGraph
from ..runtime.core import PUBLISH_SECONDS, PipelineCore
from ..runtime.file_source import FileSource
from ..runtime.source import Source
from ..sinks.output_dir import OutputDir
from ..sources.spec import SourceSpec
from .checkpoint_store import SourceEntry
from .encryption import decrypt
from .ending import STOP_SECONDS, finish_tables, run_to_summary
from .files import FileResults
from .keeper import CheckpointWriter
from .rotation import LiveResults


class Recorder:
    """
    Args:
        store: Puts entries into the ledger, and returns when they are on the disk.
        locking: As for `FileResults`.

    Attributes:
        label_counts: For each source, how many objects of each label have been written.
    """

    def __init__(
        self,
        scheduler: PipelineCore,
        folder: OutputDir,
        store: Callable[[Collection[SourceEntry]], None],
        rotate_seconds: int,
        *,
        locking: bool = False,
    ) -> None:
        self.label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._scheduler, self._folder = scheduler, folder
        self._live = LiveResults(folder, rotate_seconds)
        published = partial(scheduler.publishers.flush, None)
        keeper = CheckpointWriter(folder, store, published, scheduler.interrupt)
        self._files = FileResults(folder, keeper, locking=locking)
        self._has_files = False

    def add(
        self,
        sources: Sequence[SourceSpec],
        blueprints: Sequence[CompiledGraph],
        entries: Collection[SourceEntry],
    ) -> None:
        """There is an entry for each source."""
        starts = {}
        for source, entry in zip(sources, entries, strict=True):
            start = entry.start
            if isinstance(start, tuple):
                start = decrypt(start[0], source.params), start[1]
            starts[source.name] = start
            if not source.is_live:
                self._has_files = True
                self._files.expect(entry)
                self.label_counts[entry.name] = Counter(entry.labels)
        self._scheduler.add(sources, blueprints, starts)

    def run(
        self,
        is_over: Callable[[], bool],
        poll_seconds: float | None,
        write_summary: Callable[[], None],
        on_end: Callable[[Source], None] = lambda run: None,
    ) -> None:
        """Write results until it is over or interrupted, and then the summary, whatever happens.

        `on_end` is told of each source that has settled, before that is stored.
        """
        write = partial(self._write_results, is_over, poll_seconds, on_end)
        stages = write, self._live.close, self._flush, self._files.close, self._finish_tables
        run_to_summary(self._scheduler, stages, write_summary)

    def _write_results(
        self,
        is_over: Callable[[], bool],
        poll_seconds: float | None,
        on_end: Callable[[Source], None],
    ) -> None:
        scheduler, files, live = self._scheduler, self._files, self._live
        while not is_over() and not scheduler.interrupted:
            if delivery := scheduler.take(poll_seconds):
                run, records = delivery.source, delivery.records
                labels = self.label_counts[run.name]
                if records and isinstance(run, FileSource):
                    files.write(run, delivery, labels)
                elif records:
                    live.write(run, records)
                    run.count(records, 0, len(records.frames))
                    labels.update(records.objects.labels.tolist())
                scheduler.acknowledge(delivery)
                if not records:
                    on_end(run)
                    files.end(run, labels) if isinstance(run, FileSource) else live.end(run)
            live.check()

    def _flush(self) -> None:
        scheduler = self._scheduler
        if self._has_files and scheduler.idle:
            scheduler.publishers.flush(None)
        scheduler.publishers.close(STOP_SECONDS if scheduler.interrupted else PUBLISH_SECONDS)

    def _finish_tables(self) -> None:
        finish_tables(self._folder, lambda: self._scheduler.interrupted)

    def close(self) -> None:
        self._files.close()
