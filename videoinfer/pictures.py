"""Pixels, and how to read them: memory layout, colour and orientation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .errors import SettingsError

ColourStandard = Literal["bt601", "bt709", "bt2020", "smpte240m", "fcc"]
UntaggedMatrix = Literal["bt601", "bt709"]
Matrix = NDArray[np.floating[Any]]

_RED_AND_BLUE_WEIGHTS = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}


@dataclass(frozen=True)
class Layout:
    """How the three components of a pixel lie in memory.

    Attributes:
        planes: How many components each plane interleaves: (1, 2) for NV12, (3,) for RGB.
        sample_bytes: 1 or 2.
        chroma_shift: The second and third components have 1 / 2**shift of the width and height.
    """

    planes: tuple[int, ...]
    sample_bytes: int = 1
    chroma_shift: tuple[int, int] = (0, 0)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.sample_bytes}")


@dataclass(frozen=True, eq=False)
class PictureFormat:
    """All that the pictures of a stream share. Compared by identity, so it is a cheap cache key.

    Attributes:
        stored_size: Width and height in memory.
        to_rgb: `[3, 4]`, from stored samples and a 1 to RGB in 0-255.
        width: As shown: upright, in square pixels.
        height: Likewise.
        to_stored: `[3, 3]`, from shown to stored positions. Pixel (0, 0) spans 0 to 1.
    """

    layout: Layout
    stored_size: tuple[int, int]
    to_rgb: Matrix
    width: int
    height: int
    to_stored: Matrix

    def plane_shapes(self) -> list[tuple[int, int, int]]:
        """Rows, columns and components."""
        (width, height), (shift_x, shift_y) = self.stored_size, self.layout.chroma_shift
        luma, *chroma = self.layout.planes
        smaller = -(-height >> shift_y), -(-width >> shift_x)
        return [(height, width, luma), *((*smaller, components) for components in chroma)]


@dataclass(slots=True, eq=False)
class HostPicture:
    """Planes in host memory, each `[rows, columns, components]`; rows may be padded."""

    format: PictureFormat
    planes: tuple[NDArray[Any], ...]


@dataclass(slots=True, eq=False)
class DevicePicture:
    """Planes in GPU memory, which stay valid while `owner` lives."""

    format: PictureFormat
    pointers: tuple[int, ...]
    pitches: tuple[int, ...]
    owner: object


Picture = HostPicture | DevicePicture


def yuv_to_rgb(standard: ColourStandard, *, full_range: bool, bits: int = 8) -> Matrix:
    """The `[3, 4]` matrix from Y, Cb, Cr samples of that depth to RGB in 0-255."""
    red, blue = _RED_AND_BLUE_WEIGHTS[standard]
    green = 1 - red - blue
    mix = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    step = 2 ** (bits - 8)
    spans = np.full(3, 2**bits - 1) if full_range else np.array([219, 224, 224]) * step
    zeros = np.array([0 if full_range else 16, 128, 128]) * step
    gains = mix * 255 / spans
    return np.column_stack([gains, -gains @ zeros])


def picture_format(
    layout: Layout,
    stored_size: tuple[int, int],
    to_rgb: Matrix,
    *,
    turn: Matrix | None = None,
    pixel_aspect: float = 1.0,
) -> PictureFormat:
    """Describe pictures that are shown through `turn`, a signed `[2, 2]` permutation of x and y."""
    turn = np.eye(2) if turn is None else turn
    square_size = np.array([max(1, round(stored_size[0] * pixel_aspect)), stored_size[1]])
    far_corner = turn @ square_size
    to_shown = np.eye(3)
    to_shown[:2, :2] = turn * (square_size / stored_size)
    to_shown[:2, 2] = -np.minimum(far_corner, 0)
    width, height = (int(side) for side in np.abs(far_corner))
    return PictureFormat(layout, stored_size, to_rgb, width, height, np.linalg.inv(to_shown))


def rgb_picture(image: NDArray[np.uint8]) -> HostPicture:
    """A picture with its own copy of an RGB array."""
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim == 3):
        found = f"{image.dtype} {image.shape}" if hasattr(image, "dtype") else type(image).__name__
        raise SettingsError(f"expected a uint8 NumPy array of (height, width, 3), got {found}")
    height, width, channels = image.shape
    if channels != 3 or not image.size:
        raise SettingsError(f"expected an RGB image of (height, width, 3), got {image.shape}")
    return HostPicture(picture_format(Layout((3,)), (width, height), np.eye(3, 4)), (image.copy(),))
