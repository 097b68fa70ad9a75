"""Writes live sources' records, into a new file every so often, and their histories."""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import groupby

from ..config import RunConfig
from ..errors import OutputError, SettingsError, is_disk_full
from ..results import join_objects
from ..sources.names import quoted, utc_stamp
from ..stats import OUTCOMES
from ..util.threads import start_thread
from .base import ResultBatch, Sink, SinkSource
from .history import CameraHistory, load_history, store_history
from .jsonl import LineFile, encode_lines
from .output_dir import OutputDir
from .rotation import Rotation

log = logging.getLogger(__name__)

# Each camera is written once in this time. A write for every frame would cost too much of the GIL.
FLUSH_SECONDS = 0.5
# A thread that has just woken runs several times slower, until its caches are warm.
_CAMERAS_AT_ONCE = 8
# For one camera. Past this the consumer waits for the disk, and so frames are dropped and counted.
_MAX_WAITING_BATCHES = 1000
# How often a history is stored. See Note [Replaying results].
_HISTORY_SECONDS = 30.0
# How often a camera without results is asked whether it is down, for its history.
_FAULT_SECONDS = 2.0
# How often the log says that records are lost to a full disk.
_WARNING_SECONDS = 600.0
# A few records still fit into the last block of a file, which is no sign that there is room.
_LOSING_SECONDS = 10.0
# How long a source waits for a removed one of its name to be written out.
_HANDOVER_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class _Output:
    """One run of a live source. `history` and `processed` are as of what has been written."""

    source: SinkSource
    history: CameraHistory
    processed: int
    history_due: float = 0.0
    fault_due: float = 0.0
    graph: object = None
    waiting: deque[ResultBatch] = field(default_factory=deque)
    is_stored: bool = False
    ended: bool = False
    started: int = 0
    period: range = range(0)
    file: LineFile | None = None


