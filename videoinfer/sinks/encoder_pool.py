"""The threads, painters and queues that all annotated videos and encoded clips share."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice
from ..media.decode.hardware import DecoderPool
from ..media.decode.hardware.vaapi import VaapiPool
from ..media.encode.backends import EncodeOptions, nvenc_gpu
from ..media.encode.encoder import EncoderSetup
from ..media.vaapi import render_nodes
from ..overlay.painter import Painter
from ..util.threads import PoolTask, SourcePool, start_thread
from .annotated_video import AnnotatedVideo, OverlayUpdate, RecordedVideo, Size, VideoFrame
from .base import SinkContext, SinkSource
from .rotation import Rotation

_MAX_CODEC_THREADS = 16
_WAKE_SECONDS = 1.0
# For one camera. They hold decoded frames, on the GPU if there is one.
_MAX_WAITING_FRAMES = 16


def codec_threads(videos_at_once: float) -> int:
    """An encoder's threads wait for one another, so a few more than the cores fill them.

    With a video for each core, further threads only make the GIL's next holder wait for a core.
    """
    if videos_at_once >= cpu_count():
        return 1
    return min(math.ceil(1.5 * cpu_count() / max(videos_at_once, 1)), _MAX_CODEC_THREADS)


def _vaapi_nodes(device: Device, decoders: DecoderPool | None) -> list[str] | None:
    if isinstance(decoders, VaapiPool):
        return [decoders.node]
    is_amd = isinstance(device, GpuDevice) and device.platform == "hip"
    return render_nodes(device) if is_amd else None


class EncoderPool:
    """Sets encoders up to suit the load, lends painters, and has the threads of cameras' videos.

    Args:
        decoders: Of the pipeline. If they are VAAPI's, their node also encodes.
        source_count: How many sources have yet to end.

    Attributes:
        drawing_seconds: Summed over the threads, as is `encoding_seconds`.
    """

    def __init__(
        self,
        context: SinkContext,
        decoders: DecoderPool | None,
        open_files: int,
        source_count: Callable[[], int],
    ) -> None:
        self.drawing_seconds = self.encoding_seconds = 0.0
        self.threads = SourcePool("video", max(open_files, cpu_count()), context.on_error)
        self._device, self._open_files = context.device, open_files
        self._vaapi_nodes = _vaapi_nodes(context.device, decoders)
        self._source_count = source_count
        self._painters = queue.SimpleQueue[Painter]()
        self._closing = threading.Event()
        has_retention = Rotation(context.config).has_retention
        self._waker = start_thread("video-wake", self._wake) if has_retention else None

    def _wake(self) -> None:
        """So that the last recording of a camera that is down is closed, and can be deleted."""
        while not self._closing.wait(_WAKE_SECONDS):
            for task in self.threads.tasks.copy():
                task.wake()

    def setup(self, source: SinkSource, options: EncodeOptions, size: Size) -> EncoderSetup:
        at_once = min(self._source_count(), math.inf if source.is_live else self._open_files)
        return EncoderSetup(
            size,
            1 / source.frame_seconds,
            options,
            nvenc_gpu(self._device),
            codec_threads(at_once),
            self._device.activate,
            self._vaapi_nodes,
            self._device.copies,
        )

    @contextmanager
    def painting(self, videos: Sequence[AnnotatedVideo[Any]]) -> Iterator[Painter]:
        """Lends a painter, and accounts for the time that these videos take meanwhile."""
        try:
            painter = self._painters.get_nowait()
        except queue.Empty:
            painter = Painter(self._device)
        started, before = time.monotonic(), sum(video.drawing_seconds for video in videos)
        try:
            yield painter
        finally:
            self._painters.put(painter)
            drawing = sum(video.drawing_seconds for video in videos) - before
            encoding = time.monotonic() - started - drawing
            self.drawing_seconds += drawing
            self.encoding_seconds += encoding

    def close(self) -> None:
        """After the video sinks."""
        self._closing.set()
        if self._waker:
            self._waker.join()
        self.threads.close()
        with self._device.activate():
            self._painters = queue.SimpleQueue()


class DroppingQueue(PoolTask):
    """A camera's frames on their way to its videos. When it is full, new ones are dropped."""

    def __init__(
        self,
        pool: SourcePool,
        device: Device,
        encode: Callable[..., None],
        overdue: Callable[[], RecordedVideo | None] = lambda: None,
    ) -> None:
        super().__init__(pool)
        self.dropped = 0
        self._device, self._encode, self._overdue = device, encode, overdue
        self._waiting = deque[tuple[Sequence[Any], list[VideoFrame], OverlayUpdate | None]]()
        self._missed: OverlayUpdate | None = None
        self._next_number: int | None = None
        self._closing, self._closed = False, threading.Event()
        if not self.start():
            self._closed.set()

    def count_gaps(self, numbers: list[int]) -> None:
        """Frames that the camera lost, or dropped for its models' sake, before they came here."""
        if numbers:
            start = numbers[0] if self._next_number is None else self._next_number
            self.dropped += numbers[-1] + 1 - start - len(numbers)
        self._next_number = numbers[-1] + 1 if numbers else None

    def put(self, wanted: Sequence[Any], frames: list[VideoFrame]) -> None:
        if sum(len(waiting) for _, waiting, _ in self._waiting.copy()) >= _MAX_WAITING_FRAMES:
            self._missed = next((f.update for f in frames[::-1] if f.update), self._missed)
            self.dropped += len(frames)
        else:
            self._waiting.append((wanted, frames, self._missed))
            self._missed = None
            self.wake()

    def close(self) -> None:
        """Wait for the frames that are queued."""
        self._closing = True
        self.wake()
        self._closed.wait()

    def is_ready(self) -> bool:
        return bool(self._waiting or self._closing or self._overdue())

    def take_turn(self) -> bool:
        has_more = False
        try:
            if self._waiting:
                self._encode(*self._waiting[0])
                # Freeing the last frame of a closed decoder would abort a CUDA graph capture.
                with self._device.activate():
                    self._waiting.popleft()[1].clear()
                has_more = True
            elif not self._closing:
                if video := self._overdue():
                    video.close()
                has_more = True
        finally:
            if not has_more:
                self._closed.set()
        return has_more
