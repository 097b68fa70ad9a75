"""Parses NAL units: their framing, their parameter sets, and the picture order in their slices.

A missing picture leaves a hole in the picture order counts, and an uneven frame rate does not.
Below, a "count" is a picture order count (POC), and an "order" is one made unique within a file.
"""

import re
import struct
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

START_CODE = b"\0\0\1"
# Headers come first in a packet, after small messages at most.
_SEARCHED_BYTES = 4096
# Where units may have lengths in place of start codes, this byte of the extradata sizes them.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
_H264_SEI, _HEVC_SEI, _ORIENTATION_MESSAGE = 6, 39, 47
# An order is its sequence's number in the high bits, and its picture order count in the low ones.
SEQUENCE_BITS = 40
# No codec reorders over more frames. Each may be two packets, one for each field.
MAX_REORDER_FRAMES = 16
MAX_REORDER_PACKETS = 2 * MAX_REORDER_FRAMES
_REMEMBERED_ORDERS = 128
_ORDER_MASK = (1 << _REMEMBERED_ORDERS) - 1
_MAX_KEYFRAMES_AHEAD = 256
_HEAD_BYTES = 16
# In place of the type and id of a parameter set that is cut short, or is of a further layer.
UNKNOWN_SET = -1, -1
H264_SPS, H264_PPS, HEVC_VPS, HEVC_SPS, HEVC_PPS = 7, 8, 32, 33, 34
PARAMETER_SET_TYPES = {"h264": (H264_SPS, H264_PPS), "hevc": (HEVC_VPS, HEVC_SPS, HEVC_PPS)}
_first_word = struct.Struct(">Q").unpack_from
_next_start_code = re.compile(START_CODE).search
_H264_B, _H264_I = 1, 2
_HEVC_LEADING, _HEVC_IDR, _HEVC_CRA = range(6, 10), (19, 20), 21
_H264_HIGH_PROFILES = frozenset({44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244})
# How to read a slice header from its first 64 bits, without parsing it: the shift and mask of
# frame_num, those of the count, how far back the count may go, and whether later ones build on it.
_SliceLayout = tuple[int, int, int, int, int, bool]


