"""Holds a job's files against what its output folder has: what to skip, resume or refuse."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import OutputError
from ..runtime.checkpoint import Checkpoint
from ..sinks.output_dir import OutputDir, size_of
from ..sources.names import Names, name_key
from ..sources.signature import OTHER_TIME
from ..sources.spec import SourceSpec
from .checkpoint_store import SourceEntry

_GROWN = "it has grown"


def keep_names(
    sources: Sequence[SourceSpec], entries: Mapping[str, SourceEntry], folder: OutputDir
) -> list[SourceSpec]:
    """The sources, with the names that they had in this folder, and no other file's."""
    paths = [os.fsencode(source.location) for source in sources]
    by_key = {name_key(name): entry for name, entry in entries.items()}
    by_path: defaultdict[bytes, list[str]] = defaultdict(list)
    for entry in entries.values():
        if not entry.track:
            by_path[entry.path].append(entry.name)
    taken, names = Names(), dict[int, str]()

    def give(index: int, name: str) -> None:
        if index not in names and name not in taken:
            names[index] = taken.claim(name)

    for index, source in enumerate(sources):
        if source.named or source.name in by_path[paths[index]]:
            owner = by_key.get(name_key(source.name))
            give(index, owner.name if owner else source.name)
    for index, path in enumerate(paths):
        for name in by_path[path]:
            give(index, name)
    for index, source in enumerate(sources):
        if index not in names:
            owner = by_key.get(name_key(source.name))
            if not owner or _may_inherit(source, owner, folder):
                give(index, owner.name if owner else source.name)
    for name in entries:
        if name not in taken:
            taken.claim(name)
    for index, source in enumerate(sources):
        if index not in names:
            names[index] = taken.claim(source.name)
    return [
        source if source.name == names[index] else replace(source, name=names[index])
        for index, source in enumerate(sources)
    ]


def _may_inherit(source: SourceSpec, owner: SourceEntry, folder: OutputDir) -> bool:
    """Whether the name's owner has no use for it, or may be this file, moved or copied."""
    if not folder.has_results(owner.name):
        return True
    if not os.path.isfile(source.location):
        return False
    is_alike = owner.stamp and _change(owner, Path(source.location)) in (None, OTHER_TIME, _GROWN)
    return bool(is_alike) or not os.path.lexists(owner.path)


def _change(entry: SourceEntry, path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            if not entry.stamp:
                return None
            return _GROWN if entry.stamp.has_grown(path) else entry.stamp.difference(path)
    # The results of a file that has gone stand. If it is unfinished, it fails alone when opened.
    return None if os.fsencode(path) == entry.path else f"it is now {path}, which cannot be read"


class Survey:
    """Nothing is changed here. Call `require_no_conflict` after looking at every source.

    Attributes:
        changed: By name, how each file differs that is no longer the one its results came from.
    """

    def __init__(self, folder: OutputDir, entries: Mapping[str, SourceEntry]) -> None:
        self._folder = folder
        self._entries = entries
        self._conflicts: list[str] = []
        self.changed: dict[str, str] = {}

    def progress(self, source: SourceSpec, graph: str) -> SourceEntry | None:
        """The entry from which a source goes on or is finished, or None to start it."""
        name, entry = source.name, self._entries.get(source.name)
        finished, unfinished = self._folder.finished_path(name), self._folder.unfinished_path(name)
        finished_size, unfinished_size = size_of(finished), size_of(unfinished)
        if finished_size is None and unfinished_size is None:
            return None
        path = unfinished if finished_size is None else finished
        size = finished_size or unfinished_size or 0
        if not entry or (finished_size is not None and not entry.finished):
            self._conflicts.append(f"{path} exists, and there is no record of what made it")
        elif entry.graph != graph:
            self.other_graph(name)
        elif (change := _change(entry, Path(source.location))) and change != _GROWN:
            self.changed[name] = change
        elif size < entry.size or (entry.finished and size != entry.size):
            self._conflicts.append(f"{path} has been changed since it was written")
        elif entry.finished and not change:
            return entry
        else:
            start = entry.resume_point if entry.finished else entry
            if start and start.checkpoint and self._has_video(name, start.checkpoint):
                return start
        return None

    def _has_video(self, name: str, checkpoint: Checkpoint) -> bool:
        """Without the start of its video, a source can only begin again."""
        size = checkpoint.video_bytes
        return size is None or size <= (size_of(self._folder.unfinished_video_path(name)) or 0)

    def other_graph(self, name: str) -> None:
        self._conflicts.append(
            f"the results of {name} in {self._folder.path} are from another model, graph or setting"
        )

    def require_no_conflict(self) -> None:
        if self._conflicts:
            more = len(self._conflicts) - 1
            raise OutputError(
                f"{self._conflicts[0]}{f' (and {more:,} more cannot be kept)' if more else ''}. "
                "Choose another --out, or start again with --overwrite. To make only some "
                "results again, delete their files."
            )
