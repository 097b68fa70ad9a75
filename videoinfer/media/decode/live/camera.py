"""The thread of one network source: it connects, demuxes, and connects again."""

from __future__ import annotations

import errno
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable

import av

from ....errors import SourceError
from ....util.threads import start_thread
from ....util.urls import check_url, credentials, redact
from .connection import Connection
from .interrupt import interrupt
from .login import Login, offers_sha256
from .pacer import Timer
from .supply import PacketQueue, QueuedPacket, StreamInfo
from .timing import LiveTimeouts

log = logging.getLogger(__name__)

# Enough to fetch the next segment of a playlist in.
_READ_AHEAD_SECONDS = 2.0
_HELD = "not connecting for now, since its host has refused this password for other cameras"
_SHA256 = (
    "It offers SHA-256 digest, which FFmpeg lacks: if the password is right, set the camera's "
    "digest algorithm to MD5 alone"
)


class _Refused(Exception):
    """The camera has turned the login away."""


class Camera(PacketQueue):
    """`announce` is given the due time of a packet that has come to an empty queue."""

    def __init__(
        self, url: str, timing: LiveTimeouts, pacer: Timer, announce: Callable[[float], None]
    ) -> None:
        super().__init__(timing)
        self._url = check_url(url)
        self._label = redact(self._url)
        self._uses_tls = self._url.startswith(("rtsps", "rtmps", "https"))
        self._login = Login.of(self._url, timing)
        self._pacer = pacer
        self._announce = announce
        self._stopped = threading.Event()
        self._connection: Connection | None = None
        self._heard_at = 0.0
        self._cut_off = False
        self._loss_logged = False
        self._last_due = 0.0
        self._live_playlist: StreamInfo | None = None
        self._recent_keys: deque[tuple[int | None, int]] = deque(maxlen=64)

    def start(self) -> None:
        self._thread = start_thread("camera", self._work)

    def stop(self) -> None:
        self._stopped.set()
        self._cut()

    def close(self) -> None:
        super().close()
        # Memory should come back now, and not when the garbage collector finds a cycle.
        self._announce, self._live_playlist = lambda _: None, None

    def join(self, timeout: float | None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _cut(self) -> None:
        self._cut_off = True
        if connection := self._connection:
            interrupt(connection.container)

    def _work(self) -> None:
        timing = self._timing
        pause = timing.first_retry_seconds
        while not self._stopped.is_set():
            started, count = time.monotonic(), self.count
            try:
                fault = self._attempt()
            except _Refused as refusal:
                self._note_refusal(str(refusal))
                # Never less, so that cameras which have not tried the login come first.
                self._stopped.wait(timing.refused_seconds * random.uniform(1.05, 1.2))
                continue
            if self._stopped.is_set():
                return
            if fault is None:
                self.finished = True
                self._announce(time.monotonic())
                return
            self._note_loss(fault)
            if self.count > count and time.monotonic() - started > timing.last_retry_seconds:
                pause = timing.first_retry_seconds
            # Cameras that were lost together should not all come knocking together.
            self._stopped.wait(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, timing.last_retry_seconds)

    def _attempt(self) -> str | None:
        """Connect and read. Why it should be tried again, or None if the source has ended."""
        self._cut_off = False
        if not self._login.begin_attempt(self._stopped):
            return _HELD
        started, patience = time.monotonic(), self._timing.open_seconds
        try:
            connection = Connection(self._url, self._timing, self._last_due)
        except Exception as error:
            # Some cameras answer a wrong password with 403.
            refused = isinstance(error, av.HTTPUnauthorizedError) or (
                isinstance(error, av.HTTPForbiddenError) and bool(credentials(self._url))
            )
            self._login.end_attempt(connected=False, refused=refused)
            if refused:
                raise _Refused(_reason(error)) from None
            # Each protocol reports a timeout as another error.
            if time.monotonic() - started >= patience:
                return f"cannot connect (no video came within {patience:g} s)"
            if isinstance(error, av.FFmpegError) and error.errno == errno.EIO and self._uses_tls:
                return "cannot connect (TLS failed: is its certificate trusted? See docs/live.md)"
            return f"cannot connect ({_reason(error)})"
        self._login.end_attempt(connected=True, refused=False)
        try:
            if connection.is_finite and self._live_playlist:
                # The broadcast is over, and what is left is its recording.
                self.message = None
                self.queue.append(QueuedPacket(None, self._live_playlist, 0, self.count))
                return None
            if connection.is_playlist and not connection.is_finite:
                self._live_playlist = connection.track
            return self._follow(connection)
        finally:
            self._login.disconnect()
            self._connection = None
            connection.container.close()

    def _follow(self, connection: Connection) -> str | None:
        self._heard_at, self._connection = time.monotonic(), connection
        self._watch(connection)
        count, fault = self.count, None
        try:
            self._read(connection)
        except IndexError:
            pass  # At the end, PyAV trips over streams that appeared on the way.
        except Exception as error:
            fault = f"the connection broke ({_reason(error)})"
        if self._cut_off:
            fault = f"no video came for {self._patience(connection):g} s"
        if not connection.is_finite or (fault and self.count == count):
            return fault or "the stream ended"
        self.message = fault if self.count > count else "it has no keyframe"
        self.queue.append(QueuedPacket(None, connection.track, 0, self.count))
        return None

    def _read(self, connection: Connection) -> None:
        queue, track, stopped = self.queue, connection.track, self._stopped
        has_key, keyframe_expected = False, time.monotonic() + self._timing.open_seconds
        for packet in connection.container.demux(connection.stream):
            # A read that is cut off still gives the part of a frame that it had.
            if self._cut_off or stopped.is_set():
                return
            self._heard_at = now = time.monotonic()
            size = packet.size
            if not size:
                continue
            if not has_key:
                # A playlist that has stalled offers its last segment again.
                has_key = packet.is_keyframe and (packet.pts, size) not in self._recent_keys
                if not has_key:
                    if now > keyframe_expected:
                        self.message = "it is connected, but has sent no keyframe yet"
                    continue
                self._note_return()
            if connection.is_playlist and packet.is_keyframe:
                self._recent_keys.append((packet.pts, size))
            self._last_due = due = connection.due(packet)
            is_frame = not packet.is_discard
            if connection.is_paced and due - now > _READ_AHEAD_SECONDS:
                self._rest(due - now - _READ_AHEAD_SECONDS / 2)
            if self.is_full:
                # The reader sees the gap in the indices, and waits for a keyframe.
                self.count += is_frame
                continue
            self._put(packet, packet.pts, track, due, is_frame)
            if len(queue) == 1:
                self._announce(due)

    def _rest(self, seconds: float) -> None:
        self._heard_at = math.inf
        self._stopped.wait(seconds)
        self._heard_at = time.monotonic()

    def _note_loss(self, fault: str) -> None:
        if not self._loss_logged:
            self._loss_logged = True
            log.warning("%s: %s; trying again until it is back", self._label, fault)
        self.message = fault
        if self.state == "running":
            self.state = "reconnecting"

    def _note_refusal(self, reason: str) -> None:
        if self._stopped.is_set():
            return
        minutes = self._timing.refused_seconds / 60
        fault = f"the login is refused ({reason}), so attempts are {minutes:.2g} minutes apart"
        if offers_sha256(self._url):
            fault += f". {_SHA256}"
        # It is news even if the camera was only down before.
        self._loss_logged &= self.message == fault
        self._note_loss(fault)

    def _note_return(self) -> None:
        self.reconnects += self.state == "reconnecting"
        self.state, self.message = "running", None
        if self._loss_logged:
            self._loss_logged = False
            log.warning("%s: connected", self._label)

    def _patience(self, connection: Connection) -> float:
        timing = self._timing
        return timing.playlist_seconds if connection.is_playlist else timing.read_seconds

    def _watch(self, connection: Connection) -> None:
        """On the pacer's thread, for as long as the connection lasts."""
        if connection is self._connection:
            now, patience = time.monotonic(), self._patience(connection)
            if now - self._heard_at > patience or self._stopped.is_set():
                self._cut()
            self._pacer.call_at(now + min(patience / 4, 0.5), lambda: self._watch(connection))


def _reason(error: Exception) -> str:
    """FFmpeg's errors quote the URL, so only their fixed wording is used."""
    if isinstance(error, av.FFmpegError):
        return str(error.strerror)
    return str(error) if isinstance(error, SourceError) else type(error).__name__
