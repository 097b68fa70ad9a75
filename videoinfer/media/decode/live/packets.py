"""Live packets between the demuxer and the decoder: when each is due, and which are dropped."""

import heapq
import itertools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import av

from ....errors import SourceError
from ....util.backoff import Backoff
from ....util.threads import start_thread
from ..demuxer import Demuxer, NumberedPacket, TrackChoice
from ..nal import PictureOrder
from ..picture_order import MISSING, picture_order
from ..resume_point import PacketMark
from ..session import StreamInfo

log = logging.getLogger(__name__)

# A live packet, or a frame that waits to enter the graph, is dropped once it is this late.
MAX_DELAY_SECONDS = 0.25
_MAX_STARVED_SECONDS = 1.0
_MAX_STEP_SECONDS = 10.0
# Each wake-up takes the GIL from a thread that has work, so the timer gathers calls for this long.
_REST_SECONDS = 0.003
ConnectionState = Literal["connecting", "running", "reconnecting"]


@dataclass(frozen=True)
class LiveTimeouts:
    """How long a live source waits for things, and how much it keeps meanwhile.

    Attributes:
        open_seconds: To connect, and as long again to find the video stream.
        read_seconds: Without a video packet, before a camera counts as lost.
        playlist_seconds: The same for HLS, which is silent between segments.
        first_retry_seconds: The pause before reconnecting. It doubles with each failure.
        max_retry_seconds: The longest such pause.
        refused_seconds: The pause after a refused password, since a few in a row lock a host out.
        late_seconds: A frame whose packet has waited longer is dropped.
        catch_up_seconds: How long late packets are still decoded, in the hope of catching up.
        queue_packets: The most packets that may wait to be decoded.
        queue_bytes: The most bytes that those may have.
    """

    open_seconds: float = 10.0
    read_seconds: float = 5.0
    playlist_seconds: float = 30.0
    first_retry_seconds: float = 0.5
    max_retry_seconds: float = 10.0
    refused_seconds: float = 300.0
    late_seconds: float = MAX_DELAY_SECONDS
    catch_up_seconds: float = 1.0
    queue_packets: int = 1024
    queue_bytes: int = 32 * 2**20

    def backoff(self) -> Backoff:
        return Backoff(self.first_retry_seconds, self.max_retry_seconds, self.refused_seconds)


@dataclass(slots=True, eq=False)
class QueuedPacket:
    """A packet in the queue. If `packet` is None, it marks the end of its stream.

    Attributes:
        index: How many frames' packets came before it, queued or not.
        is_frame: False for a packet that an edit list hides, which only others refer to.
    """

    packet: Any
    stream: StreamInfo
    due: float
    index: int
    timestamp: int | None = None
    size: int = 0
    is_key: bool = False
    is_frame: bool = False


class DropPolicy:
    """Decides which of a live source's packets are dropped because it is behind.

    It tells a short stall, which is worth catching up, from overload, where that only adds work.
    After any drop, what follows is lost too until the next keyframe.
    """

    def __init__(self, timeouts: LiveTimeouts) -> None:
        self.late_seconds = timeouts.late_seconds
        self._timeouts = timeouts
        self._late_at = self._catch_up_until = -math.inf
        self._dropping_since: float | None = None

    def packets_to_skip(self, queue: deque[QueuedPacket], now: float) -> int:
        """How many to drop to reach the first keyframe in time, or else the last that is due."""
        count = 0
        # A copy, because a camera's thread may add to the queue meanwhile.
        for place, queued in enumerate(queue.copy()):
            if queued.due > now:
                break
            if queued.is_key:
                count = place
                if now - queued.due <= self.late_seconds:
                    break
        return count

    def verdict(self, now: float, due: float) -> Literal["deliver", "decode", "drop"]:
        """For a late packet with no due keyframe behind it. "decode" withholds its frame."""
        if self._dropping_since is not None and now - self._dropping_since > _MAX_STARVED_SECONDS:
            # Otherwise a source whose turn always comes late would never show anything.
            return "deliver"
        allowance = self._timeouts.catch_up_seconds
        # Under lasting overload packets are late again and again, which earns no second chance.
        if now - self._late_at > 3 * allowance:
            self._catch_up_until = now + allowance
        self._late_at = now
        return "decode" if now < self._catch_up_until and now - due < 2 * allowance else "drop"

    def note_drop(self, now: float) -> None:
        if self._dropping_since is None:
            self._dropping_since = now

    def note_progress(self) -> None:
        """The source is not being starved."""
        self._dropping_since = None


