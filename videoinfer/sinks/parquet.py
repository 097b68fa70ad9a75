"""JSON Lines results as a Parquet table, with one row for each object.

Arrow parses, reshapes and writes without the GIL, which the job beside it needs. Python touches
single objects only for `attributes` and `params`, whose shapes no fixed schema can hold.
"""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from ..errors import OutputError, is_disk_full
from ..util.threads import start_thread
from .base import Sink
from .live_files import parse_path
from .output_dir import OutputDir, table_path
from .stored import text_in

log = logging.getLogger(__name__)

TABLE_FORMAT = 1
_FORMAT_KEY, _SIZE_KEY = b"videoinfer.format", b"videoinfer.jsonl_bytes"
_POLL_SECONDS = 0.05
# How long the last tables may take after a stop.
_STOP_SECONDS = 0.5
# Of JSON for one row group. It bounds the memory, and the time that a stop takes.
_BLOCK_BYTES = 4 << 20

# Made now, since Arrow's first conversion imports pandas, which would hold up a running job.
_FALSE, _ZERO = pa.scalar(False), pa.scalar(0, pa.int32())

_CORNERS = "x0", "y0", "x1", "y1"
_POINT = pa.struct(dict.fromkeys(("x", "y", "score"), pa.float64()))
_OBB = pa.struct(dict.fromkeys(("cx", "cy", "width", "height", "radians"), pa.float64()))
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "frame": pa.int64(),
        "time": pa.float64(),
        "wall_time": pa.timestamp("ms", "UTC"),
        "width": pa.int32(),
        "height": pa.int32(),
        "id": pa.int32(),
        **dict.fromkeys(_CORNERS, pa.float64()),
        "label": pa.string(),
        "class_id": pa.int32(),
        "score": pa.float64(),
        "model": pa.string(),
        "track_id": pa.int64(),
        "predicted": pa.bool_(),
        "parent": pa.int32(),
        "zones": pa.list_(pa.string()),
        "keypoints": pa.list_(_POINT),
        "mask": pa.struct({"size": pa.list_(pa.int32()), "counts": pa.string()}),
        "attributes": pa.string(),
        "revision": pa.int32(),
        "params": pa.string(),
        "obb": _OBB,
        "text": pa.string(),
        "speed_kmh": pa.float64(),
        "file": pa.string(),
    }
)


def _as_in_table(names: str) -> dict[str, pa.DataType]:
    return {name: SCHEMA.field(name).type for name in names.split()}


_OBJECT = pa.struct(
    _as_in_table("id label class_id score model track_id predicted parent zones mask speed_kmh")
    | dict.fromkeys(("box", "obb"), pa.list_(pa.float64()))
    | {"keypoints": pa.list_(pa.list_(pa.float64()))}
)
_RECORD = pa.schema(
    _as_in_table("source file frame time width height revision")
    | {"wall_time": pa.float64(), "objects": pa.list_(_OBJECT)}
)


class _FreeObject(msgspec.Struct, gc=False):
    """The part of an object that Arrow cannot parse."""

    attributes: msgspec.Raw = msgspec.Raw()


class _FreeRecord(msgspec.Struct, gc=False):
    """What Arrow cannot parse, and enough else to tell a record from other JSON."""

    source: str
    frame: int
    objects: list[_FreeObject]
    params: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_FreeRecord).decode


