"""The picture of a query, as users bring it."""

import io
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..devices import open_device
from ..errors import SettingsError
from ..frames import rgb_picture
from ..media.decode.image_file import MAX_PIXELS, ImageTooLarge, decode_image_file
from ..models.converter import FrameConverter

# As much as the largest image takes without compression.
_MAX_BYTES = 4 * MAX_PIXELS
# Far more than models take. Their own resizing needs seconds for the largest images.
_MAX_SIDE = 2048


def read_picture(given: object) -> NDArray[np.uint8]:
    """RGB, from a path, a file's bytes, an array or a Pillow image. Raises SettingsError."""
    if max((rgb := _pixels(given)).shape) <= _MAX_SIDE:
        return rgb
    image = Image.fromarray(rgb)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return np.asarray(image)


def _pixels(given: object) -> NDArray[np.uint8]:
    if isinstance(given, str | os.PathLike):
        try:
            return _pixels(_content(Path(given)))
        except SettingsError as error:
            raise type(error)(f"{given!s:.300}: {error}") from None
    if isinstance(given, Image.Image):
        # Its array would be sideways for a phone's photo, and is not RGB for a screenshot.
        shown = ImageOps.exif_transpose(given)
        shown = shown if shown.mode.startswith("I") else shown.convert("RGBA")
        shown.save(file := io.BytesIO(), "PNG", compress_level=0)
        given = file.getvalue()
    if isinstance(given, bytes | bytearray | memoryview):
        # Viewers show a cut-out on white, and what its transparent parts store is arbitrary.
        picture = decode_image_file(bytes(given), background="white")
        if len(picture.planes) == 1:
            return np.asarray(picture.planes[0], np.uint8)
        return FrameConverter(open_device("cpu")).rgb(picture, "pixels")
    if not hasattr(given, "__array__") and not hasattr(given, "__array_interface__"):
        raise SettingsError(
            "like must be a picture's path or bytes, an RGB array, or a hit, "
            f"not {type(given).__name__}"
        )
    if (array := np.asarray(given)).size > 3 * MAX_PIXELS:
        raise ImageTooLarge
    return np.asarray(rgb_picture(array).planes[0], np.uint8)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A video that is named by mistake is not read whole. A pipe has no size.
            is_large = os.fstat(file.fileno()).st_size > _MAX_BYTES
            if is_large or len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise ImageTooLarge(f"an image may have at most {_MAX_BYTES // 10**6} MB")
            return content
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot read it: {getattr(error, 'strerror', error)}") from None
