"""From a source's records to a publisher's messages, and the ids of their events."""

import hashlib
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from ...results import copy_objects
from .. import dlstreamer
from ..base import ResultBatch
from ..jsonl import encode_lines
from .options import PublishOptions
from .spool_files import SpooledRecord

_MUTABLE = frozenset([dict, list, tuple, np.ndarray])


class MessageBatch:
    """The frames to publish from one `ResultBatch`.

    The caller's arrays and predictions go on to users, who may change them, so it is given a copy.
    That costs the caller far less than encoding would, and what is dropped is never encoded.
    """

    __slots__ = ("_content", "_format", "_indices", "source")

    def __init__(self, records: ResultBatch, indices: list[int], format: str) -> None:
        self.source = records.source
        self._content: ResultBatch | list[bytes] = records
        self._indices = indices
        self._format = format

    def payload(self, position: int) -> bytes:
        """Thread-safe: the sender may store an event while the publisher sends a record."""
        if isinstance(content := self._content, ResultBatch):
            if self._format == "dlstreamer":
                content = dlstreamer.encode_messages(content, self._indices)
            else:
                lines = encode_lines(content).split(b"\n")
                content = [lines[index] for index in self._indices]
            self._content = content
        return content[position]


class Message(msgspec.Struct, gc=False, eq=False):
    """One frame's record in a publisher's queue.

    Attributes:
        keep: Whether its sender waits for room, in which case it is never dropped for another.
        number: Its place among all that the outbox was given. Below 0 if it was taken over.
        losses: How many connections the broker closed before acknowledging it.
        failures: How often a webhook's receiver has answered it with an error of its own.
    """

    batch: MessageBatch | SpooledRecord
    position: int = 0
    keep: bool = False
    has_events: bool = False
    number: int = 0
    losses: int = 0
    failures: int = 0


def with_events(records: ResultBatch, types: Collection[str] | None) -> list[int]:
    """The positions of the frames that have an event of these types, or with None of any."""
    return sorted(
        index
        for index, extra in records.extras.items()
        if any(not types or event["type"] in types for event in extra.get("events", ()))
    )


def add_event_ids(records: ResultBatch, seed: bytes) -> None:
    """An id covers no measurement, since a GPU may round one differently when a job resumes."""
    for index, extra in records.extras.items():
        seen = Counter[str]()
        for event in extra.get("events", ()):
            seen[what := repr([event.get(key) for key in ("type", "name", "track_id")])] += 1
            text = repr((records.source, int(records.frames[index]), what, seen[what]))
            event.setdefault("event_id", hashlib.sha256(seed + text.encode()).hexdigest()[:32])


def messages_for(
    records: ResultBatch, options: PublishOptions, keep: bool, seed: bytes | None
) -> list[Message]:
    """With `seed`, the messages' events get ids, which the records themselves do not."""
    eventful = with_events(records, options.events) if records.extras else []
    indices = eventful if options.only == "events" else list(range(len(records.frames)))
    if options.format == "dlstreamer":
        indices = [index for index in indices if dlstreamer.has_message(records, index)]
    if not indices:
        return []
    copy = _copy_records(records)
    if seed and eventful:
        add_event_ids(copy, seed)
    if types := options.events:
        for extra in (copy.extras[index] for index in eventful):
            extra["events"] = [event for event in extra["events"] if event["type"] in types]
    batch = MessageBatch(copy, indices, options.format)
    return [Message(batch, at, keep, index in eventful) for at, index in enumerate(indices)]


def _copy_records(batch: ResultBatch) -> ResultBatch:
    objects = copy_objects(batch.objects)
    for name, column in objects.attributes.items():
        objects.attributes[name] = np.fromiter(map(_copy, column.tolist()), object, len(column))
    # The lists of numbers and the params never reach users.
    where = batch.source, batch.frames, batch.times, batch.width, batch.height
    rest = batch.revision, batch.wall_times, batch.params
    return ResultBatch(*where, objects, batch.ends, _copy(batch.extras), *rest)


def _copy(value: Any) -> Any:
    """`deepcopy` for what JSON can hold, at a fraction of its cost."""
    if isinstance(value, dict):
        if _MUTABLE.isdisjoint(map(type, value.values())):
            return value.copy()
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value
