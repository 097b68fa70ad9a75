"""What a stream says of its pictures: size, pixel layout, colour, crop, aspect and orientation."""

import io
import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Literal, cast

import av
import av.filter
import numpy as np
from av import open as open_container

from ...errors import SourceError
from ...frames import (
    NO_CROP,
    ColourStandard,
    Crop,
    Hdr,
    HostPicture,
    Layout,
    Matrix,
    Picture,
    PictureFormat,
    UntaggedMatrix,
    picture_format,
    stretched_grey,
    yuv_to_rgb,
)
from . import matroska

# Copies a frame whose pixel format cannot be read in place.
Conversion = Callable[[av.VideoFrame, PictureFormat], Picture]

MAX_PIXELS_A_SIDE = 16_384
SIZE_LIMIT = f"the limit of {MAX_PIXELS_A_SIDE:,} pixels on a side"
PNG_CODECS = ("png", "apng")
# By H.273 matrix code.
_STANDARDS: dict[int, ColourStandard] = {
    1: "bt709",
    4: "fcc",
    5: "bt601",
    6: "bt601",
    7: "smpte240m",
    9: "bt2020",
    10: "bt2020",
}
# FFmpeg's scaler lacks these, so they serve only formats that are read in place.
_YCGCO, _ICTCP = 8, 14
# By H.273 transfer and primaries codes. HDR that names none of these primaries has BT.2020's.
HDR_TRANSFERS: dict[int, Literal["pq", "hlg"]] = {16: "pq", 18: "hlg"}
_PRIMARIES = {1: "bt709", 12: "p3"}
_FULL_RANGE = 2
_DEEP_GREY = re.compile(r"(?:gray|ya)(9|1[0246])[bl]e")
_CHROMA_SHIFTS = {"420": (1, 1), "422": (1, 0), "444": (0, 0), "440": (0, 1), "411": (2, 0)}
# P010 and its kin keep their samples in the high bits, so they read as 16-bit video.
_SEMI_PLANAR = {
    "nv12": (Layout((1, 2), 1, (1, 1)), 8),
    "nv16": (Layout((1, 2), 1, (1, 0)), 8),
    **{f"p0{bits}le": (Layout((1, 2), 2, (1, 1)), 16) for bits in (10, 12, 16)},
    **{f"p2{bits}le": (Layout((1, 2), 2, (1, 0)), 16) for bits in (10, 12, 16)},
}
# FFmpeg's names for the demuxers that read a crop.
_CROPPING_FORMATS = ("mov", "matroska")
# As in FFmpeg's programs, a degree off a quarter turn and a stretch of 1% count as none.
_MIN_SLANT, _MIN_STRETCH = math.sin(math.radians(1)), 0.01


class FrameTooLarge(SourceError):
    """A frame is past the size limit, as stored or as shown."""


def check_size(size: tuple[int, int], pixel_aspect: float = 1.0) -> None:
    width, height = size
    if max(size) > MAX_PIXELS_A_SIDE:
        raise FrameTooLarge(f"a frame of {width}x{height} is past {SIZE_LIMIT}")
    if (shown := round(width * pixel_aspect)) > MAX_PIXELS_A_SIDE:
        raise FrameTooLarge(
            f"a pixel aspect of {pixel_aspect:g} makes frames {shown}x{height}, past {SIZE_LIMIT}"
        )


def yuv_layout(pixel_format: str) -> tuple[Layout, int] | None:
    """The layout and bit depth of a YUV format that can be read in place."""
    match = re.fullmatch(r"yuvj?(420|422|444|440|411)p(?:(\d+)(msb)?le)?", pixel_format)
    if not match:
        return _SEMI_PLANAR.get(pixel_format)
    bits = 16 if match[3] else int(match[2] or 8)
    return Layout((1, 1, 1), 1 + (bits > 8), _CHROMA_SHIFTS[match[1]]), bits


