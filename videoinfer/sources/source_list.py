"""A list of sources, as a spreadsheet saves it."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Self

from ..errors import SettingsError, SourceError
from .names import check_name, name_key, printable, quoted
from .spec import Location, SourceSpec, locate_source

MAX_LIST_BYTES = 128 << 20
MAX_ROWS = 1_000_000
_MAX_TITLE_ROWS = 10

_SAVE_AS = 'save it as "CSV UTF-8"'
# A list with one column has no separator, so its commas and semicolons belong to the cells.
_NO_SEPARATOR = "\0"
# The starts of .xlsx, .ods and .numbers files, and of .xls files.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True, slots=True)
class SourceRow:
    """A file, folder or URL, with what the user said about it.

    Attributes:
        name: What its results are called. For a folder, the start of its files' names.
        line: Where it starts in its list.
    """

    location: Path | str = field(repr=False)
    name: str | None = None
    params: dict[str, str] = field(default_factory=dict)
    line: int = field(default=0, compare=False)


class _LineError(Exception):
    """A mistake after which a list cannot be read on, with its line."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass(frozen=True, repr=False)
class SourceList:
    """A CSV file with a `url` column. `name` is optional, and the rest are params.

    Attributes:
        name: Its path, for messages.
        rows: Those that have no fault.
        faults: What is wrong with the others, by line.
    """

    name: str
    text: str
    rows: list[SourceRow]
    faults: dict[int, str]

    @classmethod
    def read(cls, path: Location) -> Self:
        """Raises SettingsError only for a fault of the whole file."""
        file, name = Path(path), printable(os.fspath(path))
        text, rows, faults = _read_text(file, name), list[SourceRow](), dict[int, str]()
        try:
            rows.extend(_entries(text, file.absolute().parent, faults))
        except _LineError as error:
            faults[error.line] = str(error)
        if not rows and not faults:
            raise SettingsError(f"{name} lists no source")
        return cls(name, text, rows, faults)

    def require_no_fault(self, *, with_repeats: bool = False) -> None:
        if faults := self.faults | (self.repeats() if with_repeats else {}):
            raise SettingsError(f"{self.name}:{min(faults)}: {faults[min(faults)]}")

    def repeats(self) -> dict[int, str]:
        """By line, the rows that give another's source other params, and no name of its own."""
        first, faults = dict[Path | str, SourceRow](), {}
        for row in sorted(self.rows, key=lambda row: (not row.name, not row.params)):
            other = first.setdefault(row.location, row)
            if not row.name and row.params and row.params != other.params:
                faults[row.line] = (
                    f"line {other.line} has this url with different params: give each row a name"
                )
        return faults

    def lines_of(self, sources: Iterable[SourceSpec]) -> dict[str, int]:
        """By name, for those that `find_sources` has made of its rows, whose params they share."""
        lines = {id(row.params): row.line for row in self.rows}
        return {s.name: lines[id(s.params)] for s in sources if id(s.params) in lines}


def read_source_list(path: Location) -> list[SourceRow]:
    """Raises SettingsError for its first fault."""
    table = SourceList.read(path)
    table.require_no_fault()
    return table.rows


def _read_text(file: Path, name: str) -> str:
    if "://" in name:
        raise SettingsError("a list of sources must be a file on this machine, not a URL")
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_LIST_BYTES + 1)
    except OSError as error:
        raise SettingsError(f"cannot read the list {name}: {error.strerror}") from error
    if content.startswith(_WORKBOOKS):
        raise SettingsError(f"{name} is a workbook, not a list in text: {_SAVE_AS}")
    if len(content) > MAX_LIST_BYTES:
        raise SettingsError(f"{name} is over {MAX_LIST_BYTES >> 20} MiB, the limit for a list")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise SettingsError(f"{name}:{line}: the text is not UTF-8: {_SAVE_AS}") from None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its first line's number."""
    # StringIO would take four bytes for each character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8")
    # Strict, because a stray quote would otherwise swallow the rows below it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise _LineError(
            line, 'a cell that starts with " must end with one, and be short'
        ) from None


def _find_header(text: str) -> tuple[int, str]:
    """The line of the first row that has a cell `url`, and the separator that gives it one."""
    stated = re.match(r'"?sep=([^\s"\w]|\t)', text, re.IGNORECASE)
    start = text[: 1 << 20]
    found = []
    for separator in stated[1] if stated else (_NO_SEPARATOR, ",", ";", "\t"):
        with suppress(_LineError):
            for line, cells in islice(_rows(start, separator), _MAX_TITLE_ROWS + 1):
                if "url" in map(str.lower, cells):
                    found.append((line, separator, len(cells)))
                    break
    if not found:
        raise _LineError(
            1, f"there is no url column: start with headers such as url,name and {_SAVE_AS}"
        )
    return min(found, key=lambda header: (header[0], -header[2]))[:2]


def _entries(text: str, folder: Path, faults: dict[int, str]) -> Iterator[SourceRow]:
    """The rows that are fit. It enters the others in `faults`."""
    if not text.strip():
        return
    header_line, separator = _find_header(text)
    _check_length(text, separator, header_line)
    headers: list[str] = []
    lines_by_name: dict[str, int] = {}
    for line, cells in _rows(text, separator):
        try:
            if line == header_line:
                headers = _headers(cells)
            elif line < header_line:
                # A title may stand there, but a source that was sorted above them must not be lost.
                if any(re.search(r"://|\.\w*[A-Za-z]\w*$|\.26\d$", cell) for cell in cells):
                    raise SettingsError(f"this row is above the headers, on line {header_line}")
            else:
                entry = _entry(headers, cells, folder, line)
                if entry.name:
                    first = lines_by_name.setdefault(name_key(entry.name), line)
                    if first != line:
                        raise SettingsError(
                            f"the name {quoted(entry.name)} is also on line {first}; "
                            "names must differ by more than letter case"
                        )
                yield entry
        except (SettingsError, SourceError) as error:
            faults[line] = str(error)
            if line == header_line:
                return


def _check_length(text: str, separator: str, header_line: int) -> None:
    """Counting the rows is far cheaper than making their entries."""
    if text.count("\n") + text.count("\r") - text.count("\r\n") > MAX_ROWS:
        lines = (line for line, _ in _rows(text, separator) if line > header_line)
        if line := next(islice(lines, MAX_ROWS, None), None):
            raise _LineError(line, f"a list may have at most {MAX_ROWS:,} rows")


def _headers(cells: list[str]) -> list[str]:
    headers, seen = [cell.lower() for cell in cells], set()
    for header in filter(None, headers):
        if header in seen:
            raise SettingsError(f"two columns are called {quoted(header)}")
        seen.add(header)
    return headers


def _entry(headers: list[str], cells: list[str], folder: Path, line: int) -> SourceRow:
    params = {}
    for column, cell in enumerate(cells):
        if cell and column < len(headers) and headers[column]:
            params[headers[column]] = cell
        # pandas and R number the rows in a first column that has no header.
        elif cell and not (column == 0 and cell.isdigit()):
            raise SettingsError(
                f"cell {column + 1} has no header: add one, or put quotes around a cell that "
                "holds the separator"
            )
    if "url" not in params:
        raise SettingsError("the url cell is empty")
    url, name = params.pop("url"), params.pop("name", None)
    if "\n" in url:
        raise SettingsError("the url cell has several lines: give each source a row")
    return SourceRow(locate_source(url, folder), name and check_name(name), params, line)
