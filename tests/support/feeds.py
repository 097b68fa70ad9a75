"""A decode pool of one thread, the caller's, for testing feeds without a pipeline."""

import contextlib
import threading
import time
from types import SimpleNamespace

from videoinfer.media.decode.live import LiveReader, LiveTimeouts, Timer, sequence
from videoinfer.media.decode.live import reader as feed

# Quick to give up on a camera, and so slow to drop that a busy machine loses no frame.
PATIENT = LiveTimeouts(
    read_seconds=1.5, first_retry_seconds=0.05, last_retry_seconds=0.2, late_seconds=60
)


class Taker:
    """Takes only when told that the feed is ready, so a lost signal shows as a timeout."""

    def __init__(self, location, pacer, timing, options):
        self.frames = []
        self.wanted = lambda number: True
        self._ready = threading.Event()
        options = {"codec_threads": 1, "hardware": None, **options}
        self.feed = LiveReader(
            location, on_ready=self._ready.set, pacer=pacer, timing=timing, **options
        )

    def take(self, limit=4):
        feed = self.feed
        self._ready.clear()
        taken = feed.take(self.wanted, limit)
        if feed.pending:
            self._ready.set()
        assert len(taken) <= limit
        self.frames += taken
        self.check_counts()
        return taken

    def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (self.feed.state, self.feed.message)
            if self._ready.wait(0.01):
                self.take()

    def more(self, count):
        """The next frames, at least that many."""
        start = len(self.frames)
        self.until(lambda: len(self.frames) >= start + count)
        return self.frames[start:]

    def to_end(self):
        self.until(lambda: self.feed.ended)
        return self.frames

    def check_counts(self):
        feed = self.feed
        assert feed.frames == len(self.frames) + feed.skipped + feed.dropped + feed.failed


@contextlib.contextmanager
def taking(location, timing=PATIENT, **options):
    """At the end it checks what holds for every feed: numbers and times rise, counts add up."""
    with contextlib.closing(Timer()) as pacer:
        taker = Taker(location, pacer, timing, options)
        try:
            yield taker
        finally:
            taker.feed.close()
            assert taker.feed.join(30)
    taker.check_counts()
    for before, after in zip(taker.frames, taker.frames[1:], strict=False):
        assert before.number < after.number and before.seconds < after.seconds
        assert before.due <= after.due


def stopped_clock(monkeypatch):
    """The feeds' time, which passes only when a test says so."""
    clock = SimpleNamespace(now=1000.0, time=time.time)
    clock.monotonic = lambda: clock.now
    for module in (feed, sequence):
        monkeypatch.setattr(module, "time", clock)
    return clock


@contextlib.contextmanager
def stepping(path, **options):
    """A taker with the default timing, for use with `stopped_clock` and `play`."""
    taker = Taker(path, SimpleNamespace(call_at=lambda *_: None), LiveTimeouts(), options)
    with contextlib.closing(taker.feed):
        yield taker
    taker.check_counts()


def play(taker, clock, seconds):
    """Give the feed every turn that it asks for. Returns the frames, and how late the worst was."""
    start, worst = len(taker.frames), 0
    for _ in range(round(seconds * 100)):
        while taker.feed.pending:
            worst = max([worst, *(clock.now - frame.due for frame in taker.take())])
        clock.now += 0.01
    return taker.frames[start:], worst
