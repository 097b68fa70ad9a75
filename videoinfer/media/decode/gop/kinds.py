"""What a packet of H.264 or HEVC needs, and what needs it, from the heads of its units."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from av.video.codeccontext import VideoCodecContext

from ..headers import Headers, states_orientation

CODECS = frozenset({"h264", "hevc"})


class Kind(Enum):
    # Nothing that is shown after it refers to anything before it.
    ENTRY = auto()
    # It follows an entry but is shown before it, and may refer to earlier pictures.
    LEADING = auto()
    # Nothing refers to it.
    DISPOSABLE = auto()
    OTHER = auto()
    # A decoder that began elsewhere in the file might not give the same from here on.
    UNFIT = auto()


_PARAMETERS = Kind.UNFIT
# By the first byte of a unit: the kind of a slice, `_PARAMETERS`, or None for any other.
_H264 = [
    {1: Kind.OTHER if byte & 0x60 else Kind.DISPOSABLE, 5: Kind.ENTRY}.get(byte & 31)
    or (_PARAMETERS if byte & 31 in (7, 8) else None)
    for byte in range(256)
]
_HEVC_TYPES = (
    dict.fromkeys((0, 2, 4), Kind.DISPOSABLE)
    | dict.fromkeys((1, 3, 5), Kind.OTHER)
    | dict.fromkeys(range(6, 10), Kind.LEADING)
    | dict.fromkeys(range(16, 22), Kind.ENTRY)
    | dict.fromkeys((32, 33, 34), _PARAMETERS)
)
_HEVC = [_HEVC_TYPES.get(byte >> 1) for byte in range(256)]
_LOWEST_LAYER = b"\x01"


class NalClassifier:
    """
    Attributes:
        layered: HEVC's higher temporal layers may refer to frames that are otherwise disposable.
        complaint: Why the last packet was unfit.
    """

    def __init__(self, context: VideoCodecContext) -> None:
        self.layered = False
        self.complaint = ""
        self._headers = Headers(context)
        self._extradata = context.extradata or b""
        self._is_hevc = context.codec.canonical_name == "hevc"
        self._by_first_byte = _HEVC if self._is_hevc else _H264

    def of(self, packet: Any) -> Kind:
        if packet.is_corrupt:
            return self._unfit("it is damaged")
        is_keyframe = packet.is_keyframe
        if is_keyframe and packet.has_sidedata("new_extradata"):
            return self._unfit("its parameter sets change")
        turns = False
        for unit in self._headers.units(packet):
            kind = self._by_first_byte[unit[0]]
            if kind is _PARAMETERS:
                # Every decoder is given the extradata, and nothing else of what it has missed.
                if unit.rstrip(b"\0") not in self._extradata:
                    return self._unfit("its parameter sets change")
            elif kind:
                if self._is_hevc and unit[1:2] != _LOWEST_LAYER:
                    self.layered = True
                if kind is Kind.ENTRY and (packet.is_discard or not is_keyframe):
                    kind = Kind.OTHER
                # A skipped frame would take its message with it, and in HEVC only the decoder
                # that met a message goes on reporting it.
                if turns and (self._is_hevc or kind is not Kind.ENTRY):
                    return self._unfit("it states an orientation inside the stream")
                return kind
            elif states_orientation(unit, is_hevc=self._is_hevc):
                turns = True
        return self._unfit("a packet has no picture")

    def _unfit(self, complaint: str) -> Kind:
        self.complaint = complaint
        return Kind.UNFIT