class ParquetSink(Sink):
    """Makes a table of each JSON Lines file of a folder once that is finished, on its own thread.

    Args:
        on_error: Called once, when `close` has something to raise. No more tables are made then.
        is_stopped: Once it is true, `close` gives up soon.
    """

    def __init__(
        self, folder: OutputDir, on_error: Callable[[], None], is_stopped: Callable[[], bool]
    ) -> None:
        self._on_error, self._is_stopped = on_error, is_stopped
        self._error: Exception | None = None
        self._waiting = queue.SimpleQueue[Path | None]()
        self._unmade: set[Path] = set()
        self._has_warned = False
        self._giving_up = threading.Event()
        self._thread = start_thread("parquet", self._work)
        folder.on_finished = self._waiting.put

    def close(self) -> None:
        """Wait for the tables. Raises OutputError, once, if one could not be written."""
        self._waiting.put(None)
        deadline = math.inf
        while self._thread.is_alive():
            self._thread.join(_POLL_SECONDS)
            if self._is_stopped():
                deadline = min(deadline, time.monotonic() + _STOP_SECONDS)
            if time.monotonic() > deadline:
                self._giving_up.set()
        error, unmade, self._error, self._unmade = self._error, len(self._unmade), None, set()
        if error:
            raise error
        if unmade:
            log.warning(
                "There was no time for %d table(s). The next run with --parquet makes them.", unmade
            )

    def _work(self) -> None:
        while path := self._waiting.get():
            try:
                # Once stopped, there is no time to open the tables of a large folder.
                done = _is_older_than_table(path) if self._giving_up.is_set() else self._make(path)
            except Exception as error:
                # A camera's table can be made later, so it is no reason to stop.
                if is_disk_full(error) and parse_path(path.name):
                    if not self._has_warned:
                        log.warning("%s. The next start makes the missing tables.", error)
                    self._has_warned = True
                    continue
                self._error = error
                self._on_error()
                return
            self._unmade.discard(path) if done else self._unmade.add(path)

    def _make(self, path: Path) -> bool:
        """False if it was stopped."""
        table = table_path(path)
        # Not a random name, so that the next run replaces what a crash has left.
        unfinished = table.with_name(f"{table.name}.part")
        try:
            with path.open("rb") as jsonl:
                size = os.fstat(jsonl.fileno()).st_size
                if _is_older_than_table(path) and is_table_of(table, size):
                    return True
                if not holds_records(jsonl):
                    log.warning("%s gets no table, since it does not start with a record", path)
                    return True
                if not write_table(jsonl, size, unfinished, self._giving_up.is_set):
                    return False
            with unfinished.open("r+b", buffering=0) as file:
                os.fsync(file.fileno())
            unfinished.replace(table)
        except OSError as error:
            # Old results may be cleared away while a server runs.
            if os.path.lexists(path):
                cause = os.strerror(error.errno) if error.errno else error
                raise OutputError(f"cannot write {table}: {cause}") from error
        except ValueError as error:
            raise OutputError(f"cannot write {table}: {path.name} is damaged ({error})") from error
        finally:
            with suppress(OSError):
                unfinished.unlink()
        return True


def _is_older_than_table(jsonl_path: Path) -> bool:
    try:
        return jsonl_path.stat().st_mtime_ns <= table_path(jsonl_path).stat().st_mtime_ns
    except OSError:
        return False


def is_table_of(table: Path, jsonl_bytes: int) -> bool:
    """Whether it is whole, no older than this format, and made from a file of that size."""
    try:
        with pa.OSFile(os.fsencode(table)) as file:
            schema = pq.read_schema(file)
        notes = schema.metadata or {}
        # A format may gain columns, and a folder's tables can be read as one only if all have them.
        version = int(notes[_FORMAT_KEY]), len(schema)
        return version >= (TABLE_FORMAT, len(SCHEMA)) and int(notes[_SIZE_KEY]) == jsonl_bytes
    except (OSError, KeyError, ValueError):
        return False


def holds_records(jsonl: BinaryIO) -> bool:
    """False for another program's file. A crash can leave one with no whole line at all."""
    first = jsonl.readline()
    jsonl.seek(0)
    return not first.endswith(b"\n") or _is_record(first)


def write_table(jsonl: BinaryIO, size: int, table: Path, stopped: Callable[[], bool]) -> bool:
    """Convert a file of `size` bytes. False if it was stopped, when the table lacks rows."""
    notes = {_FORMAT_KEY: str(TABLE_FORMAT), _SIZE_KEY: str(size)}
    damaged = 0
    with (
        pa.OSFile(os.fsencode(table), "wb") as file,
        pq.ParquetWriter(file, SCHEMA.with_metadata(notes), compression="zstd") as writer,
    ):
        for block in _blocks(jsonl, size):
            if stopped():
                return False
            rows, left_out = object_rows(block)
            damaged += left_out
            if rows.num_rows:
                writer.write_table(rows)
    if damaged:
        log.warning("%s: its table leaves out %d damaged line(s)", jsonl.name, damaged)
    return True


