"""The one queue from which workers get sources, and the search for a file that kills them.

Note [Blame]: a worker reads many files at once, so its death tells only that one of them may be
bad. They all become suspects, and each is tried again by a worker that reads no other, until it
is well past the place where it was. Only a file that kills that worker too is given up.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ...sources.spec import SourceSpec
from ..file_list import size_in_bytes

# A file ends long before its last result is through, so small ones are handed out ahead of time.
_SMALL_BYTES = 8 * 2**20
# More frames than a file gets through between two reports of a worker.
_BEYOND_DOUBT_FRAMES = 5000
# Cameras cannot wait to be tried one by one. They are given up if their workers never last.
_LASTING_SECONDS, _MAX_CAMERA_DEATHS = 60, 3


@dataclass(eq=False)
class _Item:
    """A source that is queued or being read. See Note [Blame] for `deaths` and `cleared_at`."""

    source: SourceSpec
    frames: int = 0
    deaths: int = 0
    cleared_at: int | None = None
    assigned_at: float = 0.0
    has_ended: bool = False

    @property
    def is_suspect(self) -> bool:
        return self.cleared_at is not None and self.frames < self.cleared_at and not self.has_ended


class WorkQueue:
    """Assigns sources to workers in the order given. Workers are known by their slots."""

    def __init__(self, sources: Iterable[SourceSpec]) -> None:
        items = [_Item(source) for source in sources]
        self._files = deque(item for item in items if not item.source.is_live)
        self._cameras = deque(item for item in items if item.source.is_live)
        self._suspects: list[_Item] = []
        self._held = defaultdict[int, dict[str, _Item]](dict)
        self._files_left, self._cameras_left = len(self._files), len(self._cameras)

    def __bool__(self) -> bool:
        return bool(self._files_left or self._cameras_left)

    def add(self, files: Sequence[SourceSpec]) -> None:
        self._files.extendleft(map(_Item, reversed(files)))
        self._files_left += len(files)

    def assign(self, slot: int, places: int, workers: int) -> list[SourceSpec]:
        """What this worker should begin now. No worker gets more than an even share."""
        held = self._held[slot]
        reading = [item for item in held.values() if not item.has_ended]
        files = [item for item in reading if not item.source.is_live]
        wanted = math.ceil(self._cameras_left / workers) - (len(reading) - len(files))
        assigned = [self._cameras.popleft() for _ in range(min(wanted, len(self._cameras)))]
        if not any(item.is_suspect for item in files):
            assigned += self._suspect_for(files, places) or self._files_for(files, places, workers)
        for item in assigned:
            item.assigned_at, held[item.source.name] = time.monotonic(), item
        return [item.source for item in assigned]

    def _suspect_for(self, files: list[_Item], places: int) -> list[_Item]:
        """A suspect may run beside cleared files, or long ones would run one after another."""
        if len(files) >= places or any(item.cleared_at is None for item in files):
            return []
        allowed = [item for item in self._suspects if not files or item.deaths < 2]
        if not allowed:
            return []
        self._suspects.remove(worst := max(allowed, key=lambda item: item.deaths))
        return [worst]

    def _files_for(self, files: list[_Item], places: int, workers: int) -> list[_Item]:
        assigned, share = list[_Item](), math.ceil(self._files_left / workers)
        while self._files and (count := len(files) + len(assigned)) < min(share, 2 * places):
            if count >= places and size_in_bytes(self._files[0].source) > _SMALL_BYTES:
                break
            assigned.append(self._files.popleft())
        return assigned

    def decoder_demand(self, neighbours: Iterable[int]) -> int:
        """How many sources are still queued, or are being read by these workers."""
        reading = sum(not i.has_ended for slot in neighbours for i in self._held[slot].values())
        return len(self._files) + len(self._suspects) + len(self._cameras) + reading

    def advance(self, slot: int, frames: Mapping[str, int]) -> None:
        """How many frames of each source have been read."""
        for name, item in self._held[slot].items():
            item.frames = frames.get(name, item.frames)

    def end(self, slot: int, name: str) -> None:
        """It has been read, but is lost with its worker until `release`."""
        self._held[slot][name].has_ended = True

    def release(self, slot: int, name: str) -> None:
        self._forget(self._held[slot].pop(name))

    def _forget(self, item: _Item) -> None:
        self._cameras_left -= item.source.is_live
        self._files_left -= not item.source.is_live

    def lose(self, slot: int) -> tuple[list[SourceSpec], list[SourceSpec]]:
        """The worker has died. Gives the sources to assign again, and those given up."""
        held = list(self._held.pop(slot, {}).values())
        files = [item for item in held if not item.source.is_live and not item.has_ended]
        given_up = []
        for item in held:
            if item.source.is_live:
                is_blamed = not files and time.monotonic() - item.assigned_at < _LASTING_SECONDS
                item.deaths = item.deaths + 1 if is_blamed else 0
                is_hopeless, queue = item.deaths >= _MAX_CAMERA_DEATHS, self._cameras
            elif item.has_ended:
                item.has_ended, item.cleared_at, item.frames = False, None, 0
                is_hopeless, queue = False, self._files
            else:
                item.deaths = item.deaths + 1 if item.is_suspect else 1
                item.cleared_at = max(item.cleared_at or 0, item.frames + _BEYOND_DOUBT_FRAMES)
                item.frames = 0
                if not (item.deaths > 1 and len(files) == 1):
                    self._suspects.append(item)
                    continue
                is_hopeless = True
            if is_hopeless:
                given_up.append(item)
                self._forget(item)
            else:
                queue.appendleft(item)
        return [item.source for item in held if item not in given_up], [i.source for i in given_up]
