"""One annotated video of one source: a file, a series of recordings, or a published stream."""

from __future__ import annotations

import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..errors import OutputError, writing
from ..frames import Picture
from ..graph.video_options import VideoOptions
from ..media.encode.encoder import EncoderSetup
from ..media.encode.file import VideoFile, unfinished_path
from ..media.encode.options import EncodeOptions
from ..media.encode.segment_writer import SegmentWriter
from ..media.encode.stream_writer import StreamWriter
from ..overlay.painter import Painter, canvas_size
from ..overlay.regions import ANYWHERE, Regions
from ..overlay.scene import Figure, Scene
from ..results import Result
from ..sources.names import VIDEO_ENDING, utc_stamp
from ..sources.spec import SourceSpec
from ..util.saved_state import restore_state, save_state
from ..util.urls import redact

log = logging.getLogger(__name__)

Size = tuple[int, int]
Nv12 = NDArray[np.uint8]
SetupFor = Callable[[Size, EncodeOptions], EncoderSetup]
AnyWriter = TypeVar("AnyWriter", VideoFile, SegmentWriter, StreamWriter)


class OverlayUpdate(NamedTuple):
    """What a frame's record changes in the drawing. `ran` names the models that ran on it."""

    result: Result
    ran: Collection[str]
    figures: Sequence[Figure]


@dataclass(slots=True, eq=False)
class VideoFrame:
    picture: Picture
    seconds: float
    wall_time: float | None
    news: OverlayUpdate | None = None
    regions: Regions = ANYWHERE


class VideoState(msgspec.Struct, frozen=True):
    """A video's part of a checkpoint. `file_bytes` is the length of a file's side file."""

    size: Size | None
    frames: int
    scene: bytes
    file_bytes: int | None = None


class Video(ABC, Generic[AnyWriter]):
    """For one thread at a time, apart from `interrupt` and `report`.

    Attributes:
        target: Its path below the output folder, or its URL without the password.
    """

    def __init__(self, target: str, options: VideoOptions, setup_for: SetupFor) -> None:
        self.target = target
        self.options = options
        self.scene = Scene(options.draw)
        self._dropped = 0
        self.drawing_seconds = 0.0
        self._setup_for = setup_for
        self._writer: AnyWriter | None = None
        self._size: Size | None = None
        self._frames = 0
        self._about: dict[str, Any] = dict.fromkeys(["encoder", "software_reason", "message"])

    def add(self, shot: VideoFrame, painter: Painter) -> None:
        """Frames of another size than the first are letterboxed."""
        started = time.monotonic()
        if shot.news:
            self.scene.update(*shot.news)
        self.scene.pixelated = shot.regions
        self._size = self._size or canvas_size(shot.picture.format)
        nv12 = painter.paint(shot.picture, self.scene, self._size)
        self.drawing_seconds += time.monotonic() - started
        self._write(nv12, shot)

    def _write(self, nv12: Nv12, shot: VideoFrame) -> None:
        self._opened().write(nv12, shot.seconds)
        self._frames += 1

    def _opened(self) -> AnyWriter:
        if self._writer is None:
            assert self._size
            self._writer = writer = self._open(self._setup_for(self._size, self.options.encode))
            self._about |= {"encoder": writer.encoder, "software_reason": writer.software_reason}
        return self._writer

    @abstractmethod
    def _open(self, setup: EncoderSetup) -> AnyWriter: ...

    def save(self) -> VideoState:
        return VideoState(self._size, self._frames, save_state(self.scene.to_data()))

    def restore(self, state: VideoState) -> None:
        self._size, self._frames = state.size, state.frames
        self.scene.restore(restore_state(state.scene))

    def finish(self, stopped: Callable[[], bool]) -> None:
        """The source has been read to its end. It gives up once `stopped()` is true."""

    def interrupt(self) -> None:
        """Free a call that is waiting."""

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def report(self) -> dict[str, Any]:
        return {
            "target": self.target,
            "frames": self._frames,
            "dropped": self._dropped,
        } | self._about