def object_rows(block: bytes) -> tuple[pa.Table, int]:
    """For lines of records: their objects, and how many of the lines are damaged."""
    try:
        return _rows(block), 0
    except ValueError:
        lines = [line for line in block.splitlines() if line.strip()]
        whole = [line for line in lines if _is_record(line)]
        return _rows(b"\n".join(whole)) if whole else SCHEMA.empty_table(), len(lines) - len(whole)


def _blocks(jsonl: BinaryIO, size: int) -> Iterator[bytes]:
    """Of whole lines. An unfinished last one comes alone, so that it spoils no others."""
    start = 0
    while start < size:
        # The end is found first, since joining two reads would copy them under the GIL.
        end = min(size, jsonl.seek(start + _BLOCK_BYTES) + len(jsonl.readline()))
        jsonl.seek(start)
        block, start = jsonl.read(end - start), end
        whole = block.rfind(b"\n") + 1
        yield from filter(None, (block[:whole], block[whole:]))


def _is_record(line: bytes) -> bool:
    try:
        _decode(line)
    except ValueError:
        return False
    return True


def _rows(block: bytes) -> pa.Table:
    records = pyarrow.json.read_json(
        pa.BufferReader(block),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
        pyarrow.json.ParseOptions(explicit_schema=_RECORD, unexpected_field_behavior="ignore"),
    )
    lists = records["objects"].combine_chunks()
    owners, objects = lists.value_parent_indices(), lists.flatten()
    frames = records.drop_columns("objects").take(owners)
    columns = dict(zip(frames.column_names, frames.columns, strict=True))
    columns |= {field.name: objects.field(field.name) for field in _OBJECT}
    columns |= zip(_CORNERS, _elements(columns["box"], 4), strict=True)

    points = columns["keypoints"]
    fields = pa.StructArray.from_arrays(_elements(points.values, 3), fields=list(_POINT))
    columns["keypoints"] = pa.ListArray.from_arrays(points.offsets, fields, mask=points.is_null())
    obb = columns["obb"]
    columns["obb"] = pa.StructArray.from_arrays(
        _elements(obb, 5), fields=list(_OBB), mask=obb.is_null()
    )
    columns["wall_time"] = pc.round(pc.multiply(columns["wall_time"], 1000.0)).cast(pa.int64())
    # The JSON omits these where they are false and 0. As nulls, `NOT predicted` would match no row.
    columns["predicted"] = columns["predicted"].fill_null(_FALSE)
    columns["revision"] = columns["revision"].fill_null(_ZERO)

    columns |= dict.fromkeys(("attributes", "params", "text"), pa.nulls(len(objects), pa.string()))
    if _matches(block, '"(attributes|params)"'):
        # By line, since one call for the whole block would keep the GIL from the job meanwhile.
        free = [_decode(line) for line in block.splitlines() if line.strip()]
        columns["params"] = _texts([record.params for record in free]).take(owners)
        attributes = [own.attributes for record in free for own in record.objects]
        columns["attributes"] = _texts(attributes)
        if _matches(block, r'"text"\s*:'):
            columns["text"] = pa.array(list(map(text_in, attributes)), pa.string())
    return pa.table([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def _elements(lists: pa.Array, count: int) -> list[pa.Array]:
    return [pc.list_element(lists, place) for place in range(count)]


def _matches(block: bytes, pattern: str) -> bool:
    """As `re` would tell, but without the GIL."""
    whole = pa.array([block], pa.large_binary())
    return bool(pc.match_substring_regex(whole, pattern)[0].as_py())


def _texts(values: list[msgspec.Raw]) -> pa.Array:
    return pa.array([bytes(value) or None for value in values], pa.string())
