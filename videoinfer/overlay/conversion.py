"""Any picture to upright BT.709 NV12: what the kernel is told, and its OpenCV twin."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..frames import DEEP_GREY, HostPicture, Layout, Matrix, PictureFormat
from ..models.resampler import bounded_plane, rgb_levels
from ..models.roi_table import RoiTable, letterbox, whole_frame
from ..models.settings import Settings
from .placement import Placement
from .shapes import FROM_RGB

Plane = NDArray[Any]
_NV12 = Layout((1, 2), 1, (1, 1))
_BLACK_LUMA, _NO_CHROMA = 16, 128


@dataclass(frozen=True, eq=False)
class Conversion:
    """From one format to one canvas.

    Attributes:
        rows: One row, from positions in the placement's area. Its `to_rgb` leads to Y, Cb and Cr,
            unless the picture is HDR or oblique.
        is_needless: The picture is as the canvas should be, apart from its pitch.
    """

    rows: RoiTable
    is_needless: bool


@functools.lru_cache(maxsize=1024)
def conversion_of(format: PictureFormat, placement: Placement, size: tuple[int, int]) -> Conversion:
    shape = placement.height, placement.width
    rows = letterbox(format, whole_frame(format), shape, Settings(resize="stretch"))
    left, top, right, bottom = placement.area
    rows["content"] = 0, 0, right - left, bottom - top
    if format.hdr or format.is_oblique:
        return Conversion(rows, False)
    rows["to_rgb"] = mix = FROM_RGB @ np.vstack([format.to_rgb, [0, 0, 0, 1]])
    is_in_place = format.stored_size == size == shape[::-1] and _is_identity(rows["to_stored"][0])
    is_plain = format.layout == _NV12 and not format.is_interlaced
    return Conversion(rows, is_plain and is_in_place and _is_identity(mix))


def _is_identity(matrix: Matrix) -> bool:
    return bool(np.abs(matrix - np.eye(*matrix.shape)).max() < 1e-5)


def convert(picture: HostPicture, placement: Placement, canvas: NDArray[np.uint8]) -> None:
    """Fill an NV12 canvas. See kernels/overlay_convert.cu for what is sampled where."""
    height, width = len(canvas) * 2 // 3, canvas.shape[1]
    left, top, right, bottom = placement.area
    if placement.area != (0, 0, width, height):
        canvas[:height], canvas[height:] = _BLACK_LUMA, _NO_CHROMA
    luma = canvas[top:bottom, left:right]
    chroma = canvas[height:].reshape(height // 2, -1, 2)
    chroma = chroma[top // 2 : bottom // 2, left // 2 : right // 2]

    format = picture.format
    [row] = conversion_of(format, placement, (width, height)).rows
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


def _mix_whole(pixels: Plane, mix: Matrix, luma: Plane, chroma: Plane) -> None:
    blocks = cv2.resize(pixels, chroma.shape[1::-1], interpolation=cv2.INTER_AREA)
    cv2.extractChannel(cv2.transform(pixels, mix), 0, luma)
    cv2.mixChannels([cv2.transform(blocks, mix)], [chroma], [1, 0, 2, 1])


def _as_bytes(
    planes: list[Plane], format: PictureFormat, mix: Matrix
) -> tuple[list[Plane], Matrix]:
    """Deep samples are rounded first, since all that follows is much quicker on bytes."""
    if format.layout.sample_bytes == 1:
        return planes, mix
    step = 2.0 ** round(-math.log2(format.to_rgb[0, 0]))
    planes = [cv2.convertScaleAbs(plane, alpha=1 / step) for plane in planes]
    return planes, mix * [step, step, step, 1]


def _resampled(
    plane: Plane,
    to_stored: Matrix,
    corner: tuple[int, int],
    step: int,
    shifts: tuple[int, int],
    shape: tuple[int, ...],
) -> Plane:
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
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, warp, (columns, rows), None, flags, cv2.BORDER_REPLICATE)


def _mix_subsampled(y: Plane, others: list[Plane], mix: Matrix, luma: Plane, chroma: Plane) -> None:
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
