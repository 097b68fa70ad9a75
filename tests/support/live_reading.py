"""A decode pool of one thread, the caller's, for testing readers without a pipeline."""

import contextlib
import itertools
import threading
import time
from types import SimpleNamespace

import av

from videoinfer.media.decode.live import reader as live_reader
from videoinfer.media.decode.live.packets import LiveTimeouts, QueuedPacket, Timer
from videoinfer.media.decode.live.reader import FrameSequencer, LiveReader
from videoinfer.media.decode.session import DecodeOptions, StreamInfo

# Quick to give up on a camera, and so slow to drop that a busy machine loses no frame.
LENIENT = LiveTimeouts(
    read_seconds=1.5, first_retry_seconds=0.05, max_retry_seconds=0.2, late_seconds=60
)


class Taker:
    """Takes only when told that the reader is ready, so a lost signal shows as a timeout."""

    def __init__(self, location, timer, timeouts, options):
        self.frames = []
        self.wanted = lambda number: True
        self._ready = threading.Event()
        loop = options.pop("loop", False)
        self.reader = LiveReader(
            location,
            DecodeOptions(**options),
            on_ready=self._ready.set,
            timer=timer,
            loop=loop,
            timeouts=timeouts,
        )

    def take(self, limit=4):
        reader = self.reader
        self._ready.clear()
        taken = reader.take(self.wanted, limit)
        if reader.pending:
            self._ready.set()
        assert len(taken) <= limit
        self.frames += taken
        self.check_counts()
        return taken

    def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.reader.state, self.reader.message)
            if self._ready.wait(0.01):
                self.take()

    def more(self, count):
        """The next frames, at least that many."""
        start = len(self.frames)
        self.until(lambda: len(self.frames) >= start + count)
        return self.frames[start:]

    def to_end(self):
        self.until(lambda: self.reader.ended)
        return self.frames

    def check_counts(self):
        reader = self.reader
        counts = reader.sequencer
        assert counts.frames == len(self.frames) + counts.skipped + counts.dropped + counts.failed


@contextlib.contextmanager
def taking(location, timeouts=LENIENT, **options):
    """At the end it checks what holds for every reader: numbers and times rise, counts add up."""
    with contextlib.closing(Timer()) as timer:
        taker = Taker(location, timer, timeouts, options)
        try:
            yield taker
        finally:
            taker.reader.close()
            assert taker.reader.join(30)
    taker.check_counts()
    for before, after in zip(taker.frames, taker.frames[1:], strict=False):
        assert before.number < after.number and before.seconds < after.seconds
        assert before.due <= after.due


def stopped_clock(monkeypatch):
    """The readers' time, which passes only when a test says so."""
    clock = SimpleNamespace(now=1000.0, time=time.time)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(live_reader, "time", clock)
    return clock


@contextlib.contextmanager
def stepping(path, **options):
    """A taker with the default timeouts, for use with `stopped_clock` and `play`."""
    taker = Taker(path, SimpleNamespace(call_at=lambda *_: None), LiveTimeouts(), options)
    with contextlib.closing(taker.reader):
        yield taker
    taker.check_counts()


def play(taker, clock, seconds):
    """Give the reader every turn that it asks for. Returns the frames and the worst delay."""
    start, worst = len(taker.frames), 0
    for _ in range(round(seconds * 100)):
        while taker.reader.pending:
            worst = max([worst, *(clock.now - frame.due for frame in taker.take())])
        clock.now += 0.01
    return taker.frames[start:], worst


def decoded_live(path, hardware=None, packets=None):
    """The pictures of a file whose packets are decoded as a camera's, perhaps only the first."""
    sequencer, frames = FrameSequencer(DecodeOptions(hardware=hardware)), []
    with av.open(path) as file:
        stream = file.streams.video[0]
        info = StreamInfo.of_live(stream, bare=path.suffix == ".ts", rate=None)
        for index, packet in enumerate(itertools.islice(file.demux(stream), packets)):
            queued = QueuedPacket(None, info, 0, index)
            if size := packet.size:
                queued = QueuedPacket(
                    packet, info, 0, index, packet.pts, size, packet.is_keyframe, True
                )
                packet.pts = index
            assert not queued.is_key or sequencer.prepare(queued)
            sequencer.decode(queued)
            while sequencer.decoded:
                frames.append(sequencer.emit(lambda number: True))
    assert sequencer.decoder and not sequencer.failed
    sequencer.close(0)
    return [frame.picture for frame in frames]
