"""The queue and thread of one broadcast: it connects, sends, and connects again."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections import deque

from ...util.threads import start_thread
from ..decode.live.timing import LiveTimeouts
from .muxer_process import MuxerProcess
from .muxing import Coded

log = logging.getLogger(__name__)

# FFmpeg's words for a refused login.
_REFUSALS = ("Server returned 401", "Server returned 403")


class StreamSender:
    """After any loss it takes nothing but a keyframe. Thread-safe.

    Args:
        lossless: Wait for a slow server, rather than drop what it is late for.
    """

    def __init__(
        self, relay: MuxerProcess, label: str, timing: LiveTimeouts, *, lossless: bool
    ) -> None:
        self.dropped = 0
        self.connected = False
        self.message: str | None = None
        self._relay, self._label, self._timing, self._lossless = relay, label, timing, lossless
        self._changed = threading.Condition()
        self._queue: deque[tuple[float, Coded]] = deque()
        self._queued_bytes = 0
        self._needs_keyframe = self._asks_for_keyframe = False
        self._resting = self._ending = self._interrupted = self._done = False
        self._trouble_logged = False
        self._steady_since = 0.0
        self._thread = start_thread("uplink", self._work)

    def admit(self, not_before: float) -> tuple[bool, bool]:
        """Waits until that time. Whether a frame is worth encoding, and whether as a keyframe."""
        with self._changed:
            self._changed.wait_for(lambda: self._interrupted, not_before - time.monotonic())
            if self._resting or self._interrupted:
                self.dropped += 1
                return False, False
            keyframe, self._asks_for_keyframe = self._asks_for_keyframe, False
            return True, keyframe

    def put(self, coded: Coded) -> None:
        with self._changed:
            if self._lossless:
                # The queue outlasts the timeouts, so only a server that takes packets is awaited.
                self._changed.wait_for(lambda: self._interrupted or not self._is_full())
            elif self._is_full() or self._is_late():
                self._discard()
                if self.connected:
                    self._report("the server or network is too slow; dropping frames")
            if (
                self._resting
                or self._interrupted
                or (self._needs_keyframe and not coded.is_keyframe)
            ):
                self.dropped += 1
                return
            if coded.is_keyframe:
                self._needs_keyframe = self._asks_for_keyframe = False
            self._queue.append((time.monotonic(), coded))
            self._queued_bytes += len(coded.data)
            self._changed.notify_all()

    def finish(self) -> None:
        """Waits until the queue is sent or lost, or for as long as connecting and a packet may."""
        patience = self._timing.open_seconds + self._timing.read_seconds
        with self._changed:
            self._ending = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._done or self._interrupted, patience)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        self.interrupt()
        self._relay.kill()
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

    def _report(self, trouble: str) -> None:
        self.message, self._steady_since = trouble, time.monotonic()
        if not self._trouble_logged:
            self._trouble_logged = True
            log.warning("%s: %s", self._label, trouble)

    def _work(self) -> None:
        pause = self._timing.first_retry_seconds
        try:
            while coded := self._take():
                fault = self._relay.send(coded)
                with self._changed:
                    if fault and fault.startswith(_REFUSALS):
                        self._lose(fault, self._timing.refused_seconds)
                    elif fault:
                        self._lose(fault, pause)
                        pause = min(2 * pause, self._timing.last_retry_seconds)
                    elif self._is_steady():
                        pause = self._timing.first_retry_seconds
        finally:
            self._relay.close()
            with self._changed:
                self._discard()
                self.connected, self._resting, self._done = False, True, True

    def _take(self) -> Coded | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._ending or self._interrupted)
            if self._interrupted or not self._queue:
                return None
            _, coded = self._queue.popleft()
            self._queued_bytes -= len(coded.data)
            self._changed.notify_all()
            return coded

    def _is_steady(self) -> bool:
        """Notes a packet that has gone out. A server that hangs up at once is no end of trouble."""
        now = time.monotonic()
        if not self.connected:
            self.connected, self.message, self._steady_since = True, None, now
        if now - self._steady_since < self._timing.read_seconds:
            return False
        if self._trouble_logged:
            self._trouble_logged, self.message = False, None
            log.warning("%s: publishing again", self._label)
        return True

    def _lose(self, fault: str, pause: float) -> None:
        self.dropped += 1
        self._discard()
        if self._interrupted:
            return
        what = "the connection broke" if self.connected else "cannot publish"
        self._report(f"{what} ({fault}); frames are dropped until it is back")
        self.connected, self._resting = False, True
        # Streams that were lost together should not all come knocking together.
        pause *= random.uniform(0.5, 1)
        self._changed.wait_for(lambda: self._ending or self._interrupted, pause)
        self._resting = False
