"""`read`: the results of an output folder as Arrow tables."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from ..errors import SettingsError
from ..sinks.stored import StoredFrame
from .inventory import Inventory

if TYPE_CHECKING:
    import pyarrow as pa

_BLOCK_BYTES = 4 << 20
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

        from ..sinks.parquet import SCHEMA, object_rows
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
    for own in inventory.named([source] if isinstance(source, str) else source):
        for path, block in inventory.blocks(own, _BLOCK_BYTES):
            try:
                objects.append(object_rows(block)[0])
            except ValueError as error:
                raise SettingsError(f"{path} is damaged ({error})") from error
            if rows := _event_rows(inventory.decoded(decoder, block, path)):
                events.append(pa.Table.from_pylist(rows, schema))
    inventory.log_omissions()
    return Tables(pa.concat_tables(objects), pa.concat_tables(events))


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
