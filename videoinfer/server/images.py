"""Runs a shard's models on the images that clients send."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..devices.base import cpu_count
from ..errors import CopyForbidden, SettingsError
from ..frames import HostPicture
from ..graph.plan import CompiledGraph
from ..media.decode.image_file import ImageTooLarge, UnknownImageFormat, decode_image_file, wrap_rgb
from ..models.loaded import LoadedModel
from ..results import Result
from ..runtime.core import PipelineCore
from ..runtime.model import image_graph, submit_image
from ..sinks.jsonl import encode_result
from ..util.threads import executor
from .errors import HttpError
from .image_pacer import ImagePacer
from .reports import spec_key

MAX_IMAGE_BYTES = 20 * 2**20
# What the images that are being decoded, or wait for a model, may have together.
_MAX_WAITING_PIXELS = 200_000_000
_MAX_DECODE_THREADS = 8
# What is wrong with an image is for its sender, and not for the log.
warnings.filterwarnings("ignore", module=r"PIL\.")

Outcome = TypeVar("Outcome")
# A file's `[size]` bytes, or `[height, width, 3]` of RGB. Either may be a view of a request's body.
ImageData = NDArray[np.uint8]
# From the model, the function that makes the answer from the results. It may raise HttpError.
# It is sent to the model's shard, so it can be pickled.
Reply = Callable[[LoadedModel], Callable[[Sequence[Result]], Outcome]]


def first_record(model: LoadedModel) -> Callable[[Sequence[Result]], bytes]:
    return lambda results: encode_result(results[0])


@dataclass(eq=False)
class _Call:
    """The images of one request, and what has come of them."""

    graph: CompiledGraph
    encode: Callable[[Sequence[Result]], Any]
    count: int
    outcomes: dict[int, Result | BaseException | None] = field(default_factory=dict)
    has_failed: bool = False
    answer: Future[Any] = field(default_factory=Future)


class ImageInference:
    """Decodes images as far as there is room for them, queues them, and encodes the answers."""

    def __init__(self, core: PipelineCore) -> None:
        self._core = core
        threads = min(_MAX_DECODE_THREADS, max(2, (core.config.cores or cpu_count()) // 2))
        # Apart, since the first may wait for room, and answers must not wait behind them.
        self._decoders, self._encoder = executor("images", threads), executor("answers", 1)
        self._room, self._next_in_line = threading.Condition(), threading.Lock()
        self._pixels, self._is_closed = 0, False
        self._pacer = ImagePacer(core.cameras)

    def submit(
        self,
        name: str,
        key: str | None,
        images: Sequence[ImageData],
        reply: Reply[Outcome],
        clients: int,
    ) -> Future[Outcome]:
        """Run the model of that name and, if it is given, that `spec_key`.

        `clients` is how many requests wait for that model now. The future is done once none of the
        images is held, or is left open if the shard closes.
        """
        store = self._core.store
        for spec, model in list(self._core.models.items()):
            if model.name == name and key in (None, spec_key(spec)):
                break
        else:
            raise HttpError(503, "the graph has just changed")
        # Or a client could keep a stream compiling for minutes, once for each shape.
        graph = image_graph(spec, model, store, default_size=model.engine.compiles_each_shape)
        batcher = store.pools[model.device.name].batcher
        submit = {model.device.name: partial(batcher.add_image, clients=clients)}
        call = _Call(replace(graph, submit=submit), reply(model), len(images))
        call.answer.set_running_or_notify_cancel()
        for index, image in enumerate(images):
            self._decoders.submit(self._begin, call, index, image)
        if not len(images):
            self._answer(call)
        return call.answer

    def _begin(self, call: _Call, index: int, image: ImageData) -> None:
        held = 0

        def reserve(pixels: int) -> None:
            nonlocal held
            # One at a time, or small images could keep a large one waiting for ever.
            with self._next_in_line, self._room:
                if seconds := self._pacer.delay(pixels):
                    self._room.wait_for(lambda: self._is_closed, seconds)
                while self._pixels + pixels > _MAX_WAITING_PIXELS and not self._is_closed:
                    self._room.wait()
                self._pixels, held = self._pixels + pixels, pixels

        try:
            if call.has_failed:
                return self._end(call, index, 0, None)
            if image.ndim == 1:
                picture = decode_image(image.tobytes(), reserve)
            else:
                reserve(image.size // 3)
                picture = wrap_rgb(image)
            result = submit_image(call.graph, picture)
        except Exception as error:
            # Its traceback would keep the pixels until the next garbage collection.
            return self._end(call, index, held, error.with_traceback(None))
        end = partial(self._end, call, index, held)
        result.add_done_callback(lambda done: end(done.exception() or done.result()))

    def _end(
        self, call: _Call, index: int, pixels: int, outcome: Result | BaseException | None
    ) -> None:
        with self._room:
            self._pixels -= pixels
            self._room.notify()
            call.outcomes[index] = outcome
            call.has_failed |= isinstance(outcome, BaseException)
            if call.count > 1 and len(call.outcomes) == call.count and not self._is_closed:
                self._encoder.submit(self._answer, call)
        if call.count == 1:
            # One result takes less time to encode than to hand to another thread.
            self._answer(call)

    def _answer(self, call: _Call) -> None:
        outcomes = [call.outcomes.pop(index) for index in range(call.count)]
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, BaseException):
                return call.answer.set_exception(_for_client(outcome, index, call.count))
        try:
            call.answer.set_result(
                call.encode([own for own in outcomes if isinstance(own, Result)])
            )
        except Exception as error:
            call.answer.set_exception(error)

    def close(self) -> None:
        with self._room:
            self._is_closed = True
            self._room.notify()
        self._decoders.shutdown(cancel_futures=True)
        self._encoder.shutdown(cancel_futures=True)


def _for_client(error: BaseException, index: int, count: int) -> BaseException:
    if isinstance(error, CopyForbidden):
        return HttpError(409, str(error))
    if count > 1 and isinstance(error, HttpError | SettingsError):
        return HttpError(getattr(error, "status", 422), f"image {index}: {error}")
    return error


def decode_image(
    content: bytes, reserve: Callable[[int], None] = lambda pixels: None
) -> HostPicture:
    with image_errors():
        return decode_image_file(content, reserve=reserve)


@contextmanager
def image_errors() -> Iterator[None]:
    """Gives the faults of a request's image their statuses."""
    try:
        yield
    except ImageTooLarge as error:
        raise HttpError(413, str(error)) from None
    except UnknownImageFormat:
        raise HttpError(
            415,
            "an image must be the bytes of a JPEG, PNG or WebP file, as from curl --data-binary",
        ) from None
