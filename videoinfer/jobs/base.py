"""What a job does with its output folder, whichever processes read the sources."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..sinks.output_dir import OutputDir
from ..sources.spec import SourceSpec
from .brief import Brief
from .checkpoint_store import SourceEntry
from .ending import finish_tables
from .histories import load_history, with_absent_cameras
from .resume_plan import ResumePlan
from .rotation import FLUSH_SECONDS, tabulate_recordings
from .tables import ParquetSink


class FolderJob(ABC):
    """`start`, `finish`, `close`. If nothing can run, `start` raises and leaves the folder alone.

    Args:
        notes: Further fields for the summary.
    """

    def __init__(
        self,
        sources: Sequence[SourceSpec],
        brief: Brief,
        *,
        overwrite: bool = False,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        assert brief.out
        self._brief = brief
        self._cameras = [source for source in sources if source.is_live]
        self._folder = OutputDir(brief.out)
        self._folder.tables = ParquetSink(self.stop) if brief.parquet else None
        files = [source for source in sources if not source.is_live]
        self._agenda = ResumePlan(files, self._folder, overwrite=overwrite)
        self._notes = dict(notes or {})
        self._check_due = 0.0

    def start(self) -> None:
        try:
            self._agenda.claim()
            self._start()
            if self._cameras:
                tabulate_recordings(self._folder)
        except BaseException:
            self.close()
            raise

    def _camera_entry(self, name: str, graph: str = "") -> SourceEntry:
        return SourceEntry(name, b"", graph, history=load_history(self._folder, name))

    def _hold_folder(self) -> None:
        """Call it often. A job with cameras outlasts the deletion of its folder."""
        if self._cameras and time.monotonic() > self._check_due:
            self._check_due = time.monotonic() + FLUSH_SECONDS
            self._agenda.renew()

    def _write_summary(self) -> None:
        self._folder.write_summary(with_absent_cameras(self._folder, self.summary()))

    @abstractmethod
    def _start(self) -> None:
        """Have the agenda decide and begin, and set its sources going."""

    @abstractmethod
    def finish(self) -> None:
        """Write results until every source has ended, and then the summary, whatever happens.

        Batches may still be running when it returns; `close` waits for them.
        """

    @abstractmethod
    def stop(self) -> None:
        """Make `finish` return after the write in hand. Safe in a signal handler."""

    def close(self) -> None:
        finish_tables(self._folder, lambda: True)
        self._agenda.close()

    @property
    def source_names(self) -> list[str]:
        """This job's own. The summary also has those of earlier jobs in the folder."""
        return [source.name for source in (*self._agenda.sources, *self._cameras)]

    @property
    @abstractmethod
    def label_counts(self) -> Mapping[str, Counter[str]]:
        """For each source, how many objects of each label have been written."""

    @abstractmethod
    def progress(self) -> tuple[float | None, int]:
        """The share of the files that is done, and the frames written. Safe from any thread."""

    @abstractmethod
    def summary(self) -> dict[str, Any]: ...
