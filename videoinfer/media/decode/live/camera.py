"""A camera's thread, which connects, queues packets, and reconnects for ever.

Note [Ending a blocked read]: PyAV has no call that ends a read from another thread. So nothing
waits for a stopped camera: its daemon thread ends at the next packet, or else at a timeout. RTCP or
audio without video keeps FFmpeg's own timeouts from expiring, and PyAV's read timeout takes the GIL
around every read of the socket. RTSP makes dozens of those for a frame, which would leave the
cameras of a busy process ever further behind. So it does without: a stalled read sends no
keep-alive, and the camera lets its session expire.

PyAV's timeout starts again at each packet of a stream that appeared after probing. So either way
a watchdog abandons a stalled thread, which ends with the next video packet or the connection, and
starts another. If a camera's abandoned threads do not end, its next ones get PyAV's timeout too.
"""

import errno
import logging
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

import av

from ....errors import SourceError
from ....util.threads import start_thread
from ....util.urls import credentials, redact
from ...tls import TLS_FAILED
from ..session import StreamInfo
from .connection import CameraConnection
from .login import LoginLimiter, offers_sha256
from .packets import LiveTimeouts, PacketQueue, Timer

log = logging.getLogger(__name__)

# Enough to fetch the next segment of a playlist in.
_READ_AHEAD_SECONDS = 2.0
_LOCKED_OUT = "not connecting for now, since its host has refused this password for other cameras"
_SHA256 = (
    "It offers SHA-256 digest, which FFmpeg lacks: if the password is right, set the camera's "
    "digest algorithm to MD5 alone"
)
_NO_PASSWORD = "it needs a user name and password in its URL"
_CAUSES: dict[type[Exception], str] = {
    ConnectionRefusedError: "the connection is refused: check the port, and that the camera is on",
    av.HTTPNotFoundError: "there is no such stream, status 404: check the URL's path",
    av.InvalidDataError: "what it sends is not video: check the URL's protocol, port and path",
}
_WATCHDOG_SECONDS = 0.5
_MAX_ABANDONED = 3
_thread_values = threading.local()


class _Refused(Exception):
    """The camera has refused the login, with this status."""


class _ExitDelay:
    """Lets a thread that is blocked in PyAV end before the interpreter does.

    Such a thread takes the GIL every 0.1 s to look at the clock. While Python is shutting down,
    that ends the thread; once Python is gone, it crashes the process. Python frees other threads'
    local values as the shutdown begins, so one of these among them makes it last long enough.
    """

    done = False

    def __del__(self) -> None:
        if sys.is_finalizing() and not _ExitDelay.done:
            _ExitDelay.done = True
            time.sleep(0.3)


