"""Where regions of pictures go in a model's input, and the way back, as one table.

Each row is a `struct Row` of kernels/common.cuh, which describes the fields. The CPU path reads
the same table.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..devices.base import Tensor
from ..devices.gpu import GpuStream
from ..pictures import DevicePicture, PictureFormat
from .settings import Settings

Rows = NDArray[np.void]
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
    ]
)
# By number of planes: three pointers, three pitches and a zero count, with unused ones left zero.
_ADDRESSES = {
    1: struct.Struct("Q16xi12x"),
    2: struct.Struct("2Q8x2i8x"),
    3: struct.Struct("3Q3i4x"),
}


def place(
    format: PictureFormat, regions: NDArray[Any], size: tuple[int, int], settings: Settings
) -> Rows:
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
    near, far = corner @ turn.T + shift, regions[:, 2:] @ turn.T + shift
    bounds = rows["stored_bounds"]
    bounds[:, :2] = np.minimum(np.minimum(near, far) + 1e-6, np.subtract(format.stored_size, 1))
    bounds[:, 2:] = np.minimum(np.ceil(np.maximum(near, far) - 1e-6), format.stored_size)
    return rows


def _blank_row(format: PictureFormat) -> Rows:
    layout, row = format.layout, np.zeros(1, ROW)
    row["components"][0].T[:] = [
        (plane, position * layout.sample_bytes, count * layout.sample_bytes)
        for plane, count in enumerate(layout.planes)
        for position in range(count)
    ]
    row["sample_bytes"], row["chroma_shift"] = layout.sample_bytes, layout.chroma_shift
    row["frame_size"], row["to_rgb"] = (format.width, format.height), format.to_rgb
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


def join_rows(parts: Sequence[Rows]) -> Rows:
    # Much quicker than concatenating structured arrays.
    return np.frombuffer(b"".join([part.tobytes() for part in parts]), ROW)


def upload_rows(stream: GpuStream, pictures: Sequence[DevicePicture], rows: Rows) -> Tensor:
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
    return table
