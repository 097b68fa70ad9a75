"""`Model`: single images from any thread, batched behind the scenes."""

from __future__ import annotations

import atexit
import threading
from concurrent.futures import Future
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..devices import open_device
from ..errors import SettingsError
from ..frames import rgb_picture
from ..graph.nodes import Infer, InferOptions
from ..models import settings as model_settings
from ..models.hub import DEFAULT_MODEL
from ..results import Result
from ..sources.locations import Location
from .blueprint import CompiledGraph
from .images import submit_image
from .pool_sizes import PoolSizes
from .store import ModelStore


class Model:
    """A loaded model that batches the images committed to it from any number of threads.

    Args:
        file: An ONNX file, a built engine, `hf:org/repo/file.onnx` or a built-in name.
        device: As for `Pipeline`.
        engine: As for `Pipeline`.
        **settings: Those of docs/models.md, such as `confidence=0.4`.

    Attributes:
        device: The device in use, such as "cuda:0".
        engine: The engine in use.
        fingerprint: Equal for two models only if their weights and preprocessing are. Store it
            with embeddings, and never compare those whose fingerprints differ.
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
        self._device = open_device(spec.settings.device or device)
        tuning = PoolSizes.for_device(self._device)
        self._store = ModelStore(self._device, engine, tuning)
        try:
            self._models = self._store.load([spec])
        except BaseException:
            self._store.close(discard=True)
            raise
        model, self._pool = self._models[spec], self._store.pools[self._device.name]
        self.device, self.engine = self._device.name, model.engine.name
        self.fingerprint = model.description.fingerprint
        self._graph = (Infer(None, "commit", spec, InferOptions()),)
        self._room = threading.Condition()
        self._most_waiting, self._waiting = (tuning.streams + 2) * model.batch_size, 0
        atexit.register(self.close)

    def commit(self, image: NDArray[np.uint8]) -> Future[Result]:
        """Queue an RGB image of `(height, width, 3)`, which is copied and may be reused at once.

        Blocks while a few batches are already waiting. The future gets a `Result`, or the
        exception that stopped its batch.
        """
        picture = rgb_picture(image)
        with self._room:
            # A future's callback runs on a worker, which would be waiting for itself.
            while self._waiting >= self._most_waiting and not self._pool.is_calling:
                self._room.wait()
            if not self._models:
                raise SettingsError("the model is closed")
            blueprint = CompiledGraph(self._graph, self._models, {self.device: self._pool.batcher})
            future = submit_image(blueprint, picture, self._device, self._make_room)
            self._waiting += 1
        return future

    def _make_room(self) -> None:
        with self._room:
            self._waiting -= 1
            self._room.notify()

    def close(self) -> None:
        """Finish the images already committed, then free the model."""
        with self._room:
            self._models = {}
        self._store.close(discard=False)
        with self._room:
            self._room.notify_all()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
