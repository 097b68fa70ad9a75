"""Puts encoded frames into one of FFmpeg's containers: a file here, or a stream from a child.

Note [Publishing from another process]: PyAV 18 holds the GIL while it connects an output and while
it closes one, and no version can interrupt a write. In this process, a server that says nothing
would stop every thread until its timeout. A child can be waited for, and killed.
"""

import errno
import io
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple, TypeAlias

import av
from av.container import OutputContainer
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.stream import Stream

from ...util.process import describe_exit, start_helper
from ..decode.nal import START_CODE, split_units
from ..tls import TLS_FAILED

Packet: TypeAlias = "av.Packet[Any]"
TICKS_PER_SECOND = 90_000
MP4_OPTIONS = dict.fromkeys(["video_track_timescale", "movie_timescale"], str(TICKS_PER_SECOND))
# MP4 has 31 bits for a sample's duration.
MAX_GAP_SECONDS = 6 * 3600
_TICK = Fraction(1, TICKS_PER_SECOND)
_RAW_FORMATS = {"h264": "h264", "hevc": "hevc", "av1": "obu"}
AV1_DELIMITER = b"\x12\x00"
# The first bytes of a VPS, an SPS and a PPS.
_HEVC_HEADERS = (b"\x40", b"\x42", b"\x44")


class EncodedPacket(NamedTuple):
    """One encoded frame, with the times in ticks at which it is shown and decoded."""

    data: bytes
    pts: int
    dts: int
    is_keyframe: bool


def copy_audio_stream(output: OutputContainer, template: av.AudioStream) -> av.AudioStream:
    stream = output.add_stream_from_template(template, opaque=True)
    stream.time_base = Fraction(1, template.codec_context.rate or 48_000)
    stream.metadata["language"] = template.language or "und"
    stream.disposition = template.disposition
    return stream


class Muxer:
    """Writes one video stream to a container. The first packet describes it, and is a keyframe.

    `target` is a URL or an open file. It is never a path, which FFmpeg might take for a URL.
    `audio` has a template for each audio stream. `adjust` may change the video stream before it
    is written.
    """

    def __init__(
        self,
        target: str | IO[bytes],
        container: str,
        options: dict[str, str],
        codec: str,
        audio: Sequence[av.AudioStream] = (),
        adjust: Callable[[Stream], None] = lambda stream: None,
    ) -> None:
        self._audio, self._adjust = list(audio), adjust
        self._output = av.open(target, "w", container, container_options=options)
        self._codec, self._is_hvc1 = codec, (container, codec) == ("mp4", "hevc")
        self._hevc_headers: bytes | None = None
        self._stream: Stream | None = None

    def add(self, encoded: EncodedPacket, duration: int = 0) -> None:
        if self._stream is None:
            self._stream = self._describe(encoded.data)
            self._audio = [copy_audio_stream(self._output, stream) for stream in self._audio]
        # FFmpeg may read a little past a packet's end, so it has to allocate the memory.
        packet = av.Packet(len(encoded.data))
        packet.update(encoded.data)
        packet.pts, packet.dts, packet.duration = encoded.pts, encoded.dts, duration
        packet.time_base, packet.is_keyframe = _TICK, encoded.is_keyframe
        packet.stream = self._stream
        if self._is_hvc1 and encoded.is_keyframe:
            self._announce_headers(packet, encoded.data)
        self._output.mux_one(packet)

    def add_audio(self, place: int, packet: Packet) -> None:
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
            keyframe = AV1_DELIMITER + keyframe.removeprefix(AV1_DELIMITER)
        with av.open(io.BytesIO(keyframe), "r", _RAW_FORMATS[self._codec]) as sample:
            stream = self._output.add_stream_from_template(sample.streams.video[0], opaque=True)
        stream.time_base = _TICK
        if self._is_hvc1:
            # Apple's players refuse FFmpeg's default, hev1.
            stream.codec_context.codec_tag = "hvc1"
        self._adjust(stream)
        return stream

    def _announce_headers(self, packet: Packet, keyframe: bytes) -> None:
        """hvc1 keeps headers in the index alone, so new ones need an entry of their own."""
        units = split_units(keyframe, 0)
        headers = b"".join(START_CODE + unit for unit in units if unit[:1] in _HEVC_HEADERS)
        if self._hevc_headers not in (None, headers):
            kind = packet_sidedata_type_from_literal("new_extradata")
            entry = PacketSideData(kind, len(headers))  # type: ignore[call-arg]
            entry.update(headers)
            packet.set_sidedata(entry)
        self._hevc_headers = headers


class Destination(NamedTuple):
    """A server: what `Muxer` needs, and the timeouts for connecting and for each packet."""

    url: str
    container: str
    options: dict[str, str]
    codec: str
    open_seconds: float
    send_seconds: float


class MuxerProcess:
    """Sends packets to an RTSP or RTMP server. See Note [Publishing from another process].

    The child outlives a failed connection, but not a timeout.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._lock = threading.Lock()
        self._killed = False

    def send(self, encoded: EncodedPacket) -> str | None:
        """Connects if need be, and waits until the packet is out. Gives the reason if it is not."""
        try:
            pipe = self._pipe()
        except OSError as error:
            self.close()
            return f"no process can be started: {error.strerror or error}"
        try:
            pipe.send(encoded)
            problem: str | None = pipe.recv()
        except (OSError, EOFError):
            status = self.close()
            if status == -signal.SIGALRM:
                return "the server does not respond"
            return f"its process ended: {describe_exit(status)}"
        return problem

    def kill(self) -> None:
        """For any thread. Ends a `send` or `close` at once, and fails all later ones."""
        with self._lock:
            self._killed = True
            if self._child:
                self._child[0].kill()

    def close(self) -> int:
        """Lets the child disconnect from the server, and gives its exit status."""
        if not self._child:
            return 0
        process, pipe = self._child
        pipe.close()
        status = process.wait()
        with self._lock:
            self._child = None
        return status

    def _pipe(self) -> Connection:
        with self._lock:
            if self._killed:
                raise OSError("it has been closed")
            if not self._child:
                self._child = start_helper(_serve, output=subprocess.DEVNULL, new_session=True)
                self._child[1].send(self._destination)
            return self._child[1]


def _serve(pipe: Connection) -> None:
    """Answers each packet. An alarm ends the process wherever FFmpeg is, even with no parent."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    to: Destination = pipe.recv()
    muxer, origin = None, 0
    with suppress(EOFError, ConnectionError):
        while True:
            signal.setitimer(signal.ITIMER_REAL, 0)
            encoded, problem = pipe.recv(), None
            connecting = muxer is None
            signal.setitimer(signal.ITIMER_REAL, to.open_seconds if connecting else to.send_seconds)
            try:
                if muxer is None:
                    muxer, origin = Muxer(to.url, to.container, to.options, to.codec), encoded.dts
                muxer.add(encoded._replace(pts=encoded.pts - origin, dts=encoded.dts - origin))
            except av.FFmpegError as error:
                # The rest of its message quotes the URL.
                problem = str(error.strerror)
                is_tls = to.url.startswith(("rtsps", "rtmps"))
                if connecting and is_tls and error.errno == errno.EIO:
                    problem = TLS_FAILED
                _disconnect(muxer)
                muxer = None
            pipe.send(problem)
    signal.setitimer(signal.ITIMER_REAL, to.send_seconds)
    _disconnect(muxer)


def _disconnect(muxer: Muxer | None) -> None:
    if muxer:
        with suppress(av.FFmpegError):
            muxer.close()
