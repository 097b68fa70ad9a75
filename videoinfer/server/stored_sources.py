"""What a server remembers of its sources, and the file that has it. See docs/reference/formats.md.

Note [The newer change wins]: an edit of a source from the command line or the list is stored with
the value that it replaced, for the URL and for each param. Once the source is given with any other
value there, that is the newer one, and the edit is forgotten. A source's absence forgets nothing.
"""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

import msgspec
from msgspec import structs

from ..errors import OutputError, SettingsError, writing
from ..jobs.checkpoint_store import CheckpointStore
from ..sinks.output_dir import STATE_FOLDER, OutputDir, read_versioned
from ..sources.names import Names, quoted
from ..sources.spec import SourceSpec
from ..stats import Drawing
from ..util.cache import write_atomically
from ..util.urls import redact, url_name

LIST_FORMAT = 2
# In a folder that a job has written to, summary.json is the job's.
_SECOND_SUMMARY = "serve-summary.json"
_MAX_ABSENT_NAMES = 2048
_NAME_NUMBER = re.compile(r"~\d+(?=(\.[^./]*)?$)")

ParamValue = str | int | float | bool
Value = TypeVar("Value")


class NewSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """`url` is a camera's URL, or the path of a file below the folder that --files names."""

    url: str
    name: str | None = None
    params: dict[str, ParamValue] | None = None
    drawings: tuple[Drawing, ...] | None = None


class _Edit(msgspec.Struct, frozen=True):
    """A value that was changed over HTTP. None is a param that is absent."""

    given: ParamValue | None
    edited: ParamValue | None


