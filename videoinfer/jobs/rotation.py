"""The results of live sources: a new file for each source every so often, and none replaced."""

from __future__ import annotations

import glob
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import groupby

from ..errors import SettingsError
from ..media.names import utc_stamp
from ..outputs.jsonl import encode_lines
from ..results import Records, join_records
from .folder import LineFile, OutputFolder

# Each source is written once in this time. A write for every frame would cost too much of the GIL.
FLUSH_SECONDS = 0.5
# For one source. Past this the consumer waits for the disk, and so frames are dropped and counted.
_MOST_WAITING = 1000


@dataclass(slots=True, eq=False)
class _Output:
    waiting: deque[Records] = field(default_factory=deque)
    ended: bool = False
    period: float | None = None
    file: LineFile | None = None


class LiveResults:
    """Writes on a thread of its own. Files change at multiples of `seconds` in UTC.

    Attributes:
        writing_since: The `time.monotonic()` at which the write in hand began, if there is one.
    """

    def __init__(self, folder: OutputFolder, seconds: int) -> None:
        if seconds < 1:
            raise SettingsError(f"files cannot rotate every {seconds} seconds")
        self.writing_since: float | None = None
        self._folder = folder
        self._seconds = seconds
        self._outputs: dict[object, _Output] = {}
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def write(self, source: object, records: Records) -> None:
        """`source` tells apart two that had one name. The records must not change afterwards."""
        if not records.frames:
            return
        output = self._outputs.get(source) or self._add(source)
        while len(output.waiting) >= _MOST_WAITING:
            self.check()
            time.sleep(0.01)
        output.waiting.append(records)

    def _add(self, source: object) -> _Output:
        if not self._thread:
            self._thread = threading.Thread(target=self._work, name="videoinfer-write", daemon=True)
            self._thread.start()
        return self._outputs.setdefault(source, _Output())

    def end(self, source: object) -> None:
        if output := self._outputs.get(source):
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
        except Exception as error:
            self._error = error

    def _write_round(self) -> None:
        outputs, started = list(self._outputs.copy().items()), time.monotonic()
        for place, (source, output) in enumerate(outputs, 1):
            ended, self.writing_since = output.ended, time.monotonic()
            self._write_waiting(output)
            self.writing_since = None
            if ended:
                del self._outputs[source]
                self._close_file(output)
            # Spread out, since all at once would hold the GIL for a tenth of a second.
            self._closing.wait(started + FLUSH_SECONDS * place / len(outputs) - time.monotonic())
        if not outputs:
            self._closing.wait(FLUSH_SECONDS)

    def _close_file(self, output: _Output) -> None:
        if output.file:
            output.file.close()
            self._folder.tabulate(output.file.path)

    def _write_waiting(self, output: _Output) -> None:
        def kind(records: Records) -> tuple[float, int, int, int]:
            return _start(records) // self._seconds, records.width, records.height, records.revision

        waiting = [output.waiting.popleft() for _ in range(len(output.waiting))]
        for (period, *_), alike in groupby(waiting, kind):
            records = join_records(list(alike))
            if output.file is None or period != output.period:
                self._close_file(output)
                stamp = utc_stamp(_start(records))
                path = self._folder.finished_path(f"{records.source}.{stamp}")
                output.file, output.period = LineFile(path), period
            output.file.append(encode_lines(records))


def tabulate_recordings(folder: OutputFolder, camera: str | None = None) -> None:
    """A crash, or a stop in haste, leaves the last files of a run without their tables."""
    if folder.tables:
        names = "**/*" if camera is None else glob.escape(camera)
        for path in sorted(folder.path.glob(f"{names}.????????T??????Z.jsonl")):
            folder.tabulate(path)


def _start(records: Records) -> float:
    assert records.wall_times
    return records.wall_times[0]
