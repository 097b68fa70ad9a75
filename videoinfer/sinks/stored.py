"""The parts of records and summaries that a report reads. Older folders lack some fields."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

# Bounded, so that any of them can be shown as a date.
Seconds = Annotated[float, msgspec.Meta(ge=-1e9, le=1e11)]


class Object(msgspec.Struct, gc=False):
    label: str
    track_id: int | None = None
    zones: tuple[str, ...] = ()


class Record(msgspec.Struct, gc=False):
    source: str
    frame: int
    time: Seconds
    objects: list[Object]
    events: tuple[dict[str, Any], ...] = ()
    wall_time: Seconds | None = None
    error: str | None = None


_decode = msgspec.json.Decoder(Record).decode


def as_record(line: bytes) -> Record | None:
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return None


class _FigureEvent(msgspec.Struct, tag_field="type"):
    name: str
    track_id: int
    label: str


class Cross(_FigureEvent, tag="cross"):
    direction: Literal["in", "out"]
    count: int


class Enter(_FigureEvent, tag="enter"):
    occupancy: int


class Leave(_FigureEvent, tag="leave"):
    occupancy: int
    dwell_seconds: Seconds


def as_figure_event(event: dict[str, Any]) -> Cross | Enter | Leave | None:
    """None for a rule's event, which may have the type of these, but hardly all their fields."""
    try:
        known: Cross | Enter | Leave = msgspec.convert(event, Cross | Enter | Leave)
    except msgspec.ValidationError:
        return None
    return known


class VideoState(msgspec.Struct):
    encoder: str | None = None
    software_reason: str | None = None
    dropped: int = 0
    message: str | None = None


class SourceState(msgspec.Struct):
    status: str
    message: str | None = None
    finished: bool = False
    url: str | None = None
    decoder: str | None = None
    processed: int = 0
    skipped: int = 0
    still: int = 0
    dropped: int = 0
    failed: int = 0
    lines: dict[str, Any] = {}
    zones: dict[str, Any] = {}
    videos: list[VideoState] = []


class ModelState(msgspec.Struct):
    engine: str = ""
    device: str = ""
    images: int = 0
    batch_seconds: Seconds = 0


class Version(msgspec.Struct):
    format: int


class Summary(Version):
    sources: dict[str, SourceState]
    device: dict[str, str] = {}
    models: dict[str, ModelState] = {}
    startup_seconds: Seconds = 0
    seconds: Seconds = 0
    processed: int = 0
    processed_per_second: float = 0
    limited_by: str | None = None
    stage_seconds: dict[str, Seconds] = {}
