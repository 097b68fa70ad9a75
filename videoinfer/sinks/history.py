"""What a live source carries over from earlier runs, so that its ids and totals go on.

Note [Replaying results]: a history is stored only now and then, with the length that its source's
file of results had. After a crash, what that file has gained is added to it. So totals agree with
the records on the disk, and no event costs a write of its own. Retention deletes records inside
`keeping_totals`, which first adds any that the history still depends on.
"""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..analytics.counting import CountOptions, CountTotals, LineOptions, ZoneOptions
from ..errors import OutputError, is_disk_full, writing
from ..results import Objects
from ..stats import RunSummary, SourceStats
from ..util.cache import write_atomically
from .output_dir import STATE_FOLDER, OutputDir, read_versioned, size_of
from .stored import Cross, Enter, as_count_event, as_record

log = logging.getLogger(__name__)

HISTORY_FORMAT = 1
# Of a source that has results but no history, so that months of them do not hold up a start.
_MAX_REPLAY_BYTES = 256 * 2**20
# Several times what a history takes.
_ROOM_BYTES = 2**16
_BLOCK_BYTES = 4096
# An object with a track id takes more than this in a record.
_MIN_OBJECT_BYTES = 64
# Each tracker of a source numbers from its own multiple of this, so ids never depend on timing.
IDS_PER_TRACKER = 10**9
# After a crash, ids may have reached a broker or a client without reaching the disk.
IDS_SKIPPED_AFTER_CRASH = 10_000


class StoredTotals(msgspec.Struct, frozen=True):
    """A line's or zone's counts. Without `points`, they hold for any of that name."""

    counts: dict[str, int | float]
    points: tuple[tuple[float, float], ...] | None = None


class CountPeriod(msgspec.Struct, frozen=True):
    """The names of the lines and zones that were counted, from this `wall_time` until the next."""

    start: float
    lines: tuple[str, ...]
    zones: tuple[str, ...]


class CameraHistory(msgspec.Struct):
    """A live source's past. It is stored: see docs/reference/formats.md.

    Attributes:
        next_id: No tracker has counted this far from its multiple of `IDS_PER_TRACKER`.
        totals: By kind, line or zone, and then by name.
        report: Its latest part of the summary.
        periods: Oldest first. They tell a line that nobody crossed from one that was not there.
    """

    next_id: int = 0
    totals: dict[str, dict[str, StoredTotals]] = {}
    report: SourceStats = msgspec.field(default_factory=SourceStats)
    periods: tuple[CountPeriod, ...] = ()

    def add(
        self, objects: Objects, extras: dict[int, dict[str, Any]], totals: Sequence[CountTotals]
    ) -> None:
        """Take in the ids and totals of the source's next batch, which has frames."""
        ids = objects.tracker_id
        if ids is not None and len(ids := ids[ids >= 0]):
            self.note_id(int((ids % IDS_PER_TRACKER).max()))
        for extra in extras.values():
            # A rule may have dropped the object.
            for event in extra.get("events", ()):
                self.note_id(event.get("track_id"))
        self.note_totals(totals, -1)

    def note_id(self, track: object) -> None:
        if type(track) is int and track >= 0:
            self.next_id = max(self.next_id, track % IDS_PER_TRACKER + 1)

    def note_totals(self, totals: Sequence[CountTotals], frame: int) -> None:
        for own in totals:
            stored = StoredTotals(own.at(frame), own.options.points)
            self.totals.setdefault(own.options.KIND, {})[own.options.name] = stored

    def note_period(self, totals: Sequence[CountTotals], wall_time: float) -> bool:
        """Whether these lines and zones begin a new period."""
        lines, zones = (
            tuple(sorted(own.options.name for own in totals if kind == own.options.KIND))
            for kind in ("line", "zone")
        )
        if self.periods and (self.periods[-1].lines, self.periods[-1].zones) == (lines, zones):
            return False
        self.periods += (CountPeriod(round(wall_time, 3), lines, zones),)
        return True

    def counts_of(self, options: CountOptions) -> dict[str, float]:
        """What a new counter starts from: nothing if its points have moved, and nobody inside."""
        totals = self.totals.get(options.KIND, {}).get(options.name)
        if not totals or totals.points not in (None, options.points):
            return {}
        return {name: count for name, count in totals.counts.items() if name != "occupancy"}

    def final_stats(self) -> SourceStats:
        """Its part of a summary while it does not run."""
        stats = replace(self.report, state="ended", processed_per_second=0.0)
        if stats.status in ("waiting", "running"):
            stats.status = "partial" if stats.message else "ok"
        for kind, by_name in self.totals.items():
            setattr(stats, f"{kind}s", {name: totals.counts for name, totals in by_name.items()})
        return stats


class _Stored(msgspec.Struct):
    """A history's file. It covers `size` bytes of `file`. With `is_final`, no result came after."""

    format: int
    name: str
    history: CameraHistory
    file: str | None
    size: int
    is_final: bool


def history_folder(folder: OutputDir) -> Path:
    return folder.path / STATE_FOLDER / "cameras"


def _path(folder: OutputDir, name: str) -> Path:
    return history_folder(folder) / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"


