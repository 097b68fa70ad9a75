"""Carries timestamps past a decoder, and puts them in display order where they are not.

AVI and ASF store decoding times alone, and careless muxers write them into any container. A B-frame
is shown before some packet that came earlier, so if all of those have earlier timestamps, the
timestamps are in decoding order and are handed out in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile
from typing import Protocol

from av.video.frame import PictureType

# No codec holds a frame back for so many packets.
_MAX_REORDERED = 64
# Nor does a decoder for so many, even where parts of a file are decoded side by side.
MAX_AHEAD = 6000


class Typed(Protocol):
    @property
    def pict_type(self) -> int: ...


class Timestamps:
    """The timestamps of the packets that have gone into a decoder, by packet number.

    `wild_ticks` is a step so long that it suggests a bad timestamp rather than a bad order.

    Attributes:
        is_near_break: By packet number, whether a loss may have upset the decoder's order there.
    """

    def __init__(self, wild_ticks: float) -> None:
        self._wild_ticks = wild_ticks
        self._held: dict[int, int | None] = {}
        self._last: int | None = None
        self.is_near_break: Callable[[int], bool] = lambda number: False

    @classmethod
    def of_stream(cls, frame_seconds: float, tick_seconds: float) -> Timestamps:
        return cls(max(2, 8 * frame_seconds) / (tick_seconds or 1))

    def __bool__(self) -> bool:
        return bool(self._held)

    def put(self, number: int, timestamp: int | None) -> None:
        held = self._held
        held[number] = timestamp
        if len(held) > MAX_AHEAD:
            del held[next(iter(held))]

    def take(self, number: int, frame: Typed) -> int | None:
        """The timestamp for the frame that this packet gave."""
        held = self._held
        timestamp = held.pop(number, None)
        for oldest in held:
            if oldest < number:
                other = held[oldest]
                plain = other is not None and timestamp is not None and other > timestamp
                if not plain or number - oldest > _MAX_REORDERED:
                    timestamp = self._overtake(number, timestamp, frame)
            break
        self._last = timestamp
        return timestamp

    def _overtake(self, number: int, timestamp: int | None, frame: Typed) -> int | None:
        """A frame has come out ahead of earlier packets, which are reordered or gave no frame."""
        held, reordered = self._held, frame.pict_type == PictureType.B
        waiting: dict[int, int] = {}
        in_decoding_order = True
        for earlier, other in list(takewhile(lambda item: item[0] < number, held.items())):
            shown_later = other is not None and timestamp is not None and other > timestamp
            if number - earlier > _MAX_REORDERED or not (reordered or shown_later):
                del held[earlier]
            elif other is None or shown_later:
                in_decoding_order = False
            elif self._last is None or other >= self._last:
                waiting[earlier] = other
        if timestamp is None or not (waiting and in_decoding_order) or self.is_near_break(number):
            return timestamp
        first, *rest = *waiting.values(), timestamp
        if timestamp - max(waiting.values()) > self._wild_ticks:
            return timestamp
        held.update(zip(waiting, rest, strict=True))
        return first