class PacketPacer:
    """The time from each packet of a stream to the next, for pacing."""

    def __init__(self, stream: StreamInfo) -> None:
        self._stream = stream
        self._max_step = max(_MAX_STEP_SECONDS, 2 * stream.frame_seconds)
        self._last: int | None = None

    def before(self, timestamp: int | None) -> float:
        """The seconds since the previous packet."""
        last, self._last = self._last, timestamp
        if last is not None and timestamp is not None:
            seconds = (timestamp - last) * self._stream.tick_seconds
            if 0 <= seconds <= self._max_step:
                return seconds
        return self._stream.frame_seconds


class PacketQueue:
    """The packets of one live source, from its demuxer to its decoder.

    Each field is written by one thread only, so it needs no lock.

    Attributes:
        count: How many frames' packets have come, from each stream's first keyframe on.
        finished: Nothing more will be queued.
        between_passes: A file has been read to its end, and has not begun again.
        notices: What has been found unread in a file.
    """

    def __init__(self, timeouts: LiveTimeouts) -> None:
        self.queue: deque[QueuedPacket] = deque()
        self.count = 0
        self.state: ConnectionState = "connecting"
        self.message: str | None = None
        self.notices: list[str] = []
        self.reconnects = 0
        self.finished = self.between_passes = False
        self._timeouts = timeouts
        self._bytes_put = self._bytes_taken = 0

    def count_due(self, now: float) -> int:
        """`count`, without the packets that were read ahead of their time."""
        count = self.count
        return next((early.index for early in self.queue.copy() if early.due > now), count)

    def _is_full(self) -> bool:
        limits, size = self._timeouts, self._bytes_put - self._bytes_taken
        return len(self.queue) >= limits.queue_packets or size >= limits.queue_bytes

    def _put(
        self, packet: Any, timestamp: int | None, stream: StreamInfo, due: float, is_frame: bool
    ) -> None:
        """The packet gets its index for a `pts`, so that the frame from it will name it."""
        index, size = self.count, packet.size
        packet.pts = index if is_frame else None
        self._bytes_put += size
        self.count = index + is_frame
        self.queue.append(
            QueuedPacket(packet, stream, due, index, timestamp, size, packet.is_keyframe, is_frame)
        )

    def _put_end(self, stream: StreamInfo, due: float) -> None:
        self.queue.append(QueuedPacket(None, stream, due, self.count))

    def pop(self) -> QueuedPacket:
        queued = self.queue.popleft()
        self._bytes_taken += queued.size
        return queued

    def fill(self, now: float) -> None:
        """On the reader's thread: queue what is due, if no other thread does."""

    def begin(self, now: float) -> None:
        """On the reader's thread: the decoder is ready."""

    def stop(self) -> None:
        """From any thread, without waiting."""

    def close(self) -> None:
        self.queue.clear()

    def join(self, timeout: float | None) -> bool:
        """Whether no thread is left."""
        return True


