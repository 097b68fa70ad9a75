"""Records as messages that are encoded only when they are about to be sent."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from .. import dlstreamer
from ..base import ResultBatch
from ..jsonl import encode_lines
from .options import PublishOptions

_MUTABLE = frozenset([dict, list, tuple, np.ndarray])


class MessageBatch:
    """The frames to publish from one `ResultBatch`.

    The caller's arrays and answers go on to users, who may change them, so it keeps a copy. That
    costs the caller far less than encoding would, and what is dropped is never encoded.
    """

    __slots__ = ("_encoded", "_format", "_indices", "_records", "source")

    def __init__(self, records: ResultBatch, indices: list[int], format: str) -> None:
        self.source = records.source
        self._records = _copy_records(records)
        self._indices = indices
        self._format = format
        self._encoded: list[bytes] | None = None

    def payload(self, position: int) -> bytes:
        if self._encoded is None:
            if self._format == "dlstreamer":
                self._encoded = dlstreamer.encode_messages(self._records, self._indices)
            else:
                lines = encode_lines(self._records).split(b"\n")
                self._encoded = [lines[index] for index in self._indices]
            del self._records
        return self._encoded[position]


class Message(msgspec.Struct, gc=False, eq=False):
    """One frame's record in a publisher's queue.

    Attributes:
        keep: Whether its sender waits for room, in which case it is never dropped for another.
        number: Its place among all that the outbox was given.
        losses: How many connections the broker closed before acknowledging it.
    """

    batch: MessageBatch
    position: int
    keep: bool
    number: int = 0
    losses: int = 0


def messages_for(records: ResultBatch, options: PublishOptions, keep: bool) -> list[Message]:
    if options.only == "events":
        indices = sorted(index for index, extra in records.extras.items() if extra.get("events"))
    else:
        indices = list(range(len(records.frames)))
    if options.format == "dlstreamer":
        indices = [index for index in indices if dlstreamer.has_message(records, index)]
    if not indices:
        return []
    batch = MessageBatch(records, indices, options.format)
    return [Message(batch, position, keep) for position in range(len(indices))]


def _copy_records(batch: ResultBatch) -> ResultBatch:
    objects = batch.objects[np.arange(len(batch.objects))]
    for name, column in objects.attributes.items():
        objects.attributes[name] = np.fromiter(map(_copy, column.tolist()), object, len(column))
    # The lists of numbers and the params never reach users.
    return replace(batch, objects=objects, extras=_copy(batch.extras), images=None, pictures=())


def _copy(value: Any) -> Any:
    """`deepcopy` for what JSON can hold, at a fraction of its cost."""
    if isinstance(value, dict):
        if _MUTABLE.isdisjoint(map(type, value.values())):
            return value.copy()
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value
