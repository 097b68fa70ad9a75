"""Reads the picture of a query, from a path, bytes, an array or a Pillow image."""

import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..devices import open_device
from ..errors import SettingsError
from ..media.decode.given_image import host_picture
from ..media.decode.image_file import MAX_PIXELS, ImageTooLarge
from ..models.converter import FrameConverter

# Far more than models take. Their own resizing needs seconds for the largest images.
_MAX_SIDE = 2048


def read_picture(given: object) -> NDArray[np.uint8]:
    """Upright RGB, shrunk if it is very large. Raises SettingsError."""
    if max((rgb := _pixels(given)).shape) <= _MAX_SIDE:
        return rgb
    image = Image.fromarray(rgb)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return np.asarray(image)


def _pixels(given: object) -> NDArray[np.uint8]:
    if not isinstance(given, str | os.PathLike | Image.Image | bytes | bytearray | memoryview):
        if not hasattr(given, "__array__") and not hasattr(given, "__array_interface__"):
            raise SettingsError(
                "like must be a picture's path or bytes, an RGB array, or a hit, "
                f"not {type(given).__name__}"
            )
        if (given := np.asarray(given)).size > 3 * MAX_PIXELS:
            raise ImageTooLarge
    # Viewers show a cut-out on white, and what its transparent parts store is arbitrary.
    picture = host_picture(given, background="white")
    if len(picture.planes) == 1:
        return np.asarray(picture.planes[0], np.uint8)
    return FrameConverter(open_device("cpu")).rgb(picture, "pixels")
