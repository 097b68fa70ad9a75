"""The server's sources: which may be added, what they are called, and which are stored."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from ..errors import OutputError, SettingsError, writing
from ..graph.builder import nodes_for
from ..jobs.checkpoint_store import CheckpointStore
from ..sinks.output_dir import STATE_FOLDER, OutputDir, read_versioned
from ..sources.discovery import given_sources
from ..sources.names import Names, quoted
from ..sources.spec import Pace, SourceSpec, locate
from ..stats import SourceStats
from ..util.cache import write_atomically
from ..util.urls import redact
from .errors import HttpError, explain
from .shard_group import PlacedCamera, ShardGroup

log = logging.getLogger(__name__)

LIST_FORMAT = 1
# In a folder that a job has written to, summary.json is the job's.
_SECOND_SUMMARY = "serve-summary.json"


class NewSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`url` is a camera's URL, or the path of a file below the folder that --files names."""

    url: str
    name: str | None = None
    params: dict[str, str | int | float | bool] | None = None


class _List(msgspec.Struct):
    """The stored source list."""

    format: int
    sources: list[NewSource]


class StateDir:
    """What a server keeps in its output folder between runs. Making one locks the folder.

    Attributes:
        stored: The source list as it was found.
    """

    def __init__(self, path: Path) -> None:
        self.folder = folder = OutputDir(path)
        self._list_path = path / STATE_FOLDER / "sources.json"
        has_ledger = os.path.lexists(CheckpointStore.path_in(path))
        if os.path.lexists(folder.summary_path) and not has_ledger:
            raise OutputError(
                f"{folder.summary_path} exists, and there is no record of what made it. "
                "Choose another --out."
            )
        self._ledger = CheckpointStore(path)
        try:
            if self._ledger.entries():
                folder.summary_path = path / _SECOND_SUMMARY
            self.stored = self._read_list()
        except BaseException:
            self.close()
            raise

    def _read_list(self) -> list[NewSource]:
        path = self._list_path
        stored = read_versioned(path, _List, LIST_FORMAT)
        sources = stored.sources if stored else []
        if len({source.name for source in sources if source.name}) < len(sources):
            raise OutputError(f"{path} is damaged: each source needs a name of its own")
        return sources

    def store(self, sources: Iterable[NewSource]) -> None:
        content = msgspec.json.format(msgspec.json.encode(_List(LIST_FORMAT, list(sources))))
        with writing(self._list_path):
            write_atomically(self._list_path, content + b"\n", mode=0o600)

    def has_lost_its_list(self) -> bool:
        """Also locks the folder again, if it has been deleted."""
        self._ledger.renew()
        return not os.path.lexists(self._list_path)

    def require_room(self, name: str) -> None:
        """Results that cannot be written would stop the server, now and after every restart."""
        for below in Path(name).parents:
            path = self.folder.path / below
            if path == self.folder.summary_path or (
                os.path.lexists(path) and not (os.path.isdir(path) and os.access(path, os.W_OK))
            ):
                raise SettingsError(
                    f"the name {quoted(name)} needs a folder that cannot be written below --out"
                )

    def close(self) -> None:
        self._ledger.close()


class SourceRegistry:
    """The server's sources. Thread-safe, but `add` and `retry` are for one thread at a time.

    A stored source that cannot be run is "held": it stays in the list, and is shown with the cause.
    """

    def __init__(
        self, shards: ShardGroup, state_dir: StateDir | None, files: Path | None, pace: Pace
    ) -> None:
        self._shards, self._state_dir = shards, state_dir
        self._files = files
        self._pace = pace
        # Never held while a model loads, so that a source can always be removed at once.
        self._lock = threading.Lock()
        self._names = Names()
        self._running: set[str] = set()
        stored = state_dir.stored if state_dir else []
        self._stored = {str(wanted.name): wanted for wanted in stored}
        self._held = dict.fromkeys(self._stored, "it has not been tried yet")

    def start(self, given: Sequence[SourceSpec]) -> None:
        """Run the command line's sources, which are not stored, and then the stored ones."""
        if given:
            self._shards.add(given)
        self._running.update(self._names.claim(source.name) for source in given)
        self.retry()

    def restore_list(self) -> None:
        """Store it again if it has been deleted. Raises OutputError."""
        with self._lock:
            if self._state_dir and self._state_dir.has_lost_its_list() and self._stored:
                self._state_dir.store(self._stored.values())

    def retry(self) -> None:
        """Start those that are held: together, so that their models are loaded side by side."""
        sources = []
        for name in list(self._held):
            if wanted := self._stored.get(name):
                with self._holding(name):
                    sources.append(self._check(wanted, is_new=False))
        try:
            if sources:
                self._shards.add(sources)
            untried = False
        except Exception:
            untried = True
        for source in sources:
            with self._holding(source.name):
                if untried:
                    self._start(source)
                self._keep(source.name, None)

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                if name in self._held:
                    self._held[name] = cause = explain(error)
                    log.warning("%s is kept in the list, but does not run: %s", name, cause)

    def add(self, wanted: NewSource) -> PlacedCamera:
        source = self._check(wanted, is_new=True)
        self._start(source)
        camera = self._shards.cameras[source.name]
        self._keep(source.name, msgspec.structs.replace(wanted, name=source.name))
        return camera

    def _check(self, wanted: NewSource, *, is_new: bool) -> SourceSpec:
        """Its name is taken from now on."""
        [source] = given_sources(
            self._allowed(wanted.url), name=wanted.name, params=wanted.params, pace=self._pace
        )
        source = replace(source, name=self._claim(source, is_new))
        with self._releasing(source.name):
            if self._state_dir:
                self._state_dir.require_room(source.name)
            if not is_new:
                # So that one which the script refuses does not spoil the others' start.
                nodes_for(self._shards.version.graph, source.name, source.params)
        return source

    def _start(self, source: SourceSpec) -> None:
        with self._releasing(source.name):
            self._shards.add([source])

    @contextmanager
    def _releasing(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with self._lock:
                self._names.release([name])
            raise

    def _keep(self, name: str, new: NewSource | None) -> None:
        """It has started. Store it if it is new, and otherwise hold it no longer."""
        with self._lock:
            try:
                if new:
                    self._store(self._stored | {name: new})
                elif self._held.pop(name, None) is None:
                    raise HttpError(404, "it has just been removed")
            except BaseException:
                self._stop(name)
                raise
            self._running.add(name)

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
        self._shards.remove(name)
        self._names.release([name])

    def _store(self, stored: dict[str, NewSource]) -> None:
        if self._state_dir:
            try:
                self._state_dir.store(stored.values())
            except OutputError as error:
                raise HttpError(507, f"nothing was changed: {error}") from error
            self._stored = stored

    def find(self, name: str) -> PlacedCamera:
        if camera := self._shards.cameras.get(name):
            return camera
        if cause := self._held.get(name):
            raise HttpError(503, f"the source does not run: {cause}")
        raise _unknown(name)

    def stats(self) -> dict[str, SourceStats]:
        """Of those that run, and of those that are held unless one that runs has their name."""
        stats = {name: camera.stats() for name, camera in self._shards.cameras.items()}
        stored = self._stored
        for name, cause in self._held.copy().items():
            if name in stored and name not in stats:
                message, url = f"{name}: {cause}", redact(stored[name].url)
                stats[name] = SourceStats(status="failed", message=message, url=url, state="held")
        return stats


def _unknown(name: str) -> HttpError:
    return HttpError(404, f"there is no source named {quoted(name)}")
