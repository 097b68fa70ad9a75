"""One image in any of the forms in which Python users have it."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base

from ...errors import SettingsError
from ...frames import HostPicture, Image, rgb_picture
from ...results import Result
from ...util.urls import is_mistyped_url, is_url
from .image_file import MAX_PIXELS, ImageTooLarge, decode_image_file

GivenImage = NDArray[np.uint8] | Image | PIL.Image.Image | str | os.PathLike[str] | bytes

# As much as the largest image takes without compression.
_MAX_BYTES = 4 * MAX_PIXELS


def host_picture(given: Any, *, background: str | None = None) -> HostPicture:
    """A picture that later changes to `given` do not reach. Raises SettingsError.

    Files and Pillow's images are turned upright. See `decode_image_file` for `background`.
    """
    if isinstance(given, Image):
        return given._on_host()
    if isinstance(given, str | os.PathLike):
        return _from_file(os.fspath(given), background)
    if isinstance(given, PIL.Image.Image):
        return _from_pillow(given, background)
    if isinstance(given, bytes | bytearray | memoryview):
        return decode_image_file(bytes(given), background=background)
    if given is None or isinstance(given, Result):
        found = "a Result" if given else "None, as OpenCV gives when it cannot read one"
        raise SettingsError(
            f"expected an image, got {found}. "
            "A result has its frame as result.image, if it was run with images=True"
        )
    return rgb_picture(given)


def _from_pillow(image: PIL.Image.Image, background: str | None) -> HostPicture:
    # Only this tag, since Pillow fails to write those that cameras get wrong.
    exif = PIL.Image.Exif()
    exif[Base.Orientation] = orientation = image.getexif().get(Base.Orientation, 1)
    if image.mode == "RGB" and orientation == 1:
        return rgb_picture(np.asarray(image))
    # Through a file, so that deep grey, transparency and orientation are read as a file's are.
    shown = image
    if not image.mode.startswith("I;16"):
        shown = image.convert("I;16" if image.mode == "I" else "RGBA")
    shown.save(file := io.BytesIO(), "PNG", compress_level=0, exif=exif)
    return decode_image_file(file.getvalue(), background=background)


def _from_file(name: str, background: str | None) -> HostPicture:
    if is_url(name) or (is_mistyped_url(name) and not os.path.lexists(name)):
        # It is not shown, since it may hold a password.
        raise SettingsError("an image is not fetched from a URL: give its path or its bytes")
    try:
        with Path(name).expanduser().open("rb") as file:
            # A video that is named by mistake is not read whole. A pipe has no size.
            is_large = os.fstat(file.fileno()).st_size > _MAX_BYTES
            if is_large or len(content := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
                raise ImageTooLarge(f"an image may have at most {_MAX_BYTES // 10**6} MB")
        return decode_image_file(content, background=background)
    except SettingsError as error:
        raise type(error)(f"{name:.300}: {error}") from None
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise SettingsError(f"{name:.300}: cannot read it: {cause}") from None
