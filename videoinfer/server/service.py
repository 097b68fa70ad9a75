"""The pipeline behind the server, and the thread that consumes its results."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import OutputError, VideoInferError
from ..graph.builder import Graph
from ..jobs.ending import STOP_SECONDS, finish_tables, run_to_summary
from ..jobs.histories import with_absent_cameras
from ..jobs.rotation import FLUSH_SECONDS, tabulate_recordings
from ..runtime.core import PipelineCore
from ..sources.spec import Pace, SourceSpec
from ..util.threads import executor, start_thread
from .broadcast import SseHub
from .reloading import GraphFiles, Reloader
from .snapshots import Snapshots
from .source_registry import SourceRegistry
from .state_dir import StateDir

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.3
_STUCK_SECONDS = 30.0


class Service:
    """`start` raises if nothing can run. `finish` does the work, until `stop` or a failure.

    Attributes:
        changes: The one thread that adds sources and reloads the graph, which may load models.
        over: No more results will come.
    """

    def __init__(
        self,
        scheduler: PipelineCore,
        graph_files: GraphFiles,
        home: StateDir | None,
        *,
        files: Path | None,
        pace: Pace,
    ) -> None:
        self.scheduler = scheduler
        self.roster = SourceRegistry(scheduler, home, files, pace)
        self.reloader = Reloader(scheduler, graph_files)
        self.broadcast = SseHub()
        self.snapshots = Snapshots(scheduler.device)
        self.changes = executor("changes", 1)
        self.over = threading.Event()
        self._home = home
        self._failure: Exception | None = None
        self._heartbeat = time.monotonic()
        self._watcher: threading.Thread | None = None

    def start(self, graph: Graph, sources: Sequence[SourceSpec]) -> None:
        if not sources:
            self.reloader.load_models(graph)
        self.roster.start(sources)
        if self.scheduler.idle and (cause := self.reloader.unchecked):
            log.warning(
                "The script fails without a source's name or params (%s). It is checked, and its "
                "models are loaded, when a source is added.",
                cause,
            )
        if self._home:
            # It would describe an earlier run.
            self._home.folder.remove(self._home.folder.summary_path)
            tabulate_recordings(self._home.folder)
        self._watcher = start_thread("watch", self._watch)
        self._heartbeat = time.monotonic()

    @property
    def healthy(self) -> bool:
        writing_since = self._home.results.writing_since if self._home else None
        stuck = time.monotonic() - min(writing_since or math.inf, self._heartbeat) > _STUCK_SECONDS
        return not (stuck or self.over.is_set() or self.scheduler.interrupted)

    def reload(self) -> int:
        """On the `changes` thread. Returns the graph's new revision."""
        self.reloader.reload()
        self.roster.retry()
        return self.scheduler.revision

    def _watch(self) -> None:
        while not self.over.wait(_WATCH_SECONDS):
            try:
                self.roster.restore_list()
            except OutputError as error:
                self.stop(error)
            if self.reloader.files.script:
                self.changes.submit(self._update_graph).result()

    def _update_graph(self) -> None:
        self.reloader.roll_back_if_failing()
        if self.reloader.files.saved() and not self.over.is_set():
            # The reloader has logged it, and keeps it for the page.
            with suppress(VideoInferError):
                self.reload()

    def finish(self) -> None:
        """Consume results, and at the end write the summary, whatever happens."""
        stages = self._consume, self.over.set, self._close_files, self._close_publishers
        run_to_summary(self.scheduler, (*stages, self._finish_tables), self._write_summary)

    def _consume(self) -> None:
        scheduler, results = self.scheduler, self._home and self._home.results
        while not scheduler.interrupted:
            delivery = scheduler.take(FLUSH_SECONDS / 2)
            # Frames that went in and never come out mean that a rule or a model hangs.
            if delivery or not scheduler.live.door.inside:
                self._heartbeat = time.monotonic()
            if delivery:
                run, records = delivery.source, delivery.records
                if records:
                    if results:
                        results.write(run, records)
                    run.count(records, 0, len(records.frames))
                    self.broadcast.offer(records)
                scheduler.acknowledge(delivery)
                if results and not records:
                    results.end(run)
            if results:
                results.check()
        if self._failure:
            raise self._failure

    def _close_files(self) -> None:
        if self._home:
            self._home.results.close()

    def _finish_tables(self) -> None:
        if self._home:
            finish_tables(self._home.folder, lambda: self.scheduler.interrupted)

    def _close_publishers(self) -> None:
        self.scheduler.publishers.close(STOP_SECONDS)

    def _write_summary(self) -> None:
        if self._home:
            folder = self._home.folder
            folder.write_summary(with_absent_cameras(folder, self.scheduler.summary()))

    def stop(self, failure: Exception | None = None) -> None:
        """Make `finish` return or raise after the write in hand. Safe in a signal handler."""
        self._failure = self._failure or failure
        self.scheduler.interrupt()

    def close(self) -> None:
        self.over.set()
        self.snapshots.close()
        self.scheduler.close()
        self._finish_tables()
        if self._watcher:
            self._watcher.join()
        self.changes.shutdown(cancel_futures=True)
