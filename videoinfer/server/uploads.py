"""Images that clients send."""

from __future__ import annotations

import io
import struct
import warnings

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..frames import DEEP_GREY, HostPicture, picture_format, rgb_picture, stretched_grey
from .http import HttpError

MAX_IMAGE_BYTES = 20 * 2**20
MAX_PIXELS = 50_000_000
_TOO_LARGE = f"an image may have at most {MAX_PIXELS:,} pixels"

# What is wrong with an image is for its sender, and not for the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode_image(content: bytes) -> HostPicture:
    """Upright, as its EXIF data says. Its size is checked from its header."""
    try:
        with Image.open(io.BytesIO(content), formats=["JPEG", "PNG", "WEBP"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise HttpError(413, _TOO_LARGE)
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
            return rgb_picture(np.asarray(upright.convert("RGB")))
    except Image.DecompressionBombError:
        raise HttpError(413, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise HttpError(
            415, "the body must be a JPEG, PNG or WebP file, as from curl --data-binary @a.jpg"
        ) from None
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise HttpError(422, f"the image is damaged: {error}") from None
