"""Reads one live source: it drops what is late, and after a failure waits for a keyframe."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import av
from av.video.codeccontext import VideoCodecContext

from ....errors import SourceError
from ....frames import Picture
from ....util.local_cameras import is_local_camera
from ....util.urls import check_url
from ..hardware.pool import DecoderPool, HardwareFailure, decode_alone
from ..nal import MAX_REORDER_PACKETS
from ..packet_tap import PacketTap, TappedStream
from ..session import DecodeOptions, DecodeSession, SequenceHeaderReader, StreamInfo
from ..timestamps import Clock, LiveTimeline
from ..watched import Span, WatchLog
from .camera import Camera
from .local_camera import LocalCamera
from .packets import (
    ConnectionState,
    DropPolicy,
    FileReplay,
    LiveTimeouts,
    PacketQueue,
    QueuedPacket,
    Timer,
)

DEFAULT_TIMEOUTS = LiveTimeouts()
# The longest turn at decoding. Its first frame waits until it ends, and so do other sources.
_TURN_SECONDS = 0.03
_OPENING_RETRY_SECONDS = 0.05
# A running source whose packet has waited this long is behind, and counts as so for as long again.
_BEHIND_SECONDS = 0.08
# Under lasting overload, new sources still get their decoders at this interval.
_MAX_OPENING_WAIT_SECONDS = 1.0
# One failure may be a lost packet. So many in a row mean that the stream does not suit.
_MAX_FAILURES = 3


@dataclass(eq=False)
class OpeningLimiter:
    """Lets the live sources of one pipeline open hardware decoders without harming the others.

    The driver opens one at a time. If sources queued there, they would hold every decode thread for
    seconds. And each opening holds up all decoders, so those that run must first have caught up.

    Attributes:
        behind_at: When a running source was last found to be behind.
    """

    lock: threading.Lock = field(default_factory=threading.Lock)
    behind_at: float = -math.inf
    _opened_at: float = -math.inf

    def acquire(self) -> bool:
        """Whether the caller may open a decoder now. It never waits."""
        now = time.monotonic()
        is_behind = now - self.behind_at < _BEHIND_SECONDS
        if is_behind and now - self._opened_at < _MAX_OPENING_WAIT_SECONDS:
            return False
        return self.lock.acquire(blocking=False)

    def release(self) -> None:
        self._opened_at = time.monotonic()
        self.lock.release()


_limiters = WeakKeyDictionary[DecoderPool, OpeningLimiter]()


@dataclass(slots=True, eq=False)
class LiveFrame:
    """A decoded frame of a live source.

    Attributes:
        number: Counts the source's frames from its first keyframe, dropped ones included.
        due: The `time.monotonic()` at which the last packet that it needs arrived or was due.
        wall_time: The same moment as a `time.time()`.
        loops: How many times a looping file had begun again.
        watched: From its sequencer's `watch_log`, if there is one.
    """

    number: int
    seconds: float
    due: float
    wall_time: float
    picture: Picture
    loops: int
    watched: list[Span]


class FrameSequencer:
    """Turns a live source's packets into numbered frames, and accounts for each that gives none.

    It is given every packet in order, to `decode` or to `drop`. After any gap or error it waits for
    a keyframe, and opens another `DecodeSession` there if the old one may no longer do.

    Attributes:
        frames: How many are accounted for, which is also the number of the next.
        decoded: Frames for `emit`. It must be empty before the next packet is given.
        fault: Why frames are failing, until one succeeds.
        notices: The latest stream's notices.
        decoder: The name of the decoder at work; None until one is open.
        tap: Is given every packet, decoded or dropped. It may be set between packets.
        watch_log: Is told of every frame that is not lost. It may be set likewise.
    """

    def __init__(self, options: DecodeOptions) -> None:
        self.frames = self.skipped = self.dropped = self.failed = 0
        self.decoded: deque[av.VideoFrame] = deque()
        self.fault: str | None = None
        self.notices: tuple[str, ...] = ()
        self.needs_key = True
        self.decoder: str | None = None
        self.software_reason: str | None = None
        self.tap: PacketTap | None = None
        self.watch_log: WatchLog | None = None
        self._tapped: TappedStream | None = None
        own, pool = OpeningLimiter(), options.hardware
        self.openings = _limiters.setdefault(pool, own) if pool else own
        self._options, self._sampling = options, options.sampling
        self._session: DecodeSession | None = None
        # What the session was opened for: a stream, by its software decoder, and a sequence header.
        self._software: VideoCodecContext | None = None
        self._header: bytes | None = None
        # The decoder has failed in a way that a flush may not mend.
        self._is_suspect = self._just_flushed = False
        self._hardware_failures: list[str] = []
        self._taken_seconds: float | None = None
        self._timeline = LiveTimeline()
        self._stream: StreamInfo | None = None
        self._next_index = 0
        # The indices of the packets in the decoder, oldest first.
        self._held: dict[int, None] = {}
        self.frame_seconds: float
        # The index and timestamp of the keyframe that decoding began at, while frames may lead it.
        self._key: tuple[int, int | None] | None = None
        self._at_first_key = self._interlaced = False
        self._new_extradata: Any = None
        # These belong to the latest packet, and so to the frames in `decoded`.
        self._due, self._withhold = 0.0, False

    def prepare(self, keyframe: QueuedPacket) -> bool:
        """Get ready to decode it. False if the decoder cannot be opened just now."""
        self._check_continuity(keyframe)
        if not self.needs_key:
            return True
        stream, packet, pool = keyframe.stream, keyframe.packet, self._options.hardware
        if self._new_extradata:
            # The keyframe that brought it may have been dropped.
            packet.set_sidedata(self._new_extradata)
        header = SequenceHeaderReader(stream.software).find(packet)
        if self._is_outdated(stream, header):
            needs_lock = pool and stream.software.codec.canonical_name in pool.codecs
            if needs_lock and not self.openings.acquire():
                return False
            try:
                self._open(stream, packet)
            except av.FFmpegError as error:
                self.fault = f"a keyframe cannot be decoded ({error.strerror})"
                return True
            except SourceError as error:
                self.fault = str(error)
                return True
            finally:
                if needs_lock:
                    self.openings.release()
            self._header = header
        assert self._session
        self._session.reset_timestamps()
        self.needs_key, self.frame_seconds = False, stream.frame_seconds
        self._key = keyframe.index, keyframe.timestamp
        return True

    def _is_outdated(self, stream: StreamInfo, header: bytes | None) -> bool:
        session = self._session
        if not session or stream.software is not self._software:
            return True
        # A flushed NVDEC decoder may miss a change of format, and keep surfaces of the old size.
        may_differ = session.pool is not None and header is not None
        session.format_changed |= may_differ and header != self._header
        return self._is_suspect or (session.format_changed and (may_differ or self._at_first_key))

    def _open(self, stream: StreamInfo, keyframe: Any) -> None:
        has_changed = self._session and self._session.format_changed and not self._at_first_key
        self._software = None
        session = DecodeSession(stream, self._options, low_delay=True)
        first = decode_alone(session.decoder, keyframe)
        if first is None:
            raise SourceError("a keyframe gave no picture")
        stated_aspect = None if has_changed else stream.pixel_aspect
        session.pixel_aspect = stated_aspect or float(session.decoder.sample_aspect_ratio or 1)
        session.wrapper(first, True)
        self._close_session()
        self.software_reason = session.software_reason
        if session.offered:
            try:
                if len(self._hardware_failures) >= _MAX_FAILURES:
                    raise HardwareFailure(self._hardware_failures.pop())
                session = session.on_hardware(first, trial=keyframe)
            except HardwareFailure as failure:
                self.software_reason = str(failure)
        self._first_aspects = session.decoder.sample_aspect_ratio, session.pixel_aspect
        self._session, self._software, self._is_suspect = session, stream.software, False
        self.decoder = session.name

    def decode(self, queued: QueuedPacket, *, withhold: bool = False) -> None:
        """A keyframe must have been prepared. Frames that are withheld count as dropped."""
        if queued.index != self._next_index or queued.stream is not self._stream:
            self._check_continuity(queued)
        self._next_index += queued.is_frame
        if self.tap or self._tapped:
            self._tap_packet(queued)
        packet = queued.packet
        if packet is None:
            self._drain()
            return
        session = self._session
        if self.needs_key or not session:
            self._lose(queued.is_frame, failed=bool(self.fault))
            return
        if self._key and self._leads_keyframe(queued, *self._key):
            self._lose(queued.is_frame and not self._at_first_key, failed=bool(self.fault))
            return
        if queued.is_frame:
            self._held[queued.index] = None
            session.timestamps.put(queued.index, queued.timestamp)
        self._due, self._withhold = queued.due, withhold
        if packet.is_corrupt:
            self._await_keyframe("a packet is damaged")
        else:
            self._send(session, packet)
        held = self._held
        if len(held) > 1 and (oldest := next(iter(held))) < queued.index - 2 * MAX_REORDER_PACKETS:
            del held[oldest]
            self._gave_no_frame(1)

    def drop(self, queued: QueuedPacket) -> None:
        self._check_continuity(queued)
        self._next_index += queued.is_frame
        self._tap_packet(queued)
        if self._at_first_key and queued.is_key:
            self._timeline.advance(queued.timestamp, self.frames, queued.due)
        self._at_first_key = False
        self._await_keyframe()
        self._lose(queued.is_frame, failed=False)

    def _tap_packet(self, queued: QueuedPacket) -> None:
        tap, stream = self.tap, self._tapped
        if not (stream and stream.tap is tap and stream.info is queued.stream):
            if stream:
                stream.tap.end(stream)
            stream = self._tapped = tap.stream(queued.stream) if tap else None
        if stream and queued.packet is not None:
            stream.waiting.append((queued.index, queued.timestamp, queued.packet))

    def emit(self, wanted: Callable[[int], bool]) -> LiveFrame | None:
        """Account for the next decoded frame."""
        frame, held, number = self.decoded.popleft(), self._held, self.frames
        index, session = frame.pts, self._session
        if index is None or not session or index not in held:
            return None
        if len(held) > 1:
            self._interlaced = frame.interlaced_frame
        try:
            if frame.is_corrupt:
                raise SourceError("a frame is damaged")
            if (is_keyframe := frame.key_frame) or self._just_flushed:
                self._check_restart(session, frame)
            wrapper = session.wrapper(frame, is_keyframe)
            self._just_flushed = False
            picture = wrapper.wrap(frame) if not self._withhold and wanted(number) else None
        except av.FFmpegError as error:
            self._await_keyframe(f"a frame cannot be converted ({error.strerror})")
            return None
        except (SourceError, HardwareFailure) as error:
            # The next keyframe opens another decoder, perhaps in software.
            self._is_suspect |= isinstance(error, HardwareFailure)
            self._await_keyframe(str(error))
            return None
        del held[index]
        self.frames, self.fault = number + 1, None
        due = self._due
        timestamp = session.timestamps.take(index, frame)
        seconds = self._timeline.advance(timestamp, number, due)
        if (tap := self.tap) and self._tapped:
            tap.decoded(self._tapped, index, timestamp, wrapper.format, seconds)
        if (watch_log := self.watch_log) and not self._withhold:
            watch_log.see(seconds, self.frame_seconds)
        if picture is not None and (
            not self._sampling or self._sampling.takes(seconds, self._taken_seconds, is_keyframe)
        ):
            self._taken_seconds = seconds
            wall_time = time.time() - time.monotonic() + due
            spans = watch_log.take() if watch_log else []
            return LiveFrame(number, seconds, due, wall_time, picture, self._timeline.loops, spans)
        if self._withhold:
            self.dropped += 1
        else:
            self.skipped += 1
        return None

    def _check_restart(self, session: DecodeSession, frame: av.VideoFrame) -> None:
        """Look for a new format, at a keyframe and at the first frame after a flush."""
        if self._just_flushed and session.pool and session.is_resized(frame):
            # In a codec whose keyframes `_is_outdated` cannot read.
            session.format_changed = True
            raise HardwareFailure("the video changed its format while frames were dropped")
        if frame.key_frame:
            if not self._just_flushed:
                self._hardware_failures.clear()
            # The container's aspect overrides the one that the stream began with, not others.
            coded, (first_coded, stated) = session.decoder.sample_aspect_ratio, self._first_aspects
            session.pixel_aspect = stated if coded == first_coded else float(coded or 1)

    def _send(self, session: DecodeSession, packet: Any) -> None:
        """With None, the decoder gives the frames that it still holds."""
        try:
            self.decoded.extend(session.decoder.decode(packet))
        except av.FFmpegError as error:
            # Bad data passes, but a decoder that cannot even start again may be at fault itself.
            self._is_suspect |= self._just_flushed or not isinstance(error, av.InvalidDataError)
            self._await_keyframe(f"a frame cannot be decoded ({error.strerror})")
        except HardwareFailure as failure:
            self._is_suspect = True
            self._hardware_failures.append(str(failure))
            self._await_keyframe(str(failure))

    def close(self, count: int) -> None:
        """The source had that many frames' packets. Those not yet accounted for are dropped."""
        self.decoded.clear()
        self._lose(len(self._held) + max(0, count - self._next_index), failed=False)
        self._held.clear()
        self._next_index, self._stream, self._tapped = count, None, None
        self._close_session()

    def _close_session(self) -> None:
        if self._session:
            self._session.close(reusable=not self._is_suspect)
        self._session = self._software = None

    def _check_continuity(self, queued: QueuedPacket) -> None:
        """See whether it follows on from the one before. Safe to repeat."""
        if queued.index != self._next_index:
            self._await_keyframe()
            self._lose(queued.index - self._next_index, failed=False)
            self._next_index = queued.index
        if queued.stream is not self._stream:
            self._await_keyframe()
            self._stream, self._at_first_key, self._new_extradata = queued.stream, True, None
            self.notices = queued.stream.notices
            clock = Clock(queued.stream.tick_seconds, queued.stream.frame_seconds)
            self._timeline.start(clock, queued.due, queued.stream.start_seconds)
        if queued.is_key and queued.packet.has_sidedata("new_extradata"):
            self._new_extradata = queued.packet.get_sidedata("new_extradata")

    def _leads_keyframe(self, queued: QueuedPacket, index: int, timestamp: int | None) -> bool:
        """Whether it is shown before the keyframe, and so may refer to frames before that."""
        own = queued.timestamp
        if queued.index == index and queued.is_key:
            return False
        near = queued.index <= index + MAX_REORDER_PACKETS and not queued.is_key
        if near and own is not None and timestamp is not None and own < timestamp:
            return True
        self._key, self._at_first_key = None, False
        return False

    def _drain(self) -> None:
        if self._session and not self.needs_key:
            self._send(self._session, None)
            coming = {frame.pts for frame in self.decoded}
            held = dict.fromkeys(index for index in self._held if index in coming)
            self._gave_no_frame(len(self._held) - len(held))
            self._held = held

    def _gave_no_frame(self, packets: int) -> None:
        """Count them as failed, unless they may be second fields, or VP8's hidden frames."""
        assert self._stream
        if not (self._interlaced or self._stream.software.name == "vp8"):
            self._lose(packets, failed=True)

    def _await_keyframe(self, fault: str | None = None) -> None:
        """Give up the frames that the decoder holds, whose places in the order are not known."""
        self.fault = fault or self.fault
        if not self.needs_key:
            self.needs_key, self._at_first_key = True, False
            self.decoded.clear()
            if self._session and not self._just_flushed:
                self._session.decoder.flush_buffers()
                self._just_flushed = True
            self._lose(len(self._held), failed=bool(fault))
            self._held.clear()

    def _lose(self, frames: int, *, failed: bool) -> None:
        self.frames += frames
        if failed:
            self.failed += frames
        else:
            self.dropped += frames


