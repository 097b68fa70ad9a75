"""`Model`: single images from any thread, batched behind the scenes."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..devices import open_device
from ..errors import SettingsError
from ..media.discovery import Location
from ..models import settings as model_settings
from ..models.detector import Detector
from ..models.hub import DEFAULT_MODEL
from ..pictures import PictureFormat, rgb_picture
from ..results import Objects, Result
from .batching import Request
from .tuning import Tuning
from .workers import InferencePool

_Ticket = tuple[Future[Result], PictureFormat]


class _Futures:
    """Resolves the futures of finished requests, and frees their slots."""

    def __init__(self, slots: int) -> None:
        self.slots = threading.Semaphore(slots)

    def receive(self, tickets: Sequence[_Ticket], found: Sequence[Objects]) -> None:
        for (future, format), objects in zip(tickets, found, strict=True):
            self.slots.release()
            future.set_result(Result("image", 0, 0.0, format.width, format.height, objects))

    def fail(self, tickets: Sequence[_Ticket], error: BaseException) -> None:
        for future, _ in tickets:
            if not future.done():
                self.slots.release()
                future.set_exception(error)


class Model:
    """A loaded model that batches the images committed to it from any number of threads.

    Args:
        file: An ONNX file, a built TensorRT engine, `hf:org/repo/file.onnx` or a built-in name.
        device: "auto", "cpu", "cuda" or "cuda:N".
        engine: "auto", "onnxruntime", "tensorrt" or "torch".
        **settings: Those of docs/models.md, such as `confidence=0.4`.

    Attributes:
        device: The device in use, such as "cuda:0".
        engine: The engine in use.
    """

    def __init__(
        self,
        file: model_settings.ModelSpec | Location = DEFAULT_MODEL,
        *,
        device: str = "auto",
        engine: str = "auto",
        **settings: Any,
    ) -> None:
        spec = model_settings.model(file, **settings)
        self._device = open_device(device)
        tuning = Tuning.for_device(self._device)
        self._pool = InferencePool(self._device, engine, tuning)
        try:
            detector = self._pool.load(spec)
        except BaseException:
            self._pool.close(discard=True)
            raise
        self.device = self._device.name
        self.engine = detector.engine.name
        self._detector: Detector | None = detector
        self._futures = _Futures((tuning.workers + 2) * detector.batch_size)
        self._lock = threading.Lock()
        atexit.register(self.close)

    def commit(self, image: NDArray[np.uint8]) -> Future[Result]:
        """Queue an RGB image of `(height, width, 3)`, which is copied and may be reused at once.

        Blocks while a few batches are already waiting. The future gets a `Result`, or the
        exception that stopped its batch.
        """
        picture = self._device.adopt(rgb_picture(image))
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        self._futures.slots.acquire()
        with self._lock:
            if self._detector is None:
                self._futures.slots.release()
                raise SettingsError("the model is closed")
            placement, ticket = self._detector.placement(picture.format), (future, picture.format)
            self._pool.batcher.add(
                [Request(self._detector, picture, placement, self._futures, ticket)]
            )
        return future

    def close(self) -> None:
        """Finish the images already committed, then free the model."""
        with self._lock:
            self._detector = None
        self._pool.close(discard=False)
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
