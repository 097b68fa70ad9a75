"""The geometry that a container states: its crop, pixel aspect and display matrix."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator

import av
import numpy as np
from av import open as open_container

from ...frames import NO_CROP, Crop, Matrix

# FFmpeg's names for the demuxers that read a crop.
_CROPPING_FORMATS = ("mov", "matroska")
# Matroska's Segment, Tracks, TrackEntry and Video, and PixelCropLeft, Top, Right and Bottom.
_VIDEO_PATH = (0x18538067, 0x1654AE6B, 0xAE, 0xE0)
_CROP_IDS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)
# As in FFmpeg's programs, a degree off a quarter turn and a stretch of 1% count as none.
_MIN_SLANT, _MIN_STRETCH = math.sin(math.radians(1)), 0.01


def stated_crop(stream: av.VideoStream) -> Crop:
    """MP4's clean aperture or Matroska's pixel crop. The stream's container must be open.

    PyAV 18 does not show the crop that FFmpeg has read, but a muxer writes it out again.
    """
    if not stream.container.format.name.startswith(_CROPPING_FORMATS):
        return NO_CROP
    header = io.BytesIO()
    with open_container(header, "w", "matroska", container_options={"allow_raw_vfw": "1"}) as muxer:
        # A stream made from a template opens no encoder. The filter then gives it the parameters,
        # which it does for any codec, whereas PyAV takes only Matroska's own for a template.
        with open_container(io.BytesIO(), "w", "null") as other:
            copy = muxer.add_stream_from_template(other.add_stream("mpeg4"))
        av.BitStreamFilterContext("null", stream, copy)
        copy.codec_context.codec_tag = "\0\0\0\0"
        try:
            muxer.start_encoding()
        except av.FFmpegError:
            return NO_CROP  # The crop leaves nothing, or the stream has no size.
    content = header.getvalue()
    for parent in _VIDEO_PATH:
        content = next(inner for name, inner in _elements(content) if name == parent)
    video = dict(_elements(content))
    left, top, right, bottom = (int.from_bytes(video.get(name, b"")) for name in _CROP_IDS)
    return left, top, right, bottom


def stated_aspect(stream: av.VideoStream, crop: Crop) -> float:
    """The pixel aspect that the container states or else the codec, or 0."""
    context, aspect = stream.codec_context, float(stream.sample_aspect_ratio or 0)
    if not (any(crop) and stream.container.format.name.startswith("mov")):
        return aspect
    # FFmpeg infers one from an MP4's track size, but compares that with the size before the crop.
    left, top, right, bottom = crop
    across, down = 1 - (left + right) / context.width, 1 - (top + bottom) / context.height
    is_inferred = math.isclose(aspect * down, across, rel_tol=1e-4)
    return float(context.sample_aspect_ratio or 0) if is_inferred else aspect


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The id and content of each EBML element."""
    end = 0
    while end < len(data):
        size_at = end + 9 - data[end].bit_length()
        start = size_at + 9 - data[size_at].bit_length()
        name = int.from_bytes(data[end:size_at])
        end = start + int.from_bytes(data[size_at:start]) % (1 << 7 * (start - size_at))
        yield name, data[start:end]


def normalised_turn(matrix: Matrix) -> Matrix:
    """A `[2, 2]` display matrix without its overall scale: the stored height keeps its length."""
    lengths = np.hypot(*matrix)
    if abs(np.linalg.det(matrix)) <= _MIN_SLANT * lengths.prod():
        return np.eye(2)  # It would show a line.
    axes, stretch = matrix / lengths, lengths[0] / lengths[1]
    axes = np.where(np.abs(axes).min(axis=0) < _MIN_SLANT, np.rint(axes), axes)
    return np.asarray(axes * [stretch if abs(stretch - 1) > _MIN_STRETCH else 1, 1])


def aspect_beside(turn: Matrix, stated: float) -> float:
    """FFmpeg reports an MP4's stretching matrix as a pixel aspect too, which would count twice."""
    across, down = np.hypot(*turn.T)
    return 1.0 if math.isclose(stated, across / down, rel_tol=1e-4) else stated
