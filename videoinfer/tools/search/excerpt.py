"""Writes some seconds of one or more video files as an MP4 of H.264, which every browser plays."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec import structs

from ...config import Sampling
from ...devices.base import cpu_count
from ...frames import HostPicture, PictureFormat
from ...media.decode.demuxer import MAIN_TRACK, TrackChoice
from ...media.decode.gop_splitter import DecodeHints
from ...media.decode.packet_tap import PacketTap
from ...media.decode.seek_index import SeekIndex
from ...media.decode.session import DecodeOptions
from ...media.decode.video_reader import VideoReader
from ...media.encode.backends import EncodeOptions
from ...media.encode.clip_cutter import ClipCutter
from ...media.encode.encoder import EncoderSetup
from ...media.encode.file_writer import FileWriter
from ...overlay.canvas import canvas_size, convert, viewport_of

Span = tuple[float, float]

_MAX_TAPPED_PACKETS = 10_000
# Copied packets are written in runs of so many frames, which bounds the memory of a long clip.
_RUN_FRAMES = 100
# Browsers' hardware decoders take no more, and photographs are often larger.
_MAX_SIDE = 4096
_STILL_SECONDS = 1.0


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

    def open(self, seconds: float, tap: PacketTap | None = None) -> VideoReader:
        """At or before that time. With a tap, it decodes as little as it can."""
        options = replace(self.options, sampling=Sampling(None)) if tap else self.options
        hints = DecodeHints(first_seconds=self.first_seconds, tap=tap)
        start = self.keyframes.before(seconds) if seconds > self.first_seconds else None
        return VideoReader(self.path, options, choice=self.choice, start=start, hints=hints)


def write_excerpt(files: Sequence[VideoFile], span: Span, path: Path) -> Span | None:
    """Gives the seconds that the files had of that span, or None if they had no frame in it.

    Raises:
        SourceError: If a file cannot be read.
        OutputError: If the excerpt cannot be written.
    """
    copied = _copy(files[0], span, path) if len(files) == 1 else None
    return copied or _encode(files, span, path)


def _copy(file: VideoFile, span: Span, path: Path) -> Span | None:
    """None if its packets will not do. An edit list hides those between keyframe and start."""
    tap, first, count = PacketTap(_MAX_TAPPED_PACKETS), math.inf, 0
    start, end = max(span[0], file.first_seconds), span[1]
    with (
        closing(file.open(start, tap)) as reader,
        closing(ClipCutter(path.parent, is_live=False)) as cutter,
    ):
        while frame := reader.read(wanted=False):
            tap.shown(seconds := frame[0])
            first = min(first, seconds) if seconds >= start else first
            is_last, count = reader.ended or seconds >= end, count + 1
            if not is_last and count % _RUN_FRAMES != 1:
                continue
            packets = [structs.replace(own, seconds=own.seconds - start) for own in tap.take()]
            if not tap.can_copy or any(own.track and own.track.codec != "h264" for own in packets):
                return None
            cutter.add(packets, seconds - start if cutter.has_open_clips else 0)
            if cutter.has_open_clips:
                cutter.flush()
            elif first <= end:
                cutter.cut(0, first - start, end - start, lambda: path.name)
            if first <= end and not cutter.has_open_clips:
                return None
            if is_last:
                return (first, seconds + reader.frame_seconds) if first <= end else None
    return None


def _encode(files: Sequence[VideoFile], span: Span, path: Path) -> Span | None:
    with ExitStack() as stack:
        frames = stack.enter_context(closing(_frames(files, span)))
        if not (opening := next(frames, None)):
            return None
        first, frame_seconds, picture = opening
        width, height = size = _size(picture.format)
        setup = EncoderSetup(size, 1 / frame_seconds, EncodeOptions(), None, cpu_count())
        writer = stack.enter_context(closing(FileWriter(path, setup)))
        canvas = np.empty((height * 3 // 2, width), np.uint8)
        for seconds, _, picture in chain([opening], frames):
            convert(picture, viewport_of(picture.format, size), canvas)
            writer.write(canvas, seconds - first)
        if seconds == first:
            # A lone frame would be over before it was seen.
            writer.write(canvas, _STILL_SECONDS)
        writer.finish(lambda: False)
    return first, seconds + frame_seconds


def _frames(
    files: Sequence[VideoFile], span: Span
) -> Generator[tuple[float, float, HostPicture], None, None]:
    """Each with its time and its nominal length. What two files both have comes once."""
    (start, end), last = span, -math.inf
    for file in files:
        with closing(file.open(start)) as reader:
            start = max(start, last + reader.frame_seconds / 2)
            while (frame := reader.read()) and frame[0] <= end:
                seconds, picture = frame
                if seconds >= start:
                    assert isinstance(picture, HostPicture)
                    last = seconds
                    yield seconds, reader.frame_seconds, picture


def _size(format: PictureFormat) -> tuple[int, int]:
    size = canvas_size(format)
    scale = min(1, _MAX_SIDE / max(size))
    width, height = (2 * max(1, round(side * scale / 2)) for side in size)
    return width, height