def describe_frame(
    frame: av.VideoFrame,
    size: tuple[int, int],
    orientation: Matrix,
    pixel_aspect: float,
    crop: Crop,
    untagged: UntaggedMatrix | None,
) -> tuple[PictureFormat, Conversion | None]:
    """The format of its picture, and any conversion that it needs. Raises `FrameTooLarge`."""
    if crop[0] + crop[2] >= size[0] or crop[1] + crop[3] >= size[1]:
        crop = NO_CROP  # Players ignore one that would leave nothing.
    # FFmpeg reports an MP4's stretching matrix as a pixel aspect too, which would count twice.
    across, down = np.hypot(*orientation.T)
    if math.isclose(pixel_aspect, across / down, rel_tol=1e-4):
        pixel_aspect = 1.0
    check_size(size, pixel_aspect)
    name = (frame.sw_format or frame.format).name
    untagged = untagged or ("bt709" if size[1] >= 720 else "bt601")
    transfer = HDR_TRANSFERS.get(frame.color_trc)
    hdr = transfer and Hdr(transfer, _PRIMARIES.get(frame.color_primaries, "bt2020"))
    standard = _STANDARDS.get(frame.colorspace, "bt2020" if hdr else untagged)
    if known := yuv_layout(name):
        layout, bits = known
        if frame.colorspace == _YCGCO:
            standard = "ycgco"
        elif frame.colorspace == _ICTCP and hdr and hdr.transfer == "pq":
            standard, hdr = "ictcp", Hdr("pq", "lms")
        full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
        to_rgb, convert = yuv_to_rgb(standard, full_range=full_range, bits=bits), None
    else:
        layout, to_rgb, convert = Layout((3,)), np.eye(3, 4), partial(_converted, standard)
    format = picture_format(
        layout, size, to_rgb, turn=orientation, pixel_aspect=pixel_aspect, crop=crop, hdr=hdr
    )
    check_size((format.width, format.height))
    return format, convert


def _converted(standard: ColourStandard, frame: av.VideoFrame, format: PictureFormat) -> Picture:
    if deep_grey := _DEEP_GREY.fullmatch(frame.format.name):
        plane, pixels = frame.planes[0], frame.format
        rows = np.frombuffer(memoryview(plane), ">u2" if pixels.is_big_endian else "<u2")
        rows = rows.reshape(plane.height, -1)[:: 1 if plane.line_size > 0 else -1]
        step = len(pixels.components)
        without_alpha = np.ascontiguousarray(rows[:, : plane.width * step : step], np.uint16)
        if stretched := stretched_grey(format, without_alpha, int(deep_grey[1])):
            return stretched
    code = next(code for code, name in _STANDARDS.items() if name == standard)
    rgb = frame.to_ndarray(format="rgb24", src_colorspace=code, src_color_range=frame.color_range)
    return HostPicture(format, (rgb,))


def _without_colour_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """Reading `side_data` makes PyAV 18 free a PNG profile's name twice, which crashes."""
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    deleter = graph.add("sidedata", "mode=delete:type=ICC_PROFILE")
    graph.link_nodes(source, deleter, graph.add("buffersink")).configure()
    graph.push(frame)
    return cast(av.VideoFrame, graph.pull())


def display_matrix(frame: av.VideoFrame, codec: str) -> Matrix:
    """The frame's display matrix, from stored to shown directions."""
    if codec in PNG_CODECS:
        frame = _without_colour_profile(frame)
    if "DISPLAYMATRIX" not in frame.side_data:
        return np.eye(2)
    # The container's comes before the stream's, and looking one up by name gives the last.
    side_data = next(data for data in frame.side_data[:] if data.type.name == "DISPLAYMATRIX")
    # `frame.rotation` cannot be used: it reports a mirror as half a turn.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].T
    return _normalised(matrix.astype(float))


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
    for parent in (matroska.SEGMENT, matroska.TRACKS, matroska.TRACK_ENTRY, matroska.VIDEO):
        content = next(inner for name, inner in matroska.elements(content) if name == parent)
    video = dict(matroska.elements(content))
    left, top, right, bottom = (
        int.from_bytes(video.get(name, b"")) for name in matroska.PIXEL_CROP
    )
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


def _normalised(matrix: Matrix) -> Matrix:
    """A `[2, 2]` display matrix without its overall scale: the stored height keeps its length."""
    lengths = np.hypot(*matrix)
    if abs(np.linalg.det(matrix)) <= _MIN_SLANT * lengths.prod():
        return np.eye(2)  # It would show a line.
    axes, stretch = matrix / lengths, lengths[0] / lengths[1]
    axes = np.where(np.abs(axes).min(axis=0) < _MIN_SLANT, np.rint(axes), axes)
    return np.asarray(axes * [stretch if abs(stretch - 1) > _MIN_STRETCH else 1, 1])
