"""Where regions of pictures go in a model's input, and the way back, as one table.

Each row is a `struct Row` of kernels/common.cuh, which describes the fields. The CPU path reads
the same table.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ..devices.base import Tensor
from ..devices.gpu import GpuStream, Kernel
from ..frames import DevicePicture, PictureFormat
from .settings import Settings

RoiTable = NDArray[np.void]
ROW = np.dtype(
    [
        ("addresses", "u1", 40),
        ("components", "i4", (3, 3)),
        ("sample_bytes", "i4"),
        ("chroma_shift", "i4", 2),
        ("stored_bounds", "i4", 4),
        ("content", "i4", 4),
        ("frame_size", "i4", 2),
        ("to_stored", "f4", (2, 3)),
        ("to_rgb", "f4", (3, 4)),
        ("to_frame", "f4", (2, 2)),
        ("region", "f4", 4),
        ("effects", "i4"),
        ("stored_size", "i4", 2),
        ("to_bt709", "f4", (3, 3)),
    ]
)
_INTERLACED, _OBLIQUE = 1, 8
_TRANSFER_EFFECTS = {"pq": 2, "hlg": 4}
# They fit the field's first byte. Reading that is quicker than NumPy, and keeps the GIL.
_EFFECTS_AT = cast(Any, ROW.fields)["effects"][1]
# By number of planes: three pointers, three pitches and a zero count, with unused ones left zero.
_ADDRESSES = {
    1: struct.Struct("Q16xi12x"),
    2: struct.Struct("2Q8x2i8x"),
    3: struct.Struct("3Q3i4x"),
}


def letterbox(
    format: PictureFormat, regions: NDArray[Any], size: tuple[int, int], settings: Settings
) -> RoiTable:
    """Fit `[n, 4]` regions, which lie inside the frame, into inputs of this height and width."""
    corner, extent = regions[:, :2], regions[:, 2:] - regions[:, :2]
    sides = np.array(size[::-1], float)
    # Whole pixels throughout, as in the resizing that models are trained with.
    if settings.resize == "stretch":
        resized, start = sides, np.zeros(2)
    elif settings.resize == "center_crop":
        scale = (np.rint(sides / (settings.crop_fraction or 1)) / extent).max(axis=1, keepdims=True)
        resized = np.floor(extent * scale + 1e-6)
        start = -np.rint((resized - sides) / 2)
    else:
        resized = np.maximum(np.rint(extent * (sides / extent).min(axis=1, keepdims=True)), 1)
        start = (sides - resized) // 2 * (settings.resize != "letterbox_top_left")
    step = extent / resized
    origin = corner - start * step

    rows = _blank_row(format).repeat(len(regions))
    rows["region"] = regions
    content, to_frame, to_stored = rows["content"], rows["to_frame"], rows["to_stored"]
    content[:, :2], content[:, 2:] = np.maximum(start, 0), np.minimum(start + resized, sides)
    to_frame[:, 0], to_frame[:, 1] = step, origin
    turn, shift = format.to_stored[:2, :2], format.to_stored[:2, 2]
    to_stored[:, :, :2], to_stored[:, :, 2] = turn * step[:, None], origin @ turn.T + shift
    stored, bounds = format.stored_boxes(regions), rows["stored_bounds"]
    left, top, right, bottom = format.window
    bounds[:, :2] = np.minimum(
        np.maximum(stored[:, :2] + 1e-6, (left, top)), (right - 1, bottom - 1)
    )
    far = np.maximum(np.ceil(stored[:, 2:] - 1e-6), bounds[:, :2] + 1)
    bounds[:, 2:] = np.minimum(far, (right, bottom))
    return rows


@functools.lru_cache(maxsize=1024)
def _blank_row(format: PictureFormat) -> RoiTable:
    layout, row = format.layout, np.zeros(1, ROW)
    row["components"][0].T[:] = [
        (plane, position * layout.sample_bytes, count * layout.sample_bytes)
        for plane, count in enumerate(layout.planes)
        for position in range(count)
    ]
    row["sample_bytes"], row["chroma_shift"] = layout.sample_bytes, layout.chroma_shift
    row["frame_size"], row["to_rgb"] = (format.width, format.height), format.to_rgb
    row["stored_size"] = format.stored_size
    row["effects"] = _INTERLACED * format.is_interlaced | _OBLIQUE * format.is_oblique
    if format.hdr:
        row["effects"] |= _TRANSFER_EFFECTS[format.hdr.transfer]
        row["to_bt709"] = format.hdr.to_bt709
    return row


def whole_frame(format: PictureFormat) -> NDArray[Any]:
    return np.array([[0, 0, format.width, format.height]], float)


def whole_pixels(boxes: NDArray[Any], format: PictureFormat, pad: float = 0) -> NDArray[Any]:
    """Each box, widened by a share of its size, as at least one whole pixel inside the frame."""
    if pad:
        margins = (boxes[:, 2:] - boxes[:, :2]) * pad
        boxes = boxes + np.hstack([-margins, margins])
    sides = np.array([format.width, format.height])
    near = np.minimum(np.maximum(np.rint(boxes[:, :2]), 0), sides - 1)
    return np.hstack([near, np.minimum(np.maximum(np.rint(boxes[:, 2:]), near + 1), sides)])


def join_rows(parts: Sequence[RoiTable]) -> RoiTable:
    # Much quicker than concatenating structured arrays.
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), ROW)


class _TableWithEffects(Tensor):
    """Uploaded rows, of which at least one is interlaced, HDR or oblique."""


def kernel_for(table: Tensor, kernel: Kernel) -> Kernel:
    """The variant of a kernel that reads the pixels of this table from `upload_rows`."""
    if isinstance(table, _TableWithEffects):
        return replace(kernel, function=f"{kernel.function}_with_effects")
    return kernel


def upload_rows(stream: GpuStream, pictures: Sequence[DevicePicture], rows: RoiTable) -> Tensor:
    """Queue the table's upload, behind whatever is still writing the pictures."""
    packed, size = rows.tobytes(), ROW.itemsize
    start = ROW["addresses"].itemsize
    content = b"".join(
        [
            _ADDRESSES[len(item.pointers)].pack(*item.pointers, *item.pitches)
            + packed[index * size + start : (index + 1) * size]
            for index, item in enumerate(pictures)
        ]
    )
    shape = (len(rows), size)
    staged, table = stream.pinned("rows", shape, np.uint8), stream.scratch("rows", shape, np.uint8)
    staged.data.cast("B")[:] = content
    stream.follow_pictures()
    stream.upload(staged, table, "parameters")
    if any(packed[_EFFECTS_AT::size]):
        return _TableWithEffects(table.array, table.pointer, table.shape, table.dtype)
    return table
