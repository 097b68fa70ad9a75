"""Finds, in a source's own files, the very frame that a record is of."""

from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...devices.base import CpuDevice
from ...errors import SourceError
from ...frames import Picture
from ...media.decode.demuxer import MAIN_TRACK_ALONE
from ...media.decode.video_reader import VideoReader
from ...models.converter import FrameConverter
from ...sources.discovery import is_still
from ...sources.joined_signature import part_count, placed_parts
from ...sources.names import printable
from ..inventory import FolderSource
from ..originals import VideoFile, decoding_of, original, original_part, track_of
from .records import LabelledFrame, SourceSurvey

# Records round their times to a microsecond.
_ROUNDING_SECONDS = 1e-5
# Opening a file again costs about as much as decoding so many.
_MIN_FRAMES_TO_SEEK = 16


class SourcePictures:
    """The frames of one source, asked for in order. It raises SourceError sooner than give another.

    Args:
        unpixelated: Give them even if the job has pixelated its own pictures.
    """

    def __init__(self, source: FolderSource, *, unpixelated: bool) -> None:
        if source.is_live:
            raise SourceError(
                "it is a live source, whose frames are not kept as the models saw them. Run a "
                "recording of it as a file, or leave out --images, or choose others with --source"
            )
        if not (entry := source.entry):
            raise SourceError("no ledger says where it lies. Only `videoinfer run` keeps one")
        if not (entry.stamp and source.stats):
            raise SourceError("its job has stored no checkpoint yet. Let it finish")
        self._entry, self._stamp, self._joined = entry, entry.stamp, source.stats.joined
        if not self._stamp.parts:
            original(entry, self._stamp)
        if not (source.is_known_unpixelated or unpixelated):
            raise SourceError(
                "its job may have pixelated it, and exported pictures cover nothing. "
                "Give --unpixelated if they may show everything"
            )
        self._converter = FrameConverter(CpuDevice())
        self._parts: dict[str, tuple[int, str, float | None]] = {}
        self._file: VideoFile | None = None
        self._reader: VideoReader | None = None
        self._open_part: str | None = None
        self._may_seek = True

    def place_parts(self, survey: SourceSurvey) -> None:
        """Learn each joined video's index, name on the disk and first time."""
        placed = enumerate(placed_parts(self._stamp))
        self._parts = {printable(own.name): (at, own.name, own.first) for at, own in placed}
        # Earlier releases stored no places. The records tell them, unless frames were left out.
        if not self._parts and self._joined:
            for at, (name, first) in enumerate(survey.first_times.items()):
                if at < part_count(self._stamp) and not is_still(Path(name)):
                    self._parts[name] = at, name, None if self._joined.overlap_count else first

    def rgb(self, record: LabelledFrame) -> NDArray[np.uint8] | None:
        """None for a joined file that its job has reached only since its last checkpoint."""
        entry, stamp = self._entry, self._stamp
        if not record.file:
            picture = self._of_video(record)
        elif is_still(Path(record.file)) and record.frame < part_count(stamp):
            path = original_part(entry, stamp, record.frame, record.file)
            with closing(VideoReader(path, decoding_of(entry), choice=MAIN_TRACK_ALONE)) as reader:
                _, picture = reader.read() or (0, None)
        elif record.file in self._parts:
            picture = self._of_video(record)
        elif entry.finished:
            picture = None
        else:
            return None
        size = picture and (picture.format.width, picture.format.height)
        if not picture or size != (record.width, record.height):
            raise SourceError(
                f"its frame {record.frame} does not decode with the time and size that its record "
                "has. Run the job again with --overwrite"
            )
        return self._converter.rgb(picture, "results")

    def _of_video(self, record: LabelledFrame) -> Picture | None:
        if not self._file or record.file != self._open_part:
            self.close()
            self._file, self._open_part = self._find(record.file), record.file
        picture = self._read(self._file, record)
        if not picture and self._may_seek:
            # A seek does not count the frames that a damaged file lacks.
            self._may_seek = False
            self._close_reader()
            picture = self._read(self._file, record)
        return picture

    def _find(self, part: str | None) -> VideoFile:
        entry, stamp = self._entry, self._stamp
        if not part:
            return VideoFile(original(entry, stamp), decoding_of(entry), track_of(entry))
        index, name, first = self._parts[part]
        if first is None:
            raise SourceError(
                f"an earlier release made its results, and did not store when {part} begins. "
                "Run the job again with --overwrite"
            )
        path = original_part(entry, stamp, index, name)
        return VideoFile(path, decoding_of(entry), MAIN_TRACK_ALONE, first)

    def _read(self, file: VideoFile, record: LabelledFrame) -> Picture | None:
        """The frame with the record's time and, unless it is joined, its number too."""
        seconds, reader = record.time if self._may_seek else file.first_seconds, self._reader
        keyframe = file.keyframes.before(seconds) if seconds > file.first_seconds else None
        if not reader or (keyframe and keyframe.frames > reader.number + _MIN_FRAMES_TO_SEEK):
            self._close_reader()
            reader = self._reader = file.open(seconds)
            while not reader.catch_up():
                pass
        earliest = record.time - _ROUNDING_SECONDS
        while not reader.ended:
            number = reader.number
            found, picture = reader.read(wanted=reader.next_seconds >= earliest) or (0, None)
            if found >= earliest:
                is_on_time = found <= record.time + _ROUNDING_SECONDS
                return picture if is_on_time and (record.file or number == record.frame) else None
        return None

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def close(self) -> None:
        self._close_reader()
        self._file, self._may_seek = None, True