class LiveReader:
    """The frames of a camera, or of a file replayed at its own pace, without the late ones.

    `on_ready` is called, on any thread and perhaps before the constructor returns, when `pending`
    may have become true. It is not called again while that stays so: look at `pending` after each
    `take`. Between takes, its `sequencer` has frames = those returned + skipped + dropped + failed.

    Args:
        awaits_device: A local camera that cannot be opened at first is tried again, as a URL is.

    Raises:
        SourceError: The URL is not valid. All later faults show in `message`.
    """

    def __init__(
        self,
        location: Path | str,
        options: DecodeOptions,
        *,
        on_ready: Callable[[], None],
        timer: Timer,
        loop: bool = False,
        awaits_device: bool = False,
        timeouts: LiveTimeouts | None = None,
    ) -> None:
        timeouts = timeouts or DEFAULT_TIMEOUTS
        self.ended = self._stopped = self._closed = self._has_caught_up = False
        self._on_ready, self._timer = on_ready, timer
        self._policy = DropPolicy(timeouts)
        if is_local := is_local_camera(location):
            # Raw frames name no matrix, and webcams have this one at every size.
            options = replace(options, untagged=options.untagged or "bt601")
        self.sequencer = FrameSequencer(options)
        self._alarm = self._not_before = 0.0
        self._packets: PacketQueue
        if isinstance(location, Path):
            self._packets = FileReplay(location, timeouts, options.rate, loop)
            timer.call_at(0, on_ready)
        elif is_local:
            given = location, timeouts, options.rate, timer, on_ready
            self._packets = LocalCamera(*given, must_connect=not awaits_device)
        else:
            self._packets = Camera(check_url(location), timeouts, options.rate, timer, on_ready)

    @property
    def pending(self) -> bool:
        """Packets are waiting, or the end is still to be noticed."""
        if self.ended:
            return False
        if self._stopped or self.sequencer.decoded:
            return True
        try:
            due = self._packets.queue[0].due
        except IndexError:
            return self._packets.finished or isinstance(self._packets, FileReplay)
        return max(due, self._not_before) <= time.monotonic()

    @property
    def state(self) -> ConnectionState:
        return self._packets.state

    @property
    def message(self) -> str | None:
        """The present fault, or once it has ended, any. It never holds a password."""
        message, counts = self._packets.message or self.sequencer.fault, self.sequencer
        if self.ended and not message and counts.failed:
            return f"{counts.failed} of its {counts.frames} frames cannot be decoded"
        return message

    @property
    def notices(self) -> Iterable[str]:
        """Messages for the user so far that are not faults."""
        own, sequencer = self._packets.notices, self.sequencer
        return (*sequencer.notices, *own) if sequencer.frames > 1 else own

    @property
    def reconnects(self) -> int:
        return self._packets.reconnects

    @property
    def queued(self) -> int:
        return len(self._packets.queue)

    def take(self, wanted: Callable[[int], bool], limit: int) -> list[LiveFrame]:
        """Decode what is due. For one thread at a time, with the device's context current."""
        taken: list[LiveFrame] = []
        if self._stopped or self.ended:
            self.ended = True
            return taken
        packets, sequencer = self._packets, self.sequencer
        queue, decoded = packets.queue, sequencer.decoded
        now = time.monotonic()
        turn_ends = now + _TURN_SECONDS
        packets.fill(now)
        while True:
            while decoded and len(taken) < limit:
                if frame := sequencer.emit(wanted):
                    taken.append(frame)
                    self._policy.note_progress()
            if len(taken) >= limit or not queue:
                break
            now = time.monotonic()
            if queue[0].due > now or now > turn_ends or not self._advance(queue[0], now):
                break
        if not queue and not decoded:
            # Looping is of no use once a whole pass of a file has failed.
            is_useless = packets.between_passes and sequencer.failed == sequencer.frames
            # The order matters: a camera queues its last packets before it says it has finished.
            self.ended = (packets.finished and not queue) or is_useless
            packets.fill(now)
        if queue:
            due = max(queue[0].due, self._not_before)
            if due != self._alarm and due > time.monotonic():
                self._alarm = due
                self._timer.call_at(due, self._on_ready)
        return taken

    def _advance(self, queued: QueuedPacket, now: float) -> bool:
        """Decode or drop the head of the queue. False if it has to wait."""
        sequencer, verdict = self.sequencer, "deliver"
        if now - queued.due < _BEHIND_SECONDS:
            self._has_caught_up = not sequencer.needs_key
        elif self._has_caught_up:
            sequencer.openings.behind_at = now
        if now - queued.due > self._policy.late_seconds and queued.packet is not None:
            if count := self._policy.packets_to_skip(self._packets.queue, now):
                for _ in range(count):
                    sequencer.drop(self._packets.pop())
                self._policy.note_drop(now)
                return True
            if sequencer.decoder and (queued.is_key or not sequencer.needs_key):
                verdict = self._policy.verdict(now, queued.due)
        if queued.is_key and verdict != "drop":
            is_opening = sequencer.decoder is None
            if not sequencer.prepare(queued):
                self._not_before = now + _OPENING_RETRY_SECONDS
                return False
            if is_opening:
                self._packets.begin(time.monotonic())
                if sequencer.decoder:
                    # It is judged afresh, now that there is a decoder.
                    self._policy.note_progress()
                    return True
        self._packets.pop()
        if verdict == "drop":
            sequencer.drop(queued)
        else:
            sequencer.decode(queued, withhold=verdict == "decode")
        if verdict != "deliver":
            self._policy.note_drop(now)
        return True

    def stop(self) -> None:
        """From any thread, without waiting. The next `take` gives nothing and sets `ended`."""
        self._stopped = True
        self._packets.stop()

    def close(self) -> None:
        """Stop, count what is left as dropped, and free the decoder. Call it like `take`."""
        if not self._closed:
            self.stop()
            self._closed = self.ended = True
            self.sequencer.close(self._packets.count_due(time.monotonic()))
            self._packets.close()
            self._on_ready = lambda: None

    def join(self, timeout: float | None = None) -> bool:
        """Wait for a stopped source's thread. False if it is still blocked on the network."""
        return self._packets.join(timeout)
