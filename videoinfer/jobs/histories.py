"""The histories of an output folder's live sources, each in a file of its own.

Note [Replaying results]: a history is stored only now and then, with the length that its source's
file of results had. After a crash, what that file has gained is added to it. So totals agree with
the records on the disk, and no event costs a write of its own.
"""

from __future__ import annotations

import hashlib
import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ..analytics.figures import LineOptions, ZoneOptions
from ..errors import OutputError, writing
from ..runtime.history import IDS_A_TRACKER, IDS_SKIPPED_AFTER_CRASH, CameraHistory, Totals
from ..sinks.output_dir import OutputDir, read_versioned, size_of
from ..util.cache import write_atomically
from .checkpoint_store import STATE_FOLDER

log = logging.getLogger(__name__)

HISTORY_FORMAT = 1
# Of a source that has results but no history, so that months of them do not hold up a start.
_MAX_REPLAY_BYTES = 256 * 2**20
# An object with a track id takes more than this in a record.
_MIN_OBJECT_BYTES = 64


class _Stored(msgspec.Struct):
    """`history` covers `size` bytes of `file`. With `is_final`, no result came after it."""

    format: int
    name: str
    history: CameraHistory
    file: str | None
    size: int
    is_final: bool


def _folder_of(folder: OutputDir) -> Path:
    return folder.path / STATE_FOLDER / "cameras"


def _path(folder: OutputDir, name: str) -> Path:
    return _folder_of(folder) / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"


def store_history(
    folder: OutputDir,
    name: str,
    history: CameraHistory,
    file: Path | None = None,
    size: int = 0,
    *,
    is_final: bool = False,
) -> None:
    path = _path(folder, name)
    below = file.relative_to(folder.path).as_posix() if file else None
    content = msgspec.json.encode(_Stored(HISTORY_FORMAT, name, history, below, size, is_final))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def load_history(folder: OutputDir, name: str) -> CameraHistory:
    """For a source that is about to start. Raises OutputError."""
    if stored := read_versioned(_path(folder, name), _Stored, HISTORY_FORMAT):
        return _up_to_date(folder, stored)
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
    history.next_id += min(unread_bytes // _MIN_OBJECT_BYTES, IDS_A_TRACKER // 10)
    if unread_bytes:
        log.warning("%s: its totals go on from %s, and leave out older files", name, replayed[0])
    return history


def with_absent_cameras(folder: OutputDir, summary: dict[str, Any]) -> dict[str, Any]:
    """A summary that also covers the live sources of earlier runs."""
    reports = dict(summary["sources"])
    present = {_path(folder, name) for name in reports}
    for path in sorted(set(_folder_of(folder).glob("*.json")) - present):
        # One that is damaged is an error when its source is started.
        with suppress(OutputError):
            if stored := read_versioned(path, _Stored, HISTORY_FORMAT):
                reports[stored.name] = _up_to_date(folder, stored).final_report()
    return summary | {"sources": reports}


def _up_to_date(folder: OutputDir, stored: _Stored) -> CameraHistory:
    history = stored.history
    if not stored.is_final:
        if stored.file:
            _replay(history, folder.path / stored.file, stored.size)
        history.next_id += IDS_SKIPPED_AFTER_CRASH
    return history


def _replay(history: CameraHistory, path: Path, start: int) -> None:
    from ..sinks.stored import Cross, Enter, as_figure_event, as_record

    def counts_of(kind: str, name: str, keys: tuple[str, ...]) -> dict[str, float]:
        by_name = history.totals.setdefault(kind, {})
        return by_name.setdefault(name, Totals(dict.fromkeys(keys, 0))).counts

    frames = Counter[str]()
    with writing(path), suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        for record in filter(None, map(as_record, file)):
            frames.update(["frames", "failed" if record.error else "processed"])
            for found in record.objects:
                history.note_id(found.track_id)
            for event in record.events:
                history.note_id(event.get("track_id"))
                if isinstance(known := as_figure_event(event), Cross):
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
    history.report |= {key: history.report.get(key, 0) + count for key, count in frames.items()}
