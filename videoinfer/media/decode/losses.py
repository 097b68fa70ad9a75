"""Counts the frames that are missing from a stream, or that its decoder cannot show.

Note [Evidence of loss]: a gap in the timestamps proves nothing, since healthy recordings have them.
A loss needs a hole in the numbers of the pictures, a picture that gave no frame, or damage that the
container or the decoder reports. Only then do steady timestamps say how many frames it cost, as
the numbers wrap, and start again at keyframes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, takewhile

from .demuxer import Numbered
from .picture_order import SEQUENCE_BITS, PictureOrder
from .rates import Rate

MISSING = "some of its frames are missing"
# Evidence bears on the frames within so many packets.
_REACH = 32
_RUN_PACKETS = 15
# A longer gap is more likely a change of clock, or another recording.
_MAX_LOST_SECONDS = 60
_PAST_THE_END = 1 << 2 * SEQUENCE_BITS


class LossCounter:
    """Sees one pass's packets go into a decoder and its frames come out, whatever the decoder.

    Args:
        concealed: The decoder does not show that a reference is missing, so any hole must count.
    """

    def __init__(self, pictures: PictureOrder, rate: Rate, *, concealed: bool = False) -> None:
        pictures.restart()
        pictures.has_disposable = concealed
        self._pictures, self._orders, self._breaks = pictures, pictures.orders, pictures.breaks
        self._step = pictures.step
        self._tick_seconds = rate.tick_seconds or 1
        self._nominal_ticks = rate.frame_seconds / self._tick_seconds
        self._is_raw = rate.is_raw
        self._packets: Iterator[Numbered] = iter(())
        self._ahead = deque[Numbered]()
        self._rejected = 0
        self._given_up = deque[int](maxlen=_REACH)
        # Of the latest frames: the packet number, order, timestamp, and frames lost before it.
        self._shown = deque[tuple[int, int, int | None, int]](maxlen=16)
        self._order = 0

    def watch(self, packets: Iterable[Numbered]) -> Iterator[Numbered]:
        """The same packets. After the first frame they are read early, in runs."""
        self._packets, ahead, note = iter(packets), self._ahead, self._pictures.note
        for item in self._packets:
            note(item[0], item[2])
            yield item
            # Between calls to a decoder, which empty the CPU's caches, this costs far more.
            for later in islice(self._packets, _RUN_PACKETS if self._order and not ahead else 0):
                note(later[0], later[2])
                ahead.append(later)
            while ahead:
                yield ahead.popleft()

    def damage(self, *, rejected: bool = False) -> None:
        """The container or the decoder has complained. A `rejected` packet gave no frame."""
        # What comes before the first frame is not counted.
        if self._shown:
            self._breaks.append(self._shown[-1][0])
            self._rejected += rejected

    def before(self, number: int, timestamp: int | None) -> int | None:
        """How many frames are lost between the last one and that of this packet.

        None if it is itself counted as lost, since the decoder gave later frames first.
        """
        order, lost = self._orders.pop(number, 0), 0
        if order - self._order != self._step and (order or self._order or self._breaks):
            if number in self._given_up:
                return None
            lost = self._count(number, order, timestamp)
        self._order = order or self._order
        self._shown.append((number, order, timestamp, lost))
        return lost

    def at_end(self) -> int:
        """How many are lost after the last frame."""
        return self._count(_PAST_THE_END, _PAST_THE_END if self._order else 0, None)

    def is_near_break(self, number: int) -> bool:
        return any(abs(at - number) <= _REACH for at in self._breaks)

    def is_unbroken(self, numbers: Sequence[int]) -> bool:
        """Whether these packets, in display order, show no sign of loss."""
        orders = [order for number in numbers if (order := self._orders.get(number))]
        steps = {b - a for a, b in pairwise(orders) if a >> SEQUENCE_BITS == b >> SEQUENCE_BITS}
        return not self._breaks and len(steps) < 2

    def _count(self, number: int, order: int, timestamp: int | None) -> int:
        rejected, self._rejected = self._rejected, 0
        pictures, last = self._pictures, self._order
        is_same_sequence = bool(order) and order >> SEQUENCE_BITS == last >> SEQUENCE_BITS
        if self._shown and (is_same_sequence or self._breaks):
            self._read_ahead(number)
        near = takewhile(lambda item: item[0] < number + _REACH, self._orders.items())
        passed = {packet: own for packet, own in near if own < order}
        for packet in passed:
            del self._orders[packet]
        expected = [packet for packet in passed if packet not in pictures.hidden]
        withheld = sorted(passed[packet] for packet in expected)
        if pictures.hidden:
            pictures.hidden &= self._orders.keys()
        if not self._shown:
            return 0
        self._breaks[:] = [at for at in self._breaks if at > self._shown[-1][0] - _REACH]
        if not self._breaks:
            pictures.missing.clear()
        self._given_up.extend(expected)
        if not (is_same_sequence or withheld or self._breaks):
            return 0
        is_proved = bool(withheld) or any(at <= number + _REACH for at in self._breaks)
        by_time = self._by_time(timestamp)
        if not (order and last):
            lost = rejected if by_time is None else 0
        elif not is_same_sequence:
            lost = len(withheld) + self._missing_before(order, withheld)
        elif len(withheld) < len(passed):
            lost = len(withheld)  # The others are hidden by an edit list.
        elif is_proved:
            lost = max((order - last) // self._step - 1, len(withheld))
            owed = pictures.missing[sequence := order >> SEQUENCE_BITS]
            pictures.missing[sequence] = max(0, owed - lost + len(withheld))
        else:
            lost = self._disposable_before(number, order, by_time)
        if by_time and by_time >= len(withheld) and (lost or (is_proved and not is_same_sequence)):
            lost = by_time
        return lost

    def _read_ahead(self, number: int) -> None:
        """So that the verdict does not depend on how far a decoder runs ahead."""
        newest = self._ahead[-1][0] if self._ahead else next(reversed(self._orders), number)
        while newest < number + _REACH and (item := next(self._packets, None)):
            self._pictures.note(newest := item[0], item[2])
            self._ahead.append(item)

    def _missing_before(self, order: int, withheld: list[int]) -> int:
        """The pictures that the sequences before this order's are known to lack."""
        missing, last = self._pictures.missing, self._order
        ended = [sequence for sequence in missing if sequence < order >> SEQUENCE_BITS]
        own = [other for other in withheld if other >> SEQUENCE_BITS == last >> SEQUENCE_BITS]
        holes = (own[-1] - last) // self._step - len(own) if own else 0
        # A decoder withholds frames in silence only for want of one that they refer to.
        is_unexplained = own and not (self._breaks or any(lost for *_, lost in self._shown))
        return max(holes, sum(map(missing.pop, ended)), int(bool(is_unexplained)))

    def _disposable_before(self, number: int, order: int, by_time: int | None) -> int:
        """Pictures that nothing refers to leave only a hole in otherwise even numbers."""
        pictures, sequence = self._pictures, order >> SEQUENCE_BITS
        near = takewhile(lambda item: item[0] <= number + _REACH, self._orders.items())
        coming = {packet: own for packet, own in near if own >> SEQUENCE_BITS == sequence}
        shown = (own for _, own, *_ in self._shown if own >> SEQUENCE_BITS == sequence)
        steps = [b - a for a, b in pairwise(sorted({*shown, order, *coming.values()}))]
        step = min(steps, default=0)
        if 2 * steps.count(step) <= len(steps):
            return 0
        self._step = step
        holes, rest = divmod(order - self._order - step, step)
        if rest or holes < 0 or not pictures.has_disposable:
            return 0
        last_number = self._shown[-1][0]
        key = next((key for key in pictures.open_keyframes if key > last_number), _PAST_THE_END)
        if any(number < packet < key for packet in coming):
            return holes
        key_order = order if key == number else coming.get(key, _PAST_THE_END)
        if any(own > key_order for own in coming.values()):
            # Recordings are also cut and joined at such a keyframe.
            return holes if self._is_raw or by_time else 0
        # A recording that stops may lack B-frames that would have come next. It rarely spans
        # just as much as the sequence before it, with fewer packets.
        own, earlier = pictures.ended.get(sequence), pictures.ended.get(sequence - 1)
        return holes if own and earlier and own[0] == earlier[0] and own[1] < earlier[1] else 0

    def _by_time(self, timestamp: int | None) -> int | None:
        """How many frames fit in since the last, if the rate has been steady."""
        times = [(own, lost) for *_, own, lost in self._shown if own is not None]
        steps = [b - a for (a, _), (b, lost) in pairwise(times) if not lost]
        if self._is_raw or timestamp is None or len(times) < len(self._shown) or len(steps) < 4:
            return None
        step, ticks = sum(steps) / len(steps), timestamp - times[-1][0]
        is_steady = max(steps) - min(steps) < step / 4
        if not (is_steady and step / 2 < ticks <= _MAX_LOST_SECONDS / self._tick_seconds):
            return None
        # Matroska rounds to milliseconds, which the nominal rate is free of.
        step = self._nominal_ticks if abs(step / self._nominal_ticks - 1) < 0.02 else step
        return round(ticks / step) - 1