def store_history(
    folder: OutputDir, name: str, history: CameraHistory, file: Path | None, size: int, final: bool
) -> None:
    """It covers `size` bytes of `file`. With `final`, no result will come after."""
    path = _path(folder, name)
    below = file.relative_to(folder.path).as_posix() if file else None
    content = msgspec.json.encode(_Stored(HISTORY_FORMAT, name, history, below, size, final))
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
    except OutputError as error:
        if not (is_disk_full(error) and path.exists() and len(content) <= _BLOCK_BYTES):
            raise
        # A full disk has room in the block that the file has, and a kill cannot tear one write.
        with writing(path), path.open("r+b", buffering=0) as old:
            old.write(content.ljust(os.fstat(old.fileno()).st_size))


def load_history(folder: OutputDir, name: str) -> CameraHistory:
    """For a source that is about to start. Raises OutputError."""
    stored = _read(folder, name)
    while True:
        history = _up_to_date(folder, stored) if stored else _from_records(folder, name)
        # Retention may have stored it meanwhile, and deleted records that were yet to be read.
        before, stored = stored, _read(folder, name)
        if stored == before or not (stored and stored.is_final):
            return history


@contextmanager
def keeping_totals(folder: OutputDir, name: str, records: str) -> Iterator[None]:
    """Around the deletion of a file of records that nobody writes. Raises OutputError."""
    stored = _read(folder, name)
    if not stored or (stored.file == records and not stored.is_final):
        history = load_history(folder, name)
        # Or the source has started meanwhile, and has stored a later one.
        if _read(folder, name) == stored:
            store = partial(store_history, folder, name, history, None, 0, True)
            try:
                store()
            except OutputError as error:
                if not is_disk_full(error) or (size_of(folder.path / records) or 0) < _ROOM_BYTES:
                    raise
                # Only the deletion can make room for it.
                yield
                return store()
    yield


def has_history(folder: OutputDir, name: str) -> bool:
    return os.path.lexists(_path(folder, name))


def latest_records(history_path: Path) -> tuple[str, str | None] | None:
    """Whose history that is, and the file of records that it last wrote. None if it is damaged."""
    with suppress(OutputError):
        if stored := read_versioned(history_path, _Stored, HISTORY_FORMAT):
            return stored.name, stored.file
    return None


def _read(folder: OutputDir, name: str) -> _Stored | None:
    return read_versioned(_path(folder, name), _Stored, HISTORY_FORMAT)


def _from_records(folder: OutputDir, name: str) -> CameraHistory:
    history, replayed, unread_bytes = CameraHistory(), list[Path](), 0
    room = _MAX_REPLAY_BYTES
    for path in reversed(folder.recordings(name)):
        size = size_of(path) or 0
        if room > 0:
            replayed.insert(0, path)
        else:
            unread_bytes += size
        room -= size
    for path in replayed:
        _replay(history, path, 0)
    history.next_id += min(unread_bytes // _MIN_OBJECT_BYTES, IDS_PER_TRACKER // 10)
    if unread_bytes:
        log.warning("%s: its totals go on from %s, and leave out older files", name, replayed[0])
    return history


def with_absent_cameras(folder: OutputDir, summary: RunSummary) -> RunSummary:
    """A summary that also covers the live sources of earlier runs."""
    reports = dict(summary.sources)
    present = {_path(folder, name) for name in reports}
    for path in sorted(set(history_folder(folder).glob("*.json")) - present):
        # One that is damaged is an error when its source is started.
        with suppress(OutputError):
            if stored := read_versioned(path, _Stored, HISTORY_FORMAT):
                reports[stored.name] = load_history(folder, stored.name).final_stats()
    return replace(summary, sources=reports)


def history_files(folder: OutputDir) -> list[Path]:
    return sorted(history_folder(folder).glob("*.json"))


def read_history(folder: OutputDir, path: Path) -> tuple[str, CameraHistory, bool] | None:
    """Its source's name, itself, and whether that source's run has ended. Raises OutputError."""
    stored = read_versioned(path, _Stored, HISTORY_FORMAT)
    return (stored.name, _up_to_date(folder, stored), stored.is_final) if stored else None


def _up_to_date(folder: OutputDir, stored: _Stored) -> CameraHistory:
    history = deepcopy(stored.history)
    if not stored.is_final:
        if stored.file:
            _replay(history, folder.path / stored.file, stored.size)
        history.next_id += IDS_SKIPPED_AFTER_CRASH
    return history


def _replay(history: CameraHistory, path: Path, start: int) -> None:
    def counts_of(kind: str, name: str, keys: tuple[str, ...]) -> dict[str, float]:
        by_name = history.totals.setdefault(kind, {})
        return by_name.setdefault(name, StoredTotals(dict.fromkeys(keys, 0))).counts

    frames = Counter[str]()
    with writing(path), suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        for record in filter(None, map(as_record, file)):
            frames.update(["frames", "failed" if record.error else "processed"])
            for found in record.objects:
                history.note_id(found.track_id)
            for event in record.events:
                history.note_id(event.get("track_id"))
                if isinstance(known := as_count_event(event), Cross):
                    counts_of("line", known.name, LineOptions.COUNTS)[known.direction] += 1
                elif known:
                    counts = counts_of("zone", known.name, ZoneOptions.COUNTS)
                    counts["occupancy"] = known.occupancy
                    counts["most"] = max(counts["most"], known.occupancy)
                    if isinstance(known, Enter):
                        counts["entered"] += 1
                    else:
                        counts["left"] += 1
                        counts["dwell_seconds"] += known.dwell_seconds
    for outcome, count in frames.items():
        setattr(history.report, outcome, getattr(history.report, outcome) + count)
