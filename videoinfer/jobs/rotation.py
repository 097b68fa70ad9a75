"""The results of live sources: a new file for each source every so often, and none replaced."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ..errors import SettingsError
from ..outputs.jsonl import encode_lines
from ..results import Records, join_records
from .folder import LineFile, OutputFolder

# A write for every frame would give up the GIL thousands of times a second.
FLUSH_SECONDS = 0.5


@dataclass(slots=True)
class _Period:
    number: float
    file: LineFile
    waiting: list[Records] = field(default_factory=list)
    since: float = 0.0


class LiveResults:
    """For one thread, which calls `flush` often. Files change at multiples of `seconds` in UTC."""

    def __init__(self, folder: OutputFolder, seconds: int) -> None:
        if seconds < 1:
            raise SettingsError(f"files cannot rotate every {seconds} seconds")
        self._folder = folder
        self._seconds = seconds
        self._periods: dict[object, _Period] = {}
        # Those with records that wait, the longest first.
        self._unflushed: dict[object, _Period] = {}

    def write(self, source: object, records: Records) -> None:
        """`source` tells apart two that had one name. The records must not change afterwards."""
        assert records.wall_times
        started, period = records.wall_times[0], self._periods.get(source)
        if period is None or started // self._seconds != period.number:
            self.end(source)
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(started))
            path = self._folder.finished_path(f"{records.source}.{stamp}")
            period = self._periods[source] = _Period(started // self._seconds, LineFile(path))
        if period.waiting and not period.waiting[-1].is_followed_by(records):
            self._flush(source)
        if not period.waiting:
            period.since, self._unflushed[source] = time.monotonic(), period
        period.waiting.append(records)

    def flush(self) -> None:
        """Write what has waited long enough."""
        due = time.monotonic() - FLUSH_SECONDS
        while self._unflushed:
            source = next(iter(self._unflushed))
            if self._unflushed[source].since > due:
                return
            self._flush(source)

    def _flush(self, source: object) -> None:
        if period := self._unflushed.pop(source, None):
            waiting, period.waiting = period.waiting, []
            period.file.append(encode_lines(join_records(waiting)))

    def end(self, source: object) -> None:
        if period := self._periods.pop(source, None):
            try:
                self._flush(source)
            finally:
                period.file.close()

    def close(self) -> None:
        for source in list(self._periods):
            self.end(source)