class Camera(PacketQueue):
    """A network source, whose thread connects, demuxes, and connects again.

    That thread touches no decoder and no GPU.

    Args:
        on_ready: Called when a packet that has come to an empty queue is due, and at the end.
        must_connect: It ends if its first attempt fails.
    """

    def __init__(
        self,
        url: str,
        timeouts: LiveTimeouts,
        rate: float | None,
        timer: Timer,
        on_ready: Callable[[], None],
        must_connect: bool = False,
    ) -> None:
        super().__init__(timeouts)
        self._url, self._rate, self._must_connect = url, rate, must_connect
        self._label = redact(self._url)
        self._login = LoginLimiter.of(self._url, timeouts)
        self._timer, self._on_ready = timer, on_ready
        self._stopped = threading.Event()
        self._is_playlist = self._url.startswith("http") and ".m3u" in self._url.lower()
        self._watched: CameraConnection | None = None
        self._abandoned_threads = 0
        self._lingering: list[threading.Thread] = []
        self._loss_logged = False
        self._last_due = 0.0
        self._live_playlist: StreamInfo | None = None
        self._recent_keys: deque[tuple[int | None, int]] = deque(maxlen=64)
        self._thread = start_thread("camera", self._work, 0)
        self._watch()

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        super().close()
        # Memory should come back now, and not when the garbage collector finds a cycle.
        self._on_ready, self._live_playlist = lambda: None, None

    def join(self, timeout: float | None) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _watch(self) -> None:
        """On the timer's thread. See Note [Ending a blocked read]."""
        if self._stopped.is_set() or self.finished:
            return
        connection = self._watched
        if connection and (fault := connection.stall(timeouts=1 + connection.times_reads)):
            self._watched, connection.is_abandoned = None, True
            self._lingering = [own for own in (*self._lingering, self._thread) if own.is_alive()]
            self._abandoned_threads += 1
            self._note_loss(fault)
            self._thread = start_thread("camera", self._work, self._abandoned_threads)
        self._timer.call_at(time.monotonic() + _WATCHDOG_SECONDS, self._watch)

    def _work(self, thread_number: int) -> None:
        _thread_values.exit_delay = _ExitDelay()
        timeouts = self._timeouts
        backoff = timeouts.backoff()
        while not self._stopped.is_set() and thread_number == self._abandoned_threads:
            started, count = time.monotonic(), self.count
            try:
                fault = self._attempt()
            except _Refused as refusal:
                self._note_refusal(str(refusal))
                # It outlasts the hold, so that cameras which have not tried the login come first.
                self._stopped.wait(backoff.after_refusal())
                continue
            if self._stopped.is_set() or thread_number != self._abandoned_threads:
                return
            if fault is None or (self._must_connect and not self.count):
                self.message, self.finished = fault or self.message, True
                self._on_ready()
                return
            self._note_loss(fault)
            if self.count > count and time.monotonic() - started > timeouts.max_retry_seconds:
                backoff.reset()
            self._stopped.wait(backoff.after_failure())

    def _attempt(self) -> str | None:
        """Connect and read. Why it should be tried again, or None if the source has ended."""
        if not self._login.begin_attempt(self._stopped):
            return _LOCKED_OUT
        started, timeout = time.monotonic(), self._timeouts.open_seconds
        try:
            connection = self._connect()
        except Exception as error:
            # Some cameras answer a wrong password with 403.
            refused = isinstance(error, av.HTTPUnauthorizedError) or (
                isinstance(error, av.HTTPForbiddenError) and bool(credentials(self._url))
            )
            self._login.end_attempt(connected=False, refused=refused)
            if refused:
                raise _Refused(
                    401 if isinstance(error, av.HTTPUnauthorizedError) else 403
                ) from None
            # Each protocol reports a timeout as another error.
            if time.monotonic() - started >= timeout:
                return f"cannot connect (no video came within {timeout:g} s)"
            return f"cannot connect ({self._why_not_connected(error)})"
        self._login.end_attempt(connected=True, refused=False)
        try:
            if connection.is_finite and self._live_playlist:
                # The broadcast is over, and what is left is its recording.
                self.message = None
                self._put_end(self._live_playlist, 0)
                return None
            if connection.is_playlist and not connection.is_finite:
                self._live_playlist = connection.info
            return None if self._stopped.is_set() else self._follow(connection)
        finally:
            if self._watched is connection:
                self._watched = None
            self._login.disconnect()
            connection.container.close()

    def _connect(self) -> CameraConnection:
        """HLS needs a longer read timeout, which PyAV takes only before the format is known."""
        timeouts, lingering = self._timeouts, sum(own.is_alive() for own in self._lingering)
        times_reads = not self._url.startswith("rtsp") or lingering >= _MAX_ABANDONED
        for is_retry in (False, True):
            seconds = timeouts.playlist_seconds if self._is_playlist else timeouts.read_seconds
            given = self._url, timeouts, self._rate, seconds, self._last_due
            connection = CameraConnection(*given, times_reads=times_reads)
            if is_retry or connection.is_playlist == self._is_playlist:
                break
            self._is_playlist = connection.is_playlist
            connection.container.close()
        return connection

    def _follow(self, connection: CameraConnection) -> str | None:
        count, fault, connection.heard_at = self.count, None, time.monotonic()
        self._watched = None if connection.is_finite else connection
        try:
            self._read(connection)
        except IndexError:
            pass  # At the end, PyAV trips over streams that appeared on the way.
        except Exception as error:
            fault = f"the connection broke ({reason(error)})"
        # Each protocol reports a timeout in another way, some as the end of the stream.
        fault = connection.stall() or fault
        if not connection.is_finite or (fault and self.count == count):
            return fault or "the stream ended"
        self.message = fault if self.count > count else "it has no keyframe"
        self._put_end(connection.info, 0)
        return None

    def _read(self, connection: CameraConnection) -> None:
        queue, stream, stopped = self.queue, connection.info, self._stopped
        has_key, keyframe_expected = False, time.monotonic() + self._timeouts.open_seconds
        index, timeout = connection.stream.index, connection.read_seconds
        # Other streams are discarded, but a packet that still comes restarts PyAV's timeout.
        for packet in connection.packets():
            now = time.monotonic()
            # A read that timed out still gives the part of a frame that it had.
            if now - connection.heard_at >= timeout or stopped.is_set() or connection.is_abandoned:
                return
            if packet is None or packet.stream_index != index:
                continue
            connection.heard_at = now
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
                connection.heard_at = math.inf
                stopped.wait(due - now - _READ_AHEAD_SECONDS / 2)
                connection.heard_at = time.monotonic()
            if self._is_full():
                # The reader sees the gap in the indices, and waits for a keyframe.
                self.count += is_frame
                continue
            self._put(packet, packet.pts, stream, due, is_frame)
            if len(queue) == 1:
                if due <= time.monotonic():
                    self._on_ready()
                else:
                    self._timer.call_at(due, self._on_ready)

    def _note_loss(self, fault: str) -> None:
        if not self._loss_logged:
            self._loss_logged = True
            log.warning("%s: %s; trying again until it is back", self._label, fault)
        self.message = fault
        if self.state == "running":
            self.state = "reconnecting"

    def _note_refusal(self, status: str) -> None:
        if self._stopped.is_set():
            return
        minutes = self._timeouts.refused_seconds / 60
        cause = "the user name or password is refused" if credentials(self._url) else _NO_PASSWORD
        fault = f"{cause} (status {status}), so attempts are {minutes:.2g} minutes apart"
        if offers_sha256(self._url):
            fault += f". {_SHA256}"
        # It is worth logging even if the camera was only down before.
        self._loss_logged &= self.message == fault
        self._note_loss(fault)

    def _note_return(self) -> None:
        self.reconnects += self.state == "reconnecting"
        self.state, self.message = "running", None
        if self._loss_logged:
            self._loss_logged = False
            log.warning("%s: connected", self._label)

    def _why_not_connected(self, error: Exception) -> str:
        if isinstance(error, av.FFmpegError) and error.errno == errno.EIO:
            # FFmpeg has this one code for all of these.
            if self._url.startswith(("rtsps", "rtmps", "https")):
                return TLS_FAILED
            if self._url.startswith("rtmp"):
                return "the host is unknown, there is no such stream, or the password is wrong"
            return "the host is unknown, or it hung up"
        causes = (cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
        return next(causes, reason(error))


def reason(error: Exception) -> str:
    """FFmpeg's errors quote the URL, so only their fixed wording is used."""
    if isinstance(error, av.FFmpegError):
        return str(error.strerror)
    return str(error) if isinstance(error, SourceError) else type(error).__name__
