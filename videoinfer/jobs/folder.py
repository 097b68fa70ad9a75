"""The output folder: one JSON Lines file for each source, and summary.json."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from ..cache import write_atomically
from ..errors import OutputError
from ..outputs.jsonl import encode_lines
from ..results import Records


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error


class OutputFolder:
    """Creating it only checks that nothing would be lost; `start` is the first to write."""

    def __init__(self, path: Path, source_names: Sequence[str], *, overwrite: bool) -> None:
        self._path = path
        self._summary_path = path / "summary.json"
        self._files: dict[str, io.FileIO] = {}
        with _writing(path):
            wanted = [self._summary_path, *map(self._results_path, source_names)]
            self._outdated = [file for file in wanted if file.exists()]
        if self._outdated and not overwrite:
            raise OutputError(
                f"{self._outdated[0]} exists. Choose another --out, or replace it with --overwrite."
            )

    def _results_path(self, source_name: str) -> Path:
        return self._path / f"{source_name}.jsonl"

    def start(self) -> None:
        with _writing(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            for file in self._outdated:
                file.unlink()

    def write(self, records: Records) -> None:
        """Append whole lines, or none. A source with no result gets no file."""
        file = self._files.get(records.source) or self._open(records.source)
        content, written = memoryview(encode_lines(records)), 0
        try:
            while written < len(content):
                written += file.write(content[written:])
        except OSError:
            with _writing(Path(file.name)):
                file.truncate(file.tell() - written)
                raise

    def close_source(self, source_name: str) -> None:
        if source_name in self._files:
            self._files.pop(source_name).close()

    def _open(self, source_name: str) -> io.FileIO:
        path = self._results_path(source_name)
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = self._files[source_name] = io.FileIO(path, "x")
        return file

    def finish(self, summary: dict[str, Any]) -> None:
        while self._files:
            self._files.popitem()[1].close()
        with _writing(self._summary_path):
            write_atomically(
                self._summary_path, msgspec.json.format(msgspec.json.encode(summary)) + b"\n"
            )
