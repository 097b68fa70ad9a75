"""Records as JSON Lines, and the sink that writes those of files."""

import fcntl
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import msgspec

from ..errors import writing
from ..results import COLUMNS, Column, Result, encoder
from ..util.open_files import lock_while_open
from .base import ResultBatch, Sink, SinkSource
from .output_dir import OutputDir


def _omitted(column: Column) -> object:
    """The value for which a record leaves the column out. NaN comes to it as None."""
    return None if column.missing != column.missing else column.missing


_OMITTED = [_omitted(column) for column in COLUMNS.values()]
_Object = msgspec.defstruct(
    "_Object",
    [("id", int), *((column.key, Any, _omitted(column)) for column in COLUMNS.values())],
    gc=False,
    omit_defaults=True,
)


class _Record(msgspec.Struct, gc=False, omit_defaults=True):
    """One line. The order of the fields is that of the file."""

    source: str
    frame: int
    time: float
    width: int
    height: int
    objects: list[Any]
    attributes: Any = None
    segmentation: Any = None
    events: Any = None
    wall_time: float | None = None
    file: str | None = None
    watched: Any = None
    revision: int = 0
    params: Any = None
    error: str | None = None


def encode_lines(batch: ResultBatch) -> bytes:
    """One line for each frame. Each column is converted for all the frames at once."""
    spans = list(pairwise([0, *batch.ends]))
    columns: list[Iterable[Any]] = [chain(*[range(end - start) for start, end in spans])]
    for (name, column), omitted in zip(COLUMNS.items(), _OMITTED, strict=True):
        values = getattr(batch.objects, name)
        is_absent = not values if column.by_name else values is None
        columns.append(repeat(omitted) if is_absent else column.to_record(values))
    lines = list(map(_Object, *columns))
    source, size, extras = batch.source, (batch.width, batch.height), batch.extras
    wall_times = batch.wall_times
    return encoder.encode_lines(
        [
            _Record(
                source,
                batch.frames[index],
                round(batch.times[index], 6),
                *size,
                lines[start:end],
                wall_time=round(wall_times[index], 3) if wall_times else None,
                revision=batch.revision,
                params=batch.params,
                **extras.get(index, {}),
            )
            for index, (start, end) in enumerate(spans)
        ]
    )


def encode_result(result: Result) -> bytes:
    """Its record, as in a file of results but without the line's end."""
    further = "attributes", "segmentation", "events", "error", "file", "watched"
    extras = {name: value for name in further if (value := getattr(result, name))}
    where = result.source, [result.frame], [result.time], result.width, result.height
    batch = ResultBatch(*where, result.objects, [len(result.objects)], {0: extras}, result.revision)
    batch.wall_times = None if result.wall_time is None else [result.wall_time]
    return encode_lines(batch).rstrip()


class LineFile:
    """Appends whole lines or none. With `keep`, the file is first cut to so many bytes.

    `locking` first waits for a worker that was taken for dead, and still has the file.
    """

    def __init__(self, path: Path, keep: int | None = None, *, locking: bool = False) -> None:
        self.path = path
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(path, "a")
            if locking:
                fcntl.flock(self._file, fcntl.LOCK_EX)
            self.size = self._file.seek(0, os.SEEK_END)
            # Cutting even an empty file makes ext4 start writing it out when it is closed.
            if keep is not None and keep != self.size:
                self.size = self._file.truncate(keep)

    def hold(self) -> None:
        """Keep retention away until it is closed."""
        lock_while_open(self._file)

    def append(self, lines: bytes) -> None:
        content, written = memoryview(lines), 0
        try:
            while written < len(content):
                written += self._file.write(content[written:])
        except OSError:
            with writing(self.path):
                self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
                raise
        self.size += written

    def close(self) -> None:
        with writing(self.path):
            self._file.close()


class JsonlSink(Sink):
    """Writes files' records at once, under their unfinished names, so that checkpoints cover them.

    Args:
        live: Where live sources' records go.
        locking: Wait for any other process that is still writing a file's results.

    Attributes:
        label_counts: For each source that `expect` was told of, the objects written, by label.
    """

    def __init__(self, folder: OutputDir, live: Sink, *, locking: bool = False) -> None:
        self.label_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._folder, self._live, self._locking = folder, live, locking
        self._files: dict[str, LineFile] = {}
        self._kept_bytes: dict[str, int] = {}

    def expect(self, name: str, size: int, labels: dict[str, int]) -> None:
        """A source is about to start, with so many bytes and objects of its results kept."""
        self._kept_bytes[name], self.label_counts[name] = size, Counter(labels)

    def file(self, name: str) -> LineFile:
        """That of a source which is a file. A source that gives no result gets none."""
        if name not in self._files:
            path = self._folder.unfinished_path(name)
            self._files[name] = LineFile(path, self._kept_bytes[name], locking=self._locking)
        return self._files[name]

    def write(self, source: SinkSource, batch: ResultBatch) -> None:
        if source.is_live:
            self._live.write(source, batch)
        else:
            self.file(source.name).append(encode_lines(batch))
        if source.name in self._kept_bytes:
            self.label_counts[source.name].update(batch.objects.labels.tolist())

    def end(self, source: SinkSource) -> None:
        self._live.end(source)
        self._kept_bytes.pop(source.name, None)
        if file := self._files.pop(source.name, None):
            file.close()

    def close(self) -> None:
        try:
            self._live.close()
        finally:
            while self._files:
                self._files.popitem()[1].close()
