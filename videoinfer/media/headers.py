"""Sequence headers inside a stream, which may change its size and pixel aspect as it runs."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, cast

import av
from av.video.codeccontext import VideoCodecContext

# Headers come first in a packet, after small messages at most.
_SEARCHED_BYTES = 4096
_TO_NEXT_START = rb".*?(?=\0\0\0?\x01|\Z)"
_H264_SPS, _HEVC_SPS = b"\x07\x27\x47\x67", b"\x42"
_MPEG = rb"\xb3.{4}"  # Size, aspect and rate. The bit rate, which follows, may vary.
_AFTER_START_CODE = {
    codec: re.compile(rb"\0\0\x01(" + pattern + rb")", re.DOTALL)
    for codec, pattern in {
        "h264": b"[" + _H264_SPS + b"]" + _TO_NEXT_START,
        "hevc": _HEVC_SPS + _TO_NEXT_START,
        "mpeg1video": _MPEG,
        "mpeg2video": _MPEG,
        "mpeg4": rb"[\x20-\x2f]" + _TO_NEXT_START,
    }.items()
}
# For codecs whose units may have lengths in place of start codes: the byte of the extradata that
# says how long those are, and the first bytes of a sequence parameter set.
_AFTER_LENGTH = {"h264": (4, _H264_SPS), "hevc": (21, _HEVC_SPS)}


@dataclass(frozen=True)
class Shape:
    """A stored size, and a pixel aspect or 0."""

    size: tuple[int, int]
    pixel_aspect: float


class Headers:
    """Finds and reads the sequence headers of one stream."""

    def __init__(self, context: VideoCodecContext) -> None:
        self._codec, self._extradata = context.codec.canonical_name, context.extradata
        self._pattern = _AFTER_START_CODE.get(self._codec)
        self._length_bytes = 0
        if self._codec in _AFTER_LENGTH and self._extradata and self._extradata[0] == 1:
            index, self._first_bytes = _AFTER_LENGTH[self._codec]
            self._length_bytes = 1 + (self._extradata[min(index, len(self._extradata) - 1)] & 3)

    def find(self, keyframe: Any) -> bytes | None:
        if keyframe.has_sidedata("new_extradata"):
            return bytes(keyframe.get_sidedata("new_extradata"))
        if not self._pattern:
            return None
        data = memoryview(keyframe)[:_SEARCHED_BYTES]
        if not self._length_bytes:
            match = self._pattern.search(data)
            return bytes(match[1]) if match else None
        end = 0
        while (start := end + self._length_bytes) < len(data):
            end = start + int.from_bytes(data[end:start])
            if data[start] in self._first_bytes:
                return bytes(data[start:end])
        return None

    def shape(self, keyframe: Any) -> Shape | None:
        """Found by decoding the keyframe alone.

        PyAV's frames do not tell their pixel aspect, and the stream's own decoder has run ahead
        by the time that a frame comes out, further with more threads.
        """
        if not self._pattern:
            return None
        context = cast(VideoCodecContext, av.CodecContext.create(self._codec, "r"))
        context.extradata, context.thread_count = self._extradata, 1
        try:
            context.decode(keyframe)
        except MemoryError:
            raise
        except av.FFmpegError:
            return None
        return Shape((context.width, context.height), float(context.sample_aspect_ratio or 0))