class _Edits(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a source differs from its argument or row. See Note [The newer change wins]."""

    url: _Edit | None = None
    params: dict[str, _Edit] = {}


class StoredSources(msgspec.Struct, frozen=True, omit_defaults=True):
    """The stored list. Its methods give a changed copy. Format 1 has only `sources`.

    Attributes:
        sources: Those that were added over HTTP.
        drawings: By name, wherever the source comes from, and whether or not it is there.
        edits: By name, of the sources that the command line and the list give.
        names: Those that their unnamed sources have got, each with its location's `_digests`.
    """

    format: int
    sources: list[NewSource]
    drawings: dict[str, tuple[Drawing, ...]] = {}
    edits: dict[str, _Edits] = {}
    names: dict[str, tuple[str, str]] = {}

    def wanted(self, given: Mapping[str, SourceSpec]) -> dict[str, NewSource]:
        """All sources as they should run. A given one hides an added one of its name."""
        wanted, taken = {}, Names()
        for source in (*map(self._edited, given.values()), *self.sources):
            if (name := str(source.name)) not in taken:
                taken.claim(name)
                params, drawings = source.params or {}, self.drawings.get(name, ())
                wanted[name] = NewSource(source.url, name, params, drawings)
        return wanted

    def _edited(self, given: SourceSpec) -> NewSource:
        edits = self.edits.get(given.name, _Edits())
        params = {**given.params} | {key: edit.edited for key, edit in edits.params.items()}
        url = str(edits.url.edited if edits.url else given.location)
        return NewSource(url, given.name, {k: v for k, v in params.items() if v is not None})

    def with_source(self, source: NewSource, given: SourceSpec | None) -> Self:
        """A new or changed source. `given` is its argument or row, if it has one."""
        name, params = str(source.name), source.params or {}
        changed = structs.replace(self, drawings=_with(self.drawings, name, source.drawings))
        if not given:
            sources = {own.name: own for own in self.sources}
            sources[name] = structs.replace(source, drawings=None)
            return structs.replace(changed, sources=list(sources.values()))
        url = _Edit(str(given.location), source.url)
        pairs = {k: _Edit(given.params.get(k), params.get(k)) for k in (*given.params, *params)}
        edits = _Edits(
            url if url.given != url.edited else None,
            {key: edit for key, edit in pairs.items() if edit.given != edit.edited},
        )
        return changed._with_edits(name, edits)

    def _with_edits(self, name: str, edits: _Edits) -> Self:
        kept = edits if edits.url or edits.params else None
        return structs.replace(self, edits=_with(self.edits, name, kept))

    def without(self, name: str, *, is_given: bool) -> Self:
        """A given source will be back, so its drawings and edits stay."""
        drawings = self.drawings if is_given else _with(self.drawings, name, None)
        sources = [source for source in self.sources if source.name != name]
        return structs.replace(self, sources=sources, drawings=drawings)

    def named(self, given: Sequence[SourceSpec], reserved: Collection[str]) -> list[SourceSpec]:
        """Each unnamed source gets the name that it had, or else a free one, not reserved."""
        taken = Names()
        chosen = {place: taken.claim(s.name) for place, s in enumerate(given) if s.named}
        digests = {place: _digests(s.location) for place, s in enumerate(given) if not s.named}
        # First by the whole location, and then by what a new password leaves the same.
        for kind in (0, 1):
            by_digest = dict[str, list[str]]()
            for name, own in self.names.items():
                by_digest.setdefault(own[kind], []).append(name)
            for place in sorted(digests.keys() - chosen.keys()):
                if free := [n for n in by_digest.get(digests[place][kind], ()) if n not in taken]:
                    chosen[place] = taken.claim(free[0])
        for name in reserved:
            if name not in taken:
                taken.claim(name)
        for place in sorted(digests.keys() - chosen.keys()):
            name = given[place].name
            chosen[place] = taken.claim(_NAME_NUMBER.sub("", name) if name in taken else name)
        return [replace(source, name=chosen[place]) for place, source in enumerate(given)]

    def following(self, given: Collection[SourceSpec]) -> Self:
        """With these sources' names, and without the edits that they have overtaken."""
        present = {s.name: _digests(s.location) for s in given if not s.named}
        names, places = {source.name for source in given}, set(present.values())
        # These may be back.
        absent = [(n, own) for n, own in self.names.items() if not (n in names or own in places)]
        changed = structs.replace(self, names=dict(absent[-_MAX_ABSENT_NAMES:]) | present)
        for source in given:
            if edits := self.edits.get(source.name):
                url = edits.url if edits.url and edits.url.given == str(source.location) else None
                params = {k: e for k, e in edits.params.items() if e.given == source.params.get(k)}
                changed = changed._with_edits(source.name, _Edits(url, params))
        return changed


NO_SOURCES = StoredSources(LIST_FORMAT, [])


def _digests(location: Path | str) -> tuple[str, str]:
    """Of all of it, and of what stays the same when its password is changed."""
    loose = f"{url_name(location)} {redact(location)}" if isinstance(location, str) else location
    whole, part = (hashlib.sha256(os.fsencode(own)).hexdigest()[:16] for own in (location, loose))
    return whole, part


def _with(table: dict[str, Value], name: str, value: Value | None) -> dict[str, Value]:
    return table | {name: value} if value else {k: v for k, v in table.items() if k != name}


class StateDir:
    """What a server keeps in its output folder between runs. Making one locks the folder.

    Attributes:
        found: The source list as it was then.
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
            folder.file_sources = set(self._ledger.entries())
            if folder.file_sources:
                folder.summary_path = path / _SECOND_SUMMARY
            self.found = self._read_list()
        except BaseException:
            self.close()
            raise

    def _read_list(self) -> StoredSources:
        path = self._list_path
        stored = read_versioned(path, StoredSources, LIST_FORMAT) or NO_SOURCES
        if len({source.name for source in stored.sources if source.name}) < len(stored.sources):
            raise OutputError(f"{path} is damaged: each source needs a name of its own")
        return structs.replace(stored, format=LIST_FORMAT)

    def store(self, sources: StoredSources) -> None:
        content = msgspec.json.format(msgspec.json.encode(sources))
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
