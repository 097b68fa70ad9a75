"""All of a server's shards as one: where each camera runs, and changes that concern them all."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..errors import DeviceError, SettingsError, VideoInferError
from ..jobs.cluster.model_placement import (
    ModelFiles,
    files_of,
    models_of,
    name_models,
    place_sources,
)
from ..models.settings import ModelSpec
from ..runtime.core import MAX_LIVE_SOURCES
from ..runtime.store import ModelNames
from ..sinks.history import CameraHistory, with_absent_cameras
from ..sinks.output_dir import OutputDir
from ..sources.spec import SourceSpec
from ..stats import RunSummary, SourceStats
from ..util.urls import redact
from .errors import HttpError, explain
from .feed import Interest
from .graph_version import GraphVersion
from .links import PATIENCE_SECONDS, ShardLink
from .processes import ShardProcesses
from .reports import CameraReport
from .shard import STUCK_SECONDS, Shard
from .snapshots import SnapshotJpeg

log = logging.getLogger(__name__)

# How often a camera is tried again that a dead worker's replacement has refused.
_RETRY_SECONDS = 30.0
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class PlacedCamera:
    """A camera and its shard. It is down from when that dies until its replacement takes it.

    Attributes:
        earlier: Its last report from before its present shard, which may count records that were
            lost with the worker.
        shot: The last that has passed through the server, which outlasts its worker.
        refusal: Why the replacement has not taken it, and when it is tried again.
    """

    source: SourceSpec
    models: list[ModelSpec]
    link: ShardLink
    earlier: CameraReport
    shot: SnapshotJpeg | None = None
    refusal: tuple[str, float] | None = None

    @property
    def report(self) -> CameraReport:
        return self.link.report.cameras.get(self.source.name, self.earlier)

    @property
    def has_ended(self) -> bool:
        return self.report.stats.state == "ended"

    @property
    def is_down(self) -> bool:
        return self.link.cause is not None and not self.has_ended

    def stats(self) -> SourceStats:
        stats = self.report.stats
        if not self.is_down:
            return stats
        state, cause = "reconnecting", f"its worker died ({self.link.cause}), and is being replaced"
        if refusal := self.refusal:
            state, cause = "held", refusal[0]
        message = f"{self.source.name}: {cause}"
        return replace(stats, state=state, message=message, processed_per_second=0.0)


class ShardGroup:
    """A server's cameras and graph, whichever processes run them.

    Adding, loading, restoring and reconfiguring are for one thread. The rest is thread-safe.

    Attributes:
        cameras: By name. It is replaced, and never changed.
    """

    def __init__(
        self, processes: ShardProcesses, version: GraphVersion, folder: OutputDir | None
    ) -> None:
        self.processes, self.version, self.revision = processes, version, 0
        self.cameras: dict[str, PlacedCamera] = {}
        self._folder = folder
        self._lock = threading.Lock()
        self._names, self._interest = ModelNames(), Interest()
        # Where the latest removed cameras ran.
        self._removed: dict[str, ShardLink] = {}
        # The shard that has the models of these placeholders, for while there is no camera.
        self._spare: tuple[ShardLink, Sequence[SourceSpec]] | None = None
        self._created = time.monotonic()
        self._started: float | None = None

    def _running(self) -> list[PlacedCamera]:
        return [camera for camera in self.cameras.values() if not camera.has_ended]

    def _load(self, link: ShardLink, sources: Sequence[SourceSpec]) -> Future[None]:
        return link.call(Shard.load, self.version.make, self.revision, sources, self._names.by_file)

    def load_spare(self, placeholders: Sequence[SourceSpec]) -> None:
        """With no camera: load these sources' models, for single images and to check them."""
        name_models(self._names, (models_of(self.version.graph, s) for s in placeholders), ())
        self._spare = (link := self.processes.await_links()[0]), placeholders
        self._load(link, placeholders).result()
        self._refresh([link])

    def add(self, sources: Sequence[SourceSpec]) -> None:
        """Start all of them or none. The shards load their models side by side."""
        if len(self.cameras) + len(sources) > MAX_LIVE_SOURCES:
            raise SettingsError(f"a server takes at most {MAX_LIVE_SOURCES} sources")
        models = {source.name: models_of(self.version.graph, source) for source in sources}
        for name in models:
            self._await_history(name)
        running = self._running()
        self.processes.grow([*(camera.source for camera in running), *sources], self.version.graph)
        name_models(self._names, models.values(), (camera.models for camera in running))
        groups = self._place_and_load(sources, models, running)
        starts = {link: self._start(link, group, {}) for link, group in groups.items()}
        if failure := _first_failure(starts.values()):
            for link in (link for link, start in starts.items() if not start.exception()):
                for source in groups[link]:
                    self._stop(link, source.name)
            raise failure
        self._started = self._started or time.monotonic()
        self._refresh(groups)
        links = {source.name: link for link, group in groups.items() for source in group}
        added = {
            s.name: PlacedCamera(s, models[s.name], links[s.name], _unheard(s)) for s in sources
        }
        with self._lock:
            self.cameras = self.cameras | added

    def _await_history(self, name: str) -> None:
        """Until a removed camera of this name writes no more."""
        if self._folder and (link := self._removed.get(name)):
            final = link.call(Shard.hand_over, name)
            while not wait([final], _POLL_SECONDS).done:
                if not link.is_responsive and link.is_up:
                    raise HttpError(
                        503, "the worker that had a source of this name does not answer"
                    )
            # Its worker may have died since.
            with suppress(HttpError):
                final.result()

    def _place_and_load(
        self,
        sources: Sequence[SourceSpec],
        models: Mapping[str, list[ModelSpec]],
        running: Sequence[PlacedCamera],
    ) -> dict[ShardLink, list[SourceSpec]]:
        """The cameras of a shard whose GPU has no room for them go to the others."""
        links = self.processes.await_links(len(sources))
        links = [link for link in links if link.is_responsive] or links
        waiting = {source.name: source for source in sources}
        groups, full = defaultdict[ShardLink, list[SourceSpec]](list), dict[ShardLink, Exception]()
        held = defaultdict[int, list[ModelFiles]](list)
        for camera in running:
            held[camera.link.slot].append(files_of(camera.models))
        while waiting:
            loads = [
                held[link.slot] + [files_of(models[s.name]) for s in groups.get(link, ())]
                for link in links
            ]
            placed = place_sources({name: files_of(models[name]) for name in waiting}, loads)
            loading = {}
            for link, names in zip(links, placed, strict=True):
                if names:
                    groups[link] += map(waiting.pop, names)
                    loading[link] = self._load(link, groups[link])
            for link, future in loading.items():
                try:
                    future.result()
                except (DeviceError, MemoryError) as error:
                    links.remove(link)
                    if not links:
                        raise
                    full[link] = error
                    waiting |= {source.name: source for source in groups.pop(link)}
        for link, cause in full.items():
            if all(camera.link.slot != link.slot for camera in self.cameras.values()):
                self.processes.give_up(link, cause)
        return groups

    def _start(
        self, link: ShardLink, sources: Sequence[SourceSpec], earlier: Mapping[str, CameraReport]
    ) -> Future[None]:
        with self._lock:
            link.call(Shard.listen, self._interest)
        return link.call(Shard.start, sources, earlier)

    def remove(self, name: str) -> None:
        with self._lock:
            link = self.cameras[name].link
            self.cameras = {own: camera for own, camera in self.cameras.items() if own != name}
        self._stop(link, name)

    def _stop(self, link: ShardLink, name: str) -> None:
        with self._lock:
            self._removed.pop(name, None)
            self._removed[name] = link
            if len(self._removed) > MAX_LIVE_SOURCES:
                del self._removed[next(iter(self._removed))]
        wait([link.call(Shard.remove, name)], PATIENCE_SECONDS)
        if link.cause and self._folder:
            self._folder.announce_recordings(name)

    def restore(self) -> None:
        """Hand the cameras of dead workers to their replacements, as far as those are up."""
        now, links = time.monotonic(), {link.slot: link for link in self.processes.links}
        groups = defaultdict[ShardLink, list[PlacedCamera]](list)
        for camera in self.cameras.values():
            is_due = camera.is_down and not (camera.refusal and now < camera.refusal[1])
            if is_due and (link := links.get(camera.link.slot)) and link.is_up:
                groups[link].append(camera)
        loading = {link: self._load(link, [c.source for c in own]) for link, own in groups.items()}
        for link, cameras in groups.items():
            if self._restore(link, cameras, loading[link]) is None:
                continue
            # One camera's fault must not keep the others down.
            for camera in cameras:
                error = self._restore(link, [camera], self._load(link, [camera.source]))
                if error and link.is_up:
                    if not camera.refusal:
                        log.warning("%s does not run: %s", camera.source.name, explain(error))
                    camera.refusal = explain(error), time.monotonic() + _RETRY_SECONDS
        if self._spare and self._spare[0].cause and not self.cameras:
            with suppress(VideoInferError, MemoryError):
                if any(link.is_up for link in links.values()):
                    self.load_spare(self._spare[1])

    def await_restored(self) -> None:
        """Until the cameras that are down are back or held, so that a graph is checked on them.

        Not for ever, since the new graph may be the cure for what kills their workers.
        """
        deadline = time.monotonic() + STUCK_SECONDS
        while time.monotonic() < deadline and not self.processes.is_stopped:
            if all(camera.refusal or not camera.is_down for camera in self.cameras.values()):
                return
            time.sleep(_POLL_SECONDS)
            self.restore()

    def _restore(
        self, link: ShardLink, cameras: Sequence[PlacedCamera], loading: Future[None]
    ) -> BaseException | None:
        """Gives what went wrong."""
        if error := loading.exception():
            return error
        earlier = {camera.source.name: camera.report for camera in cameras}
        if self._folder:
            for name in earlier:
                self._folder.announce_recordings(name)
        if error := self._start(link, [camera.source for camera in cameras], earlier).exception():
            return error
        self._refresh([link])
        for camera in cameras:
            with self._lock:
                camera.earlier, camera.link, camera.refusal = camera.report, link, None
                was_removed = camera.source.name not in self.cameras
            if was_removed:
                self._stop(link, camera.source.name)
        return None

    def reconfigure(self, version: GraphVersion, placeholders: Sequence[SourceSpec]) -> None:
        """Every shard takes the graph, as one revision, or none does.

        With no camera running, one shard checks it on `placeholders`.
        """
        links = self.processes.await_links()
        if wait([link.refresh() for link in links], STUCK_SECONDS).not_done:
            raise HttpError(503, "a worker does not answer")
        running, spare = self._running(), self._spare and self._spare[0]
        models = [models_of(version.graph, camera.source) for camera in running]
        if running:
            placeholders = ()
        elif spare not in links:
            self._load(spare := links[0], ()).result()
        names_before = dict(self._names.by_file)
        name_models(self._names, models or [models_of(version.graph, s) for s in placeholders], ())
        given, names = (version.make, self.revision + 1), self._names.by_file
        failure = _first_failure(
            link.call(Shard.prepare, *given, placeholders if link is spare else (), names)
            for link in links
        )
        # Only a death fails these, and then the replacement gets the graph that the others have.
        wait([link.call(Shard.decide, not failure) for link in links])
        if failure:
            self._names.by_file = names_before
            raise failure
        with self._lock:
            self.version, self.revision = version, self.revision + 1
            for camera in self.cameras.values():
                # It may show what is now pixelated.
                camera.shot = None
        self.processes.coordinator.make_graph = version.make
        self._spare = (spare, placeholders) if spare and placeholders else self._spare
        for camera, own in zip(running, models, strict=True):
            camera.models, camera.refusal = own, None
        self._refresh(links)

    def keep_shot(self, camera: PlacedCamera, shot: SnapshotJpeg, revision: int) -> None:
        """`revision` is the graph's from before the shot was asked for."""
        with self._lock:
            if revision == self.revision:
                camera.shot = shot

    def verdicts(self) -> dict[str, tuple[int, str | None]]:
        """See `Shard.verdicts`."""
        asked = [link.call(Shard.verdicts) for link in self.processes.links if link.is_responsive]
        answers = (f.result() for f in wait(asked, PATIENCE_SECONDS).done if not f.exception())
        return {name: verdict for answer in answers for name, verdict in answer.items()}

    def listen(self, interest: Interest) -> list[Future[None]]:
        """The shards keep these records, once the futures are done."""
        with self._lock:
            self._interest = interest
            return [link.call(Shard.listen, interest) for link in self.processes.links]

    def refresh(self) -> list[Future[None]]:
        """The shards' reports are up to date, once the futures are done."""
        return [link.refresh() for link in self.processes.links if link.is_responsive]

    @staticmethod
    def _refresh(links: Iterable[ShardLink]) -> None:
        wait([link.refresh() for link in links], PATIENCE_SECONDS)

    def summary(self) -> RunSummary:
        """Once the shards have ended. It also has the folder's cameras of earlier runs."""
        assert self._folder
        links = self.processes.links
        parts = [link.last_report.summary for link in links]
        if not self.processes.has_workers:
            return with_absent_cameras(self._folder, parts[0])
        retired = [own for link in links for own in link.retired]
        summary = RunSummary.of_workers([*retired, *(part for part in parts if part.device)])
        summary.workers = {"count": len(parts), "deaths": self.processes.coordinator.deaths}
        latest = {name: own for part in parts for name, own in part.sources.items()}
        for name, camera in self.cameras.items():
            latest[name] = own = camera.link.last_report.cameras.get(name, camera.report).stats
            # Otherwise the folder knows better, as it does of one that may have run on several.
            if own.state == "ended":
                summary.sources[name] = own
        stored = with_absent_cameras(self._folder, summary).sources
        unstored = {name: CameraHistory(report=own).final_stats() for name, own in latest.items()}
        summary.sources = unstored | stored
        started = self._started or self._created
        seconds = time.monotonic() - started if self._started else 0.0
        return summary.timed(started - self._created, seconds, summary.processed)


def _unheard(source: SourceSpec) -> CameraReport:
    url = redact(str(source.location))
    return CameraReport(SourceStats(status="running", state="connecting", url=url))


def _first_failure(futures: Iterable[Future[Any]]) -> BaseException | None:
    """Waits for all of them."""
    errors = [future.exception() for future in list(futures)]
    return next(filter(None, errors), None)
