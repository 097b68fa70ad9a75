"""PyAV frames as pictures, with no copy for the formats that videos ordinarily have."""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction
from typing import Literal, cast

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from ...errors import SourceError
from ...frames import (
    NO_CROP,
    ColourStandard,
    Crop,
    DevicePicture,
    Hdr,
    HostPicture,
    Layout,
    Matrix,
    Picture,
    UntaggedMatrix,
    picture_format,
    stretched_grey,
    yuv_to_rgb,
)
from .geometry import aspect_beside, normalised_turn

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
_HDR_TRANSFERS: dict[int, Literal["pq", "hlg"]] = {16: "pq", 18: "hlg"}
_PRIMARIES = {1: "bt709", 12: "p3"}
_FULL_RANGE = 2
_CHROMA_SHIFTS = {"420": (1, 1), "422": (1, 0), "444": (0, 0), "440": (0, 1), "411": (2, 0)}
# P010 and its kin keep their samples in the high bits, so they read as 16-bit video.
_SEMI_PLANAR = {
    "nv12": (Layout((1, 2), 1, (1, 1)), 8),
    "nv16": (Layout((1, 2), 1, (1, 0)), 8),
    **{f"p0{bits}le": (Layout((1, 2), 2, (1, 1)), 16) for bits in (10, 12, 16)},
    **{f"p2{bits}le": (Layout((1, 2), 2, (1, 0)), 16) for bits in (10, 12, 16)},
}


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


def _hdr_of(frame: av.VideoFrame) -> Hdr | None:
    transfer = _HDR_TRANSFERS.get(frame.color_trc)
    return transfer and Hdr(transfer, _PRIMARIES.get(frame.color_primaries, "bt2020"))


def _grey_samples(frame: av.VideoFrame) -> NDArray[np.uint16]:
    """Without alpha, and in the machine's byte order."""
    plane, pixels = frame.planes[0], frame.format
    rows = np.frombuffer(memoryview(plane), ">u2" if pixels.is_big_endian else "<u2")
    rows = rows.reshape(plane.height, -1)[:: 1 if plane.line_size > 0 else -1]
    step = len(pixels.components)
    return np.ascontiguousarray(rows[:, : plane.width * step : step], np.uint16)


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


def display_turn(frame: av.VideoFrame, codec: str) -> Matrix:
    """The frame's display matrix, from stored to shown directions."""
    if codec in PNG_CODECS:
        frame = _without_colour_profile(frame)
    if "DISPLAYMATRIX" not in frame.side_data:
        return np.eye(2)
    # The container's comes before the stream's, and looking one up by name gives the last.
    side_data = next(data for data in frame.side_data[:] if data.type.name == "DISPLAYMATRIX")
    # `frame.rotation` cannot be used: it reports a mirror as half a turn.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].T
    return normalised_turn(matrix.astype(float))


class FrameWrapper:
    """Wraps the frames of one stream that share a size, pixel format and colour tags.

    With `has_fields`, frames that say they are interlaced are taken at their word. `untagged` is
    the matrix for frames that name none; by default it follows the height. Raises `FrameTooLarge`
    past the size limit.
    """

    def __init__(
        self,
        frame: av.VideoFrame,
        size: tuple[int, int],
        turn: Matrix,
        pixel_aspect: float,
        crop: Crop,
        has_fields: bool,
        untagged: UntaggedMatrix | None = None,
    ) -> None:
        if crop[0] + crop[2] >= size[0] or crop[1] + crop[3] >= size[1]:
            crop = NO_CROP  # Players ignore one that would leave nothing.
        pixel_aspect = aspect_beside(turn, pixel_aspect)
        check_size(size, pixel_aspect)
        self.on_device = frame.sw_format is not None
        name = (frame.sw_format or frame.format).name
        untagged = untagged or ("bt709" if size[1] >= 720 else "bt601")
        hdr = _hdr_of(frame)
        self._standard = _STANDARDS.get(frame.colorspace, "bt2020" if hdr else untagged)
        known = yuv_layout(name)
        self._needs_rgb = known is None
        deep_grey = re.fullmatch(r"(?:gray|ya)(9|1[0246])[bl]e", name)
        self._grey_bits = int(deep_grey[1]) if deep_grey else 0
        if known:
            layout, bits = known
            if frame.colorspace == _YCGCO:
                self._standard = "ycgco"
            elif frame.colorspace == _ICTCP and hdr and hdr.transfer == "pq":
                self._standard, hdr = "ictcp", Hdr("pq", "lms")
            full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
            to_rgb = yuv_to_rgb(self._standard, full_range=full_range, bits=bits)
        else:
            layout, to_rgb = Layout((3,)), np.eye(3, 4)
        self.format = picture_format(
            layout, size, to_rgb, turn=turn, pixel_aspect=pixel_aspect, crop=crop, hdr=hdr
        )
        check_size((self.format.width, self.format.height))
        # Broadcasts switch from frame to frame, which needs no new wrapper or decoder.
        self._interlaced_format = replace(self.format, is_interlaced=has_fields)

    def wrap(self, frame: av.VideoFrame) -> Picture:
        format = self._interlaced_format if frame.interlaced_frame else self.format
        if self.on_device:
            planes = frame.planes
            pointers = tuple([plane.buffer_ptr for plane in planes])
            pitches = tuple([plane.line_size for plane in planes])
            return DevicePicture(format, pointers, pitches, frame)
        if self._needs_rgb:
            bits = self._grey_bits
            if bits and (stretched := stretched_grey(format, _grey_samples(frame), bits)):
                return stretched
            code = next(code for code, name in _STANDARDS.items() if name == self._standard)
            rgb = frame.to_ndarray(
                format="rgb24", src_colorspace=code, src_color_range=frame.color_range
            )
            return HostPicture(format, (rgb,))
        layout = format.layout
        views = []
        for plane, components in zip(frame.planes, layout.planes, strict=True):
            rows = np.frombuffer(memoryview(plane), layout.dtype).reshape(plane.height, -1)
            rows = rows[:: 1 if plane.line_size > 0 else -1, : plane.width * components]
            views.append(rows.reshape(plane.height, plane.width, components))
        return HostPicture(format, tuple(views))
