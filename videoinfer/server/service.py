"""What is behind the server's routes: its shards, its sources and the reloading of its graph."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ..config import RunConfig
from ..errors import VideoInferError, call_all
from ..jobs.head_start import HeadStart
from ..jobs.pipeline import parquet_sink
from ..sinks.base import Sink
from ..sinks.index.store import IndexStore
from ..sinks.live_files import LiveFiles
from ..sinks.retention import Retention
from ..sinks.timezone import store_timezone
from ..sources.spec import Pace, SourceSpec
from ..util.threads import executor, start_thread
from ..util.timezones import DEFAULT_TIMEZONE
from .graph_version import GraphVersion
from .list_watcher import ListWatcher
from .past_events import PastEvents
from .processes import ShardProcesses
from .reloading import GraphFiles, Reloader
from .search_process import SearchProcess
from .shard_group import ShardGroup
from .source_registry import SourceRegistry
from .sse import SseHub
from .stored_sources import StateDir

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.3


class Service:
    """A server apart from HTTP. Making one launches any workers, without waiting for them.

    `start` raises if nothing can run. `finish` waits until `stop` or a failure.

    Attributes:
        changes: The one thread that adds sources and reloads the graph, which may load models.
        queries: The thread that finds past events.
        reads: The threads that read files for clients.
    """

    def __init__(
        self,
        config: RunConfig,
        graph_files: GraphFiles,
        version: GraphVersion,
        given: ListWatcher,
        state_dir: StateDir | None,
        head_start: HeadStart,
        *,
        files: Path | None,
        pace: Pace,
    ) -> None:
        self.sse = SseHub()
        self.config = config
        self._timezone = config.timezone or DEFAULT_TIMEZONE
        self.folder = folder = state_dir.folder if state_dir else None
        self._given = given
        stored = state_dir.found.sources if state_dir else []
        added = (SourceSpec(str(own.name), own.url, own.params or {}) for own in stored)
        self.processes = processes = ShardProcesses(
            config,
            version,
            [*added, *given.typed, *given.listed],
            folder,
            self.sse,
            head_start,
            has_plugins=bool(graph_files.plugins),
        )
        self.shards = ShardGroup(processes, version, folder)
        self.registry = SourceRegistry(self.shards, state_dir, files, pace)
        self.reloader = Reloader(self.shards, graph_files)
        self.changes = executor("changes", 1)
        self.queries, self.reads = executor("queries", 1), executor("reads", 2)
        self.past_events = PastEvents(LiveFiles(folder)) if folder else None
        self.index = IndexStore(folder.path) if folder else None
        self.searches = SearchProcess(folder.path) if folder else None
        self.retention = Retention(folder, config, self._sources) if folder else None
        self._wants_tables = config.parquet
        self._tables: list[Sink] = []
        self._closing = threading.Event()
        self._watcher: threading.Thread | None = None

    def _sources(self) -> list[SourceSpec]:
        running = (camera.source for camera in list(self.shards.cameras.values()))
        return [*self._given.typed, *self._given.listed, *running]

    def start(self) -> None:
        folder, untabled = self.folder, list[Path]()
        if self.retention:
            self.retention.make_room()
        if folder and self._wants_tables:
            self._tables = [parquet_sink(folder, self.stop, lambda: self.processes.is_stopped)]
            # A crash, or a stop in haste, leaves the last files of a run without their tables.
            untabled = folder.recordings()
        self.registry.start(self._given.typed, self._given.listed)
        if not self.shards.cameras:
            self.reloader.load_models()
        if cause := self.reloader.unchecked:
            log.warning(
                "The script fails without a source's name or params (%s). It is checked, and its "
                "models are loaded, when a source is added.",
                cause,
            )
        if folder:
            store_timezone(folder.path, self._timezone)
            # It would describe an earlier run.
            folder.remove(folder.summary_path)
            for path in untabled:
                folder.announce(path)
        if self.past_events and self.retention:
            self.retention.start()
            self.past_events.start()
        self._watcher = start_thread("watch", self._watch)

    @property
    def disk_warning(self) -> str | None:
        """For the page. A quota can be used up on a disk that has room."""
        warnings = self.retention.warnings if self.retention else []
        if any(link.report.is_losing_records for link in self.processes.links):
            warnings.insert(0, "Results are being lost for lack of disk space.")
        return " ".join(warnings) or None

    @property
    def is_indexing(self) -> bool:
        """Whether a graph that it has loaded has an `index`."""
        return any(link.report.is_indexing for link in self.processes.links)

    def reload(self) -> int:
        """On the `changes` thread. Returns the graph's new revision."""
        self.reloader.reload()
        self.registry.retry()
        return self.shards.revision

    def _watch(self) -> None:
        while not self._closing.wait(_WATCH_SECONDS):
            try:
                self.registry.restore_list()
                if not self.processes.is_stopped:
                    self.changes.submit(self._keep_up).result()
            except Exception as error:
                self.stop(error)

    def _keep_up(self) -> None:
        self.shards.restore()
        self.registry.keep_up()
        self.reloader.roll_back_if_failing()
        if self.reloader.files.saved():
            # The reloader has logged it, and keeps it for the page.
            with suppress(VideoInferError):
                self.reload()
        self._given.keep_up(self.registry)

    def finish(self) -> None:
        """Wait for the shards to end, and then write the summary, whatever happens."""
        tables = (sink.close for sink in self._tables)
        searches = [self.searches.stop] if self.searches else []
        call_all([self.processes.wait, self.sse.close, *searches, *tables, self._write_summary], [])

    def _write_summary(self) -> None:
        if self.folder:
            self.folder.write_summary(replace(self.shards.summary(), timezone=self._timezone))

    def stop(self, failure: Exception | None = None) -> None:
        """Make `finish` return or raise after the write in hand. Safe in a signal handler."""
        self.processes.stop(failure)

    def close(self) -> None:
        self._closing.set()
        self.processes.close()
        for sink in self._tables:
            with suppress(VideoInferError):
                sink.close()
        if self._watcher:
            self._watcher.join()
        for pool in (self.changes, self.queries, self.reads):
            pool.shutdown(cancel_futures=True)
        if self.searches and self.index:
            self.searches.close()
            self.index.close()
        if self.past_events and self.retention:
            self.retention.close()
            self.past_events.close()
