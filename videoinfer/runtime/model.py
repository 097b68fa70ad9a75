"""`Model`: single images from any thread, batched behind the scenes."""

import atexit
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, Self

from ..config import RunConfig
from ..devices import open_device
from ..devices.base import CpuDevice
from ..errors import ModelError, SettingsError
from ..frames import HostPicture, Image, Picture
from ..graph.batch import FrameBatch
from ..graph.executor import GraphExecutor
from ..graph.ops.infer import Infer, InferOptions
from ..graph.plan import CompiledGraph, ExecutionPlan
from ..media.decode.given_image import GivenImage, host_picture
from ..models import settings as model_settings
from ..models.converter import FrameConverter
from ..models.hub import DEFAULT_MODEL
from ..models.loaded import LoadedModel
from ..models.settings import ModelSpec
from ..overlay.still import StillOverlay
from ..results import Result
from ..sources.spec import Location
from .pool_sizes import PoolSizes
from .store import ModelStore


class ResultFuture(Future[Result]):
    """A future that can also be awaited."""

    def __await__(self) -> Generator[Any, None, Result]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class Model:
    """A loaded model that batches the images committed to it from any number of threads.

    Args:
        file: An ONNX file, a built engine, `hf:org/repo`, a file there, or a built-in name.
        device: As for `Pipeline`.
        engine: As for `Pipeline`.
        images: Give each result its image, as `result.image`, so that it can be drawn.
        **settings: Those of docs/reference/models.md, such as `confidence=0.4`.

    Attributes:
        device: The device in use, such as "cuda:0".
        engine: The engine in use.
        fingerprint: Equal for two models only if their weights and preprocessing are. Store it
            with embeddings, and never compare those whose fingerprints differ.
    """

    def __init__(
        self,
        file: ModelSpec | Location = DEFAULT_MODEL,
        *,
        device: str = "auto",
        engine: str = "auto",
        images: bool = False,
        **settings: Any,
    ) -> None:
        spec = model_settings.model(file, **settings)
        self._device = open_device(spec.settings.device or device)
        sizes = PoolSizes.for_device(self._device)
        self._store = ModelStore(self._device, RunConfig(engine=engine), sizes)
        try:
            model = self._store.load([spec])[spec]
        except BaseException:
            self._store.close(discard=True)
            raise
        self._pool = self._store.pools[self._device.name]
        self.device, self.engine = self._device.name, model.engine.name
        self.fingerprint, self._task = model.description.fingerprint, model.task
        self._graph: CompiledGraph | None = image_graph(spec, model, self._store)
        self._keeps_images, self._converter = images, FrameConverter(CpuDevice())
        self._room = threading.Condition()
        self._max_waiting, self._waiting = (sizes.streams + 2) * model.batch_size, 0
        atexit.register(self.close)

    def commit(self, image: GivenImage) -> ResultFuture:
        """Queue one image. Blocks, also on an event loop, while a few batches are already waiting.

        Args:
            image: A uint8 RGB array of `(height, width, 3)`, which may be reused at once; a
                `result.image`, which is read where it lies if that is the model's device; a Pillow
                image; or the path or bytes of a JPEG, PNG or WebP file. Those last are turned
                upright by their EXIF data.

        Returns:
            A `concurrent.futures.Future` that can also be awaited. It gets a `Result`, or the
                exception that stopped its batch.
        """
        # A frame keeps its overlay, so that what its graph pixelates stays covered.
        if not isinstance(image, Image):
            image = Image(host_picture(image), self._converter, StillOverlay())
        picture, kept = image._for_device(self.device), image if self._keeps_images else None
        if isinstance(picture, HostPicture):
            # Outside the lock, which inference threads need for every result.
            picture = self._pool.device.adopt(picture)
        with self._room:
            # A future's callback runs on an inference thread, which would be waiting for itself.
            while self._waiting >= self._max_waiting and not self._pool.is_calling:
                self._room.wait()
            if not self._graph:
                raise SettingsError("the model is closed")
            future = submit_image(self._graph, picture, self._make_room, kept)
            self._waiting += 1
        return future

    def _make_room(self) -> None:
        with self._room:
            self._waiting -= 1
            self._room.notify()

    def close(self) -> None:
        """Finish the images already committed, then free the model."""
        with self._room:
            self._graph = None
        self._store.close(discard=False)
        with self._room:
            self._room.notify_all()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def image_graph(
    spec: ModelSpec, model: LoadedModel, store: ModelStore, *, default_size: bool = False
) -> CompiledGraph:
    """The graph of one model. See `Planner` for `default_size`."""
    nodes = (Infer(None, "commit", InferOptions(), spec),)
    return CompiledGraph(nodes, {spec: model}, store.submitters, default_size=default_size)


def submit_image(
    graph: CompiledGraph,
    picture: Picture,
    on_done: Callable[[], None] = lambda: None,
    image: Image | None = None,
) -> ResultFuture:
    """Run an `image_graph`. It shares its model's batches with whatever else uses that.

    The picture is on the host, or on the model's device. `on_done` is called on an inference
    thread, just before the future gets its outcome. `image` becomes the result's.
    """
    future = ResultFuture()
    future.set_running_or_notify_cancel()

    def resolve(outcome: Result | BaseException) -> None:
        if not future.done():
            on_done()
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def finish(batch: FrameBatch, plan: ExecutionPlan) -> None:
        result = batch.finish(0).result(0)
        result.image = image
        resolve(ModelError(result.error) if result.error else result)

    [model] = graph.models.values()
    if isinstance(picture, HostPicture):
        picture = model.device.adopt(picture)
    batch = FrameBatch("image", [0], [0.0], [picture], model.device)
    GraphExecutor(finish, resolve).enter(batch, ExecutionPlan(graph))
    return future
