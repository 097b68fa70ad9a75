"""Runs a pipeline's models on single images."""

from collections.abc import Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager

from ..errors import CopyForbidden
from ..frames import HostPicture
from ..media.decode.image_file import ImageTooLarge, UnknownImageFormat, decode_image_file
from ..results import Result
from ..runtime.core import PipelineCore
from ..sinks.jsonl import encode_result
from .errors import HttpError

# What the decoded images that wait may take together, beyond those that are being decoded.
_MAX_WAITING_PIXELS = 200_000_000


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
    with image_errors():
        return decode_image_file(content)


@contextmanager
def image_errors() -> Iterator[None]:
    """Gives the faults of a request's image their statuses."""
    try:
        yield
    except ImageTooLarge as error:
        raise HttpError(413, str(error)) from None
    except UnknownImageFormat:
        raise HttpError(
            415, "the body must be a JPEG, PNG or WebP file, as from curl --data-binary @a.jpg"
        ) from None
