"""Decodes one picture that a user has sent or named."""

import io
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ...errors import SettingsError
from ...frames import DEEP_GREY, HostPicture, picture_format, rgb_format, stretched_grey

MAX_PIXELS = 50_000_000


class ImageTooLarge(SettingsError):
    """An image has more than `MAX_PIXELS`."""

    def __init__(self, message: str = f"an image may have at most {MAX_PIXELS:,} pixels") -> None:
        super().__init__(message)


class UnknownImageFormat(SettingsError):
    """The bytes are not those of a JPEG, PNG or WebP file."""


def wrap_rgb(pixels: NDArray[np.uint8]) -> HostPicture:
    """A picture of `[height, width, 3]` that nothing will change, and so needs no copy."""
    return HostPicture(rgb_format(*pixels.shape[1::-1]), (pixels,))


def decode_image_file(
    content: bytes,
    *,
    background: str | None = None,
    reserve: Callable[[int], None] = lambda pixels: None,
) -> HostPicture:
    """Upright, as its EXIF data says. Its size is checked from its header.

    Transparent parts get the colour `background`. Without one, they keep their stored colours, as
    in a video. `reserve` is told how many pixels there are before they take any memory.
    Raises SettingsError.
    """
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            reserve(image.width * image.height)
            # Pillow writes the other tags anew, and fails on those that cameras get wrong.
            exif = image.getexif()
            for tag in set(exif) - {ExifTags.Base.Orientation}:
                del exif[tag]
            ImageOps.exif_transpose(image, in_place=True)
            upright: Image.Image = image
            if upright.mode.startswith("I"):
                format = picture_format(DEEP_GREY, upright.size, np.eye(3, 4))
                if stretched := stretched_grey(format, np.asarray(upright, np.uint16), 16):
                    return stretched
                # Pillow would clip 16-bit grey, not scale it.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            elif background and upright.has_transparency_data:
                below = Image.new("RGBA", upright.size, background)
                upright = Image.alpha_composite(below, upright.convert("RGBA"))
            return wrap_rgb(
                np.asarray(upright if upright.mode == "RGB" else upright.convert("RGB"))
            )
    except Image.DecompressionBombError:
        raise ImageTooLarge from None
    except UnidentifiedImageError:
        raise UnknownImageFormat("an image must be a JPEG, PNG or WebP file") from None
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise SettingsError(f"the image is damaged: {error}") from None
