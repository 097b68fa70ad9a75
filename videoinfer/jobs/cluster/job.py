"""A job whose sources are read by workers. See Note [The coordinator decodes nothing]."""

import dataclasses
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

from msgspec.structs import replace

from ...config import RunConfig
from ...errors import VideoInferError, describe_error
from ...graph.builder import Graph
from ...results import Result
from ...sinks.history import IDS_SKIPPED_AFTER_CRASH, CameraHistory
from ...sources.spec import SourceSpec
from ...stats import STOPPED, RunSummary, SourceStats, Status, VideoStats
from ..checkpoint_store import SourceEntry
from ..file_list import FurtherVideoTracks, longest_first
from ..job import BaseJob
from .coordinator import Coordinator, CoordinatorEvent, WorkerLost
from .messages import Ended, Launcher, Progress, Results, Store, WorkerStatus

log = logging.getLogger(__name__)


class DistributedJob(BaseJob):
    """A job in which this process keeps the ledger and the summary, and workers do the rest.

    Args:
        make_launcher: Called once the folder is known to be free.
    """

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        make_graph: Callable[[], Graph],
        config: RunConfig,
        make_launcher: Callable[[], Launcher],
        *,
        automatic: bool = False,
    ) -> None:
        assert config.out
        super().__init__(sources, dataclasses.replace(config, out=config.out.absolute()))
        self._created = self._started = self._ended = time.monotonic()
        self._make_graph, self._make_launcher = make_graph, make_launcher
        self._automatic = automatic
        self._entries: dict[str, SourceEntry] = {}
        self._progress = ClusterProgress({})
        self._launcher: Launcher | None = None
        self._coordinator: Coordinator | None = None

    def _start(self) -> None:
        plan, cameras = self._plan, self._cameras
        self._launcher = self._make_launcher()
        self._coordinator = coordinator = Coordinator(
            self._launcher, self._make_graph, self._config, writes=True, automatic=self._automatic
        )
        graphs = zip(cameras, coordinator.describe(cameras), strict=True)
        live = {c.name: self._camera_entry(c.name, graph) for c, graph in graphs}
        plan.decide(coordinator.describe, coordinator.index_uses)
        plan.begin(publishes=coordinator.publishes)
        self._entries = {source.name: plan.entries[source.name] for source in plan.to_run} | live
        self._progress = ClusterProgress(self._entries)
        coordinator.begin([*plan.to_run, *cameras], self._entries)
        self._started = self._ended = time.monotonic()

    def finish(self) -> None:
        coordinator = self._coordinator
        assert coordinator
        while coordinator.is_running:
            coordinator.step(self._handle)
        for stage in (*(sink.close for sink in self._parquet), self._write_summary):
            try:
                stage()
            except VideoInferError as error:
                coordinator.fail(error)
        if coordinator.failure:
            raise coordinator.failure

    def _handle(self, events: list[CoordinatorEvent]) -> None:
        if self._cameras:
            # A job with cameras outlasts the deletion of its folder.
            self._plan.renew()
        # All at once, since the wait for the disk is shared too.
        self._store([e for event in events if isinstance(event, Store) for e in event.entries])
        progress, before = self._progress, self._progress.processed
        for event in events:
            match event:
                case WorkerStatus():
                    progress.update(event)
                case Ended():
                    progress.end(event.name, event.stats, event.labels)
                    self._add_video_tracks(event)
                case WorkerLost():
                    self._recover(event)
        if progress.processed != before or any(isinstance(event, Ended) for event in events):
            self._ended = time.monotonic()

    def _add_video_tracks(self, ended: Ended) -> None:
        assert self._coordinator
        tracks = self._plan.add_tracks(ended.name, ended.stats)
        for source in tracks:
            self._entries[source.name] = self._plan.entries[source.name]
        self._coordinator.add(tracks)

    def _store(self, entries: list[SourceEntry]) -> None:
        if entries:
            self._plan.store(entries)
            self._entries.update((entry.name, entry) for entry in entries)

    def _recover(self, lost: WorkerLost) -> None:
        self._plan.complete(lost.finished)
        for source in (*lost.again, *lost.given_up):
            name = source.name
            if source.is_live:
                self._entries[name] = self._camera_entry(name, self._entries[name].graph)
                self._folder.announce_recordings(name)
            self._progress.rewind(source, self._entries[name])
        for source in lost.given_up:
            log.warning("%s", message := lost.verdict(source))
            stats = self._progress.give_up(source.name, message)
            if not source.is_live:
                self._store([replace(self._entries[source.name], report=stats)])

    def stop(self) -> None:
        if self._coordinator:
            self._coordinator.stop()

    def _gives_up(self) -> bool:
        return super()._gives_up() or bool(self._coordinator and self._coordinator.is_stopped)

    def close(self) -> None:
        if self._launcher:
            self._launcher.close()
        super().close()

    @property
    def label_counts(self) -> Mapping[str, Counter[str]]:
        return {**self._plan.label_counts, **self._progress.labels}

    def progress(self) -> tuple[float | None, int]:
        return self._plan.share(self._progress.files_done), self._progress.processed

    def _run_summary(self) -> RunSummary:
        assert self._coordinator
        failure, statuses = self._coordinator.failure, self._coordinator.statuses
        why = f"the run failed: {describe_error(failure)}" if failure else STOPPED
        summary = RunSummary.of_workers([status.summary for status in statuses.values()])
        count = len({slot for slot, _ in statuses})
        summary.workers = {"count": count, "deaths": self._coordinator.deaths}
        summary.sources = self._progress.final(self._entries, why)
        seconds = self._started - self._created, self._ended - self._started
        return summary.timed(*seconds, self._progress.processed)


