"""Writes some seconds of one or more video files as an MP4 of H.264, which every browser plays."""

import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import numpy as np

from ...config import Sampling
from ...devices.base import cpu_count
from ...frames import HostPicture, PictureFormat
from ...media.decode.packet_tap import ClipPacket, PacketTap
from ...media.encode.backends import EncodeOptions
from ...media.encode.clip_cutter import ClipCutter
from ...media.encode.encoder import EncoderSetup
from ...media.encode.file_writer import FileWriter
from ...media.encode.muxer import MAX_GAP_SECONDS
from ...overlay.canvas import canvas_size, convert, viewport_of
from ..originals import VideoFile

Span = tuple[float, float]

_MAX_TAPPED_PACKETS = 10_000
# Copied packets are written in runs of so many frames, which bounds the memory of a long clip.
_RUN_FRAMES = 100
# Browsers' hardware decoders take no more, and photographs are often larger.
_MAX_SIDE = 4096
_STILL_SECONDS = 1.0
# A copy may start early by so many seconds, or by that share of its length.
_MAX_LEAD_SECONDS, _MAX_LEAD_SHARE = 2.0, 0.2
# Decoding shows up packets with wrong times. Of a longer copy, only the keyframes are decoded.
_MAX_DECODED_SECONDS = 60.0


def write_excerpt(files: Sequence[VideoFile], span: Span, path: Path) -> Span | None:
    """Gives the seconds that the files had of that span, or None if they had no frame in it.

    Raises:
        SourceError: If a file cannot be read.
        OutputError: If the excerpt cannot be written.
    """
    copied = _copy(files[0], span, path) if len(files) == 1 else None
    return copied or _encode(files, span, path)


def _copy(file: VideoFile, span: Span, path: Path) -> Span | None:
    """From the keyframe before the span. None if that is far off, or the packets will not do."""
    (start, end), tap, formats = span, PacketTap(_MAX_TAPPED_PACKETS), set[PictureFormat]()
    sampling = Sampling(None) if end - start > _MAX_DECODED_SECONDS else None
    with (
        closing(file.open(start, tap, sampling)) as reader,
        closing(ClipCutter(path.parent, is_live=False)) as cutter,
    ):
        for count, (seconds, picture) in enumerate(iter(reader.read, None)):
            tap.shown(seconds)
            formats.update([picture.format] if picture else [])
            is_last = reader.ended or seconds >= end
            if count % _RUN_FRAMES and not is_last:
                continue
            packets = tap.take()
            if not (tap.can_copy and len(formats) == 1 and _are_playable(packets)):
                return None
            cutter.add(packets, seconds)
            if not count:
                first, lead = seconds, max(_MAX_LEAD_SECONDS, _MAX_LEAD_SHARE * (end - start))
                if start - lead <= first <= end:
                    cutter.cut(first, first, end, lambda: path.name)
            if not cutter.has_open_clips:
                return None
            cutter.flush()
            if is_last:
                is_video = first < seconds and start <= seconds
                return (first, seconds + reader.frame_seconds) if is_video else None
    return None


def _are_playable(packets: Sequence[ClipPacket]) -> bool:
    """Two get one time where a careless muxer has written decoding times."""
    is_h264 = all(own.track.codec == "h264" for own in packets if own.track)
    return is_h264 and len({own.seconds for own in packets}) == len(packets)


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
        origin = last = first
        for seconds, _, picture in chain([opening], frames):
            # An MP4 cannot hold such a gap, as between a time lapse's stills.
            if seconds - last > MAX_GAP_SECONDS - 1:
                origin += seconds - last - _STILL_SECONDS
            convert(picture, viewport_of(picture.format, size), canvas)
            writer.write(canvas, (last := seconds) - origin)
        if last == first:
            # A lone frame would be over before it was seen.
            writer.write(canvas, _STILL_SECONDS)
        writer.finish(lambda: False)
    return first, last + frame_seconds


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
