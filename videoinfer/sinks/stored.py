"""Reads back the parts of records that are counted. Older folders lack some fields."""

from typing import Annotated, Any, Literal

import msgspec

from ..stats import Seconds

_Speed = Annotated[float, msgspec.Meta(ge=0)]


class StoredObject(msgspec.Struct, gc=False):
    """An object of a record."""

    label: str
    track_id: int | None = None
    zones: tuple[str, ...] = ()
    attributes: msgspec.Raw = msgspec.Raw()


class StoredFrame(msgspec.Struct, kw_only=True, gc=False):
    """A line of a JSON Lines file without its objects, which are most of the cost of reading it."""

    frame: int
    time: Seconds
    events: tuple[dict[str, Any], ...] = ()
    wall_time: Seconds | None = None
    watched: tuple[tuple[Seconds, Seconds], ...] = ()
    revision: int = 0
    error: str | None = None

    @property
    def seconds(self) -> float:
        """Since 1970 if it has a clock, and otherwise since the source's first frame."""
        return self.time if self.wall_time is None else self.wall_time


class StoredRecord(StoredFrame, kw_only=True, gc=False):
    """A line of a JSON Lines file."""

    source: str
    objects: list[StoredObject]
    attributes: msgspec.Raw = msgspec.Raw()
    width: int = 0
    height: int = 0
    file: str | None = None


_decode = msgspec.json.Decoder(StoredRecord).decode


def as_record(line: bytes) -> StoredRecord | None:
    """None for a line that is damaged or unfinished."""
    try:
        return _decode(line)
    except (ValueError, RecursionError):
        return None


class _Answer(msgspec.Struct, gc=False):
    """An attribute, of which all but the text is passed over."""

    text: Any = None


_decode_answers = msgspec.json.Decoder(dict[str, _Answer]).decode


def text_in(attributes: msgspec.Raw) -> str | None:
    """The text of the first of these attributes that has one."""
    try:
        answers = _decode_answers(attributes).values() if attributes else ()
    except (ValueError, RecursionError):
        return None
    return next((answer.text for answer in answers if isinstance(answer.text, str)), None)


class _CountEvent(msgspec.Struct, tag_field="type"):
    """An event of a line or a zone."""

    name: str
    track_id: int
    label: str


class Cross(_CountEvent, tag="cross"):
    """A track has crossed a line."""

    direction: Literal["in", "out"]
    count: int
    speed_kmh: _Speed | None = None


class Enter(_CountEvent, tag="enter"):
    """A track has entered a zone."""

    occupancy: int


class Leave(_CountEvent, tag="leave"):
    """A track has left a zone."""

    occupancy: int
    dwell_seconds: Seconds
    speed_kmh: _Speed | None = None


class Linger(_CountEvent, tag="linger"):
    """A track has been in a zone for its `linger_seconds`."""

    dwell_seconds: Seconds


def as_count_event(event: dict[str, Any]) -> Cross | Enter | Leave | None:
    """None for a rule's event, which may have the type of these, but hardly all their fields."""
    try:
        known: Cross | Enter | Leave = msgspec.convert(event, Cross | Enter | Leave)
    except msgspec.ValidationError:
        return None
    return known


def as_linger(event: dict[str, Any]) -> Linger | None:
    try:
        return msgspec.convert(event, Linger) if event.get("type") == "linger" else None
    except msgspec.ValidationError:
        return None
