"""The results of live sources: a new file for each source every so often, and none replaced."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import groupby

from ..errors import SettingsError
from ..runtime.history import OUTCOMES, CameraHistory
from ..runtime.live_source import LiveSource
from ..runtime.source import Source
from ..sinks.base import ResultBatch, join_records
from ..sinks.jsonl import encode_lines
from ..sinks.output_dir import LineFile, OutputDir
from ..sources.names import quoted, utc_stamp
from ..util.threads import start_thread
from .histories import load_history, store_history

log = logging.getLogger(__name__)

# Each source is written once in this time. A write for every frame would cost too much of the GIL.
FLUSH_SECONDS = 0.5
# For one source. Past this the consumer waits for the disk, and so frames are dropped and counted.
_MAX_WAITING = 1000
# How often a history is stored. See Note [Replaying results].
_HISTORY_SECONDS = 30.0
# How long a source waits for a removed one of its name to be written out.
_HANDOVER_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class _Output:
    """One run of a live source. `history` and `processed` are as of what has been written."""

    run: LiveSource
    history: CameraHistory
    processed: int
    history_due: float = 0.0
    revision: int | None = None
    waiting: deque[ResultBatch] = field(default_factory=deque)
    ended: bool = False
    period: float | None = None
    file: LineFile | None = None


class LiveResults:
    """Writes on a thread of its own. Files change at multiples of `seconds` in UTC.

    Attributes:
        writing_since: The `time.monotonic()` at which the write in hand began, if there is one.
    """

    def __init__(self, folder: OutputDir, seconds: int) -> None:
        if seconds < 1:
            raise SettingsError(f"files cannot rotate every {seconds} seconds")
        self.writing_since: float | None = None
        self._folder = folder
        self._seconds = seconds
        self._outputs: dict[Source, _Output] = {}
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def history(self, name: str) -> CameraHistory:
        """From which a source of this name goes on. Safe from any thread."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while any(run.name == name for run in self._outputs.copy()):
            if time.monotonic() > deadline:
                raise SettingsError(f"the source {quoted(name)} that was removed has yet to end")
            time.sleep(0.01)
        return load_history(self._folder, name)

    def write(self, run: Source, records: ResultBatch) -> None:
        """The records must not change afterwards."""
        if not records.frames:
            return
        output = self._outputs.get(run) or self._add(run)
        while len(output.waiting) >= _MAX_WAITING:
            self.check()
            time.sleep(0.01)
        output.waiting.append(records)

    def _add(self, run: Source) -> _Output:
        assert isinstance(run, LiveSource)
        if not self._thread:
            self._thread = start_thread("write", self._work)
        output = _Output(run, deepcopy(run.earlier), run.earlier.report.get("processed", 0))
        # At once, so that the next run knows of a crash in which ids had been published.
        self._store_history(output)
        return self._outputs.setdefault(run, output)

    def end(self, run: Source) -> None:
        if output := self._outputs.get(run):
            output.ended = True

    def check(self) -> None:
        """Raises what stopped the writing."""
        if self._error:
            raise self._error

    def close(self) -> None:
        """Write what is waiting."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        self.check()

    def _work(self) -> None:
        try:
            try:
                while not self._closing.is_set():
                    self._write_round()
                self._write_round()
            finally:
                for output in list(self._outputs.values()):
                    self._close_file(output)
            for output in list(self._outputs.values()):
                self._store_history(output, is_final=True)
        except Exception as error:
            self._error = error

    def _write_round(self) -> None:
        outputs, started = list(self._outputs.copy().items()), time.monotonic()
        for place, (source, output) in enumerate(outputs, 1):
            ended, self.writing_since = output.ended, time.monotonic()
            self._write_waiting(output)
            self.writing_since = None
            if ended:
                self._close_file(output)
                self._store_history(output, is_final=True)
                del self._outputs[source]
            # Spread out, since all at once would hold the GIL for a tenth of a second.
            self._closing.wait(started + FLUSH_SECONDS * place / len(outputs) - time.monotonic())
        if not outputs:
            self._closing.wait(FLUSH_SECONDS)

    def _close_file(self, output: _Output) -> None:
        if output.file:
            output.file.close()
            self._folder.tabulate(output.file.path)

    def _write_waiting(self, output: _Output) -> None:
        def kind(records: ResultBatch) -> tuple[float, int, int, int]:
            return _start(records) // self._seconds, records.width, records.height, records.revision

        waiting = [output.waiting.popleft() for _ in range(len(output.waiting))]
        if waiting and output.file and not os.path.lexists(output.file.path):
            log.warning("%s has been deleted or moved, so a new file is begun", output.file.path)
            output.period = None
        for (period, *_, revision), alike in groupby(waiting, kind):
            parts = list(alike)
            records = join_records(parts)
            records.tallies = parts[-1].tallies
            if output.file is None or period != output.period:
                self._close_file(output)
                stamp = utc_stamp(_start(records))
                path = self._folder.finished_path(f"{records.source}.{stamp}")
                output.file, output.period = LineFile(path), period
                self._store_history(output)
            output.file.append(encode_lines(records))
            output.history.add(records)
            failed = sum(1 for index in records.extras if records.error(index))
            output.processed += len(records.frames) - failed
            # A new graph may have moved a line, which no event would tell.
            if revision != output.revision or time.monotonic() > output.history_due:
                output.revision = revision
                self._store_history(output)

    def _store_history(self, output: _Output, *, is_final: bool = False) -> None:
        report = output.run.report() | {"processed": output.processed}
        output.history.report = report | {"frames": sum(report[key] for key in OUTCOMES)}
        path, size = (output.file.path, output.file.size) if output.file else (None, 0)
        store_history(self._folder, output.run.name, output.history, path, size, is_final=is_final)
        output.history_due = time.monotonic() + _HISTORY_SECONDS


def tabulate_recordings(folder: OutputDir, camera: str | None = None) -> None:
    """A crash, or a stop in haste, leaves the last files of a run without their tables."""
    if folder.tables:
        for path in folder.recordings(camera):
            folder.tabulate(path)


def _start(records: ResultBatch) -> float:
    assert records.wall_times
    return records.wall_times[0]
