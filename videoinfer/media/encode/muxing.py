"""Puts encoded frames into one of FFmpeg's containers."""

from __future__ import annotations

import io
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.container import OutputContainer
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.stream import Stream

from ...errors import OutputError

TICKS_PER_SECOND = 90_000
MP4_OPTIONS = dict.fromkeys(["video_track_timescale", "movie_timescale"], str(TICKS_PER_SECOND))
# MP4 has 31 bits for a sample's duration.
MAX_GAP_SECONDS = 6 * 3600
_TICK = Fraction(1, TICKS_PER_SECOND)
_RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "av1": "obu"}
_AV1_DELIMITER = b"\x12\x00"
_START_CODE = b"\0\0\1"
# The first bytes of a VPS, an SPS and a PPS.
_HEVC_HEADERS = (b"\x40", b"\x42", b"\x44")


class Coded(NamedTuple):
    """One encoded frame, with the times in ticks at which it is shown and decoded."""

    data: bytes
    pts: int
    dts: int
    is_keyframe: bool


def check_mp4_gap(last_ticks: int | None, seconds: float) -> None:
    """FFmpeg would spoil the times in silence."""
    if last_ticks is not None and seconds - last_ticks / TICKS_PER_SECOND > MAX_GAP_SECONDS:
        raise OutputError("two frames are over 6 hours apart, which an MP4 cannot hold")


def copy_audio_stream(output: OutputContainer, template: av.AudioStream) -> av.AudioStream:
    stream = output.add_stream_from_template(template, opaque=True)
    stream.time_base = Fraction(1, template.codec_context.rate or 48_000)
    stream.metadata["language"] = template.language or "und"
    stream.disposition = template.disposition
    return stream


class Muxer:
    """One video stream, which is described by its first packet. That must be a keyframe.

    `target` is a URL or an open file. It is never a path, which FFmpeg might take for a URL.
    `audio` has a template for each audio stream.
    """

    def __init__(
        self,
        target: Any,
        container: str,
        options: dict[str, str],
        codec: str,
        audio: Sequence[av.AudioStream] = (),
    ) -> None:
        self._audio = list(audio)
        self._output = av.open(target, "w", container, container_options=options)
        self._codec, self._is_hvc1 = codec, (container, codec) == ("mp4", "hevc")
        self._hevc_headers: bytes | None = None
        self._stream: Stream | None = None

    def add(self, coded: Coded, duration: int = 0) -> None:
        if self._stream is None:
            self._stream = self._describe(coded.data)
            self._audio = [copy_audio_stream(self._output, stream) for stream in self._audio]
        # FFmpeg may read a little past a packet's end, so it has to allocate the memory.
        packet = av.Packet(len(coded.data))
        packet.update(coded.data)
        packet.pts, packet.dts, packet.duration = coded.pts, coded.dts, duration
        packet.time_base, packet.is_keyframe = _TICK, coded.is_keyframe
        packet.stream = self._stream
        if self._is_hvc1 and coded.is_keyframe:
            self._announce_headers(packet, coded.data)
        self._output.mux_one(packet)

    def add_audio(self, place: int, packet: av.Packet[Any]) -> None:
        """After the first frame. `place` is that of its stream in `audio`."""
        packet.stream = self._audio[place]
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
        if self._is_hvc1:
            # Apple's players refuse FFmpeg's default, hev1.
            stream.codec_context.codec_tag = "hvc1"
        return stream

    def _announce_headers(self, packet: av.Packet[Any], keyframe: bytes) -> None:
        """hvc1 keeps headers in the index alone, so new ones need an entry of their own."""
        units = (unit.rstrip(b"\0") for unit in keyframe.split(_START_CODE)[1:])
        headers = b"".join(_START_CODE + unit for unit in units if unit[:1] in _HEVC_HEADERS)
        if self._hevc_headers not in (None, headers):
            kind = packet_sidedata_type_from_literal("new_extradata")
            entry = PacketSideData(kind, len(headers))  # type: ignore[call-arg]
            entry.update(headers)
            packet.set_sidedata(entry)
        self._hevc_headers = headers
