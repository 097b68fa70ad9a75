"""Runs a pipeline's models on single images."""

import io
import struct
import warnings
from concurrent.futures import Executor, Future

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..errors import CopyForbidden
from ..frames import DEEP_GREY, HostPicture, picture_format, rgb_picture, stretched_grey
from ..results import Result
from ..runtime.core import PipelineCore
from ..sinks.jsonl import encode_result
from .errors import HttpError

MAX_PIXELS = 50_000_000
_TOO_LARGE = f"an image may have at most {MAX_PIXELS:,} pixels"
# What the decoded images that wait may take together, beyond those that are being decoded.
_MAX_WAITING_PIXELS = 200_000_000
# What is wrong with an image is for its sender, and not for the log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageInference:
    """Decodes images and encodes their records on a pool, whose threads never wait for a model."""

    def __init__(self, core: PipelineCore, pool: Executor) -> None:
        self._core, self._pool = core, pool
        self._pixels: dict[Future[bytes], int] = {}

    def submit(self, model_name: str, content: bytes) -> Future[bytes]:
        record = Future[bytes]()
        record.set_running_or_notify_cancel()
        self._pool.submit(self._begin, record, model_name, content)
        return record

    def _begin(self, record: Future[bytes], model_name: str, content: bytes) -> None:
        try:
            picture = decode_image(content)
            self._pixels[record] = picture.format.width * picture.format.height
            if sum(list(self._pixels.values())) > _MAX_WAITING_PIXELS:
                raise HttpError(429, "too many large images are waiting")
            result = self._core.infer(model_name, picture)
            result.add_done_callback(lambda _: self._pool.submit(self._end, record, result))
        except Exception as error:
            self._pixels.pop(record, None)
            is_forbidden = isinstance(error, CopyForbidden)
            record.set_exception(HttpError(409, str(error)) if is_forbidden else error)

    def _end(self, record: Future[bytes], result: Future[Result]) -> None:
        del self._pixels[record]
        try:
            record.set_result(encode_result(result.result()))
        except Exception as error:
            record.set_exception(error)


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
