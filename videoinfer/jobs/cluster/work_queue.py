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

from ...runtime.format_queue import SMALL_BYTES, FormatQueue
from ...sources.spec import SourceSpec
from ..file_list import size_in_bytes

_SNIFFING_SECONDS = 0.05
# A shorter run of small files does not pay for a further decoder. See Note [Runs of like files].
_MIN_RUN = 8
# More frames than a file gets through between two reports of a worker.
_BEYOND_DOUBT_FRAMES = 5000
# Cameras cannot wait to be tried one by one. They are given up if their workers never last.
_LASTING_SECONDS, _MAX_CAMERA_DEATHS = 60, 3


@dataclass(eq=False)
class _Item:
    """A source that is queued or being read. See Note [Blame] for `deaths` and `cleared_at`."""

    source: SourceSpec
    home: int | None = None
    frames: int = 0
    deaths: int = 0
    cleared_at: int | None = None
    assigned_at: float = 0.0
    has_ended: bool = False

    @property
    def is_suspect(self) -> bool:
        return self.cleared_at is not None and self.frames < self.cleared_at and not self.has_ended


def _is_small(item: _Item) -> bool:
    return size_in_bytes(item.source) <= SMALL_BYTES


class WorkQueue:
    """Assigns sources to workers in the order given, but for Note [Runs of like files].

    Workers are known by their slots.

    Args:
        homes: By source, the worker that has loaded its models. A camera waits for that one, and a
            file goes to another only when that has none of its own left.
    """

    def __init__(
        self, sources: Iterable[SourceSpec], homes: Mapping[str, int] | None = None
    ) -> None:
        items = [_Item(source, (homes or {}).get(source.name)) for source in sources]
        self._files = defaultdict[int | None, FormatQueue[_Item]](FormatQueue)
        for item in items:
            if not item.source.is_live:
                self._files[item.home].add(item, item.source.first_file)
        self._cameras = deque(item for item in items if item.source.is_live)
        self._suspects: list[_Item] = []
        self._held = defaultdict[int, dict[str, _Item]](dict)
        self._files_left, self._cameras_left = self._queued_files(), len(self._cameras)

    def __bool__(self) -> bool:
        return bool(self._files_left or self._cameras_left)

    def _queued_files(self) -> int:
        return sum(map(len, self._files.values()))

    def add(self, files: Sequence[SourceSpec]) -> None:
        for source in reversed(files):
            self._files[None].add_first(_Item(source))
        self._files_left += len(files)

    def assign(self, slot: int, places: int, workers: int) -> list[SourceSpec]:
        """What this worker should begin now. No worker gets more than an even share."""
        held = self._held[slot]
        reading = [item for item in held.values() if not item.has_ended]
        files = [item for item in reading if not item.source.is_live]
        assigned = [item for item in self._cameras if item.home == slot]
        wanted = math.ceil(self._cameras_left / workers) - (len(reading) - len(files))
        homeless = [item for item in self._cameras if item.home is None]
        assigned += homeless[: max(0, wanted - len(assigned))]
        for item in assigned:
            self._cameras.remove(item)
        if not any(item.is_suspect for item in files):
            suspect = self._suspect_for(files, places)
            assigned += suspect or self._files_for(slot, len(files), places, workers)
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

    def _files_for(self, slot: int, reading: int, places: int, workers: int) -> list[_Item]:
        """A file ends long before its last result is through, so small ones are given early."""
        files = self._files[slot] or max(self._files.values(), key=len)
        files.look_ahead(_SNIFFING_SECONDS)
        assigned, share = list[_Item](), math.ceil(self._files_left / workers)
        for count in range(reading, min(share, 2 * places)):
            item = files.take(slot, _is_small, _MIN_RUN) if count >= places else files.take(slot)
            if not item:
                break
            assigned.append(item)
        return assigned

    def decoder_demand(self, neighbours: Iterable[int]) -> int:
        """How many sources are still queued, or are being read by these workers."""
        reading = sum(not i.has_ended for slot in neighbours for i in self._held[slot].values())
        return self._queued_files() + len(self._suspects) + len(self._cameras) + reading

    def advance(self, slot: int, frames: Mapping[str, int]) -> None:
        """How many frames of each source have been read."""
        for name, item in self._held[slot].items():
            item.frames = frames.get(name, item.frames)

    def end(self, slot: int, name: str) -> None:
        """It has been read, but is lost with its worker until `release`."""
        item = self._held[slot][name]
        item.has_ended = True
        self._files[item.home].finish(item)

    def release(self, slot: int, name: str) -> None:
        self._forget(self._held[slot].pop(name))

    def _forget(self, item: _Item) -> None:
        self._files[item.home].finish(item)
        self._cameras_left -= item.source.is_live
        self._files_left -= not item.source.is_live

    def dismiss(self, slot: int) -> None:
        """The worker will not be replaced, so no camera waits for it."""
        for item in self._cameras:
            item.home = None if item.home == slot else item.home

    def lose(self, slot: int) -> tuple[list[SourceSpec], list[SourceSpec]]:
        """The worker has died. Gives the sources to assign again, and those given up."""
        held = list(self._held.pop(slot, {}).values())
        files = [item for item in held if not item.source.is_live and not item.has_ended]
        given_up = []
        for queued in self._files.values():
            queued.lose(slot)
        for item in held:
            if item.source.is_live:
                is_blamed = not files and time.monotonic() - item.assigned_at < _LASTING_SECONDS
                item.deaths = item.deaths + 1 if is_blamed else 0
                is_hopeless, put_back = item.deaths >= _MAX_CAMERA_DEATHS, self._cameras.appendleft
            elif item.has_ended:
                item.has_ended, item.cleared_at, item.frames = False, None, 0
                is_hopeless, put_back = False, self._files[item.home].add_first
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
                put_back(item)
        return [item.source for item in held if item not in given_up], [i.source for i in given_up]
