"""JSON Lines results as a Parquet table, with one row for each object.

Arrow parses, reshapes and writes without the GIL, which the job beside it needs. Python touches
single objects only for `attributes` and `params`, whose shapes no fixed schema can hold.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

log = logging.getLogger(__name__)

TABLE_FORMAT = 1
_FORMAT_KEY, _SIZE_KEY = b"videoinfer.format", b"videoinfer.jsonl_bytes"
# Of JSON for one row group. It bounds the memory, and the time that a stop takes.
_BLOCK_BYTES = 4 << 20

# Made now, since Arrow's first conversion imports pandas, which would hold up a running job.
_FALSE, _ZERO = pa.scalar(False), pa.scalar(0, pa.int32())

_CORNERS = "x0", "y0", "x1", "y1"
_POINT = pa.struct(dict.fromkeys(("x", "y", "score"), pa.float64()))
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
    }
)


def _as_in_table(names: str) -> dict[str, pa.DataType]:
    return {name: SCHEMA.field(name).type for name in names.split()}


_OBJECT = pa.struct(
    _as_in_table("id label class_id score model track_id predicted parent zones mask")
    | {"box": pa.list_(pa.float64()), "keypoints": pa.list_(pa.list_(pa.float64()))}
)
_RECORD = pa.schema(
    _as_in_table("source frame time width height revision")
    | {"wall_time": pa.float64(), "objects": pa.list_(_OBJECT)}
)


class _FreeObject(msgspec.Struct, gc=False):
    attributes: msgspec.Raw = msgspec.Raw()


class _FreeRecord(msgspec.Struct, gc=False):
    """What Arrow cannot parse, and enough else to tell a record from other JSON."""

    source: str
    frame: int
    objects: list[_FreeObject]
    params: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_FreeRecord).decode


def is_table_of(table: Path, jsonl_bytes: int) -> bool:
    """Whether it is whole, of this format or a later one, and made from a file of that size."""
    try:
        with pa.OSFile(os.fsencode(table)) as file:
            notes = pq.read_metadata(file).metadata or {}
        return int(notes[_FORMAT_KEY]) >= TABLE_FORMAT and int(notes[_SIZE_KEY]) == jsonl_bytes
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
            try:
                rows = _rows(block)
            except ValueError:
                lines = [line for line in block.splitlines() if line.strip()]
                whole = [line for line in lines if _is_record(line)]
                damaged += len(lines) - len(whole)
                rows = _rows(b"\n".join(whole)) if whole else SCHEMA.empty_table()
            if rows.num_rows:
                writer.write_table(rows)
    if damaged:
        log.warning("%s: its table leaves out %d damaged line(s)", jsonl.name, damaged)
    return True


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
    columns["wall_time"] = pc.round(pc.multiply(columns["wall_time"], 1000.0)).cast(pa.int64())
    # The JSON omits these where they are false and 0. As nulls, `NOT predicted` would match no row.
    columns["predicted"] = columns["predicted"].fill_null(_FALSE)
    columns["revision"] = columns["revision"].fill_null(_ZERO)

    columns["attributes"] = columns["params"] = pa.nulls(len(objects), pa.string())
    if _has_free_fields(block):
        # By line, since one call for the whole block would keep the GIL from the job meanwhile.
        free = [_decode(line) for line in block.splitlines() if line.strip()]
        columns["params"] = _texts([record.params for record in free]).take(owners)
        columns["attributes"] = _texts([o.attributes for record in free for o in record.objects])
    return pa.table([columns[name] for name in SCHEMA.names], schema=SCHEMA)


def _elements(lists: pa.Array, count: int) -> list[pa.Array]:
    return [pc.list_element(lists, place) for place in range(count)]


def _has_free_fields(block: bytes) -> bool:
    """As `in` would tell, but without the GIL."""
    whole = pa.array([block], pa.large_binary())
    return bool(pc.match_substring_regex(whole, '"(attributes|params)"')[0].as_py())


def _texts(values: list[msgspec.Raw]) -> pa.Array:
    return pa.array([bytes(value) or None for value in values], pa.string())
