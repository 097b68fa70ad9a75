"""Puts any picture on a canvas: upright, letterboxed, and as BT.709 NV12."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..frames import (
    DEEP_GREY,
    HostPicture,
    Layout,
    Matrix,
    PictureFormat,
    picture_format,
    yuv_to_rgb,
)
from ..models.preprocess import RoiTable, bounded_plane, letterbox, rgb_levels, warped, whole_frame
from ..models.settings import Settings

Pixels = NDArray[Any]
# Left, top, right and bottom, in pixels.
Area = tuple[int, int, int, int]
_NV12 = Layout((1, 2), 1, (1, 1))
_TO_RGB = yuv_to_rgb("bt709", full_range=False)
_BLACK_LUMA, _NO_CHROMA = 16, 128
FROM_RGB = np.linalg.inv(np.vstack([_TO_RGB, [0, 0, 0, 1]]))[:3]


@dataclass(frozen=True)
class Viewport:
    """Where a picture lies on a canvas, and the size of text and lines there, in its pixels.

    Attributes:
        width: Of the picture. If that or its height is odd, its edge is repeated.
        area: The even corners of all that is not a black bar.
    """

    width: int
    height: int
    area: Area

    @functools.cached_property
    def text_size(self) -> int:
        return min(max(round(math.sqrt(self.width * self.height) / 58), 13), 96)

    @functools.cached_property
    def line_width(self) -> int:
        return max(round(self.text_size / 6.5), 2)

    def scale(self, size: tuple[int, int]) -> tuple[float, float]:
        """From a frame of this width and height."""
        return self.width / size[0], self.height / size[1]

    def points(self, points: NDArray[np.floating], size: tuple[int, int]) -> NDArray[np.float64]:
        """From `[..., 2]` positions in a frame of this width and height."""
        return np.asarray(points * np.array(self.scale(size)) + self.area[:2])


def canvas_size(format: PictureFormat) -> tuple[int, int]:
    """The shown width and height, rounded up to even numbers as NV12 needs."""
    return format.width + format.width % 2, format.height + format.height % 2


def canvas_picture(canvas: NDArray[np.uint8]) -> HostPicture:
    """A picture that shares an NV12 canvas's memory."""
    height, width = len(canvas) * 2 // 3, canvas.shape[1]
    planes = canvas[:height, :, None], canvas[height:].reshape(height // 2, width // 2, 2)
    return HostPicture(picture_format(_NV12, (width, height), _TO_RGB), planes)


@functools.lru_cache(maxsize=1024)
def viewport_of(format: PictureFormat, size: tuple[int, int]) -> Viewport:
    if canvas_size(format) == size:
        return Viewport(format.width, format.height, (0, 0, *size))
    scale = min(size[0] / format.width, size[1] / format.height)
    width, height = (2 * max(round(side * scale / 2), 1) for side in (format.width, format.height))
    left, top = (size[0] - width) // 4 * 2, (size[1] - height) // 4 * 2
    return Viewport(width, height, (left, top, left + width, top + height))


@dataclass(frozen=True, eq=False)
class Conversion:
    """What the kernel and its CPU reference need to put pictures of one format on one canvas.

    Attributes:
        rows: One row, from positions in the viewport's area. Its `to_rgb` leads to Y, Cb and Cr,
            unless the picture is HDR or oblique.
        is_needless: The picture is as the canvas should be, apart from its pitch.
    """

    rows: RoiTable
    is_needless: bool


@functools.lru_cache(maxsize=1024)
def conversion_of(format: PictureFormat, viewport: Viewport, size: tuple[int, int]) -> Conversion:
    shape = viewport.height, viewport.width
    rows = letterbox(format, whole_frame(format), shape, Settings(resize="stretch"))
    left, top, right, bottom = viewport.area
    rows["content"] = 0, 0, right - left, bottom - top
    if format.hdr or format.is_oblique:
        return Conversion(rows, False)
    rows["to_rgb"] = mix = FROM_RGB @ np.vstack([format.to_rgb, [0, 0, 0, 1]])
    is_in_place = format.stored_size == size == shape[::-1] and _is_identity(rows["to_stored"][0])
    is_plain = format.layout == _NV12 and not format.is_interlaced
    return Conversion(rows, is_plain and is_in_place and _is_identity(mix))


def _is_identity(matrix: Matrix) -> bool:
    return bool(np.abs(matrix - np.eye(*matrix.shape)).max() < 1e-5)


def convert(picture: HostPicture, viewport: Viewport, canvas: NDArray[np.uint8]) -> None:
    """Fill an NV12 canvas: the CPU reference of kernels/overlay_convert.cu."""
    height, width = len(canvas) * 2 // 3, canvas.shape[1]
    left, top, right, bottom = viewport.area
    if viewport.area != (0, 0, width, height):
        canvas[:height], canvas[height:] = _BLACK_LUMA, _NO_CHROMA
    luma = canvas[top:bottom, left:right]
    chroma = canvas[height:].reshape(height // 2, -1, 2)
    chroma = chroma[top // 2 : bottom // 2, left // 2 : right // 2]

    format = picture.format
    [row] = conversion_of(format, viewport, (width, height)).rows
    if format.hdr or format.is_oblique or format.layout == DEEP_GREY:
        rgb = cv2.merge([cv2.convertScaleAbs(levels) for levels in rgb_levels(picture, row)])
        _mix_whole(rgb, FROM_RGB, luma, chroma)
        return
    parts = [bounded_plane(picture, row, index) for index in range(len(picture.planes))]
    planes, mix = _as_bytes([plane for plane, _, _ in parts], format, row["to_rgb"].astype(float))
    shifts = format.layout.chroma_shift
    step = 2 if shifts[0] else 1
    warp = row["to_stored"].astype(float)
    first = _resampled(planes[0], warp, parts[0][1:], 1, (0, 0), luma.shape)
    others = [_resampled(p, warp, parts[1][1:], step, shifts, luma.shape) for p in planes[1:]]
    if shifts[0]:
        _mix_subsampled(first, others, mix, luma, chroma)
    else:
        _mix_whole(cv2.merge([first, *others]) if others else first, mix, luma, chroma)


def _mix_whole(pixels: Pixels, mix: Matrix, luma: Pixels, chroma: Pixels) -> None:
    blocks = cv2.resize(pixels, chroma.shape[1::-1], interpolation=cv2.INTER_AREA)
    cv2.extractChannel(cv2.transform(pixels, mix), 0, luma)
    cv2.mixChannels([cv2.transform(blocks, mix)], [chroma], [1, 0, 2, 1])


def _as_bytes(
    planes: list[Pixels], format: PictureFormat, mix: Matrix
) -> tuple[list[Pixels], Matrix]:
    """Deep samples are rounded first, since all that follows is much quicker on bytes."""
    if format.layout.sample_bytes == 1:
        return planes, mix
    step = 2.0 ** round(-math.log2(format.to_rgb[0, 0]))
    planes = [cv2.convertScaleAbs(plane, alpha=1 / step) for plane in planes]
    return planes, mix * [step, step, step, 1]


def _resampled(
    plane: Pixels,
    to_stored: Matrix,
    corner: tuple[int, int],
    step: int,
    shifts: tuple[int, int],
    shape: tuple[int, ...],
) -> Pixels:
    """At the centre of each block of `step` pixels a side. The plane starts at `corner`."""
    rows, columns = shape[0] // step, shape[1] // step
    # OpenCV counts from the centre of the first pixel, and we from its corner.
    from_blocks = np.array([[step, 0, step / 2], [0, step, step / 2], [0, 0, 1]])
    warp = np.diag([0.5 ** shifts[0], 0.5 ** shifts[1]]) @ to_stored @ from_blocks
    warp[:, 2] -= np.add(corner, 0.5)
    if plane.shape[:2] == (rows, columns) and _is_identity(warp):
        return plane
    if plane.ndim == 3 and plane.shape[2] == 2:
        # OpenCV's exact and quick warp does not take two channels.
        return cv2.merge(
            [_resampled(p, to_stored, corner, step, shifts, shape) for p in cv2.split(plane)]
        )
    return warped(plane, warp, (columns, rows))


def _mix_subsampled(
    y: Pixels, others: list[Pixels], mix: Matrix, luma: Pixels, chroma: Pixels
) -> None:
    """Between two kinds of YCbCr, chroma does not depend on luma."""
    if _is_identity(mix):
        luma[...] = y.reshape(luma.shape)
        cv2.mixChannels(others, [chroma], [0, 0, 1, 1])
        return
    cb, cr = others if len(others) == 2 else cv2.split(others[0])
    cv2.merge([cv2.addWeighted(cb, a, cr, b, offset) for _, a, b, offset in mix[1:]], chroma)
    gain, a, b, offset = mix[0]
    # What chroma adds to luma is small, so it fits a byte in half levels.
    centre = _NO_CHROMA * (a + b)
    added = cv2.addWeighted(cb, 2 * a, cr, 2 * b, 128 - 2 * centre)
    added = cv2.resize(added, luma.shape[::-1], interpolation=cv2.INTER_NEAREST)
    cv2.addWeighted(y, gain, added, 0.5, offset + centre - 64, luma)
