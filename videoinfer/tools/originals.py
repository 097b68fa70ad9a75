"""The files that a job has read: where they lie, whether they are the same, and how to seek."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..config import Sampling
from ..devices.base import cpu_count
from ..errors import SourceError
from ..jobs.checkpoint_store import SourceEntry
from ..media.decode.demuxer import MAIN_TRACK, TrackChoice
from ..media.decode.gop_splitter import DecodeHints
from ..media.decode.packet_tap import PacketTap
from ..media.decode.seek_index import SeekIndex
from ..media.decode.session import DecodeOptions
from ..media.decode.video_reader import VideoReader
from ..sources.joined_signature import is_part_unchanged
from ..sources.names import printable
from ..sources.spec import FileSignature


@dataclass(eq=False)
class VideoFile:
    """A file that holds some of a source's time.

    Attributes:
        first_seconds: The source's time at its first frame.
    """

    path: Path
    options: DecodeOptions
    choice: TrackChoice = MAIN_TRACK
    first_seconds: float = 0.0

    @cached_property
    def keyframes(self) -> SeekIndex:
        return SeekIndex(self.path, self.options, self.choice, self.first_seconds)

    def open(
        self, seconds: float, tap: PacketTap | None = None, sampling: Sampling | None = None
    ) -> VideoReader:
        """At or before that time."""
        options = replace(self.options, sampling=sampling)
        hints = DecodeHints(first_seconds=self.first_seconds, tap=tap)
        start = self.keyframes.before(seconds) if seconds > self.first_seconds else None
        return VideoReader(self.path, options, choice=self.choice, start=start, hints=hints)


def decoding_of(entry: SourceEntry) -> DecodeOptions:
    return DecodeOptions(codec_threads=cpu_count(), rate=entry.rate, untagged=entry.untagged_matrix)


def track_of(entry: SourceEntry) -> TrackChoice:
    return TrackChoice(track=entry.track.number if entry.track else None)


def original(entry: SourceEntry, stamp: FileSignature) -> Path:
    """Raises SourceError unless it still has all that was read from it."""
    with _checking(path := Path(os.fsdecode(entry.path))):
        difference = not stamp.has_grown(path) and stamp.difference(path)
    if difference:
        raise _changed(path, difference)
    return path


def original_part(entry: SourceEntry, stamp: FileSignature, index: int, name: str) -> Path:
    """As `original`, for one of a joined source's files."""
    with _checking(path := Path(os.fsdecode(entry.path), name)):
        is_unchanged = is_part_unchanged(stamp, index, path)
    if not is_unchanged:
        raise _changed(path, "its content or its time of modification differs")
    return path


@contextmanager
def _checking(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise SourceError(
            f"{printable(str(path))} is gone. If it has moved, run the job again with its new "
            "place and the same --out, which keeps the results"
        ) from None
    except OSError as error:
        raise SourceError(f"{printable(str(path))} cannot be read: {error.strerror}") from error


def _changed(path: Path, how: str) -> SourceError:
    return SourceError(
        f"{printable(str(path))} has changed since it was read: {how}. "
        "Put it back, or run the job again with --overwrite"
    )
