"""The server's sources: keeps those that run in step with those that are given and stored."""

import logging
import math
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from ..errors import ModelError, OutputError, SettingsError, SourceError
from ..graph.builder import nodes_for
from ..graph.ops.base import ModelOp
from ..graph.ops.drawn import check_drawings
from ..runtime.core import MAX_LIVE_SOURCES
from ..sinks.history import history_files
from ..sources.discovery import given_sources
from ..sources.names import Names, printable, quoted
from ..sources.spec import Pace, SourceSpec
from ..stats import Drawing, SourceStats
from ..util.urls import check_url, hide_logins, redact
from .allowed_files import AllowedFiles
from .errors import HttpError, explain
from .placed_camera import PlacedCamera
from .redaction import redacted_params, require_unredacted, unredacted_params, unredacted_url
from .shard_group import ShardGroup
from .stored_sources import NO_SOURCES, NewSource, ParamValue, StateDir, StoredSources

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_STARTING = "it is starting"


class SourceChange(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each field that is given is replaced whole. `***` keeps what it hides in GET /sources."""

    url: str | msgspec.UnsetType = msgspec.UNSET
    params: dict[str, ParamValue] | msgspec.UnsetType = msgspec.UNSET
    drawings: tuple[Drawing, ...] | msgspec.UnsetType = msgspec.UNSET


@dataclass(frozen=True)
class _Entry:
    """A source as it runs. Or with a `cause`, as it should, and why it does not."""

    wanted: NewSource
    cause: str | None = None

    @property
    def is_refused(self) -> bool:
        return self.cause not in (None, _STARTING)


class SourceRegistry:
    """The server's sources. Thread-safe, but those methods that start any are for one thread.

    A stored or listed source that cannot be run is "held": it stays, and is shown with the cause.
    But one whose row is changed into that runs on as it was, as it does after a failed reload.

    Attributes:
        list_fault: What is wrong with the `--sources` list as it was last saved, if anything.
    """

    def __init__(
        self, shards: ShardGroup, state_dir: StateDir | None, files: Path | None, pace: Pace
    ) -> None:
        self.files = AllowedFiles(files)
        self.list_fault: str | None = None
        self._retry_at = math.inf
        self._shards, self._state_dir, self._pace = shards, state_dir, pace
        # Never held while a model loads, so that a source can always be removed at once.
        self._lock = threading.Lock()
        self._stored = state_dir.found if state_dir else NO_SOURCES
        self._entries: dict[str, _Entry] = {}
        # Those of the command line and the list, and those of them that a client has removed.
        self._given: dict[str, SourceSpec] = {}
        self._removed: dict[str, SourceSpec] = {}

    # Many sources at once, of which any may be held.

    def start(self, typed: Sequence[SourceSpec], listed: Sequence[SourceSpec]) -> None:
        """Raises if a given source cannot run, unless a client's change may be why.

        At a restart a row is held instead, if any source can run: it may have been saved while the
        server ran, and must not keep the other cameras down after a reboot.
        """
        given, stored = self._take_given([*typed, *listed], ()), self._stored
        for name in self._given.keys() & {source.name for source in stored.sources}:
            log.warning("%s is kept in the list, but a source that is given has its name", name)
        changed = stored.edits.keys() | stored.drawings.keys()
        is_restart = self._state_dir and history_files(self._state_dir.folder)
        required = given[: len(typed)] if is_restart else given
        if plain := [source for source in required if source.name not in changed]:
            self._shards.add(plain)
            wanted = stored.wanted(self._given)
            self._entries = {source.name: _Entry(wanted[source.name]) for source in plain}
        self.retry()
        if given and not self._shards.cameras and changed.isdisjoint(self._given):
            raise SettingsError(f"no source can run: {self._entries[given[0].name].cause}")

    def follow(self, given: Sequence[SourceSpec]) -> None:
        """These are now the sources of the command line and the list. Others are not touched."""
        self._take_given(given, self._entries.keys() - self._given.keys())
        self.retry()

    def _take_given(
        self, given: Sequence[SourceSpec], reserved: Collection[str]
    ) -> list[SourceSpec]:
        if len(given) > MAX_LIVE_SOURCES:
            raise SettingsError(f"a server takes at most {MAX_LIVE_SOURCES} sources")
        with self._lock:
            given = self._stored.named(given, reserved)
            self._store(self._stored.following(given))
            self._removed = {s.name: s for s in given if self._removed.get(s.name) == s}
            self._given = {s.name: s for s in given if s.name not in self._removed}
        return given

    def keep_up(self) -> None:
        """Call it now and then, for those that are held only since a worker has died or hangs."""
        if time.monotonic() > self._retry_at:
            self.retry()

    def retry(self) -> None:
        """Stop, change and start sources until they run as wanted, or are held."""
        self._retry_at = math.inf
        with self._lock:
            wanted, entries = self._stored.wanted(self._given), self._entries
            for name in entries.keys() - wanted.keys():
                self._shards.remove(name)
            self._entries = {
                name: entries.get(name) or _Entry(own, _STARTING) for name, own in wanted.items()
            }
        due = {name: own for name, own in wanted.items() if entries.get(name) != _Entry(own)}
        sources, models = list[SourceSpec](), dict[str, set[object]]()
        for name, own in due.items():
            with self._holding([own]):
                source = self._source(own)
                # So that one which the script refuses does not spoil the others' start.
                nodes = nodes_for(self._shards.version.graph, name, source.params, source.drawings)
                models[name] = {node.model for node in nodes if isinstance(node, ModelOp)}
                sources.append(source)

        def run(part: Sequence[SourceSpec]) -> None:
            """Together, so that their models are loaded side by side, or else half at a time."""
            with self._holding([due[source.name] for source in part]):
                try:
                    self._change_or_add(part)
                except Exception as error:
                    have_same_models = all(models[s.name] == models[part[0].name] for s in part)
                    if len(part) == 1 or (have_same_models and isinstance(error, ModelError)):
                        raise
                    run(part[: len(part) // 2])
                    run(part[len(part) // 2 :])
                else:
                    for source in part:
                        self._note_running(due[source.name])

        run(sources)

    def _change_or_add(self, sources: Sequence[SourceSpec]) -> None:
        cameras = self._shards.cameras
        if changed := [source for source in sources if source.name in cameras]:
            self._shards.prepare_change(changed)(True)
        if new := [source for source in sources if source.name not in cameras]:
            self._shards.add(new)

    def _note_running(self, wanted: NewSource) -> None:
        name = str(wanted.name)
        with self._lock:
            if name in self._entries:
                self._entries = self._entries | {name: _Entry(wanted)}
            else:
                self._shards.remove(name)

    @contextmanager
    def _holding(self, sources: Sequence[NewSource]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = hide_logins(explain(error))
            if isinstance(error, HttpError) and error.status == 503:
                self._retry_at = time.monotonic() + _RETRY_SECONDS
            for wanted in sources:
                self._note_refused(str(wanted.name), _Entry(wanted, cause))

    def _note_refused(self, name: str, entry: _Entry) -> None:
        with self._lock:
            if name not in self._given:
                self._shards.remove(name)
            if self._entries.get(name, entry) == entry:
                return
            self._entries = self._entries | {name: entry}
        if name in self._shards.cameras:
            log.warning("%s", _refusal(name, entry))
        else:
            log.warning("%s is kept in the list, but does not run: %s", name, entry.cause)

    def _source(self, wanted: NewSource) -> SourceSpec:
        """Checks it. Only a location that a client has chosen must be an allowed one."""
        name = wanted.name or ""
        given, camera = self._given.get(name), self._shards.cameras.get(name)
        if given and wanted.url == str(given.location):
            location = given.location
        elif camera and wanted.url == self._entry(name).wanted.url:
            location = camera.source.location
        else:
            location = self.files.locate(wanted.url)
        check_drawings(wanted.drawings or ())
        [source] = given_sources(
            location, name=None if given else wanted.name, params=wanted.params, pace=self._pace
        )
        source = replace(source, name=name or source.name, drawings=wanted.drawings or ())
        if self._state_dir and not camera:
            self._state_dir.require_room(source.name)
        return source

    # What a client asks for, which is done whole or not at all.

    def add(self, wanted: NewSource) -> str:
        """Gives its name."""
        require_unredacted(wanted.url, wanted.params or {})
        taken = Names()
        for name in self._entries:
            taken.claim(name)
        if wanted.name and wanted.name in taken:
            raise HttpError(409, f"there is already a source named {quoted(wanted.name)}")
        name = taken.claim(self._source(wanted).name)
        drawings = (
            self._stored.drawings.get(name, ()) if wanted.drawings is None else wanted.drawings
        )
        self._start(NewSource(wanted.url, name, wanted.params or {}, drawings), is_new=True)
        return name

    def change(self, name: str, change: SourceChange) -> None:
        wanted, camera = self._entry(name).wanted, self._shards.cameras.get(name)
        if change.url is not msgspec.UNSET:
            before = str(camera.source.location) if camera else _checked_url(wanted.url)
            url = unredacted_url(change.url, before)
            wanted = wanted if url == before else structs.replace(wanted, url=url)
        if change.params is not msgspec.UNSET:
            params = dict(unredacted_params(change.params, wanted.params or {}))
            wanted = structs.replace(wanted, params=params)
        if change.drawings is not msgspec.UNSET:
            wanted = structs.replace(wanted, drawings=change.drawings)
        if not camera:
            return self._start(wanted, is_new=False)
        reconnects = change.url is not msgspec.UNSET and camera.stats().state != "running"
        commit = self._shards.prepare_change([self._source(wanted)], reconnects=reconnects)
        try:
            self._keep(wanted, is_new=False)
        except BaseException:
            commit(False)
            raise
        with self._holding([wanted]):
            commit(True)

    def _start(self, wanted: NewSource, *, is_new: bool) -> None:
        source = self._source(wanted)
        self._shards.add([source])
        try:
            self._keep(wanted, is_new=is_new)
        except BaseException:
            self._shards.remove(source.name)
            raise

    def _keep(self, wanted: NewSource, *, is_new: bool) -> None:
        name = str(wanted.name)
        with self._lock:
            if not is_new and name not in self._entries:
                raise HttpError(404, "it has just been removed")
            self._store(self._stored.with_source(wanted, self._given.get(name)))
            self._entries = self._entries | {name: _Entry(wanted)}

    def remove(self, name: str) -> None:
        with self._lock:
            self._entry(name)
            self._store(self._stored.without(name, is_given=name in self._given))
            if given := self._given.pop(name, None):
                self._removed[name] = given
            self._entries = {key: entry for key, entry in self._entries.items() if key != name}
            self._shards.remove(name)

    def _store(self, stored: StoredSources) -> None:
        if self._state_dir and stored != self._stored:
            try:
                self._state_dir.store(stored)
            except OutputError as error:
                raise HttpError(507, f"nothing was changed: {error}") from error
        self._stored = stored

    def restore_list(self) -> None:
        """Store it again if it has been deleted. Raises OutputError."""
        with self._lock:
            state_dir = self._state_dir
            if state_dir and state_dir.has_lost_its_list() and self._stored != NO_SOURCES:
                state_dir.store(self._stored)

    # Questions.

    @property
    def list_error(self) -> str | None:
        """Why the sources do not run as the list says, apart from those that are held."""
        cameras = self._shards.cameras
        refusals = (
            _refusal(n, e) for n, e in self._entries.items() if e.is_refused and n in cameras
        )
        return self.list_fault or next(refusals, None)

    def _entry(self, name: str) -> _Entry:
        if entry := self._entries.get(name):
            return entry
        raise HttpError(404, f"there is no source named {quoted(name)}")

    def find(self, name: str) -> PlacedCamera:
        if camera := self._shards.cameras.get(name):
            return camera
        raise HttpError(503, f"the source does not run: {self._entry(name).cause}")

    def stats(self) -> dict[str, SourceStats]:
        """Of those that run, and then of those that are held."""
        stats = {name: camera.stats() for name, camera in self._shards.cameras.items()}
        for name, entry in self._entries.items():
            if entry.is_refused and name in stats:
                stats[name] = structs.replace(stats[name], message=_refusal(name, entry))
            elif entry.cause and name not in stats:
                url = printable(redact(_checked_url(entry.wanted.url)))
                message = f"{name}: {entry.cause}"
                stats[name] = SourceStats(status="failed", message=message, url=url, state="held")
        return stats

    def describe(self) -> dict[str, dict[str, Any]]:
        """What GET /sources gives: their stats, with their drawings and redacted params."""
        described, entries = {}, self._entries
        for name, stats in self.stats().items():
            wanted = entries[name].wanted if name in entries else NewSource("")
            own = {
                "params": redacted_params(wanted.params or {}),
                "drawings": wanted.drawings or (),
            }
            described[name] = stats.to_dict() | own
        return described


def _refusal(name: str, entry: _Entry) -> str:
    return f"{name}: it runs as before, since its changed row cannot: {entry.cause}"


def _checked_url(url: str) -> str:
    """A held source's, as it would be shown if it ran. It may be a path, or not valid."""
    with suppress(SourceError):
        return check_url(url)
    return url
