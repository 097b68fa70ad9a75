"""The table of a traffic study, as CSV: counts, stays and speeds for each interval."""

import codecs
import csv
import logging
import os
import re
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

from ...errors import SettingsError, writing
from ...sinks.stored import StoredFrame
from ...sources.names import quoted
from ..intervals import DAY_SECONDS, Intervals
from ..inventory import FolderSource, Inventory, prepare_out
from .tally import CountRow, SourceTally

log = logging.getLogger(__name__)

HEADER = "start source kind name direction label count mean_seconds mean_kmh".split()
MAX_ROWS = 10_000_000
_MAX_INTERVAL_DAYS = 366
_MAX_NAMED_INTERVALS = 10
_SPREADSHEET_ROWS = 2**20 - 1
# Where a formula would start. Many locales split cells at semicolons, and ignore quotes then.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
# What it would show as another number, or as a date: 007, 1.10, 2E5, 1-2 and long numbers.
_NUMBER = re.compile(r"0\d+|\d{12,}|\d+(?:[.,]|[eE][+-]?)\d+|\d\d?(?:[-/.:]\d{1,4}){1,2}")


@lru_cache(maxsize=4096)
def _as_text(text: str) -> str:
    """With an apostrophe wherever a spreadsheet would see a formula, or would change a name."""
    return f"'{text}" if _NUMBER.fullmatch(text.strip()) else _FORMULA.sub("'", text)


def _rounded(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}".rstrip("0").rstrip(".")


