"""`read`: the results of an output folder as Arrow tables."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ..errors import SettingsError
from ..sinks.stored import StoredFrame
from .inventory import Block, Inventory

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_BYTES = 4 << 20
_FRAME_COLUMNS = "source", "frame", "time", "wall_time", "file", "revision"
_EVENT_COLUMNS: dict[str, type] = {
    **dict.fromkeys(("type", "name", "label", "direction"), str),
    **dict.fromkeys(("track_id", "count", "occupancy"), int),
    **dict.fromkeys(("dwell_seconds", "speed_kmh", "clip_seconds"), float),
    **dict.fromkeys(("crop", "clip"), str),
}


class Tables(NamedTuple):
    """A folder's results, by source and then in the order of the frames.

    Attributes:
        objects: A `pyarrow.Table` with a row for each object, and the columns of `--parquet`.
        events: One with a row for each event.
    """

    objects: "pa.Table"
    events: "pa.Table"


class _EventRecord(StoredFrame, kw_only=True, gc=False):
    """A record with what a row of events takes from it."""

    source: str
    file: str | None = None


def read(folder: str | os.PathLike[str], *, source: str | Collection[str] = ()) -> Tables:
    """Read an output folder into memory, as far as it has been written. It needs pyarrow.

    Args:
        folder: The `out` of a job or server, which may still be running.
        source: Only the source of this name, or of these.

    Raises:
        SettingsError: If the folder has no results or no such source, or pyarrow is missing.
    """
    try:
        import pyarrow as pa

        from ..sinks.parquet import SCHEMA
    except ImportError as error:
        raise SettingsError(
            f"read needs pyarrow ({error}). Install videoinfer with its [parquet] extra."
        ) from error

    types = {str: pa.string(), int: pa.int64(), float: pa.float64()}
    columns = {name: SCHEMA.field(name).type for name in _FRAME_COLUMNS}
    columns |= {name: types[kind] for name, kind in _EVENT_COLUMNS.items()}
    schema = pa.schema(columns | {"fields": pa.string()})
    objects, events = [SCHEMA.empty_table()], [schema.empty_table()]
    inventory, decoder = Inventory(Path(folder).expanduser()), msgspec.json.Decoder(_EventRecord)
    sources = inventory.named([source] if isinstance(source, str) else source)
    for batch in _batches(block for own in sources for block in inventory.blocks(own)):
        objects += _object_tables(batch)
        records = (own for path, lines in batch for own in inventory.decoded(decoder, lines, path))
        if rows := _event_rows(records):
            events.append(pa.Table.from_pylist(rows, schema))
    inventory.log_omissions()
    return Tables(pa.concat_tables(objects), pa.concat_tables(events))


def _batches(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Across files, since a table for each of many images would take 30 kB and a millisecond."""
    batch, size = list[Block](), 0
    for block in blocks:
        batch.append(block)
        if (size := size + len(block.lines)) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _object_tables(batch: list[Block]) -> list["pa.Table"]:
    from ..sinks.parquet import object_rows

    try:
        return [object_rows(b"\n".join(block.lines for block in batch))[0]]
    except ValueError as error:
        if len(batch) == 1:
            raise SettingsError(f"{batch[0].path} is damaged ({error})") from error
    # One at a time, to name the file.
    return [table for block in batch for table in _object_tables([block])]


def _event_rows(records: Iterable[_EventRecord]) -> list[dict[str, Any]]:
    rows = []
    for record in records:
        for event in record.events:
            row = {name: getattr(record, name) for name in _FRAME_COLUMNS}
            row["wall_time"] = None if record.wall_time is None else round(record.wall_time * 1000)
            others = {name: value for name, value in event.items() if not _fits(name, value)}
            row |= {name: value for name, value in event.items() if name not in others}
            rows.append(row | {"fields": msgspec.json.encode(others) if others else None})
    return rows


def _fits(name: str, value: object) -> bool:
    """Whether its column can hold it. A rule's event may have any fields, of any type."""
    kind = _EVENT_COLUMNS.get(name)
    if type(value) is int:
        return kind in (int, float) and abs(value) < 2**53
    return type(value) is kind
