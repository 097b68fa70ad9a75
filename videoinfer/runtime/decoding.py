"""The fixed pool of threads that takes turns at reading the open sources."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..devices.base import Device
from ..devices.gpu import GpuDevice
from ..errors import CopyForbidden, SourceError
from ..media.nvdec import NvdecPool
from ..media.reader import VideoReader
from .source import SourceRun
from .tuning import Tuning


@dataclass(slots=True, eq=False)
class _Open:
    """A source that has been admitted. `stalled_since` is set while it waits for credits."""

    source: SourceRun
    reader: VideoReader | None = None
    burst: int = 0
    credits: int = 0
    stalled_since: float | None = None

    @property
    def has_room(self) -> bool:
        return self.source.entered - self.source.consumed + self.burst <= self.credits


class DecodePool:
    """A frame enters on one of its source's credits, and returns it when it has been consumed.

    Attributes:
        reading_seconds: Summed over sources: time spent decoding or waiting for a thread.
        stalled_seconds: Likewise, time spent waiting for credits.
    """

    def __init__(
        self,
        device: Device,
        tuning: Tuning,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.reading_seconds = 0.0
        self.stalled_seconds = 0.0
        self._device = device
        self._tuning = tuning
        self._on_error = on_error
        self._nvdec = None
        if isinstance(device, GpuDevice):
            self._nvdec = NvdecPool(device.index, capacity=tuning.open_sources)
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[SourceRun] = deque()
        self._open: dict[SourceRun, _Open] = {}
        self._ready: deque[_Open] = deque()
        self._unconsumed = 0
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name="videoinfer-decoder", daemon=True)
            for _ in range(tuning.decode_threads)
        ]
        for thread in self._threads:
            thread.start()

    def add(self, source: SourceRun) -> None:
        with self._changed:
            self._waiting.append(source)
            self._changed.notify()

    def consumed(self, source: SourceRun, *, last: bool) -> None:
        """Call after raising the source's count of consumed frames."""
        with self._changed:
            if last:
                self._unconsumed -= 1
                self._changed.notify()
            entry = self._open.get(source)
            if entry and entry.stalled_since is not None and entry.has_room:
                self.stalled_seconds += time.monotonic() - entry.stalled_since
                entry.stalled_since = None
                self._ready.append(entry)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        with self._device.working():
            for entry in self._open.values():
                if entry.reader:
                    entry.reader.close()
            self._open.clear()
            self._ready.clear()
            if self._nvdec:
                self._nvdec.close()

    def _work(self) -> None:
        try:
            while entry := self._next():
                started = time.monotonic()
                with self._device.working():
                    more = self._take_turn(entry)
                self._put_back(entry, more, started)
        except BaseException as error:
            self._on_error(error)

    def _next(self) -> _Open | None:
        with self._changed:
            while not self._closed:
                # Files shorter than their credits end at once, and would otherwise pile up.
                limit = self._tuning.open_sources
                if self._waiting and len(self._open) < limit and self._unconsumed < 4 * limit:
                    self._unconsumed += 1
                    source = self._waiting.popleft()
                    return self._open.setdefault(source, _Open(source))
                if self._ready:
                    return self._ready.popleft()
                self._changed.wait()
            return None

    def _put_back(self, entry: _Open, more: bool, started: float) -> None:
        # Nobody needs waking: this thread is about to look for work itself.
        with self._changed:
            now = time.monotonic()
            self.reading_seconds += now - started
            if not more:
                del self._open[entry.source]
            elif entry.has_room:
                self._ready.append(entry)
            else:
                entry.stalled_since = now

    def _take_turn(self, entry: _Open) -> bool:
        """Read one burst. False if the source has ended, well or badly."""
        source = entry.source
        try:
            if entry.reader is None:
                threads = self._tuning.codec_threads
                entry.reader = VideoReader(source.path, codec_threads=threads, nvdec=self._nvdec)
                entry.burst = self._tuning.burst(entry.reader.frame_bytes)
                entry.credits = self._tuning.credits(entry.reader.frame_bytes)
                source.expected_frames = entry.reader.expected_frames
            if source.read_burst(entry.reader, self._device, entry.burst):
                return True
            fault = entry.reader.fault()
        except (SourceError, CopyForbidden) as error:
            fault = str(error)
        finally:
            if entry.reader:
                source.decoder = entry.reader.decoder
                source.software_reason = entry.reader.software_reason
        if entry.reader:
            entry.reader.close()
            entry.reader = None
        source.end(fault)
        return False
