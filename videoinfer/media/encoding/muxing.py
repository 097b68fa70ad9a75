"""Puts encoded frames into one of FFmpeg's containers."""

from __future__ import annotations

import io
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.stream import Stream

TICKS_PER_SECOND = 90_000
MP4_OPTIONS = dict.fromkeys(["video_track_timescale", "movie_timescale"], str(TICKS_PER_SECOND))
_TICK = Fraction(1, TICKS_PER_SECOND)
_RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "av1": "obu"}
_AV1_DELIMITER = b"\x12\x00"


class Coded(NamedTuple):
    """One encoded frame, with the times in ticks at which it is shown and decoded."""

    data: bytes
    pts: int
    dts: int
    is_keyframe: bool


class Muxer:
    """One video stream, which is described by its first packet. That must be a keyframe.

    `target` is a URL or an open file. It is never a path, which FFmpeg might take for a URL.
    """

    def __init__(self, target: Any, container: str, options: dict[str, str], codec: str) -> None:
        self._output = av.open(target, "w", container, container_options=options)
        self._codec, self._is_mp4 = codec, container == "mp4"
        self._stream: Stream | None = None

    def add(self, coded: Coded, duration: int = 0) -> None:
        if self._stream is None:
            self._stream = self._describe(coded.data)
        # FFmpeg may read a little past a packet's end, so it has to allocate the memory.
        packet = av.Packet(len(coded.data))
        packet.update(coded.data)
        packet.pts, packet.dts, packet.duration = coded.pts, coded.dts, duration
        packet.time_base, packet.is_keyframe = _TICK, coded.is_keyframe
        packet.stream = self._stream
        self._output.mux_one(packet)

    def close(self) -> None:
        """Ends the container, unless its file has been closed first."""
        self._stream = None
        self._output.close()

    def _describe(self, keyframe: bytes) -> Stream:
        """Headers, size and colour tags are read from the bitstream, so the two always agree."""
        if self._codec == "av1":
            keyframe = _AV1_DELIMITER + keyframe.removeprefix(_AV1_DELIMITER)
        with av.open(io.BytesIO(keyframe), "r", _RAW_FORMATS[self._codec]) as sample:
            stream = self._output.add_stream_from_template(sample.streams.video[0], opaque=True)
        stream.time_base = _TICK
        if self._is_mp4 and self._codec == "hevc":
            # Apple's players refuse FFmpeg's default, hev1.
            stream.codec_context.codec_tag = "hvc1"
        return stream
