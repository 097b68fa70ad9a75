"""One connection to a network source: opened quickly, and with no way to reach a local file."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import av
from av.container import InputContainer

from ....util.urls import split_flags
from ...tls import tls_options
from ..demuxer import OPEN_ARGUMENTS
from ..session import StreamInfo
from ..tracks import describe, largest, select, unread_notices, video_tracks
from .packets import LiveTimeouts, PacketPacer

# FFmpeg holds playlists, their segments and redirects to the same list.
_PROTOCOLS = {
    "rtsp": "tcp,tls,udp,rtp,httpproxy",
    "rtmp": "rtmp,rtmps,tcp,tls,httpproxy",
    "http": "http,https,tcp,tls,crypto,httpproxy",
}
# FFmpeg makes up timestamps for these, at 25 frames/s.
_UNTIMED = frozenset({"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"})
_PROBE_SECONDS = 0.5
# What came in while the stream was probed is not paced, or it would stay behind by as much.
_HEAD_START_SECONDS = 1.0
# A live stream is paced a little fast, so that it returns to the live edge after a stall.
_LIVE_PACE = 0.9


def _options(scheme: str, flags: list[str], timeouts: LiveTimeouts) -> dict[str, str]:
    seconds = max(timeouts.open_seconds, timeouts.read_seconds)
    # Later than PyAV's timeouts, and soon after them where it alone ends a read.
    timeout = str(round((1.05e6 if scheme == "rtsp" else 2e6) * seconds))
    options = {
        "protocol_whitelist": _PROTOCOLS[scheme],
        "analyzeduration": str(round(_PROBE_SECONDS * 1e6)),
        "fpsprobesize": "0",
        "rw_timeout": timeout,
        **tls_options(flags),
    }
    if scheme == "rtsp":
        # To RTMP, `timeout` would mean that it should listen.
        options |= {"timeout": timeout, "allowed_media_types": "video"}
        options["rtsp_transport"] = "udp" if "udp" in flags else "tcp"
    elif scheme == "http":
        options["live_start_index"] = "-1"
    return options


class CameraConnection:
    """An open network source, which says when each of its packets is due.

    Args:
        read_seconds: How long the video may stall.
        times_reads: Whether PyAV's timeout then ends the read. See Note [Ending a blocked read].
        not_before: No packet is due earlier.

    Attributes:
        is_finite: It is a file or a finished playlist, which ends rather than breaks off.
        is_paced: Its packets may come early, many at once.
        heard_at: When the last video packet came, or infinity while none is being waited for.
    """

    def __init__(
        self,
        url: str,
        timeouts: LiveTimeouts,
        rate: float | None,
        read_seconds: float,
        not_before: float,
        *,
        times_reads: bool,
    ) -> None:
        scheme = url[:4]
        self.read_seconds, self.heard_at = read_seconds, math.inf
        self.times_reads, self.is_abandoned = times_reads, False
        self.container = self._open(url, timeouts)
        tracks = video_tracks(self.container)
        try:
            self.stream = select(self.container, largest(tracks))
        except BaseException:
            self.container.close()
            raise
        name = self.container.format.name
        self.is_playlist = name == "hls"
        length = self.container.duration if self.is_playlist else self.container.size
        # Some MJPEG cameras claim a huge length.
        self.is_finite = scheme == "http" and name != "mpjpeg" and bool(length)
        self._untimed = name in _UNTIMED and not self.is_finite
        self.is_paced = scheme == "http" and not self._untimed
        self.info = StreamInfo.of_live(
            self.stream, bare=name in ("hls", "mpegts", "rtsp"), rate=rate
        )
        if self._untimed:
            self.info = replace(self.info, tick_seconds=1e-6, notices=())
        if not self.is_playlist:  # A playlist's other tracks are variants of the same video.
            unread = unread_notices(describe(t) for t in tracks if t is not self.stream)
            self.info = replace(self.info, notices=(*self.info.notices, *unread))
        self._pacer = PacketPacer(self.info)
        self._head_start = 0 if self.is_finite or self.is_playlist else _HEAD_START_SECONDS
        self._due = not_before

    def _open(self, location: str, timeouts: LiveTimeouts) -> InputContainer:
        url, flags = split_flags(location)
        container: InputContainer = av.open(
            url,
            "r",
            # Each protocol uses only some, of which PyAV 19 warns for `container_options`.
            options=_options(url[:4], flags, timeouts),
            timeout=(timeouts.open_seconds, self.read_seconds if self.times_reads else None),
            **OPEN_ARGUMENTS,
        )
        return container

    def packets(self) -> Iterator[Any]:
        """The packets of all its streams. None stands for a wait in which none came."""
        return self.container.demux()

    def stall(self, timeouts: int = 1) -> str | None:
        """A message, if no video has come for so many read timeouts."""
        is_stalled = time.monotonic() - self.heard_at >= timeouts * self.read_seconds
        return f"no video came for {self.read_seconds:g} s" if is_stalled else None

    def due(self, packet: Any) -> float:
        now = time.monotonic()
        if not self.is_paced:
            if self._untimed:
                packet.pts = round(now * 1e6)
            return now
        interval = self._pacer.before(packet.dts)
        if self._head_start > 0:
            self._head_start -= interval
            interval = 0
        self._due = max(now, self._due + interval * (1 if self.is_finite else _LIVE_PACE))
        return self._due
