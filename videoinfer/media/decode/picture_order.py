"""Each packet's place in display order, as its picture's own header numbers it.

A missing picture leaves a hole in these numbers, and an uneven frame rate does not.
"""

from __future__ import annotations

import re
from collections import Counter, deque
from typing import Any

# An order is its sequence's number in the high bits, and its picture order count in the low ones.
SEQUENCE_BITS = 40
# No codec reorders over more frames.
_MAX_REORDERED = 16
_REMEMBERED_ORDERS = 128
REMEMBERED = (1 << _REMEMBERED_ORDERS) - 1
_MAX_KEYFRAMES_AHEAD = 256
_next_mpeg_header = re.compile(b"\0\0\1[\0\xb8]").search


class PictureOrder:
    """Numbers the pictures of one pass over a stream. This base serves codecs that number none.

    A sequence is a run of pictures whose numbers follow on, as from one IDR picture to the next.

    Attributes:
        orders: By packet number, oldest first. The user removes them.
        hidden: The packets among those that are not expected to give a frame.
        breaks: The numbers of packets next to which the bitstream shows a discontinuity.
        missing: By sequence, how many reference pictures are missing. A lost IDR picture counts
            in the sequence before its own.
        open_keyframes: The packet numbers of the latest keyframes that begin no sequence.
        rewinds: Those of the latest intra keyframes whose count goes back although they are not
            IDR pictures, as where cuts were joined.
        ended: By sequence, the highest count and the length in packets of the latest that ended.
        has_disposable: Pictures can be missing without harm to others.
        step: The usual difference between the orders of two frames.
    """

    step = 1

    def __init__(self) -> None:
        self.orders: dict[int, int] = {}
        self.hidden: set[int] = set()
        self.breaks: list[int] = []
        self.missing = Counter[int]()
        self.open_keyframes = deque[int](maxlen=_MAX_KEYFRAMES_AHEAD)
        self.rewinds = deque[int](maxlen=_MAX_KEYFRAMES_AHEAD)
        self.ended: dict[int, tuple[int, int]] = {}
        self.has_disposable = False
        self._sequence = self._base = self._first = self._highest = self._start = 0
        # The order from which counts are unwrapped.
        self._anchor = 0
        # Bit n is set if there has been a picture at n below the highest order.
        self._seen = 0

    def note(self, number: int, packet: Any) -> None:
        """Call it for each packet in turn."""

    def restart(self) -> None:
        """The next packet does not follow the last. Parameter sets are kept."""
        PictureOrder.__init__(self)

    def _begin(self, number: int, count: int) -> None:
        self.ended[self._sequence] = self._highest - self._base, number - self._start
        self.ended.pop(self._sequence - _MAX_KEYFRAMES_AHEAD, None)
        self._sequence, self._start = self._sequence + 1, number
        self._base = (2 * self._sequence + 1) << SEQUENCE_BITS - 1
        self._first = self._highest = self._anchor = self._base + count
        self._seen = 0

    def _lose_start(self, number: int, count: int, pictures: int = 1) -> None:
        """This picture is of a sequence whose first pictures are missing."""
        # Careless encoders give every picture the same count.
        if self._base + count != self._highest or self._seen > 1:
            self.breaks.append(number)
            self.missing[self._sequence] += pictures
        self._begin(number, count)
        self._first = self._base

    def _follows(self, count: int) -> bool:
        """Whether its place in this sequence is free."""
        # What leads the first picture comes straight after it, or after its second field.
        if self._base + count < self._first < self._highest - self.step:
            return False
        below = self._highest - self._base - count
        return below < 0 or (below < _REMEMBERED_ORDERS and not self._seen >> below & 1)

    def _is_splice(self, count: int) -> bool:
        """Whether a keyframe with this count is plainly from another recording, or a later part."""
        return not 0 < self._base + count - self._highest <= _MAX_REORDERED * self.step

    def _note_rewind(self, number: int, count: int) -> None:
        if self._sequence and self._base + count < self._highest:
            self.rewinds.append(number)

    def _put(self, number: int, packet: Any, count: int) -> None:
        self.orders[number] = order = self._base + count
        if (rise := order - self._highest) >= 0:
            self._highest, self._seen = order, (self._seen << rise | 1) & REMEMBERED
        else:
            self._seen, self.has_disposable = self._seen | 1 << -rise, True
        # What leads a sequence's first picture may refer to pictures that were never there.
        if order < self._first or packet.is_discard:
            self.hidden.add(number)


class MpegOrder(PictureOrder):
    """MPEG-1 and MPEG-2 count from each group's header."""

    def __init__(self) -> None:
        super().__init__()
        self._group_start = self._previous = 0
        self._ends_in_b_frame = False

    def note(self, number: int, packet: Any) -> None:
        view, is_closed = memoryview(packet), None
        found = _next_mpeg_header(view)
        if found and view[found.end() - 1]:
            is_closed = bool(int.from_bytes(view[found.end() : found.end() + 4]) & 0x60)
            found = _next_mpeg_header(view, found.end())
        if not found:
            return
        head = int.from_bytes(view[found.end() : found.end() + 2])
        count, is_b_frame = head >> 6, head >> 3 & 7 == 3
        if is_closed is not None and self._sequence and self._ends_in_b_frame:
            # The picture that it refers to is missing.
            self.breaks.append(number)
            self.missing[self._sequence] += 1
            self._highest += 1
        if is_closed or not self._sequence:
            self._group_start = 0
            self._begin(number, count)
        elif is_closed is not None:
            self._group_start = self._highest + 1 - self._base
            self.open_keyframes.append(number)
        else:
            count = unwrapped(count, self._previous, 10)
            if not self._follows(self._group_start + count):
                self._group_start, count = 0, count & 1023
                if packet.is_keyframe:
                    self._begin(number, count)
                else:
                    # The hole of a keyframe that B-frames lead is within its own group.
                    self._lose_start(number, count, int(not is_b_frame))
        if self._base + self._group_start + count >= self._highest:
            self._ends_in_b_frame = is_b_frame
            if is_b_frame:
                self.breaks.append(number)  # The later picture that it refers to is missing.
        self._previous, self.has_disposable = count, True
        self._put(number, packet, self._group_start + count)


def unwrapped(low: int, near: int, bits: int) -> int:
    """The number closest to `near` that has these low bits."""
    half = 1 << bits - 1
    return near + (low - near + half - 1 & 2 * half - 1) - half + 1
