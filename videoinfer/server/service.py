"""The pipeline behind the server, and the thread that consumes its results."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import OutputError, VideoInferError
from ..graph.builder import Graph
from ..jobs.pipeline import parquet_sink
from ..runtime.core import PipelineCore
from ..sinks.base import Sink
from ..sinks.history import with_absent_cameras
from ..sinks.jsonl import JsonlSink
from ..sources.spec import Pace, SourceSpec
from ..util.threads import executor, start_thread
from .reloading import GraphFiles, Reloader
from .snapshots import SnapshotCache
from .source_registry import SourceRegistry, StateDir
from .sse import SseHub

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.3
_STUCK_SECONDS = 30.0


class Service:
    """A server's pipeline, with its sinks, its sources and the reloading of its graph.

    `start` raises if nothing can run. `finish` does the work, until `stop` or a failure.

    Attributes:
        changes: The one thread that adds sources and reloads the graph, which may load models.
    """

    def __init__(
        self,
        core: PipelineCore,
        graph_files: GraphFiles,
        state_dir: StateDir | None,
        *,
        files: Path | None,
        pace: Pace,
    ) -> None:
        self.core = core
        core.keeps_open = True
        self.sse = SseHub()
        self._sinks: list[Sink] = [self.sse]
        self._cameras = None
        if state_dir:
            jsonl = JsonlSink(state_dir.folder, core.config.rotate_seconds, core.fail)
            self._cameras = jsonl.cameras
            self._sinks.append(jsonl)
        load_history = self._cameras.load_history if self._cameras else None
        self.registry = SourceRegistry(core, state_dir, load_history, files, pace)
        self.reloader = Reloader(core, graph_files)
        self.snapshots = SnapshotCache(core.device)
        self.changes = executor("changes", 1)
        self._closing = threading.Event()
        self._folder = state_dir and state_dir.folder
        self._heartbeat = time.monotonic()
        self._watcher: threading.Thread | None = None

    def start(self, graph: Graph, sources: Sequence[SourceSpec]) -> None:
        core, folder = self.core, self._folder
        if folder and core.config.parquet:
            self._sinks.append(parquet_sink(folder, core.interrupt, lambda: core.interrupted))
        if not sources:
            self.reloader.load_models(graph)
        self.registry.start(sources)
        if core.idle and (cause := self.reloader.unchecked):
            log.warning(
                "The script fails without a source's name or params (%s). It is checked, and its "
                "models are loaded, when a source is added.",
                cause,
            )
        if folder:
            # It would describe an earlier run.
            folder.remove(folder.summary_path)
            folder.announce_recordings()
        self._watcher = start_thread("watch", self._watch)
        self._heartbeat = time.monotonic()

    @property
    def healthy(self) -> bool:
        writing_since = self._cameras.writing_since if self._cameras else None
        stuck = time.monotonic() - min(writing_since or math.inf, self._heartbeat) > _STUCK_SECONDS
        return not (stuck or self.core.interrupted)

    def reload(self) -> int:
        """On the `changes` thread. Returns the graph's new revision."""
        self.reloader.reload()
        self.registry.retry()
        return self.core.revision

    def _watch(self) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            try:
                self.registry.restore_list()
            except OutputError as error:
                self.stop(error)
            if self.reloader.files.script:
                self.changes.submit(self._update_graph).result()

    def _update_graph(self) -> None:
        self.reloader.roll_back_if_failing()
        if self.reloader.files.saved() and not self.core.interrupted:
            # The reloader has logged it, and keeps it for the page.
            with suppress(VideoInferError):
                self.reload()

    def finish(self) -> None:
        """Consume results, and at the end write the summary, whatever happens."""
        self.core.run(self._sinks, self._beat, self._write_summary)

    def _beat(self) -> None:
        # Frames that went in and never come out mean that a rule or a model hangs.
        latest = self.core.last_delivery if self.core.context.admission.inside else time.monotonic()
        self._heartbeat = max(self._heartbeat, latest)

    def _write_summary(self) -> None:
        if folder := self._folder:
            folder.write_summary(with_absent_cameras(folder, self.core.summary()))

    def stop(self, failure: Exception | None = None) -> None:
        """Make `finish` return or raise after the write in hand. Safe in a signal handler."""
        self.core.fail(failure) if failure else self.core.interrupt()

    def close(self) -> None:
        self._closing.set()
        self.snapshots.close()
        self.core.close()
        for sink in self._sinks:
            with suppress(VideoInferError):
                sink.close()
        if self._watcher:
            self._watcher.join()
        self.changes.shutdown(cancel_futures=True)
