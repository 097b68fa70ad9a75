"""The table that tells the kernels about a batch: one `struct Row` of kernels/common.cuh each."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

import numpy as np

from ..devices.base import Tensor
from ..devices.gpu import GpuStream
from ..pictures import DevicePicture
from .geometry import Placement

# By number of planes: three pointers, three pitches and a zero count, with unused ones left zero.
_PLANES = {1: struct.Struct("Q16xi12x"), 2: struct.Struct("2Q8x2i8x"), 3: struct.Struct("3Q3i4x")}
_PLACEMENT = struct.Struct("20i26f")
ROW_BYTES = _PLANES[3].size + _PLACEMENT.size


@functools.lru_cache(maxsize=1024)
def _packed(placement: Placement) -> bytes:
    layout = placement.format.layout
    components = [
        (plane, position * layout.sample_bytes, count * layout.sample_bytes)
        for plane, count in enumerate(layout.planes)
        for position in range(count)
    ]
    return _PLACEMENT.pack(
        *np.transpose(components).flat,
        layout.sample_bytes,
        *layout.chroma_shift,
        *placement.stored_bounds,
        *placement.content,
        *placement.to_stored[:2].flat,
        *placement.format.to_rgb.flat,
        *placement.to_frame.diagonal()[:2],
        *placement.to_frame[:2, 2],
        *placement.region,
    )


def upload_rows(
    stream: GpuStream, pictures: Sequence[DevicePicture], placements: Sequence[Placement]
) -> Tensor:
    """Queue the table's upload, behind whatever is still writing the pictures."""
    table = b"".join(
        [
            _PLANES[len(picture.pointers)].pack(*picture.pointers, *picture.pitches)
            + _packed(place)
            for picture, place in zip(pictures, placements, strict=True)
        ]
    )
    shape = (len(pictures), ROW_BYTES)
    staged, rows = stream.pinned("rows", shape, np.uint8), stream.scratch("rows", shape, np.uint8)
    staged.data.cast("B")[:] = table
    stream.follow_pictures()
    stream.upload(staged, rows, "parameters")
    return rows
