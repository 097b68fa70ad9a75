"""An annotated video as a file, a series of files or a stream."""

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import OutputError, writing
from ..frames import Picture
from ..media.encode.encoder import EncoderSetup
from ..media.encode.file_writer import FileWriter, unfinished_path
from ..media.encode.live_writers import SegmentWriter, StreamWriter
from ..media.encode.muxer import MAX_GAP_SECONDS
from ..overlay import DrawOptions
from ..overlay.canvas import canvas_size
from ..overlay.painter import Painter
from ..overlay.regions import ANYWHERE, Regions
from ..overlay.scene import LineOrZone, Scene
from ..results import Result
from ..sources.names import VIDEO_ENDING, utc_stamp
from ..sources.spec import SourceSpec
from ..stats import VideoStats
from ..util.saved_state import restore_state, save_state
from ..util.urls import redact
from .base import SinkContext
from .checkpoint import VideoState
from .disk_space import DiskSpace
from .output_dir import size_of
from .rotation import Rotation

log = logging.getLogger(__name__)


Size = tuple[int, int]
SetupFor = Callable[[Size], EncoderSetup]
AnyWriter = TypeVar("AnyWriter", FileWriter, SegmentWriter, StreamWriter)


class OverlayUpdate(NamedTuple):
    """What a frame's record changes in the drawing. `ran` names the models that ran on it."""

    result: Result
    ran: Collection[str]
    figures: Sequence[LineOrZone]


@dataclass(slots=True, eq=False)
class VideoFrame:
    """A frame on its way into a video. Without an `update`, the drawing stays as it was."""

    picture: Picture
    seconds: float
    wall_time: float | None
    update: OverlayUpdate | None = None
    regions: Regions = ANYWHERE


class AnnotatedVideo(ABC, Generic[AnyWriter]):
    """Draws frames and encodes them. For one thread at a time, except `interrupt` and `stats`."""

    def __init__(self, target: str, draw: DrawOptions, setup_for: SetupFor) -> None:
        self.scene = Scene(draw)
        self.drawing_seconds = 0.0
        self._setup_for = setup_for
        self._writer: AnyWriter | None = None
        self._size: Size | None = None
        self._stats = VideoStats(target=target, pixelated=bool(draw.pixelate))

    def add(self, frame: VideoFrame, painter: Painter) -> None:
        """Frames of another size than the first are letterboxed."""
        started = time.monotonic()
        if frame.update:
            self.scene.update(*frame.update)
        self.scene.pixelated = frame.regions
        if self.scene.options.pixelate:
            self._stats.pixelated = True
        self._size = self._size or canvas_size(frame.picture.format)
        nv12 = painter.paint(frame.picture, self.scene, self._size)
        self.drawing_seconds += time.monotonic() - started
        self._write(nv12, frame)

    def _write(self, nv12: NDArray[np.uint8], frame: VideoFrame) -> None:
        self._opened().write(nv12, frame.seconds)
        self._stats.frames += 1

    def _opened(self) -> AnyWriter:
        if self._writer is None:
            assert self._size
            self._writer = writer = self._open(self._setup_for(self._size))
            self._stats.encoder = writer.encoder
            self._stats.software_reason = writer.software_reason
        return self._writer

    @abstractmethod
    def _open(self, setup: EncoderSetup) -> AnyWriter: ...

    def save(self) -> VideoState:
        return VideoState(self._size, self._stats.frames, save_state(self.scene.to_data()))

    def restore(self, state: VideoState) -> None:
        self._size, self._stats.frames = state.size, state.frames
        self.scene.restore(restore_state(state.scene))

    def finish(self, stopped: Callable[[], bool]) -> None:
        """The source has been read to its end. It gives up once `stopped()` is true."""

    def interrupt(self) -> None:
        """Free a call that is waiting."""

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def stats(self) -> VideoStats:
        return replace(self._stats)


class FileVideo(AnnotatedVideo[FileWriter]):
    """A file's MP4. `resumable` leaves its packet journal for the job to remove."""

    def __init__(
        self, folder: Path, spec: SourceSpec, draw: DrawOptions, setup: SetupFor, resumable: bool
    ) -> None:
        super().__init__(spec.name + VIDEO_ENDING, draw, setup)
        self._path, self._resumable = folder / self._stats.target, resumable
        self._resume_at: int | None = None
        self._audio_from = None if draw.pixelate or spec.parts or spec.is_arrays else spec
        self._is_arrays = spec.is_arrays
        # As in `VideoState`.
        self._joined = (0.0, 0.0) if spec.parts else None

    def add(self, frame: VideoFrame, painter: Painter) -> None:
        if self.scene.options.pixelate:
            # A voice tells who a person is.
            self._audio_from = None
        super().add(frame, painter)

    def _write(self, nv12: NDArray[np.uint8], frame: VideoFrame) -> None:
        if self._is_arrays and not self._joined:
            # A user's times may be those of any clock.
            self._joined = frame.seconds, frame.seconds
        if self._joined:
            last, left_out = self._joined
            # An MP4 cannot hold such a gap, so it becomes one second.
            if frame.seconds - last > MAX_GAP_SECONDS - 1:
                left_out += frame.seconds - last - 1
            self._joined = frame.seconds, left_out
            frame = VideoFrame(frame.picture, frame.seconds - left_out, frame.wall_time)
        super()._write(nv12, frame)

    def _open(self, setup: EncoderSetup) -> FileWriter:
        return FileWriter(self._path, setup, self._resume_at)

    def save(self) -> VideoState:
        return replace(super().save(), file_bytes=self._opened().checkpoint(), joined=self._joined)

    def restore(self, state: VideoState) -> None:
        super().restore(state)
        self._resume_at, self._joined = state.file_bytes, state.joined

    def finish(self, stopped: Callable[[], bool]) -> None:
        if self._stats.frames:
            file = self._opened()
            file.finish(stopped, self._audio_from)
            if file.message:
                self._stats.message = file.message
                log.warning("%s: %s", self._stats.target, file.message)

    def close(self) -> None:
        was_open = self._writer is not None
        super().close()
        if was_open and not self._resumable:
            with writing(self._path):
                unfinished_path(self._path).unlink(missing_ok=True)