class FileReplay(PacketQueue):
    """A file's packets, each due at its own time, read by whichever thread wants them.

    It reads one packet ahead, so as to know when the next is due.
    """

    def __init__(self, path: Path, timeouts: LiveTimeouts, rate: float | None, loop: bool) -> None:
        super().__init__(timeouts)
        self._path, self._rate, self._loop = path, rate, loop
        self._file: Demuxer | None = None
        self._packets: Iterator[NumberedPacket] | None = None
        self._first: PacketMark
        self._due = self._origin = 0.0
        self._begun = self._has_key = False
        self._stream: StreamInfo
        self._pacer: PacketPacer
        self._pictures = PictureOrder()

    def begin(self, now: float) -> None:
        """The file's time starts here, so that waiting for a decoder costs it no frame."""
        if not self._begun:
            self._begun = True
            self._due = self._origin = self.queue[0].due = now
            self.state = "running"

    def fill(self, now: float) -> None:
        queue = self.queue
        try:
            while not self.finished and (not queue or (self._due <= now and self._begun)):
                if queue and self._is_full():
                    return
                if self._packets is not None:
                    self._read(self._packets)
                elif queue:
                    # Seeking flushes the software decoder, which must be done with the last pass.
                    return
                else:
                    self._start_pass()
        except av.FFmpegError as error:
            self._fail(f"it cannot be read as video ({error.strerror})")
        except OSError as error:
            self._fail(error.strerror or str(error))

    def _fail(self, message: str) -> None:
        self.message = message
        if self._packets is not None:
            self._end_pass()
        self.finished = True

    def _read(self, packets: Iterator[NumberedPacket]) -> None:
        numbered = next(packets, None)
        if numbered is None:
            self._end_pass()
            return
        number, timestamp, packet = numbered
        if self._has_key or packet.is_keyframe:
            self._has_key = True
            self._pictures.note(number, packet)
            self._pictures.orders.clear()
            is_frame = not packet.is_discard
            interval = self._pacer.before(packet.dts)
            if is_frame and self.count:
                self._due += interval
            self._put(packet, timestamp, self._stream, self._due, is_frame)

    def _end_pass(self) -> None:
        self._packets, self.between_passes = None, True
        if self._has_key:
            self._put_end(self._stream, self._due)
        else:
            self.message = self.message or "it has no keyframe"
        if self._file and not self._loop:
            self.message = self.message or self._file.fault() or self._file.skipped_part
            if self._pictures.breaks:
                self.message = self.message or MISSING
        self.finished = not (self._loop and self._has_key)

    def _start_pass(self) -> None:
        self._has_key = self.between_passes = False
        self._packets = self._rewind() or self._open()
        played = self._due - self._origin + self._stream.frame_seconds
        self._stream = replace(self._stream, start_seconds=played if self._begun else 0)
        self._pacer = PacketPacer(self._stream)

    def _open(self) -> Iterator[NumberedPacket]:
        self.close()
        self._file = file = Demuxer(self._path, TrackChoice(self._rate, alone=True))
        self._stream = StreamInfo.of_live(file.stream, bare=file.bare, rate=self._rate)
        self.notices = file.notices
        if not self._loop:
            self._pictures = picture_order(file.stream.codec_context)
        first = next(file.packets, None)
        if first is None:
            raise SourceError("it has no frame that can be decoded")
        number, timestamp, packet = first
        self._first = PacketMark(number, packet.pos, packet.size, timestamp)
        return itertools.chain([first], file.packets)

    def _rewind(self) -> Iterator[NumberedPacket] | None:
        """Seeking is far cheaper than opening again, but not all formats come back to the start."""
        if self._file is None:
            return None
        steps = self._file.find(self._first, seek=True)
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return itertools.chain([end.value], self._file.packets) if end.value else None

    def close(self) -> None:
        super().close()
        self._packets = None
        if self._file:
            self._file.close()
            self._file = None
            # They hold a decoder with its frames, and a source is remembered after its end.
            for name in ("_stream", "_pacer"):
                vars(self).pop(name, None)


class Timer:
    """Calls functions when they are due, never early, on one thread for all live sources."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._calls: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._closed = False
        self._thread: threading.Thread | None = None

    def call_at(self, due: float, function: Callable[[], None]) -> None:
        """`due` is a `time.monotonic()`. The function must return at once."""
        with self._lock:
            if self._closed:
                return
            call = due, next(self._order), function
            heapq.heappush(self._calls, call)
            if self._thread is None:
                self._thread = start_thread("timer", self._work)
            elif self._calls[0] is call:
                self._changed.notify()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._calls.clear()
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _work(self) -> None:
        while functions := self._wait():
            for function in functions:
                try:
                    function()
                except Exception:
                    # Every other source depends on this thread.
                    log.exception("a live source's timer failed")
            time.sleep(_REST_SECONDS)

    def _wait(self) -> list[Callable[[], None]]:
        """All that is due, or nothing once closed."""
        calls, due = self._calls, list[Callable[[], None]]()
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                while calls and calls[0][0] <= now:
                    due.append(heapq.heappop(calls)[2])
                if due:
                    break
                self._changed.wait(calls[0][0] - now if calls else None)
        return due
