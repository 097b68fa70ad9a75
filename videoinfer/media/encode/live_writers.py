"""Video with low delay: segments of a live source on disk, and streams to a server."""

import io
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...util import urls
from ...util.open_files import lock_while_open
from ...util.threads import start_thread
from ..decode.live.packets import LiveTimeouts
from ..tls import tls_options
from .backends import check_url
from .encoder import Encoder, EncoderSetup, VideoWriter, WriteErrors
from .muxer import MP4_OPTIONS, TICKS_PER_SECOND, Destination, EncodedPacket, Muxer, MuxerProcess

log = logging.getLogger(__name__)

_TIMING = LiveTimeouts()
# FFmpeg's words for a refused login.
_REFUSALS = ("Server returned 401", "Server returned 403")
_SEGMENT_OPTIONS = MP4_OPTIONS | {
    # With the header put off until the first fragment, B-frames do not delay the start.
    "movflags": "frag_keyframe+delay_moov+default_base_moof",
    "frag_duration": "2000000",
    "flush_packets": "1",
}


class SegmentWriter(VideoWriter):
    """Writes one segment of a live source as fragmented MP4, which plays however it ends.

    Its first frame is at time 0. It refuses a path that exists. For one thread at a time.
    """

    def __init__(self, path: Path, setup: EncoderSetup) -> None:
        self.path = path
        self._errors = WriteErrors(path)
        self._origin: float | None = None
        with self._errors:
            self._encoder = Encoder(setup, live=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(path, "x")
            lock_while_open(self._file)
            self._muxer = Muxer(self._file, "mp4", _SEGMENT_OPTIONS, setup.options.codec)

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        if self._origin is None:
            self._origin = seconds
        seconds -= self._origin
        with self._errors:
            self._encoder.check_mp4_gap(seconds)
            self._add(self._encoder.encode(nv12, seconds))

    def close(self) -> None:
        """Writes the last frames, unless a call has failed. An empty file is removed."""
        if self._file.closed:
            return
        try:
            if not self._errors.failure:
                with self._errors:
                    self._add(self._encoder.drain())
                    self._muxer.close()
                    os.fsync(self._file.fileno())
        finally:
            self._errors.close()
            self._encoder.close()
            with WriteErrors(self.path), self._file:
                if not self._file.tell():
                    self.path.unlink(missing_ok=True)

    def _add(self, packets: Iterable[EncodedPacket]) -> None:
        for encoded in packets:
            self._muxer.add(encoded, self._encoder.frame_ticks)


class StreamWriter(VideoWriter):
    """Publishes video to an RTSP or RTMP server, whose failures are logged and never raised.

    It is for one thread at a time, but any may read its attributes or call `interrupt`.

    Args:
        paced: The frames come from a file, so `write` waits for each one's time, and for a slow
            server. Otherwise it never waits.
    """

    def __init__(
        self, url: str, setup: EncoderSetup, *, paced: bool, timing: LiveTimeouts = _TIMING
    ) -> None:
        url = check_url(url)
        label = urls.redact(url)
        self._errors = WriteErrors(label)
        self._paced, self._late_seconds = paced, timing.late_seconds
        self._origin: float | None = None
        with self._errors:
            # RTMP counts milliseconds.
            self._encoder = Encoder(setup, live=True, min_step=TICKS_PER_SECOND // 1000)
        muxer = MuxerProcess(_destination(url, setup.options.codec, timing))
        self._sender = StreamSender(muxer, label, timing, lossless=paced)

    @property
    def dropped(self) -> int:
        """Frames that were not sent."""
        return self._sender.dropped

    @property
    def message(self) -> str | None:
        """What is wrong now."""
        return self._sender.message

    def write(self, nv12: NDArray[np.uint8], seconds: float) -> None:
        with self._errors:
            wanted, keyframe = self._sender.admit(self._due(seconds))
            if wanted:
                for encoded in self._encoder.encode(nv12, seconds, keyframe=keyframe):
                    self._sender.put(encoded)

    def interrupt(self) -> None:
        """Ends the stream, and any wait in `write` or `finish`. It must still be closed."""
        self._sender.interrupt()

    def finish(self) -> None:
        """Sends what is left, disconnects, and closes."""
        try:
            with self._errors:
                for encoded in self._encoder.drain():
                    self._sender.put(encoded)
                self._sender.finish()
        finally:
            self.close()

    def close(self) -> None:
        """Abandons what has not been sent."""
        self._errors.close()
        self._sender.close()
        self._encoder.close()

    def _due(self, seconds: float) -> float:
        now = time.monotonic()
        if not self._paced:
            return now
        # Time that the pipeline has lost is not made up in a rush.
        if self._origin is None or self._origin + seconds < now - self._late_seconds:
            self._origin = now - seconds
        return self._origin + seconds


def _destination(checked_url: str, codec: str, timing: LiveTimeouts) -> Destination:
    url, flags = urls.split_flags(checked_url)
    options = {"flush_packets": "1", **tls_options(flags)}
    if url.startswith("rtsp"):
        container = "rtsp"
        # FFmpeg counts AV1 over RTP as an experiment.
        options |= {"rtsp_transport": "tcp", "strict": "experimental"}
    else:
        container = "flv"
        options |= {"flvflags": "no_duration_filesize", "tcp_nodelay": "1"}
    return Destination(url, container, options, codec, timing.open_seconds, timing.read_seconds)


class StreamSender:
    """The packet queue of one published stream, and its thread that sends and reconnects.

    After any loss it takes nothing until a keyframe. Thread-safe.

    Args:
        lossless: Wait for a slow server, rather than drop what it is late for.
    """

    def __init__(
        self, muxer: MuxerProcess, label: str, timing: LiveTimeouts, *, lossless: bool
    ) -> None:
        self.dropped = 0
        self.connected = False
        self.message: str | None = None
        self._muxer, self._label, self._timing, self._lossless = muxer, label, timing, lossless
        self._changed = threading.Condition()
        self._queue: deque[tuple[float, EncodedPacket]] = deque()
        self._queued_bytes = 0
        self._needs_keyframe = self._asks_for_keyframe = False
        self._backing_off = self._ending = self._interrupted = self._done = False
        self._problem_logged = False
        self._steady_since = 0.0
        self._thread = start_thread("stream", self._work)

    def admit(self, not_before: float) -> tuple[bool, bool]:
        """Waits until that time. Whether a frame is worth encoding, and whether as a keyframe."""
        with self._changed:
            self._changed.wait_for(lambda: self._interrupted, not_before - time.monotonic())
            if self._backing_off or self._interrupted:
                self.dropped += 1
                return False, False
            keyframe, self._asks_for_keyframe = self._asks_for_keyframe, False
            return True, keyframe

    def put(self, encoded: EncodedPacket) -> None:
        with self._changed:
            if self._lossless:
                # The queue outlasts the timeouts, so only a server that takes packets is awaited.
                self._changed.wait_for(lambda: self._interrupted or not self._is_full())
            elif self._is_full() or self._is_late():
                self._discard()
                if self.connected:
                    self._report("the server or network is too slow; dropping frames")
            is_undecodable = self._needs_keyframe and not encoded.is_keyframe
            if self._backing_off or self._interrupted or is_undecodable:
                self.dropped += 1
                return
            if encoded.is_keyframe:
                self._needs_keyframe = self._asks_for_keyframe = False
            self._queue.append((time.monotonic(), encoded))
            self._queued_bytes += len(encoded.data)
            self._changed.notify_all()

    def finish(self) -> None:
        """Waits until the queue is sent or lost, or for as long as connecting and a packet may."""
        timeout = self._timing.open_seconds + self._timing.read_seconds
        with self._changed:
            self._ending = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._done or self._interrupted, timeout)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        self.interrupt()
        self._muxer.kill()
        self._thread.join()

    def _is_full(self) -> bool:
        timing = self._timing
        return len(self._queue) >= timing.queue_packets or self._queued_bytes >= timing.queue_bytes

    def _is_late(self) -> bool:
        deadline = time.monotonic() - self._timing.catch_up_seconds
        return bool(self._queue) and self._queue[0][0] < deadline

    def _discard(self) -> None:
        self.dropped += len(self._queue)
        self._queue.clear()
        self._queued_bytes = 0
        self._needs_keyframe = self._asks_for_keyframe = True
        self._changed.notify_all()

    def _report(self, problem: str) -> None:
        self.message, self._steady_since = problem, time.monotonic()
        if not self._problem_logged:
            self._problem_logged = True
            log.warning("%s: %s", self._label, problem)

    def _work(self) -> None:
        backoff = self._timing.backoff()
        try:
            while encoded := self._take():
                problem = self._muxer.send(encoded)
                with self._changed:
                    if problem and problem.startswith(_REFUSALS):
                        self._back_off(problem, backoff.after_refusal())
                    elif problem:
                        self._back_off(problem, backoff.after_failure())
                    elif self._is_steady():
                        backoff.reset()
        finally:
            self._muxer.close()
            with self._changed:
                self._discard()
                self.connected, self._backing_off, self._done = False, True, True

    def _take(self) -> EncodedPacket | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._ending or self._interrupted)
            if self._interrupted or not self._queue:
                return None
            _, encoded = self._queue.popleft()
            self._queued_bytes -= len(encoded.data)
            self._changed.notify_all()
            return encoded

    def _is_steady(self) -> bool:
        """Notes a packet that has gone out. An outage ends only once a connection has lasted."""
        now = time.monotonic()
        if not self.connected:
            self.connected, self.message, self._steady_since = True, None, now
        if now - self._steady_since < self._timing.read_seconds:
            return False
        if self._problem_logged:
            self._problem_logged, self.message = False, None
            log.warning("%s: publishing again", self._label)
        return True

    def _back_off(self, problem: str, pause: float) -> None:
        self.dropped += 1
        self._discard()
        if self._interrupted:
            return
        what = "the connection broke" if self.connected else "cannot publish"
        self._report(f"{what} ({problem}); frames are dropped until it is back")
        self.connected, self._backing_off = False, True
        self._changed.wait_for(lambda: self._ending or self._interrupted, pause)
        self._backing_off = False
