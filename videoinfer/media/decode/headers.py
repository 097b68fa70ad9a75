"""Headers and messages inside a stream, which may change its size, aspect and turn as it runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import av
from av.video.codeccontext import VideoCodecContext

from .rates import stated_rate

# Headers come first in a packet, after small messages at most.
_SEARCHED_BYTES = 4096
# By codec, the bytes that begin a unit of each kind.
_SEQUENCE = {
    "h264": b"\x07\x27\x47\x67",
    "hevc": b"\x42",
    "mpeg1video": b"\xb3",
    "mpeg2video": b"\xb3",
    "mpeg4": bytes(range(0x20, 0x30)),
}
_PICTURE_PARAMETERS = {"h264": b"\x08\x28\x48\x68", "hevc": b"\x44"}
# Where units may have lengths in place of start codes, this byte of the extradata sizes them.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
_ORIENTATION_MESSAGE = 47


@dataclass(frozen=True)
class Shape:
    """A stored size, a pixel aspect or 0, and frames a second if they are stated."""

    size: tuple[int, int]
    pixel_aspect: float
    rate: float | None


class Headers:
    """Finds and reads the sequence headers of one stream."""

    def __init__(self, context: VideoCodecContext) -> None:
        self._codec, self._extradata = context.codec.canonical_name, context.extradata
        self._length_bytes = 0
        extradata, index = self._extradata or b"", _LENGTH_SIZE_AT.get(self._codec)
        if index and len(extradata) > index and extradata[0] == 1:
            self._length_bytes = 1 + (extradata[index] & 3)

    def find(self, keyframe: Any) -> bytes | None:
        """The sequence header that the packet carries."""
        if keyframe.has_sidedata("new_extradata"):
            return bytes(keyframe.get_sidedata("new_extradata"))
        header = self._unit(keyframe, _SEQUENCE)
        # After its size, aspect and rate, MPEG-2 gives a bit rate, which may vary.
        return header[:5] if header and header[0] == 0xB3 else header

    def has_picture_parameters(self, keyframe: Any) -> bool:
        return self._unit(keyframe, _PICTURE_PARAMETERS) is not None

    def _unit(self, packet: Any, kinds: dict[str, bytes]) -> bytes | None:
        if not (first_bytes := kinds.get(self._codec)):
            return None
        return next((unit for unit in self.units(packet) if unit[0] in first_bytes), None)

    def units(self, packet: Any) -> Iterator[bytes]:
        """Those near its start, the last perhaps cut short. None is empty."""
        data = bytes(memoryview(packet)[:_SEARCHED_BYTES])
        if not self._length_bytes:
            yield from filter(None, data.split(b"\0\0\1")[1:])
            return
        end = 0
        while (start := end + self._length_bytes) < len(data):
            end = start + int.from_bytes(data[end:start])
            if end > start:
                yield data[start:end]

    def shape(self, keyframe: Any) -> Shape | None:
        """Found by decoding the keyframe alone.

        PyAV's frames do not tell their pixel aspect, and the stream's own decoder has run ahead
        by the time that a frame comes out, further with more threads.
        """
        if self._codec not in _SEQUENCE:
            return None
        context = cast(VideoCodecContext, av.CodecContext.create(self._codec, "r"))
        context.extradata, context.thread_count = self._extradata, 1
        try:
            context.decode(keyframe)
        except MemoryError:
            raise
        except av.FFmpegError:
            return None
        aspect = float(context.sample_aspect_ratio or 0)
        return Shape((context.width, context.height), aspect, stated_rate(context))


class Bits:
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
        return self.take(2 * (self.left - self._value.bit_length()) + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.golomb()


def delimited(data: bytes) -> list[bytes]:
    """The units of Annex B."""
    return [unit for part in data.split(b"\0\0\1")[1:] if (unit := part.rstrip(b"\0"))]


def configuration(extradata: bytes, *, is_hevc: bool) -> tuple[int, list[bytes]]:
    """The size of units' lengths, or 0 for Annex B, and the parameter sets; or IndexError."""
    if extradata[0] != 1:
        return 0, delimited(extradata)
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
    return 1 + (extradata[21 if is_hevc else 4] & 3), units


def payload_of(unit: bytes, *, is_hevc: bool) -> bytes:
    """A unit of H.264 or HEVC without its head and its escapes."""
    return unit[1 + is_hevc :].replace(b"\0\0\3", b"\0\0")


def states_orientation(unit: bytes, *, is_hevc: bool) -> bool:
    """Whether this unit of H.264 or HEVC is an SEI with a display orientation."""
    is_sei = unit[0] >> 1 & 63 == 39 if is_hevc else unit[0] & 31 == 6
    if not is_sei or _ORIENTATION_MESSAGE not in unit:
        return False
    return _ORIENTATION_MESSAGE in _message_kinds(payload_of(unit, is_hevc=is_hevc))


def _message_kinds(payload: bytes) -> Iterator[int]:
    """Of an SEI unit. Cameras write careless ones, so running out is no fault."""
    at, numbers = 0, [0]
    while at < len(payload):
        byte, at = payload[at], at + 1
        numbers[-1] += byte
        if byte < 255 and len(numbers) == 2:
            yield numbers[0]
            at, numbers = at + numbers[1], [0]
        elif byte < 255:
            numbers.append(0)
