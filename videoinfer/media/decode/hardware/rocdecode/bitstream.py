"""Packets as rocDecode wants them, and the little about them that it does not report.

H.264 and HEVC must be in Annex B. FFmpeg's filter for HEVC takes the parameter sets only from an
open container, which a pooled decoder outlives, and the units have to be looked at anyway.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ... import nal

_MAX_SETS_OF_A_KIND = 32
# A VP9 keyframe states its depth, colour and size within these.
_VP9_HEADER_BYTES = 9
_VP9_SYNC_CODE = b"\x49\x83\x42"
_AV1_SEQUENCE_HEADER = 1


class Unreadable(Exception):
    """The packet is not for rocDecode. The message says why."""


@dataclass(frozen=True, slots=True)
class CodedPicture:
    """A packet's data for rocDecode, and what kind of picture it holds.

    Attributes:
        is_key: The bitstream calls it a keyframe. Some containers say so of every packet.
        is_clean: A keyframe that resets a decoder, so that nothing after it looks further back.
        is_b: It may be shown before packets that came earlier.
    """

    data: bytes
    is_key: bool
    is_clean: bool
    is_b: bool = False
    has_picture: bool = True


class Bitstream:
    """Prepares packets. This base serves VP9 and AV1, which go in unchanged and stay in order.

    Attributes:
        header: The sequence header in force.
    """

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self.header = b""

    def read(self, packet: Any) -> CodedPicture:
        try:
            return self._read(packet)
        except IndexError:
            raise Unreadable("a packet is damaged") from None

    def preamble(self) -> bytes:
        """What a new decoder must be given before its first packet."""
        return b""

    def _read(self, packet: Any) -> CodedPicture:
        data, header = bytes(packet), None
        if packet.is_keyframe:
            header = _vp9_header(data) if self._codec == "vp9" else _av1_header(data)
        is_key, self.header = header is not None, header or self.header
        return CodedPicture(data, is_key, is_key)


class NalBitstream(Bitstream):
    """Converts H.264 and HEVC to Annex B, and keeps their parameter sets."""

    def __init__(self, codec: str, extradata: bytes | None) -> None:
        super().__init__(codec)
        self._is_hevc = codec == "hevc"
        self._extradata = extradata
        self._length_bytes = 0
        # By kind, the latest last, so that replaying them leaves each id as it is now.
        self._sets = defaultdict[int, dict[bytes, None]](dict)
        self._extra_slice_bits: dict[int, int] = {}

    def preamble(self) -> bytes:
        return b"".join(
            nal.START_CODE + unit for kind in sorted(self._sets) for unit in self._sets[kind]
        )

    def _read(self, packet: Any) -> CodedPicture:
        units: list[bytes] = []
        if packet.has_sidedata("new_extradata"):
            self._extradata = bytes(packet.get_sidedata("new_extradata"))
        if extradata := self._extradata:
            self._extradata = None
            self._length_bytes, units = nal.parse_extradata(extradata, is_hevc=self._is_hevc)
        data = bytes(packet)
        units += nal.split_units(data, self._length_bytes, strict=True)
        first_slice = None
        for unit in units:
            kind = nal.unit_type(unit, is_hevc=self._is_hevc)
            if kind in nal.PARAMETER_SET_TYPES[self._codec]:
                self._keep(kind, unit)
            elif nal.states_orientation(unit, is_hevc=self._is_hevc):
                raise Unreadable("it does not report an orientation inside the stream")
            elif not first_slice and (kind < 22 if self._is_hevc else kind in (1, 2, 5)):
                first_slice = kind, nal.nal_payload(unit[:32], is_hevc=self._is_hevc)
        data = b"".join(nal.START_CODE + unit for unit in units)
        if not first_slice:
            return CodedPicture(data, is_key=False, is_clean=False, has_picture=False)
        kind, payload = first_slice
        is_clean = kind in (19, 20) if self._is_hevc else kind == 5
        is_key = kind >= 16 if self._is_hevc else is_clean
        return CodedPicture(data, is_key, is_clean, self._is_b_slice(kind, nal.BitReader(payload)))

    def _keep(self, kind: int, unit: bytes) -> None:
        sets = self._sets[kind]
        sets.pop(unit, None)
        sets[unit] = None
        if len(sets) > _MAX_SETS_OF_A_KIND:
            del sets[next(iter(sets))]
        if kind in (nal.H264_SPS, nal.HEVC_SPS):
            self.header = unit
        elif kind == nal.HEVC_PPS:
            bits = nal.BitReader(nal.nal_payload(unit[:32], is_hevc=self._is_hevc))
            own_id, _sequence_id, _flags = bits.golomb(), bits.golomb(), bits.take(2)
            self._extra_slice_bits[own_id & 63] = bits.take(3)

    def _is_b_slice(self, kind: int, bits: nal.BitReader) -> bool:
        if not self._is_hevc:
            _first_block = bits.golomb()
            return bits.golomb() % 5 == 1
        if not bits.take(1):
            raise Unreadable("a picture lacks its first slice")
        bits.take(kind >= 16)
        bits.take(self._extra_slice_bits.get(bits.golomb(), 0))
        return bits.golomb() == 0


def _vp9_header(data: bytes) -> bytes | None:
    is_key = not data[0] & 0b1100 and data[1:4] == _VP9_SYNC_CODE
    return data[:_VP9_HEADER_BYTES] if is_key else None


def _av1_header(data: bytes) -> bytes | None:
    at = 0
    while at < len(data):
        kind, has_extension, has_size = data[at] >> 3 & 15, data[at] >> 2 & 1, data[at] & 2
        at += 1 + has_extension
        size = 0 if has_size else len(data)
        for shift in range(0, 56 if has_size else 0, 7):
            size, at = size | (data[at] & 127) << shift, at + 1
            if data[at - 1] < 128:
                break
        if kind == _AV1_SEQUENCE_HEADER:
            return data[at : at + size]
        at += size
    return None