class RecordedVideo(AnnotatedVideo[SegmentWriter]):
    """A camera's MP4s, rotated as its records are. A failure ends only the one in hand."""

    def __init__(
        self, source: str, draw: DrawOptions, setup_for: SetupFor, context: SinkContext
    ) -> None:
        super().__init__(source + VIDEO_ENDING, draw, setup_for)
        assert context.config.out
        self._folder, self._source = context.config.out, source
        self._rotation, self._disk = Rotation(context.config), context.service(DiskSpace)
        self._started: float | None = None
        self._checked_second = 0

    def add(self, frame: VideoFrame, painter: Painter) -> None:
        assert frame.wall_time
        if not self._disk.has_room(self._folder, "recordings"):
            self.close()
            self._stats.dropped += 1
            self._stats.message = "it is not recorded while the disk is nearly full"
            if frame.update:
                self.scene.update(*frame.update)
            return
        try:
            if self._needs_new_file(frame.wall_time):
                self._started, self._size, self._stats.message = frame.wall_time, None, None
                super().close()
            super().add(frame, painter)
        except OutputError as error:
            self._stats.dropped += 1
            self._stats.message = str(error)
            log.warning("%s: %s. The next file will be tried.", self._source, error)

    def _needs_new_file(self, wall_time: float) -> bool:
        period = self._rotation.period
        if self._started is None or period(wall_time) != period(self._started):
            return True
        if not self._writer or int(wall_time) in (self._checked_second, int(self._started)):
            return False
        self._checked_second = int(wall_time)
        size = size_of(self._writer.path)
        return size is None or self._rotation.is_too_large(size)

    @property
    def is_overdue(self) -> bool:
        return self._started is not None and self._rotation.is_overdue(self._started)

    def _write(self, nv12: NDArray[np.uint8], frame: VideoFrame) -> None:
        if self._stats.message:
            self._stats.dropped += 1
        else:
            super()._write(nv12, frame)

    def close(self) -> None:
        """A further frame begins a new file."""
        self._started = None
        try:
            super().close()
        except OutputError as error:
            self._stats.message = str(error)
            log.warning("%s: %s", self._source, error)

    def _open(self, setup: EncoderSetup) -> SegmentWriter:
        # A source may be removed and added again within a second.
        second = self._started or 0
        while True:
            name = self._stats.target = f"{self._source}.{utc_stamp(second)}{VIDEO_ENDING}"
            if not os.path.lexists(self._folder / name):
                return SegmentWriter(self._folder / name, setup)
            second += 1


class PublishedVideo(AnnotatedVideo[StreamWriter]):
    """A stream to an RTSP or RTMP server. A file's is `paced` to real time."""

    def __init__(self, url: str, draw: DrawOptions, setup_for: SetupFor, paced: bool) -> None:
        super().__init__(redact(url), draw, setup_for)
        self._url, self._paced = url, paced
        self._stream: StreamWriter | None = None

    def add(self, frame: VideoFrame, painter: Painter) -> None:
        """What is raised is the encoder's refusal, which would only come again."""
        if not self._stats.message:
            try:
                return super().add(frame, painter)
            except OutputError as error:
                if self._paced:
                    raise
                self._stats.message = str(error)
                log.warning("%s is not published: %s", self._stats.target, error)
        self._stats.dropped += 1

    def _open(self, setup: EncoderSetup) -> StreamWriter:
        self._stream = StreamWriter(self._url, setup, paced=self._paced)
        return self._stream

    def finish(self, stopped: Callable[[], bool]) -> None:
        if self._writer and not self._stats.message:
            self._writer.finish()

    def interrupt(self) -> None:
        if self._stream:
            self._stream.interrupt()

    def stats(self) -> VideoStats:
        stats = super().stats()
        if stream := self._stream:
            lost = stream.dropped
            stats.frames, stats.dropped = stats.frames - lost, stats.dropped + lost
            stats.message = stats.message or stream.message
        return stats