class BitReader:
    """Reads a header's fields in turn. Raises IndexError past the end."""

    __slots__ = ("_value", "left")

    def __init__(self, data: bytes) -> None:
        self._value, self.left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int) -> int:
        self.left = left = self.left - count
        if left < 0:
            raise IndexError
        taken = self._value >> left
        self._value ^= taken << left
        return taken

    def golomb(self) -> int:
        """An unsigned Exp-Golomb code, ue(v)."""
        return self.take(2 * (self.left - self._value.bit_length()) + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def length_size(codec: str, extradata: bytes | None) -> int:
    """How many bytes give each unit's length, or 0 where units have start codes (Annex B)."""
    index = _LENGTH_SIZE_AT.get(codec)
    if index and extradata and len(extradata) > index and extradata[0] == 1:
        return 1 + (extradata[index] & 3)
    return 0


def split_units(data: bytes, length_bytes: int, *, strict: bool = False) -> list[bytes]:
    """The units that are not empty. With `strict`, one that is cut short raises IndexError."""
    if not length_bytes:
        return [unit for piece in data.split(START_CODE)[1:] if (unit := piece.rstrip(b"\0"))]
    units, end = [], 0
    while (start := end + length_bytes) < len(data):
        end = start + int.from_bytes(data[end:start])
        if end > start:
            units.append(data[start:end])
    if strict and end > len(data):
        raise IndexError
    return units


def first_units(packet: Any, length_bytes: int) -> list[bytes]:
    """The units near the packet's start, the last perhaps cut short."""
    return split_units(bytes(memoryview(packet)[:_SEARCHED_BYTES]), length_bytes)


def parse_extradata(extradata: bytes, *, is_hevc: bool) -> tuple[int, list[bytes]]:
    """The `length_size` and the parameter sets in it. Raises IndexError if it is cut short."""
    if extradata[0] != 1:
        return 0, split_units(extradata, 0)
    arrays, at = (extradata[22], 23) if is_hevc else (2, 5)
    units = []
    for array in range(arrays):
        if is_hevc:
            count, at = int.from_bytes(extradata[at + 1 : at + 3]), at + 3
        else:
            count, at = extradata[at] & (255 if array else 31), at + 1
        for _ in range(count):
            end = at + 2 + (extradata[at] << 8 | extradata[at + 1])
            units.append(extradata[at + 2 : end])
            at = end
    return length_size("hevc" if is_hevc else "h264", extradata), units


def unit_type(unit: bytes, *, is_hevc: bool) -> int:
    """The nal_unit_type of a unit of H.264 or HEVC."""
    return unit[0] >> 1 & 63 if is_hevc else unit[0] & 31


def parameter_sets_among(units: Iterable[bytes], codec: str) -> dict[int, list[bytes]]:
    """The units of H.264 or HEVC that are parameter sets, by their type."""
    kinds, is_hevc = PARAMETER_SET_TYPES[codec], codec == "hevc"
    found: dict[int, list[bytes]] = {}
    for unit in units:
        if unit and (kind := unit_type(unit, is_hevc=is_hevc)) in kinds:
            found.setdefault(kind, []).append(unit)
    return found


def nal_payload(unit: bytes, *, is_hevc: bool) -> bytes:
    """A unit of H.264 or HEVC without its header and its emulation prevention bytes."""
    return unit[1 + is_hevc :].replace(b"\0\0\3", b"\0\0")


def states_orientation(unit: bytes, *, is_hevc: bool) -> bool:
    """Whether this unit of H.264 or HEVC is an SEI with a display orientation."""
    is_sei = unit_type(unit, is_hevc=is_hevc) == (_HEVC_SEI if is_hevc else _H264_SEI)
    if not is_sei or _ORIENTATION_MESSAGE not in unit:
        return False
    return _ORIENTATION_MESSAGE in _message_kinds(nal_payload(unit, is_hevc=is_hevc))


def _message_kinds(payload: bytes) -> Iterator[int]:
    """The payload types in an SEI unit. Cameras write careless ones, so it may be cut short."""
    at, numbers = 0, [0]
    while at < len(payload):
        byte, at = payload[at], at + 1
        numbers[-1] += byte
        if byte < 255 and len(numbers) == 2:
            yield numbers[0]
            at, numbers = at + numbers[1], [0]
        elif byte < 255:
            numbers.append(0)


def unwrapped(low: int, near: int, bits: int) -> int:
    """The number closest to `near` that has these low bits."""
    half = 1 << bits - 1
    return near + (low - near + half - 1 & 2 * half - 1) - half + 1


class ParameterSet(NamedTuple):
    """A VPS, SPS or PPS. Only an SPS has the last two fields.

    Attributes:
        references: How many decoded pictures it lets a stream keep.
        coded_size: In H.264's macroblocks. HEVC's is not read.
    """

    unit: bytes
    references: int = 0
    coded_size: tuple[int, int] | None = None


class PictureOrder:
    """Numbers the pictures of one pass over a stream. This base serves codecs that number none.

    A sequence is a run of pictures whose numbers follow on, as from one IDR picture to the next.

    Attributes:
        orders: Each picture's order, by packet number, oldest first. The caller removes them.
        hidden: The packets among those that are not expected to give a frame.
        breaks: The numbers of packets next to which the bitstream shows a discontinuity.
        missing: By sequence, how many reference pictures are missing. A lost IDR picture counts
            in the sequence before its own.
        open_keyframes: The packet numbers of the latest keyframes that begin no sequence.
        rewinds: The packet numbers of the latest intra keyframes whose count goes back although
            they are not IDR pictures, as where cuts were joined.
        ended: By sequence, the highest count and the length in packets of the latest that ended.
        has_disposable: It has non-reference pictures, whose loss harms no other.
        step: The normal difference between the orders of two frames.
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
        """Read the packet's picture order. Call it for each packet in turn."""

    def parameter_sets(self) -> Mapping[tuple[int, int], ParameterSet]:
        """The parameter sets in force, by unit type and id."""
        return {}

    def restart(self) -> None:
        """The next packet does not follow the last. Parameter sets are kept."""
        PictureOrder.__init__(self)

    def _begin(self, number: int, count: int) -> None:
        """Start a new sequence at this picture."""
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
        """Whether a picture with this count can belong to this sequence, whose counts differ."""
        # What leads the first picture comes straight after it, or after its second field.
        if self._base + count < self._first < self._highest - self.step:
            return False
        below = self._highest - self._base - count
        return below < 0 or (below < _REMEMBERED_ORDERS and not self._seen >> below & 1)

    def _is_splice(self, count: int) -> bool:
        """Whether a keyframe with this count is plainly from another recording, or a later part."""
        return not 0 < self._base + count - self._highest <= MAX_REORDER_FRAMES * self.step

    def _note_rewind(self, number: int, count: int) -> None:
        if self._sequence and self._base + count < self._highest:
            self.rewinds.append(number)

    def _put(self, number: int, packet: Any, count: int) -> None:
        self.orders[number] = order = self._base + count
        if (rise := order - self._highest) >= 0:
            self._highest, self._seen = order, (self._seen << rise | 1) & _ORDER_MASK
        else:
            self._seen, self.has_disposable = self._seen | 1 << -rise, True
        # What leads a sequence's first picture may refer to pictures that were never there.
        if order < self._first or packet.is_discard:
            self.hidden.add(number)


class _NalOrder(PictureOrder, ABC):
    """What H.264 and HEVC share: finding parameter sets and slices, and a fast path."""

    _IS_HEVC: bool
    # So many of a slice's first bits normally determine its layout.
    _KIND_BITS: int
    # By the first byte of a unit.
    _IS_SLICE: list[bool]
    _IS_PARAMETER_SET: list[bool]

    def __init__(self, extradata: bytes | None) -> None:
        super().__init__()
        self._length_bytes = self._next_frame_num = 0
        # The last reference picture was intra, but no IDR picture.
        self._follows_intra = False
        self._latest_sets: dict[int, bytes] = {}
        self._sets: dict[tuple[int, int], ParameterSet] = {}
        self._layouts: dict[int, _SliceLayout] = {}
        self._kind_shift = 64 - self._KIND_BITS
        self._configure(extradata)

    def parameter_sets(self) -> Mapping[tuple[int, int], ParameterSet]:
        return self._sets

    def restart(self) -> None:
        super().restart()
        self._layouts.clear()

    def _configure(self, extradata: bytes | None) -> None:
        with suppress(IndexError):
            self._length_bytes, units = parse_extradata(extradata or b"", is_hevc=self._IS_HEVC)
            for unit in units:
                self._take(unit)

    def _take(self, unit: bytes) -> None:
        if unit and self._IS_PARAMETER_SET[unit[0]] and self._latest_sets.get(unit[0]) != unit:
            self._latest_sets[unit[0]] = unit
            self._layouts.clear()
            bits = BitReader(nal_payload(unit, is_hevc=self._IS_HEVC))
            try:
                self._parameter_set(unit.rstrip(b"\0"), bits)
            except IndexError:
                self._sets[UNKNOWN_SET] = ParameterSet(unit)

    def note(self, number: int, packet: Any) -> None:
        """This runs for every packet, so the usual picture is read inline, by a cached layout."""
        start = self._length_bytes
        try:
            [word] = _first_word(packet, start)
            if not (start and (layout := self._layouts.get(word >> self._kind_shift))):
                [word] = _first_word(packet, self._first_slice(memoryview(packet)))
                layout = self._layouts.get(word >> self._kind_shift)
        except (IndexError, struct.error):
            layout = None
        if layout and not (packet.is_keyframe or packet.is_discard):
            frame_shift, frame_mask, count_shift, count_mask, back, is_anchor = layout
            order = self._anchor - back
            order += (word >> count_shift) - order & count_mask
            rise, seen = order - self._highest, self._seen
            is_free = rise > 0 or (order > self._first and rise > -64 and not seen >> -rise & 1)
            if is_free and word >> frame_shift & frame_mask == self._next_frame_num:
                self.orders[number] = order
                if rise > 0:
                    self._highest, self._seen = order, (seen << rise | 1) & _ORDER_MASK
                else:
                    self._seen, self.has_disposable = seen | 1 << -rise, True
                if is_anchor:
                    self._anchor, self._follows_intra = order, False
                    self._next_frame_num = self._next_frame_num + 1 & frame_mask
                return
        self._parse(number, packet)

    def _parse(self, number: int, packet: Any) -> None:
        if packet.is_keyframe and packet.has_sidedata("new_extradata"):
            self._configure(bytes(packet.get_sidedata("new_extradata")))
        # A packet may have no picture, or damage, which the decoder will report.
        with suppress(LookupError):
            view = memoryview(packet)
            start = self._first_slice(view)
            head = bytes(view[start : start + _HEAD_BYTES]).replace(b"\0\0\3", b"\0\0")
            self._slice(number, packet, head)

    def _first_slice(self, view: memoryview) -> int:
        """Its offset, or IndexError if there is none. Parameter sets before it are taken in."""
        length_bytes, end = self._length_bytes, 0
        start = length_bytes or _after_start_code(view, 0)
        while not self._IS_SLICE[view[start]]:
            if length_bytes:
                end = start + int.from_bytes(view[start - length_bytes : start])
                following = end + length_bytes
            else:
                following = _after_start_code(view, start)
                end = following - 3
            if self._IS_PARAMETER_SET[view[start]]:
                self._take(bytes(view[start:end]))
            start = following
        return start

    def _cache_layout(
        self, head: bytes, kind_bits: int, frame_bits: int, count_bits: int, is_anchor: bool
    ) -> None:
        """Slices that begin like this one have frame_num and the count after `kind_bits`."""
        # Longer numbers may have an escape byte within them.
        if kind_bits <= self._KIND_BITS and frame_bits + count_bits <= 16 and len(head) >= 8:
            frame_shift, count_mask = 64 - kind_bits - frame_bits, (1 << count_bits) - 1
            frame_mask, back = (1 << frame_bits) - 1, count_mask >> 1 if count_bits else -self.step
            layout = frame_shift, frame_mask, frame_shift - count_bits, count_mask, back, is_anchor
            self._layouts[_first_word(head)[0] >> self._kind_shift] = layout

    @abstractmethod
    def _parameter_set(self, unit: bytes, bits: BitReader) -> None: ...

    @abstractmethod
    def _slice(self, number: int, packet: Any, head: bytes) -> None: ...


def _after_start_code(view: memoryview, at: int) -> int:
    found = _next_start_code(view, at)
    return found.end() if found else len(view)


class _H264Sps(NamedTuple):
    """What slices need of a sequence parameter set.

    `count_bits` is 0 where slices carry no picture order count.
    """

    plane_bits: int
    frame_num_bits: int
    count_bits: int
    allows_gaps: bool
    has_fields: bool


class H264Order(_NalOrder):
    """Numbers H.264's pictures, and finds gaps in their frame_num."""

    step = 2
    _IS_HEVC, _KIND_BITS = False, 16
    _IS_SLICE = [byte & 0x9F in (1, 2, 5) for byte in range(256)]  # noqa: RUF012
    _IS_PARAMETER_SET = [byte & 0x9F in (7, 8) for byte in range(256)]  # noqa: RUF012

    def __init__(self, extradata: bytes | None) -> None:
        self._sps: dict[int, _H264Sps] = {}
        self._sps_ids: dict[int, int] = {}
        # The last picture that was parsed had the frame_num of the one before.
        self._repeats = False
        self._first_field: tuple[int, int, int] | None = None
        super().__init__(extradata)

    def _parameter_set(self, unit: bytes, bits: BitReader) -> None:
        if unit[0] & 31 == H264_PPS:
            own_id = bits.golomb()
            self._sps_ids[own_id & 255] = bits.golomb()
            self._sets[H264_PPS, own_id & 255] = ParameterSet(unit)
            return
        profile, own_id, plane_bits = bits.take(24) >> 16, bits.golomb(), 0
        if profile in _H264_HIGH_PROFILES:
            is_444 = bits.golomb() == 3
            plane_bits = 2 * bits.take(is_444)
            bits.skip_golombs(2)
            for index in range((12 if is_444 else 8) * (bits.take(2) & 1)):
                scale = 8
                for _ in range((16 if index < 6 else 64) * bits.take(1)):
                    code = bits.golomb()
                    if not (scale := (scale + (code + 1) // 2 * (code % 2 or -1)) % 256):
                        break
        frame_num_bits, count_type = 4 + bits.golomb() % 16, bits.golomb()
        count_bits = 4 + bits.golomb() % 16 if count_type == 0 else 0
        if count_type == 1:
            bits.take(1)
            bits.skip_golombs(2)
            bits.skip_golombs(bits.golomb())
        references, allows_gaps = bits.golomb(), bool(bits.take(1))
        width, height, has_fields = bits.golomb() + 1, bits.golomb() + 1, not bits.take(1)
        sps = _H264Sps(plane_bits, frame_num_bits, count_bits, allows_gaps, has_fields)
        self._sps[own_id & 31] = sps
        coded_size = width, height * (1 + has_fields)
        self._sets[H264_SPS, own_id & 31] = ParameterSet(unit, references, coded_size)

    def _slice(self, number: int, packet: Any, head: bytes) -> None:
        is_idr, is_reference, bits = head[0] & 31 == 5, head[0] > 31, BitReader(head[1:])
        if not bits.take(1):
            return  # The rest of a picture.
        slice_type, sps = bits.golomb() % 5, self._sps[self._sps_ids[bits.golomb()]]
        bits.take(sps.plane_bits)
        kind_bits, frame_num = 8 * len(head) - bits.left, bits.take(sps.frame_num_bits)
        if sps.has_fields and bits.take(1):
            first, self._first_field = self._first_field, (number, frame_num, bits.take(1))
            if first == (number - 1, frame_num, 1 - self._first_field[2]):
                self._first_field = None
                return
        bits.skip_golombs(is_idr)
        low, mask = bits.take(sps.count_bits), (1 << sps.frame_num_bits) - 1
        # Each reference picture adds one to the frame_num of all that follow it.
        gap = frame_num - self._next_frame_num & mask
        if is_repeated := gap == mask:
            gap = 0
        if sps.count_bits:
            count = unwrapped(low, self._anchor - self._base, sps.count_bits)
        else:
            count = self._highest - self._base + self.step * (1 + gap)
        if is_idr or not self._sequence or (packet.is_keyframe and self._is_splice(count)):
            if slice_type == _H264_I and not is_idr:
                self._note_rewind(number, count)
            self._begin(number, count := low)
        elif packet.is_keyframe:
            self.open_keyframes.append(number)
        elif gap:
            # Editors drop the pictures that lead the keyframe at which they cut, and an intra
            # picture may restart the numbers without being an IDR picture.
            is_valid = self._follows_intra and (self._seen == 1 or frame_num == 1)
            if 0 < frame_num < gap or not self._follows(count):
                count, lost = low, min(frame_num, gap) or 1
                self._begin(number, count) if is_valid else self._lose_start(number, count, lost)
            elif sps.allows_gaps:
                self.has_disposable = True
            elif not is_valid:
                self.breaks.append(number)
                self.missing[self._sequence] += gap
        elif not self._follows(count) or (is_repeated and not (sps.count_bits or self._repeats)):
            # A loss whose numbers happen to fit, or a careless encoder: timestamps must decide.
            lacks_idr = frame_num == 1 and not (is_repeated or self._follows_intra)
            self._lose_start(number, count := low, int(lacks_idr))
        self._repeats = is_repeated and not is_idr
        if is_reference or not is_repeated:
            self._next_frame_num = frame_num + is_reference & mask
        if is_reference:
            self._anchor = self._base + count
            self._follows_intra = slice_type == _H264_I and not is_idr
        else:
            self.has_disposable = True
        # Without a count, the place of a B-frame is not known.
        if sps.count_bits or slice_type != _H264_B:
            self._put(number, packet, count)
            if not (is_idr or slice_type == _H264_I or sps.has_fields):
                self._cache_layout(
                    head, kind_bits, sps.frame_num_bits, sps.count_bits, is_reference
                )


class HevcOrder(_NalOrder):
    """Numbers HEVC's pictures."""

    _IS_HEVC, _KIND_BITS = True, 21
    _IS_SLICE = [byte < 44 for byte in range(256)]  # noqa: RUF012
    _IS_PARAMETER_SET = [HEVC_VPS <= byte >> 1 <= HEVC_PPS for byte in range(256)]  # noqa: RUF012

    def __init__(self, extradata: bytes | None) -> None:
        # The bits of the colour plane and of the count.
        self._sps: dict[int, tuple[int, int]] = {}
        # The id of the SPS, the bits of the output flag, and the reserved bits.
        self._pps: dict[int, tuple[int, int, int]] = {}
        super().__init__(extradata)

    def _parameter_set(self, unit: bytes, bits: BitReader) -> None:
        if int.from_bytes(unit[:2]) & 0x1F8:
            # Of a further layer, such as the other eye's.
            self._sets[UNKNOWN_SET] = ParameterSet(unit)
            return
        if unit[0] >> 1 == HEVC_VPS:
            self._sets[HEVC_VPS, bits.take(4)] = ParameterSet(unit)
            return
        if unit[0] >> 1 == HEVC_PPS:
            own_id, sps_id = bits.golomb(), bits.golomb()
            self._pps[own_id & 63] = sps_id, bits.take(2) & 1, bits.take(3)
            self._sets[HEVC_PPS, own_id & 63] = ParameterSet(unit)
            return
        layers = bits.take(8) >> 1 & 7
        bits.take(96)
        present = [bits.take(2) for _ in range(8 if layers else 0)][:layers]
        bits.take(sum(88 * (flags >> 1) + 8 * (flags & 1) for flags in present))
        own_id = bits.golomb()
        plane_bits = 2 * bits.take(bits.golomb() == 3)
        bits.skip_golombs(2)
        bits.skip_golombs(4 * bits.take(1) + 2)
        self._sps[own_id & 15] = plane_bits, 4 + bits.golomb() % 16
        # The highest temporal layer's limits come last.
        bits.skip_golombs(3 * layers * bits.take(1))
        self._sets[HEVC_SPS, own_id & 15] = ParameterSet(unit, bits.golomb())

    def _slice(self, number: int, packet: Any, head: bytes) -> None:
        bits = BitReader(head)
        kind, layer, temporal_layer = bits.take(7), bits.take(6), bits.take(3) - 1
        is_irap = kind >= 16
        if layer or not bits.take(1 + is_irap) >> is_irap:
            return  # A further layer, or the rest of a picture.
        sps_id, output_bits, reserved_bits = self._pps[bits.golomb()]
        plane_bits, count_bits = self._sps[sps_id]
        bits.take(reserved_bits)
        bits.golomb()
        if is_hidden := output_bits and not bits.take(1):
            self.hidden.add(number)
        bits.take(plane_bits)
        kind_bits = 8 * len(head) - bits.left
        low = 0 if kind in _HEVC_IDR else bits.take(count_bits)
        count = unwrapped(low, self._anchor - self._base, count_bits)
        if kind == _HEVC_CRA and self._sequence and not self._is_splice(count):
            self.open_keyframes.append(number)
        elif is_irap or not self._sequence:
            if kind == _HEVC_CRA:
                self._note_rewind(number, count)
            self._begin(number, count := low)
        elif not self._follows(count):
            self._lose_start(number, count := low)
        is_disposable = not (is_irap or kind & 1)
        self.has_disposable |= is_disposable
        if is_anchor := not (is_disposable or temporal_layer or kind in _HEVC_LEADING):
            self._anchor = self._base + count
        self._put(number, packet, count)
        if not (is_irap or is_hidden):
            self._cache_layout(head, kind_bits, 0, count_bits, is_anchor)