class ClusterProgress:
    """What a coordinator knows of each source, from the statistics of whichever worker has it.

    Attributes:
        processed: By this job, with no frame counted twice.
        files_done: With the shares of those that are under way.
    """

    def __init__(self, entries: Mapping[str, SourceEntry]) -> None:
        self.stats: dict[str, SourceStats] = {}
        self.labels: dict[str, Counter[str]] = {}
        self.processed = 0
        self.files_done = 0.0
        self._counted = {name: _stored(entry).processed for name, entry in entries.items()}
        self._cameras = {name for name, entry in entries.items() if entry.history}
        self._shares = defaultdict[str, float](float)
        self._ended: set[str] = set()
        # A camera's videos and labels under workers that have died, which its history lacks.
        self._earlier_lives: dict[str, tuple[list[VideoStats], Counter[str]]] = {}

    def update(self, status: WorkerStatus) -> None:
        for name, stats in status.summary.sources.items():
            if name not in self._ended:
                self._set(name, stats, status.labels.get(name, {}), status.shares.get(name, 0))

    def end(self, name: str, stats: SourceStats, labels: Mapping[str, int]) -> None:
        self._set(name, stats, labels, 1)
        self._ended.add(name)

    def rewind(self, source: SourceSpec, entry: SourceEntry) -> None:
        """Its worker has died."""
        name = source.name
        self._ended.discard(name)
        if not source.is_live:
            self._set(name, _stored(entry), entry.labels, self._shares[name])
        elif name in self.stats:
            self._earlier_lives[name] = self.stats[name].videos, self.labels[name]

    def give_up(self, name: str, message: str) -> SourceStats:
        """After `rewind`."""
        stats = self.stats.get(name, SourceStats()).cut_short(message, "failed")
        self._earlier_lives.pop(name, None)
        self.end(name, stats, self.labels.get(name, {}))
        return stats

    def _set(self, name: str, stats: SourceStats, labels: Mapping[str, int], share: float) -> None:
        videos, earlier_labels = self._earlier_lives.get(name, ([], Counter()))
        self.stats[name] = replace(stats, videos=videos + stats.videos)
        self.labels[name] = earlier_labels + Counter(labels)
        self.processed += stats.processed - self._counted.get(name, 0)
        self._counted[name] = stats.processed
        if name not in self._cameras:
            self.files_done += share - self._shares[name]
            self._shares[name] = share

    def final(self, entries: Mapping[str, SourceEntry], why: str) -> dict[str, SourceStats]:
        """For each of these sources, also if no worker has had the last word on it."""
        final = {}
        for name, entry in entries.items():
            stats = self.stats.get(name) or _stored(entry)
            if stats.status in ("waiting", "running") or name not in self.stats:
                status: Status = "partial" if stats.processed else "failed"
                stats = stats.cut_short(f"{name}: {why}", status)
                stats.failed = stats.frames - stats.processed - stats.skipped - stats.dropped
            elif name not in self._ended and stats.message:
                stats = replace(stats, message=stats.message.replace(STOPPED, why))
            final[name] = stats
        return final


def _stored(entry: SourceEntry) -> SourceStats:
    """Of the frames that need no reading again."""
    if entry.history:
        return entry.history.report
    return entry.report if entry.checkpoint and entry.report else SourceStats()


def results_from(
    launcher: Launcher,
    make_graph: Callable[[], Graph],
    config: RunConfig,
    sources: Sequence[SourceSpec],
    progress: ClusterProgress,
) -> Iterator[Result | None]:
    """Results that workers send back. Each frame of a file comes once, also if its worker dies.

    It keeps `progress` up to date. For the Nones, see Note [Steps that may wait].
    """
    # Only a job clears away what a video leaves for its checkpoints.
    config = dataclasses.replace(config, checkpoints=not config.out)
    with closing(launcher):
        coordinator = Coordinator(launcher, make_graph, config, writes=False)
        histories = {source.name: CameraHistory() for source in sources if source.is_live}
        graphs = zip(sources, coordinator.describe(sources), strict=True)
        entries = {
            source.name: SourceEntry(source.name, b"", graph, history=histories.get(source.name))
            for source, graph in graphs
        }
        next_frames, tracks = Counter[str](), FurtherVideoTracks(sources, {})
        coordinator.begin(longest_first(sources), entries)
        while coordinator.is_running:
            events: list[CoordinatorEvent] = []
            coordinator.step(events.extend)
            for event in events:
                match event:
                    case Results(name, batch) if batch.frames:
                        first = next_frames[name]
                        if name in histories:
                            histories[name].add(batch.objects, batch.extras, batch.totals)
                        else:
                            next_frames[name] = max(first, batch.frames[-1] + 1)
                        for index, frame in enumerate(batch.frames):
                            if frame >= first:
                                yield batch.result(index)
                    case Progress(name, checkpoint, stamp):
                        entries[name] = replace(entries[name], checkpoint=checkpoint, stamp=stamp)
                    case WorkerStatus():
                        progress.update(event)
                    case Ended(name, own):
                        progress.end(name, own, {})
                        for track in tracks.new(name, own):
                            entries[track.name] = SourceEntry(track.name, b"", "")
                            coordinator.add([track])
                    case WorkerLost():
                        for name in histories.keys() & {source.name for source in event.again}:
                            histories[name].next_id += IDS_SKIPPED_AFTER_CRASH
                        for source in event.given_up:
                            log.warning("%s", message := event.verdict(source))
                            progress.give_up(source.name, message)
            yield None
        if coordinator.failure:
            raise coordinator.failure
