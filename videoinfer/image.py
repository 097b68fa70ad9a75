"""A frame's pixels, for a caller who has asked for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from .models.renderer import Renderer
    from .pictures import Picture


class Image:
    """The decoded frame, where the decoder left it. Its memory is held while this or a plane lives.

    Nothing is converted or copied until it is asked for. Safe to use from any thread, also after
    its pipeline has closed.
    """

    __slots__ = ("_picture", "_renderer")

    def __init__(self, picture: Picture, renderer: Renderer) -> None:
        self._picture = picture
        self._renderer = renderer

    def to_array(self) -> NDArray[np.uint8]:
        """A new `(height, width, 3)` RGB array on the host, upright as the boxes are."""
        return self._renderer.rgb(self._picture, "pixels")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an RGB array is always a copy; `planes` makes none")
        return np.asarray(self.to_array(), dtype)

    @property
    def planes(self) -> tuple[Any, ...]:
        """The samples as stored, without a copy: each plane as `[rows, columns, components]`.

        They are CuPy arrays on a GPU and NumPy arrays on the CPU, so they speak DLPack, and on
        NVIDIA `__cuda_array_interface__`. NVDEC's NV12 has one plane of Y and one of Cb and Cr.
        They are not cropped or deinterlaced, and rows may be padded.
        Do not write to them: the decoder or a video may still read them.
        """
        return self._renderer.device.planes(self._picture)

    @property
    def to_rgb(self) -> NDArray[Any]:
        """`[3, 4]`: from a pixel's three stored components and a 1 to RGB in 0-255.

        For HDR video that is its own signal, which `to_array` goes on to tone-map.
        """
        return self._picture.format.to_rgb.copy()

    @property
    def to_stored(self) -> NDArray[Any]:
        """`[3, 3]`: from an upright `(x, y, 1)`, as in a box, to its place in the first plane."""
        return self._picture.format.to_stored.copy()