class LiveJsonlSink(Sink):
    """Gathers live sources' records, and writes them on a thread of its own. It replaces no file.

    Args:
        on_error: Called with what has stopped that thread.
        outlasts_full_disk: Count the records that do not fit as `unwritten`, and go on.

    Attributes:
        writing_since: The `time.monotonic()` at which the write in hand began, if there is one.
    """

    def __init__(
        self,
        folder: OutputDir,
        config: RunConfig,
        on_error: Callable[[BaseException], None],
        *,
        outlasts_full_disk: bool = False,
    ) -> None:
        self.writing_since: float | None = None
        self._lost_at = -math.inf
        self._folder, self._rotation, self._on_error = folder, Rotation(config), on_error
        self._outlasts_full_disk, self._warning_due = outlasts_full_disk, 0.0
        self._outputs: dict[SinkSource, _Output] = {}
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_losing_records(self) -> bool:
        return time.monotonic() < self._lost_at + _LOSING_SECONDS

    def load_history(self, name: str) -> CameraHistory:
        """From which a source of this name goes on. Safe from any thread."""
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while any(source.name == name for source in self._outputs.copy()):
            if time.monotonic() > deadline:
                raise SettingsError(f"the source {quoted(name)} that was removed has yet to end")
            time.sleep(0.01)
        return load_history(self._folder, name)

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        """The batch must not change afterwards."""
        if not batch.frames:
            return
        output = self._outputs.get(source) or self._add(source)
        if not output.is_stored:
            # At once, so that the next run knows of a crash in which ids had been published.
            self._store_history(output)
        while len(output.waiting) >= _MAX_WAITING_BATCHES:
            if self._error:
                raise self._error
            time.sleep(0.01)
        output.waiting.append(batch)

    def watch(self, sources: Iterable[SinkSource]) -> None:
        """In the consumer loop: even one that gives no frame gets a history, which tells why.

        The writer's thread stores it, since a sync for each of many would cost the others frames.
        """
        for source in sources:
            if source not in self._outputs and not source.finalized:
                self._add(source)

    def _add(self, source: SinkSource) -> _Output:
        self._thread = self._thread or start_thread("write", self._work)
        output = _Output(source, deepcopy(source.history), source.history.report.processed)
        return self._outputs.setdefault(source, output)

    def end(self, source: SinkSource) -> None:
        if output := self._outputs.get(source):
            output.ended = True

    def close(self) -> None:
        """Write what is waiting. Raises, once, what has stopped the writing."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def _work(self) -> None:
        try:
            try:
                while not self._closing.is_set():
                    self._write_round()
                self._write_round()
                for output in list(self._outputs.values()):
                    self._store_history(output, is_final=True)
            finally:
                for output in list(self._outputs.values()):
                    self._close(output.file)
        except Exception as error:
            self._error = error
            self._on_error(error)

    def _write_round(self) -> None:
        outputs, started = list(self._outputs.copy().items()), time.monotonic()
        for place, (source, output) in enumerate(outputs, 1):
            ended, self.writing_since = output.ended, time.monotonic()
            self._write_waiting(output)
            self.writing_since = None
            if ended:
                self._store_history(output, is_final=True)
                self._close(output.file)
                del self._outputs[source]
            # Spread out, since all at once would hold the GIL for a tenth of a second.
            if place % _CAMERAS_AT_ONCE == 0 or place == len(outputs):
                due = started + FLUSH_SECONDS * place / len(outputs)
                self._closing.wait(due - time.monotonic())
        if not outputs:
            self._closing.wait(FLUSH_SECONDS)

    def _close(self, file: LineFile | None) -> None:
        if file:
            file.close()
            self._folder.announce(file.path)

    def _change_file(self, output: _Output, file: LineFile | None) -> None:
        # Retention takes a history that names a closed file for one that a crash has left.
        earlier, output.file = output.file, file
        try:
            self._store_history(output)
        finally:
            self._close(earlier)

    def _file_for(self, output: _Output, batch: ResultBatch) -> LineFile:
        rotation, file, second = self._rotation, output.file, int(_start(batch))
        # A file is named by its first second.
        may_end = rotation.has_retention and second > output.started
        if (
            not file
            or second not in output.period
            or (may_end and rotation.is_too_large(file.size))
        ):
            file = LineFile(self._folder.finished_path(f"{batch.source}.{utc_stamp(second)}"))
            file.hold()
            output.started, output.period = second, rotation.period(second)
            self._change_file(output, file)
        return file

    def _raise_unless_outlasted(self, error: OutputError) -> None:
        if not (self._outlasts_full_disk and is_disk_full(error)):
            raise error
        if time.monotonic() > self._warning_due:
            self._warning_due = time.monotonic() + _WARNING_SECONDS
            log.error("%s. Records are lost until there is room. Cameras and alerts go on.", error)

    def _write_waiting(self, output: _Output) -> None:
        period = output.period

        def kind(batch: ResultBatch) -> tuple[range, int, int, object]:
            nonlocal period
            if (second := int(_start(batch))) not in period:
                period = self._rotation.period(second)
            # A source's own params and drawings change without a new revision.
            graph = batch.revision, batch.params, [own.options for own in batch.totals]
            return period, batch.width, batch.height, graph

        waiting = [output.waiting.popleft() for _ in range(len(output.waiting))]
        if not waiting and time.monotonic() > output.fault_due:
            output.fault_due = time.monotonic() + _FAULT_SECONDS
            is_news = output.source.stats().message != output.history.report.message
            if is_news or not output.is_stored:
                self._store_history(output)
            if output.file and self._rotation.is_overdue(output.started):
                self._change_file(output, None)
        if waiting and output.file and not os.path.lexists(output.file.path):
            log.warning("%s has been deleted or moved, so a new file is begun", output.file.path)
            self._change_file(output, None)
        for (*_, graph), alike in groupby(waiting, kind):
            parts = list(alike)
            batch = _join(parts)
            try:
                self._file_for(output, batch).append(encode_lines(batch))
            except OutputError as error:
                self._raise_unless_outlasted(error)
                output.source.unwritten += len(batch.frames)
                self._lost_at = time.monotonic()
                # No replay would find their ids and totals.
                output.history_due = 0.0
            output.history.add(batch.objects, batch.extras, batch.totals)
            failed = sum(1 for index in batch.extras if batch.error(index))
            output.processed += len(batch.frames) - failed
            # A new graph may have moved a line, which no event would tell.
            is_new = output.history.note_period(batch.totals, _start(batch))
            if is_new or graph != output.graph or time.monotonic() > output.history_due:
                output.graph = graph
                self._store_history(output)

    def _store_history(self, output: _Output, *, is_final: bool = False) -> None:
        stats = output.history.report = output.source.stats()
        stats.processed = output.processed
        stats.frames = sum(getattr(stats, outcome) for outcome in OUTCOMES)
        path, size = (output.file.path, output.file.size) if output.file else (None, 0)
        try:
            store_history(self._folder, output.source.name, output.history, path, size, is_final)
            output.history_due = time.monotonic() + _HISTORY_SECONDS
        except OutputError as error:
            self._raise_unless_outlasted(error)
            output.history_due = 0.0
        output.is_stored = True


def _start(batch: ResultBatch) -> float:
    assert batch.wall_times
    return batch.wall_times[0]


def _join(parts: Sequence[ResultBatch]) -> ResultBatch:
    """Those of one live source, of one size and revision, end to end."""
    whole = replace(parts[-1], frames=[], times=[], ends=[], extras={})
    whole.objects, whole.wall_times = join_objects([part.objects for part in parts]), []
    for part in parts:
        start, first_row = len(whole.frames), whole.ends[-1] if whole.ends else 0
        if part.extras:
            whole.extras |= {start + index: extra for index, extra in part.extras.items()}
        whole.frames += part.frames
        whole.times += part.times
        whole.wall_times += part.wall_times or ()
        whole.ends += [first_row + end for end in part.ends]
    return whole