class FileVideo(Video[VideoFile]):
    """`resumable` leaves the side file to the job, which removes it once its ledger is stored."""

    def __init__(
        self,
        folder: Path,
        source: str,
        options: VideoOptions,
        setup_for: SetupFor,
        resumable: bool,
        audio_from: SourceSpec,
    ) -> None:
        super().__init__(source + VIDEO_ENDING, options, setup_for)
        self._path, self._resumable = folder / self.target, resumable
        self._resume_at: int | None = None
        self._audio_from = None if options.draw.pixelate else audio_from

    def add(self, shot: VideoFrame, painter: Painter) -> None:
        if self.scene.options.pixelate:
            # A voice tells who a person is.
            self._audio_from = None
        super().add(shot, painter)

    def _open(self, setup: EncoderSetup) -> VideoFile:
        return VideoFile(self._path, setup, self._resume_at)

    def save(self) -> VideoState:
        return msgspec.structs.replace(super().save(), file_bytes=self._opened().checkpoint())

    def restore(self, state: VideoState) -> None:
        super().restore(state)
        self._resume_at = state.file_bytes

    def finish(self, stopped: Callable[[], bool]) -> None:
        if self._frames:
            file = self._opened()
            file.finish(stopped, self._audio_from)
            if file.message:
                self._about["message"] = file.message
                log.warning("%s: %s", self.target, file.message)

    def close(self) -> None:
        was_open = self._writer is not None
        super().close()
        if was_open and not self._resumable:
            with writing(self._path):
                unfinished_path(self._path).unlink(missing_ok=True)


class RecordedVideo(Video[SegmentWriter]):
    """A new file at each multiple of `seconds` in UTC. After a failure it waits for the next."""

    def __init__(
        self, folder: Path, source: str, options: VideoOptions, setup_for: SetupFor, seconds: int
    ) -> None:
        super().__init__(source + VIDEO_ENDING, options, setup_for)
        self._folder, self._source, self._seconds = folder, source, seconds
        self._started = -float(seconds)
        self._checked_second = 0

    def add(self, shot: VideoFrame, painter: Painter) -> None:
        assert shot.wall_time
        try:
            is_due = shot.wall_time // self._seconds != self._started // self._seconds
            if is_due or self._is_deleted(int(shot.wall_time)):
                self._started, self._size, self._about["message"] = shot.wall_time, None, None
                super().close()
            super().add(shot, painter)
        except OutputError as error:
            self._dropped += 1
            self._about["message"] = str(error)
            log.warning("%s: %s. The next file will be tried.", self._source, error)

    def _is_deleted(self, second: int) -> bool:
        if not self._writer or second == self._checked_second:
            return False
        self._checked_second = second
        return not os.path.lexists(self._writer.path)

    def _write(self, nv12: Nv12, shot: VideoFrame) -> None:
        if self._about["message"]:
            self._dropped += 1
        else:
            super()._write(nv12, shot)

    def close(self) -> None:
        try:
            super().close()
        except OutputError as error:
            self._about["message"] = str(error)
            log.warning("%s: %s", self._source, error)

    def _open(self, setup: EncoderSetup) -> SegmentWriter:
        # A source may be removed and added again within a second.
        second = self._started
        while True:
            self.target = f"{self._source}.{utc_stamp(second)}{VIDEO_ENDING}"
            if not os.path.lexists(self._folder / self.target):
                return SegmentWriter(self._folder / self.target, setup)
            second += 1


class PublishedVideo(Video[StreamWriter]):
    def __init__(self, url: str, options: VideoOptions, setup_for: SetupFor, paced: bool) -> None:
        super().__init__(redact(url), options, setup_for)
        self._url, self._paced = url, paced
        self._broadcast: StreamWriter | None = None

    def add(self, shot: VideoFrame, painter: Painter) -> None:
        """What is raised is the encoder's refusal, which would only come again."""
        if not self._about["message"]:
            try:
                return super().add(shot, painter)
            except OutputError as error:
                if self._paced:
                    raise
                self._about["message"] = str(error)
                log.warning("%s is not published: %s", self.target, error)
        self._dropped += 1

    def _open(self, setup: EncoderSetup) -> StreamWriter:
        self._broadcast = StreamWriter(self._url, setup, paced=self._paced)
        return self._broadcast

    def finish(self, stopped: Callable[[], bool]) -> None:
        if self._writer and not self._about["message"]:
            self._writer.finish()

    def interrupt(self) -> None:
        if self._broadcast:
            self._broadcast.interrupt()

    def report(self) -> dict[str, Any]:
        report = super().report()
        if broadcast := self._broadcast:
            lost = broadcast.dropped
            report |= {"frames": self._frames - lost, "dropped": self._dropped + lost}
            report["message"] = report["message"] or broadcast.message
        return report
