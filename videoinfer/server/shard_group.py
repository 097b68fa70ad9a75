"""All of a server's shards as one: where each camera runs, and changes that concern them all."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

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
from ..runtime.model_names import ModelNames
from ..sinks.output_dir import OutputDir
from ..sources.spec import SourceSpec
from ..stats import RunSummary
from .errors import HttpError, explain
from .feed import Interest
from .graph_version import GraphVersion
from .links import RESPONSE_SECONDS, ShardLink
from .placed_camera import PlacedCamera, first_report
from .processes import ShardProcesses
from .reports import CameraReport
from .shard import STUCK_SECONDS, Shard
from .snapshots import SnapshotJpeg
from .totals import final_summary

log = logging.getLogger(__name__)

# How often a camera is tried again that a dead worker's replacement has refused.
_RETRY_SECONDS = 30.0
_POLL_SECONDS = 0.05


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
        # While there is no camera, these shards have the models of these sources.
        self._spares: set[ShardLink] = set()
        self._placeholders: Sequence[SourceSpec] = ()
        self._created = time.monotonic()
        self._started: float | None = None

    def _running(self) -> list[PlacedCamera]:
        return [camera for camera in self.cameras.values() if not camera.has_ended]

    def _load(self, link: ShardLink, sources: Sequence[SourceSpec]) -> Future[None]:
        return link.call(Shard.load, self.version.make, self.revision, sources, self._names.by_file)

    def load_spares(self, placeholders: Sequence[SourceSpec]) -> None:
        """With no camera: load these sources' models on every shard, for single images."""
        name_models(self._names, (models_of(self.version.graph, s) for s in placeholders), ())
        links = self.processes.await_links()
        loads = {link: self._load(link, placeholders) for link in links if link not in self._spares}
        self._spares, self._placeholders = set(links), placeholders
        errors = {link: error for link, load in loads.items() if (error := load.exception())}
        for link, error in errors.items():
            if len(errors) == len(links):
                raise error
            if isinstance(error, DeviceError | MemoryError):
                self.processes.give_up(link, error)
        self._refresh(loads)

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
            s.name: PlacedCamera(s, models[s.name], links[s.name], first_report(s)) for s in sources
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

    def prepare_change(
        self, sources: Sequence[SourceSpec], *, reconnects: bool = False
    ) -> Callable[[bool], None]:
        """Check what the cameras of these names are to become, and load their models.

        Those with another location start again, and with `reconnects` all of them.

        Returns:
            The rest: with True it changes them, and with False it gives that up. Any that it
            fails to change are removed.
        """
        cameras, groups = self.cameras, defaultdict[ShardLink, list[SourceSpec]](list)
        if any(source.name not in cameras for source in sources):
            raise HttpError(404, "it has just been removed")
        models = {source.name: models_of(self.version.graph, source) for source in sources}
        moved = {s.name for s in sources if s.location != cameras[s.name].source.location}
        restarted = set(models) if reconnects else moved
        for source in sources:
            if (link := cameras[source.name].link).cause:
                # Any other can check it. The replacement of its own will start it.
                link = self.processes.await_links()[0]
            if not link.is_responsive:
                raise HttpError(503, "the source's worker does not answer")
            groups[link].append(source)
        name_models(self._names, models.values(), (camera.models for camera in self._running()))
        failure = _first_failure(self._load(link, own) for link, own in groups.items())
        failure = failure or _first_failure(
            link.call(Shard.prepare_change, own, restarted) for link, own in groups.items()
        )

        def decide(commits: bool) -> None:
            changed = [cameras[s.name].changed(s, models[s.name]) for s in sources if commits]
            decisions = {link: link.call(Shard.decide, commits) for link in groups}
            wait(decisions.values())
            self._refresh(groups)
            with self._lock:
                present = {c.source.name: c for c in changed if c.source.name in self.cameras}
                self.cameras = self.cameras | present
            # A dead worker's replacement starts them as they now are.
            errors = {link: own.exception() for link, own in decisions.items() if not link.cause}
            for camera in changed:
                name = camera.source.name
                if name not in self.cameras:
                    self._stop(camera.link, name)
                elif errors.get(camera.link):
                    self.remove(name)
                elif name in restarted and camera.link.cause and camera.has_ended:
                    self.remove(name)
                    self.add([camera.source])
            if error := next(filter(None, errors.values()), None):
                raise error

        if failure:
            decide(False)
            raise failure
        return decide

    def remove(self, name: str) -> None:
        """If it runs."""
        with self._lock:
            camera = self.cameras.get(name)
            self.cameras = {own: other for own, other in self.cameras.items() if own != name}
        if camera:
            self._stop(camera.link, name)

    def _stop(self, link: ShardLink, name: str) -> None:
        with self._lock:
            self._removed.pop(name, None)
            self._removed[name] = link
            if len(self._removed) > MAX_LIVE_SOURCES:
                del self._removed[next(iter(self._removed))]
        wait([link.call(Shard.remove, name)], RESPONSE_SECONDS)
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
        is_missing = any(link.is_up and link not in self._spares for link in links.values())
        if is_missing and self._placeholders and not self.cameras:
            with suppress(VideoInferError, MemoryError):
                self.load_spares(self._placeholders)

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

        With no camera running, they check it on `placeholders`.
        """
        links = self.processes.await_links()
        if wait([link.refresh() for link in links], STUCK_SECONDS).not_done:
            raise HttpError(503, "a worker does not answer")
        running = self._running()
        models = [models_of(version.graph, camera.source) for camera in running]
        if running:
            placeholders = ()
        else:
            for link in set(links) - self._spares:
                self._load(link, ()).result()
        names_before = dict(self._names.by_file)
        name_models(self._names, models or [models_of(version.graph, s) for s in placeholders], ())
        given, names = (version.make, self.revision + 1), self._names.by_file
        failure = _first_failure(
            link.call(Shard.prepare, *given, placeholders, names) for link in links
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
        if placeholders:
            self._spares, self._placeholders = set(links), placeholders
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
        answers = (f.result() for f in wait(asked, RESPONSE_SECONDS).done if not f.exception())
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
        wait([link.refresh() for link in links], RESPONSE_SECONDS)

    def summary(self) -> RunSummary:
        """Once the shards have ended. It also has the folder's cameras of earlier runs."""
        assert self._folder
        summary = final_summary(self.processes, self.cameras, self._folder)
        if not self.processes.has_workers:
            return summary
        started = self._started or self._created
        seconds = time.monotonic() - started if self._started else 0.0
        return summary.timed(started - self._created, seconds, summary.processed)


def _first_failure(futures: Iterable[Future[Any]]) -> BaseException | None:
    """Waits for all of them."""
    errors = [future.exception() for future in list(futures)]
    return next(filter(None, errors), None)
