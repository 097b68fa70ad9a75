"""What the annotated videos of one pipeline share: encoders' settings, painters and threads."""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice
from ..media.decode.hardware import DecoderPool
from ..media.decode.hardware.vaapi import VaapiPool
from ..media.encode.contexts import nvenc_gpu
from ..media.encode.encoder import EncoderSetup
from ..media.encode.options import EncodeOptions
from ..media.vaapi import render_nodes
from ..overlay.painter import Painter
from ..util.threads import SourcePool
from .annotated_video import AnnotatedVideo, Size
from .base import SinkContext, SinkSource

_MAX_CODEC_THREADS = 16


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
        open_files: How many files are read at once.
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

    def setup(self, source: SinkSource, options: EncodeOptions, size: Size) -> EncoderSetup:
        at_once = min(self._source_count(), math.inf if source.spec.is_live else self._open_files)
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
        self.threads.close()
        with self._device.activate():
            self._painters = queue.SimpleQueue()
