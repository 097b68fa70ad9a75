"""RTSP cameras on loopback: one process that sends H.264 as RTP over TCP, at 30 frames/s."""

import asyncio
import base64
import itertools
import re
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av
from av.bitstream import BitStreamFilterContext

from ..command import in_background

_MAX_PAYLOAD = 1400
_FRAGMENT, _SPS, _PPS = 28, 7, 8
# The frame of an interleaved packet, and then RTP's header.
_HEADER = struct.Struct(">cBHBBHII")
# Its multiples spread evenly over a keyframe interval, and over a frame's too.
_PHASE_FRAMES = 60 * (5**0.5 - 1) / 2


def _nal_units(video: Path) -> list[list[bytes]]:
    """For each frame, with the parameter sets before each keyframe."""
    with av.open(video) as clip:
        annex_b = BitStreamFilterContext("h264_mp4toannexb", clip.streams.video[0])
        frames = [
            bytes(out) for packet in clip.demux(video=0) if packet.size
            for out in annex_b.filter(packet)
        ]  # fmt: skip
    return [[unit.rstrip(b"\0") for unit in frame.split(b"\0\0\1")[1:]] for frame in frames]


def _payloads(unit: bytes) -> list[bytes]:
    """RFC 6184: the unit itself, or its fragments."""
    if len(unit) <= _MAX_PAYLOAD:
        return [unit]
    starts = range(1, len(unit), _MAX_PAYLOAD)
    return [
        bytes([unit[0] & 0xE0 | _FRAGMENT, (at == 1) << 7 | (at == starts[-1]) << 6 | unit[0] & 31])
        + unit[at : at + _MAX_PAYLOAD]
        for at in starts
    ]


class _Cameras:
    """Answers RTSP clients. A camera's clock runs whether or not anyone watches."""

    def __init__(self, video: Path) -> None:
        frames = _nal_units(video)
        self._frames = [[part for unit in units for part in _payloads(unit)] for units in frames]
        sets = [base64.b64encode(unit) for unit in frames[0] if unit[0] & 31 in (_SPS, _PPS)]
        self._description = (
            "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
            "a=rtpmap:96 H264/90000\r\na=control:video\r\n"
            f"a=fmtp:96 packetization-mode=1;sprop-parameter-sets={b','.join(sets).decode()}\r\n"
        )

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        playing = None
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                if (first := await reader.readexactly(1)) == b"$":
                    await reader.readexactly(int.from_bytes((await reader.readexactly(3))[1:]))
                    continue
                request = (first + await reader.readuntil(b"\r\n\r\n")).decode()
                method, url = request.split()[:2]
                body = self._description if method == "DESCRIBE" else ""
                lines = ["RTSP/1.0 200 OK", re.search(r"CSeq: *\d+", request)[0], "Session: 1"]
                lines += ["Transport: RTP/AVP/TCP;unicast;interleaved=0-1"] * (method == "SETUP")
                writer.write(
                    "\r\n".join([*lines, f"Content-Length: {len(body)}", "", body]).encode()
                )
                if method == "PLAY" and not playing:
                    number = int(re.search(r"camera(\d+)", url)[1])
                    playing = asyncio.create_task(self._play(writer, number * _PHASE_FRAMES))
        if playing:
            playing.cancel()
        writer.close()

    async def _play(self, writer: asyncio.StreamWriter, phase: float) -> None:
        sequence = itertools.count()
        for sent, index in enumerate(itertools.count(int(time.monotonic() * 30 + phase) + 1)):
            await asyncio.sleep((index - phase) / 30 - time.monotonic())
            payloads, parts = self._frames[index % len(self._frames)], []
            for place, payload in enumerate(payloads, 1):
                marker_and_type = (place == len(payloads)) << 7 | 96
                rtp = 0x80, marker_and_type, next(sequence) % 2**16, sent * 3000 % 2**32, 1
                parts += _HEADER.pack(b"$", 0, 12 + len(payload), *rtp), payload
            writer.write(b"".join(parts))


def _serve(listener: socket.socket, video: Path) -> None:
    async def serve() -> None:
        server = await asyncio.start_server(_Cameras(video).answer, sock=listener, backlog=1024)
        await server.serve_forever()

    asyncio.run(serve())


@contextmanager
def cameras(video: Path, count: int) -> Iterator[list[str]]:
    """Their URLs. All loop the video, which has no B-frames, each in a phase of its own."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        # Connections inherit it. Otherwise the end of a frame may wait for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with in_background(_serve, listener, video):
            port = listener.getsockname()[1]
            yield [f"rtsp://127.0.0.1:{port}/camera{index}" for index in range(count)]
