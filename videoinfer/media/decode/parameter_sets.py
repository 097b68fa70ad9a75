"""The parameter sets that a file of H.264 or HEVC begins with, for a decoder that had others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import av
from av.video.codeccontext import VideoCodecContext

from .nal import H264_PPS, HEVC_PPS, START_CODE, UNKNOWN_SET, ParameterSet, length_size
from .picture_order import picture_order

_PPS = H264_PPS, HEVC_PPS
_END_OF_SEQUENCE = {"h264": b"\x0a", "hevc": b"\x48\x01"}


@dataclass(frozen=True)
class ParameterSets:
    """The parameter sets in force at a file's first keyframe.

    Attributes:
        length_bytes: See `length_size`.
        ids: The unit type and id of each of `sets`, in the order in which they refer to others.
        has_further: The file went on to define others, which a decoder cannot be made to forget.
    """

    codec: str
    length_bytes: int
    ids: tuple[tuple[int, int], ...]
    sets: tuple[ParameterSet, ...]
    has_further: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, context: VideoCodecContext, keyframe: Any) -> Self | None:
        """None for another codec, or if they are not all understood."""
        codec, order = context.codec.canonical_name, picture_order(context)
        order.note(0, keyframe)
        found = order.parameter_sets()
        ids = tuple(sorted(found))
        if not ids or UNKNOWN_SET in ids or keyframe.has_sidedata("new_extradata"):
            return None
        sets = tuple(found[at] for at in ids)
        return cls(codec, length_size(codec, context.extradata), ids, sets)

    @property
    def references(self) -> int:
        return max(own.references for own in self.sets)

    @property
    def sequence(self) -> dict[tuple[int, int], ParameterSet]:
        """All but the PPSs."""
        return {at: own for at, own in zip(self.ids, self.sets, strict=True) if at[0] not in _PPS}

    def after(self, final: Mapping[tuple[int, int], ParameterSet]) -> Self | None:
        """What the decoder holds, given the `final` ones. None if FFmpeg may have replaced it."""
        if {at: own for at, own in final.items() if at[0] not in _PPS} != self.sequence:
            return None
        return replace(self, has_further=len(final) > len(self.ids))

    def packet(self) -> Any:
        """All of them, framed as the file's packets are."""
        # Without an end of sequence, FFmpeg complains that the packet has no picture.
        units = [*(own.unit for own in self.sets), _END_OF_SEQUENCE[self.codec]]
        size = self.length_bytes
        data = b"".join((len(unit).to_bytes(size) if size else START_CODE) + unit for unit in units)
        packet = av.Packet(len(data))
        packet.update(data)
        return packet
