"""The fixed pool of threads that draws and encodes videos, and the folder that graphs write to."""

from __future__ import annotations

import logging
import math
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..devices.base import Device, cpu_count
from ..devices.gpu import GpuDevice
from ..errors import SettingsError
from ..graph.nodes import Crops, Node, Video
from ..graph.video_options import VideoOptions
from ..media.decode.hardware import DecoderPool
from ..media.decode.hardware.vaapi import VaapiPool
from ..media.encode.contexts import nvenc_gpu
from ..media.encode.encoder import EncoderSetup
from ..media.encode.options import EncodeOptions
from ..media.vaapi import render_nodes
from ..overlay.glyphs import check_font
from ..overlay.painter import Painter
from ..sinks import video
from ..sources.spec import SourceSpec
from ..util.threads import start_thread
from .pool_sizes import PoolSizes

if TYPE_CHECKING:
    from .film import Film

log = logging.getLogger(__name__)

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


class Studio:
    """Its threads start with the first videos. Thread-safe.

    Args:
        decoders: Of the pipeline. If they are VAAPI's, their node also encodes.
        resumable: Whether files make checkpoints.
        source_count: How many sources have yet to end.
        on_error: Called with what must stop the pipeline.

    Attributes:
        folder: For videos and crops, if there is one.
        drawing_seconds: Summed over the threads, as is `encoding_seconds`.
    """

    def __init__(
        self,
        device: Device,
        tuning: PoolSizes,
        folder: Path | None,
        *,
        decoders: DecoderPool | None,
        resumable: bool,
        rotate_seconds: int,
        source_count: Callable[[], int],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.device = device
        self.folder = folder
        self.on_error = on_error
        self.closed = False
        self.drawing_seconds = self.encoding_seconds = 0.0
        self._open_files = tuning.open_sources
        self._vaapi_nodes = _vaapi_nodes(device, decoders)
        self._resumable = resumable
        self._rotate_seconds = rotate_seconds
        self._source_count = source_count
        self._ready = queue.SimpleQueue["Film | None"]()
        self.schedule: Callable[[Film], None] = self._ready.put
        self._changed = threading.Condition()
        self._films: set[Film] = set()
        self._threads: list[threading.Thread] = []

    def check(self, nodes: Sequence[Node]) -> None:
        """Raise now what would otherwise stop a graph's first frame."""
        for node in nodes:
            is_file = isinstance(node, Video) and not node.options.url
            if (is_file or isinstance(node, Crops)) and not self.folder:
                raise SettingsError(
                    f"{node.origin}: {type(node).__name__.lower()} writes files, so it needs a "
                    "folder: give --out, or `out` in Python"
                )
            if isinstance(node, Video):
                if isinstance(self.device, GpuDevice):
                    self.device.copies.allow("pixels", "video is encoded from host memory")
                if font := node.options.draw.font:
                    try:
                        check_font(font)
                    except SettingsError as error:
                        raise SettingsError(f"{node.origin}: {error}") from None

    def open(self, source: SourceSpec, options: VideoOptions, rate: float) -> video.Video[Any]:
        def setup_for(size: video.Size, encode: EncodeOptions) -> EncoderSetup:
            at_once = min(self._source_count(), math.inf if source.is_live else self._open_files)
            return EncoderSetup(
                size,
                rate,
                encode,
                nvenc_gpu(self.device),
                codec_threads(at_once),
                self.device.activate,
                self._vaapi_nodes,
                self.device.copies,
            )

        if url := options.url_for(source.name):
            return video.PublishedVideo(url, options, setup_for, paced=not source.is_live)
        assert self.folder
        common = self.folder, source.name, options, setup_for
        if source.is_live:
            return video.RecordedVideo(*common, self._rotate_seconds)
        return video.FileVideo(*common, self._resumable, source)

    def enrol(self, film: Film) -> bool:
        """False if it is too late."""
        with self._changed:
            if self.closed:
                return False
            self._films.add(film)
            if len(self._threads) < min(len(self._films), max(self._open_files, cpu_count())):
                thread = start_thread("video", self._work)
                self._threads.append(thread)
            return True

    def dismiss(self, film: Film) -> None:
        with self._changed:
            self._films.discard(film)
            self._changed.notify_all()

    def account(self, drawing_seconds: float, all_seconds: float) -> None:
        with self._changed:
            self.drawing_seconds += drawing_seconds
            self.encoding_seconds += all_seconds - drawing_seconds

    def close(self) -> None:
        """Drop the frames that wait, end the recordings, and leave files at their checkpoints."""
        with self._changed:
            self.closed = True
            for film in list(self._films):
                film.abandon()
            self._changed.wait_for(lambda: not self._films)
            threads, self._threads = self._threads, []
        for _ in threads:
            self._ready.put(None)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        painter = Painter(self.device)
        while film := self._ready.get():
            film.take_turn(painter)
        with self.device.activate():
            del painter
