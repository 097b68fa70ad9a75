"""Opens a URL with FFmpeg: quickly, and with no way to reach a local file."""

from __future__ import annotations

import ssl
import time
from dataclasses import replace
from typing import Any

import av
from av.container import InputContainer

from ....util.urls import split_flags
from ..demuxer import OPEN_ARGUMENTS
from ..tracks import describe, largest, select, unread_notices, video_tracks
from .interrupt import can_interrupt, exit_guard
from .supply import PacketPacer, StreamInfo
from .timing import LiveTimeouts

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
_LIVE_STRIDE = 0.9


def _options(scheme: str, flags: list[str], timing: LiveTimeouts) -> dict[str, str]:
    patience = str(round(2e6 * max(timing.open_seconds, timing.read_seconds)))
    options = {
        "protocol_whitelist": _PROTOCOLS[scheme],
        "analyzeduration": str(round(_PROBE_SECONDS * 1e6)),
        "fpsprobesize": "0",
        "rw_timeout": patience,
        "tls_verify": "0" if "unverified" in flags else "1",
    }
    if authorities := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = authorities
    if scheme == "rtsp":
        # To RTMP, `timeout` would mean that it should listen.
        options |= {"timeout": patience, "allowed_media_types": "video"}
        options["rtsp_transport"] = "udp" if "udp" in flags else "tcp"
    elif scheme == "http":
        options["live_start_index"] = "-1"
    return options


class Connection:
    """An open network source, which says when each of its packets is due.

    Attributes:
        is_finite: It is a file or a finished playlist, which ends rather than breaks off.
        is_paced: Its packets may come early, in lumps.
    """

    def __init__(self, url: str, timing: LiveTimeouts, not_before: float) -> None:
        url, flags = split_flags(url)
        scheme = url[:4]
        # See Note [Reading without the GIL].
        read_timeout = None if can_interrupt() else timing.playlist_seconds
        with exit_guard():
            self.container: InputContainer = av.open(
                url,
                "r",
                # Each protocol uses only some, of which PyAV 19 warns for `container_options`.
                options=_options(scheme, flags, timing),
                timeout=(timing.open_seconds, read_timeout),
                **OPEN_ARGUMENTS,
            )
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
        self.track = StreamInfo.of(
            self.stream, bare=name in ("hls", "mpegts", "rtsp"), rate=timing.rate
        )
        if self._untimed:
            self.track = replace(self.track, tick_seconds=1e-6, notices=())
        if not self.is_playlist:  # Whose variants all show the same.
            unread = unread_notices(describe(track) for track in tracks if track is not self.stream)
            self.track = replace(self.track, notices=(*self.track.notices, *unread))
        self._strides = PacketPacer(self.track)
        self._head_start = 0 if self.is_finite or self.is_playlist else _HEAD_START_SECONDS
        self._due = not_before

    def due(self, packet: Any) -> float:
        now = time.monotonic()
        if not self.is_paced:
            if self._untimed:
                packet.pts = round(now * 1e6)
            return now
        stride = self._strides.before(packet.dts)
        if self._head_start > 0:
            self._head_start -= stride
            stride = 0
        self._due = max(now, self._due + stride * (1 if self.is_finite else _LIVE_STRIDE))
        return self._due
