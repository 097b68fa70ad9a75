"""The server's sources: which may be added, what they are called, and which are stored."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from ..errors import OutputError
from ..runtime.core import PipelineCore
from ..runtime.live_source import LiveSource
from ..sinks.history import CameraHistory
from ..sources.discovery import given_sources
from ..sources.locations import locate
from ..sources.names import Names, quoted
from ..sources.spec import Pace, SourceSpec
from ..stats import SourceStats
from ..util.urls import redact
from .http import HttpError, explain
from .state_dir import NewSource, StateDir

log = logging.getLogger(__name__)


class SourceRegistry:
    """The server's sources. Thread-safe, but `add` and `retry` are for one thread at a time.

    A stored source that cannot be run is "held": it stays in the list, and is shown with the cause.
    """

    def __init__(
        self,
        core: PipelineCore,
        state_dir: StateDir | None,
        load_history: Callable[[str], CameraHistory] | None,
        files: Path | None,
        pace: Pace,
    ) -> None:
        self._core = core
        self._state_dir, self._load_history = state_dir, load_history
        self._files = files
        self._pace = pace
        # Never held while a model loads, so that a source can always be removed at once.
        self._lock = threading.Lock()
        self._names = Names()
        self._running: set[str] = set()
        self._stored = (
            {str(wanted.name): wanted for wanted in state_dir.stored} if state_dir else {}
        )
        self._held = dict.fromkeys(self._stored, "it has not been tried yet")

    def start(self, given: Sequence[SourceSpec]) -> None:
        """Run the command line's sources, which are not stored, and then the stored ones."""
        self._start_sources(given)
        self._running.update(self._names.claim(source.name) for source in given)
        self.retry()

    def _start_sources(self, sources: Sequence[SourceSpec]) -> None:
        load = self._load_history
        histories = {source.name: load(source.name) for source in sources} if load else None
        self._core.add(sources, starts=histories)

    def restore_list(self) -> None:
        """Store it again if it has been deleted. Raises OutputError."""
        with self._lock:
            if self._state_dir and self._state_dir.has_lost_its_list() and self._stored:
                self._state_dir.store(self._stored.values())

    def retry(self) -> None:
        for name in list(self._held):
            if wanted := self._stored.get(name):
                try:
                    self._run(wanted, is_new=False)
                except Exception as error:
                    with self._lock:
                        if name in self._held:
                            self._held[name] = cause = explain(error)
                            log.warning("%s is kept in the list, but does not run: %s", name, cause)

    def add(self, wanted: NewSource) -> LiveSource:
        return self._run(wanted, is_new=True)

    def _run(self, wanted: NewSource, *, is_new: bool) -> LiveSource:
        [source] = given_sources(
            self._allowed(wanted.url), name=wanted.name, params=wanted.params, pace=self._pace
        )
        name = self._claim(source, is_new)
        try:
            if self._state_dir:
                self._state_dir.require_room(name)
            self._start_sources([replace(source, name=name)])
        except BaseException:
            with self._lock:
                self._names.release([name])
            raise
        camera = self._core.sources[name]
        assert isinstance(camera, LiveSource)
        with self._lock:
            try:
                if is_new:
                    self._store(self._stored | {name: msgspec.structs.replace(wanted, name=name)})
                elif self._held.pop(name, None) is None:
                    raise HttpError(404, "it has just been removed")
            except BaseException:
                self._stop(name)
                raise
            self._running.add(name)
        return camera

    def _claim(self, source: SourceSpec, is_new: bool) -> str:
        with self._lock:
            taken = self._names
            if is_new and self._held:
                taken = Names()
                for name in self._running | self._held.keys():
                    taken.claim(name)
            if source.named and source.name in taken:
                raise HttpError(409, f"there is already a source named {quoted(source.name)}")
            name = taken.claim(source.name)
            return name if taken is self._names else self._names.claim(name)

    def _allowed(self, url: str) -> Path | str:
        location = locate(url, self._files)
        if isinstance(location, str):
            return location
        if self._files is None:
            raise HttpError(
                403, "give a camera's URL, such as rtsp://host/path. Files need the flag --files."
            )
        # By its spelling first, so that the answer does not depend on what lies outside.
        path, root = Path(os.path.normpath(location)), Path(os.path.realpath(self._files))
        if path.is_relative_to(self._files) or path.is_relative_to(root):
            real = Path(os.path.realpath(path))
            if real.is_relative_to(root) and os.path.isfile(real):
                return real
        raise HttpError(403, "that is neither a camera's URL nor a file below the --files folder")

    def remove(self, name: str) -> None:
        with self._lock:
            if name not in self._running and name not in self._held:
                raise _unknown(name)
            if name in self._stored:
                self._store({key: kept for key, kept in self._stored.items() if key != name})
            self._held.pop(name, None)
            if name in self._running:
                self._running.remove(name)
                self._stop(name)

    def _stop(self, name: str) -> None:
        self._core.remove(name)
        self._names.release([name])

    def _store(self, stored: dict[str, NewSource]) -> None:
        if self._state_dir:
            try:
                self._state_dir.store(stored.values())
            except OutputError as error:
                raise HttpError(507, f"nothing was changed: {error}") from error
            self._stored = stored

    def find(self, name: str) -> LiveSource:
        camera = self._core.sources.get(name)
        if isinstance(camera, LiveSource):
            return camera
        if cause := self._held.get(name):
            raise HttpError(503, f"the source does not run: {cause}")
        raise _unknown(name)

    def cameras(self) -> list[LiveSource]:
        return [
            camera for camera in list(self._core.sources.values()) if isinstance(camera, LiveSource)
        ]

    def held(self) -> dict[str, str]:
        """By name, why each does not run. One whose name a running source has is left out."""
        running = self._core.sources
        return {name: cause for name, cause in self._held.copy().items() if name not in running}

    def stats(self) -> dict[str, SourceStats]:
        stats, stored = {camera.name: camera.stats() for camera in self.cameras()}, self._stored
        for name, cause in self.held().items():
            if name in stored:
                message, url = f"{name}: {cause}", redact(stored[name].url)
                stats[name] = SourceStats(status="failed", message=message, url=url, state="held")
        return stats


def _unknown(name: str) -> HttpError:
    return HttpError(404, f"there is no source named {quoted(name)}")
