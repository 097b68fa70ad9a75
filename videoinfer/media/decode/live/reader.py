"""One live source, as the decode pool sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from ....config import Sampling
from ....frames import UntaggedMatrix
from ..hardware import DecoderPool
from .camera import Camera
from .decoder import LiveDecoder
from .lag import DropPolicy
from .pacer import Timer
from .replay import Replay
from .sequence import FrameSequencer, LiveFrame
from .supply import PacketQueue, QueuedPacket, State
from .timing import LiveTimeouts

# The first frame of a turn waits for the last, and so do other feeds.
_TURN_SECONDS = 0.03
_OPENING_RETRY_SECONDS = 0.05
_DEFAULT_TIMING = LiveTimeouts()


class LiveReader:
    """A URL, or a file replayed at its own pace.

    `on_ready` is called, on any thread and perhaps before the constructor returns, when `pending`
    may have become true. It is not called again while that stays so: look at `pending` after each
    `take`. Between takes, frames = those returned + skipped + dropped + failed.

    Raises:
        SourceError: The URL is not valid. All later faults show in `message`.
    """

    def __init__(
        self,
        location: Path | str,
        *,
        on_ready: Callable[[], None],
        pacer: Timer,
        loop: bool = False,
        codec_threads: int,
        hardware: DecoderPool | None,
        untagged: UntaggedMatrix | None = None,
        sampling: Sampling | None = None,
        rate: float | None = None,
        timing: LiveTimeouts = _DEFAULT_TIMING,
    ) -> None:
        timing = replace(timing, rate=rate)
        self.ended = False
        self._on_ready = on_ready
        self._pacer = pacer
        self._late_seconds = timing.late_seconds
        self._lag = DropPolicy(timing)
        self._decoder = LiveDecoder(codec_threads, hardware, untagged)
        self._sequence = FrameSequencer(self._decoder, sampling)
        self._stopped = self._closed = False
        self._alarm = 0.0
        self._not_before = 0.0
        self._supply: PacketQueue
        if isinstance(location, Path):
            self._supply = Replay(location, timing, loop=loop)
            pacer.call_at(0, on_ready)
        else:
            self._supply = camera = Camera(location, timing, pacer, self._announce)
            camera.start()

    @property
    def pending(self) -> bool:
        """Packets are waiting, or the end is still to be noticed."""
        if self.ended:
            return False
        if self._stopped or self._sequence.decoded:
            return True
        try:
            due = self._supply.queue[0].due
        except IndexError:
            return self._supply.finished or isinstance(self._supply, Replay)
        return max(due, self._not_before) <= time.monotonic()

    @property
    def state(self) -> State:
        return self._supply.state

    @property
    def message(self) -> str | None:
        """The present fault, or once it has ended, any. It never holds a password."""
        message = self._supply.message or self._sequence.fault
        if self.ended and not message and self.failed:
            return f"{self.failed} of its {self.frames} frames cannot be decoded"
        return message

    @property
    def notices(self) -> Iterable[str]:
        """What the user should know of it so far, although it is no fault."""
        of_track = self._sequence.notices
        return (*of_track, *self._supply.notices) if self.frames > 1 else self._supply.notices

    @property
    def frames(self) -> int:
        return self._sequence.frames

    @property
    def frame_seconds(self) -> float:
        """The nominal time between frames, once there has been one."""
        return self._sequence.frame_seconds

    @property
    def skipped(self) -> int:
        return self._sequence.skipped

    @property
    def dropped(self) -> int:
        return self._sequence.dropped

    @property
    def failed(self) -> int:
        return self._sequence.failed

    @property
    def reconnects(self) -> int:
        return self._supply.reconnects

    @property
    def queued(self) -> int:
        return len(self._supply.queue)

    @property
    def decoder(self) -> str | None:
        return self._decoder.name

    @property
    def software_reason(self) -> str | None:
        return self._decoder.software_reason

    def take(self, wanted: Callable[[int], bool], limit: int) -> list[LiveFrame]:
        """Decode what is due. For one thread at a time, with the device's context current."""
        taken: list[LiveFrame] = []
        if self._stopped or self.ended:
            self.ended = True
            return taken
        supply, sequence = self._supply, self._sequence
        queue, decoded = supply.queue, sequence.decoded
        now = time.monotonic()
        turn_ends = now + _TURN_SECONDS
        supply.fill(now)
        while True:
            while decoded and len(taken) < limit:
                if frame := sequence.emit(wanted):
                    taken.append(frame)
                    self._lag.clear()
            if len(taken) >= limit or not queue:
                break
            now = time.monotonic()
            if queue[0].due > now or now > turn_ends or not self._advance(queue[0], now):
                break
        if not queue and not decoded:
            # The order matters: a camera queues its last packets before it says it has finished.
            self.ended = (supply.finished and not queue) or self._is_hopeless()
            supply.fill(now)
        if queue:
            self._set_alarm(max(queue[0].due, self._not_before))
        return taken

    def _advance(self, arrival: QueuedPacket, now: float) -> bool:
        """Decode or drop the head of the queue. False if it has to wait."""
        sequence, verdict = self._sequence, "deliver"
        if now - arrival.due > self._late_seconds and arrival.packet is not None:
            if self._drop_to_keyframe(now):
                return True
            if self._decoder.name and (arrival.is_key or not sequence.needs_key):
                verdict = self._lag.verdict(now, arrival.due)
        if arrival.is_key and verdict != "drop":
            is_opening = self._decoder.name is None
            if not sequence.prepare(arrival):
                self._not_before = now + _OPENING_RETRY_SECONDS
                return False
            if is_opening:
                self._supply.begin(time.monotonic())
                if self._decoder.name:
                    # It is judged afresh, now that there is a decoder.
                    self._lag.clear()
                    return True
        self._pop()
        if verdict == "drop":
            sequence.drop(arrival)
        else:
            sequence.decode(arrival, withhold=verdict == "decode")
        if verdict != "deliver":
            self._lag.dropped(now)
        return True

    def _drop_to_keyframe(self, now: float) -> bool:
        """Go to the first keyframe that is in time, or else to the last that is due, if any."""
        run = 0
        # A copy, because a camera's thread may add to the queue meanwhile.
        for place, arrival in enumerate(self._supply.queue.copy()):
            if arrival.due > now:
                break
            if arrival.is_key:
                run = place
                if now - arrival.due <= self._late_seconds:
                    break
        for _ in range(run):
            self._sequence.drop(self._pop())
            self._lag.dropped(now)
        return run > 0

    def _pop(self) -> QueuedPacket:
        arrival = self._supply.queue.popleft()
        self._supply.bytes_taken += arrival.size
        return arrival

    def _is_hopeless(self) -> bool:
        """Whether a whole pass of a file has failed, so that looping it is of no use."""
        supply = self._supply
        return isinstance(supply, Replay) and supply.between_passes and self.failed == self.frames

    def _set_alarm(self, due: float) -> None:
        if due != self._alarm and due > time.monotonic():
            self._alarm = due
            self._pacer.call_at(due, self._on_ready)

    def _announce(self, due: float) -> None:
        if due <= time.monotonic():
            self._on_ready()
        else:
            self._pacer.call_at(due, self._on_ready)

    def stop(self) -> None:
        """From any thread, without waiting. The next `take` gives nothing and sets `ended`."""
        self._stopped = True
        self._supply.stop()

    def close(self) -> None:
        """Stop, count what is left as dropped, and free the decoder. Call it like `take`."""
        if not self._closed:
            self.stop()
            self._closed = self.ended = True
            self._sequence.finish(self._supply.count_due(time.monotonic()))
            self._decoder.close()
            self._supply.close()
            self._on_ready = lambda: None

    def join(self, timeout: float | None = None) -> bool:
        """Wait for a stopped feed's thread. False if it is still waiting to connect."""
        return self._supply.join(timeout)