class CountTable:
    """The counts of an output folder. Call `read`, then `write` or `save`, and `close`.

    Rows wait in a temporary file, so that memory holds one source's at most, and so that a table
    which is refused leaves no part of itself behind. It raises SettingsError and OutputError.

    Args:
        with_shares: Add the column `watched_share`.
    """

    def __init__(self, folder: Path, interval_seconds: float, *, with_shares: bool = False) -> None:
        seconds = round(interval_seconds)
        if abs(seconds - interval_seconds) > 1e-6 or not seconds:
            raise SettingsError("--interval takes whole seconds, from 1s")
        if seconds > _MAX_INTERVAL_DAYS * DAY_SECONDS:
            raise SettingsError(f"--interval is at most {_MAX_INTERVAL_DAYS}d")
        self._inventory = inventory = Inventory(folder)
        self.progress = inventory.progress
        self._intervals = {
            False: Intervals(seconds, None),
            True: Intervals(seconds, inventory.zone),
        }
        self._ranges = _time_ranges(inventory.sources)
        has_clock = any(source.has_clock for source in self._ranges)
        if has_clock and seconds > DAY_SECONDS and seconds % DAY_SECONDS:
            raise SettingsError("an --interval of over a day takes whole days, such as 2d")
        self._with_shares = with_shares
        self._rows = self._partly_watched = 0
        self._named_intervals: list[str] = []
        self._is_ascii, expected = True, 0
        for source, (first, last) in self._ranges.items():
            stats = source.stats
            series = 2 * len(stats.lines) + len(stats.zones) if stats else 1
            expected += int((last - first) / seconds) * series
            self._check_size(source, expected)
        with writing(Path(tempfile.gettempdir())):
            self._spool = tempfile.TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
        self._csv = csv.writer(self._spool)

    @staticmethod
    def prepare(out: Path) -> None:
        """Refuse a place that `save` must not write to, before any time is spent."""
        prepare_out(out, ".csv", ".txt")

    def _check_size(self, source: FolderSource, further_rows: int) -> None:
        if self._rows + further_rows > MAX_ROWS:
            first, last = map(self._intervals[source.has_clock].text, self._ranges[source])
            raise SettingsError(
                f"the table would have over {MAX_ROWS:,} rows, with {quoted(source.name)} from "
                f"{first} to {last}. Choose a longer --interval."
            )

    def read(self) -> None:
        with writing(Path(tempfile.gettempdir())):
            self._csv.writerow(HEADER + ["watched_share"] * self._with_shares)
            for source in self._inventory.sources:
                self._add(source)
            self._spool.flush()
        self._inventory.log_omissions()
        if not self._rows:
            advice = " Run with a --graph that has `track`, and `line` or `zone`."
            raise SettingsError(
                f"{self._inventory.folder} has no results of a line or a zone."
                + (advice if self._ranges else "")
            )
        if self._partly_watched:
            log.warning("%s", self._notice_of_parts())
        if self._rows > _SPREADSHEET_ROWS:
            log.warning("A spreadsheet cannot hold %s rows, and will cut them", f"{self._rows:,}")

    def _notice_of_parts(self) -> str:
        lines = [
            f"{self._partly_watched:,} interval(s) were watched only in part, "
            "and have only that part's counts:",
            *self._named_intervals,
        ]
        if unnamed := self._partly_watched - len(self._named_intervals):
            lines.append(f"and {unnamed:,} more")
        advice = "" if self._with_shares else "\n--watched-share adds a column that marks them."
        return "\n  ".join(lines) + advice

    def _add(self, source: FolderSource) -> None:
        omissions, intervals = self._inventory.omissions, self._intervals[source.has_clock]
        if not (source.files or (source.stats and source.stats.processed)):
            omissions.add("Sources that have no results", source.name)
        tally = SourceTally(source, intervals, partial(self._check_size, source))
        tally.read(self._inventory.records(source, StoredFrame))
        if source not in self._ranges:
            return
        for zone in tally.untracked:
            omissions.add("Zones without a tracker, which cannot count visits", zone)
        times = [*self._ranges[source], *tally.time_range()]
        first, last = self._ranges[source] = min(times), max(times)
        if not (series := tally.series()):
            return
        self._check_size(source, int((last - first) / intervals.seconds) * len(series))
        self._is_ascii &= all("".join(own).isascii() for own in [source.name, *series])
        for start, rows in tally.rows(first, last):
            self._add_interval(intervals.text(start), source.name, rows)

    def _add_interval(self, start: str, source: str, rows: list[CountRow]) -> None:
        for series, total, seconds, kmh, share in rows:
            cells = [start, *map(_as_text, (source, *series)), total]
            cells += _rounded(seconds, 2), _rounded(kmh, 1), f"{share:g}"
            self._csv.writerow(cells[: len(HEADER) + self._with_shares])
        self._rows += len(rows)
        if shares := [row.watched_share for row in rows if 0 < row.watched_share < 1]:
            self._partly_watched += 1
            if len(self._named_intervals) < _MAX_NAMED_INTERVALS:
                self._named_intervals.append(f"{quoted(source)} from {start}: {min(shares):.1%}")

    def write(self, file: BinaryIO) -> None:
        """As UTF-8."""
        self._spool.seek(0)
        while text := self._spool.read(1 << 16):
            file.write(text.encode())
        file.flush()

    def save(self, out: Path) -> None:
        """Whole or not at all."""
        with writing(out), tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
            with (path := Path(scratch, out.name)).open("wb") as file:
                # Without this mark Excel takes the file for one in the system's code page.
                file.write(b"" if self._is_ascii else codecs.BOM_UTF8)
                self.write(file)
                os.fsync(file.fileno())
            path.replace(out)

    def close(self) -> None:
        self._spool.close()


def _time_ranges(sources: list[FolderSource]) -> dict[FolderSource, tuple[float, float]]:
    """Cameras share one, so that each has blank rows for when only the others were watched."""
    ranges = {}
    for source in sources:
        if source.files:
            times = [*source.starts, source.last_seconds()]
            ranges[source] = min(times), max(times)
    if live := [time for source, own in ranges.items() if source.is_live for time in own]:
        ranges |= {source: (min(live), max(live)) for source in sources if source.is_live}
    return ranges
