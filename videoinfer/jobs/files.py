"""The results of a job's files: written under an unfinished name, and entered in the ledger."""

from __future__ import annotations

from collections import Counter, deque
from typing import Any

from msgspec.structs import replace

from ..runtime.file_source import FileSource
from ..runtime.source import STOPPED, Delivery
from ..sinks.jsonl import encode_lines
from ..sinks.output_dir import LineFile, OutputDir
from .checkpoint_store import SourceEntry
from .encryption import encrypt
from .keeper import CheckpointWriter

# The last frames of a file that is still being written may be incomplete or out of order.
_UNSETTLED_FRAMES = 32
_RECENT_CHECKPOINTS = 8


class FileResults:
    """
    Args:
        locking: Wait for any other process that is still writing a file's results.
    """

    def __init__(self, folder: OutputDir, keeper: CheckpointWriter, *, locking: bool) -> None:
        self._folder = folder
        self._keeper = keeper
        self._locking = locking
        self._files: dict[str, LineFile] = {}
        self._entries: dict[str, SourceEntry] = {}
        self._recent: dict[str, deque[SourceEntry]] = {}

    def expect(self, entry: SourceEntry) -> None:
        """A file is about to be read from where this entry leaves off."""
        self._entries[entry.name] = entry

    def write(self, run: FileSource, delivery: Delivery, labels: Counter[str]) -> None:
        """`labels` are all that the file has had, and gain those of these records."""
        records = delivery.records
        assert records
        file = self._files.get(run.name) or self._open(run.name)
        file.append(encode_lines(records))
        run.count(records, 0, len(records.frames))
        labels.update(records.objects.labels.tolist())
        # From one at the end, a file that has grown would give nothing more.
        if delivery.checkpoint and not delivery.checkpoint.bookmark.ended:
            checkpoint = encrypt(run.with_errors(delivery.checkpoint), run.source.params)
            counts = checkpoint.counts
            report = run.report() | {
                "status": "partial",
                "message": f"{run.name}: {STOPPED}",
                "frames": counts.entered + counts.skipped + checkpoint.bookmark.lost,
                "failed": counts.errors + checkpoint.bookmark.lost,
                "skipped": counts.skipped,
            }
            entry = self._keep(run, file.size, labels, checkpoint=checkpoint, report=report)
            self._recent.setdefault(run.name, deque(maxlen=_RECENT_CHECKPOINTS)).append(entry)

    def end(self, run: FileSource, labels: Counter[str]) -> None:
        """Call when it has settled. A source that gave no result gets no file."""
        recent, report = self._recent.pop(run.name, ()), run.report()
        settled = [e for e in recent if e.report["frames"] <= report["frames"] - _UNSETTLED_FRAMES]
        point = settled[-1] if settled else self._entries[run.name]
        if is_whole(run):
            file = self._files.get(run.name) or self._open(run.name)
            ending = {"finished": True, "checkpoint": None, "report": report}
            self._keep(run, file.size, labels, resume_point=point.checkpoint and point, **ending)
        elif run.status == "failed" and not point.checkpoint:
            # For `videoinfer report`: this run's summary may come late, never, or be replaced.
            self._keeper.keep(replace(point, report=report))
        elif recent:
            self._keeper.keep(point)
        del self._entries[run.name]
        if run.name in self._files:
            self._files.pop(run.name).close()

    def _open(self, name: str) -> LineFile:
        path, size = self._folder.unfinished_path(name), self._entries[name].size
        return self._files.setdefault(name, LineFile(path, size, locking=self._locking))

    def _keep(
        self, run: FileSource, size: int, labels: Counter[str], **changes: Any
    ) -> SourceEntry:
        changes |= {"size": size, "stamp": run.stamp, "labels": dict(labels)}
        entry = replace(self._entries[run.name], **changes)
        self._keeper.keep(entry)
        return entry

    def close(self) -> None:
        """Raises OutputError, once, if some progress could not be stored."""
        self._keeper.close()
        while self._files:
            self._files.popitem()[1].close()
        error, self._keeper.error = self._keeper.error, None
        if error:
            raise error


def is_whole(run: FileSource) -> bool:
    """Whether a file that has settled will be entered as finished."""
    return run.finished and run.consumed > 0
