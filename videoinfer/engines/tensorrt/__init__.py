"""The engine for TensorRT 10, 11 and RTX. It has run against fakes only, never the real runtime."""

import functools
import hashlib
import logging
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from ...devices.base import Device, Platform, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError
from ...util.memo import memoized
from ..base import (
    BuiltFile,
    Engine,
    EngineBatch,
    EngineOptions,
    Made,
    TensorSpec,
    captured_batch_sizes,
)
from ..network import Network, Precision
from . import library
from .build import cached_plan
from .plan import BoundContext, TensorRtPlan

log = logging.getLogger(__name__)

# A CUDA graph's replay, or None if the batch cannot be captured, and the context that it needs.
_Captured = tuple[Callable[[], Any] | None, BoundContext]


class TensorRtEngine(Engine):
    """Runs a plan at a few batch sizes, each as one CUDA graph where it can be captured."""

    name = "tensorrt"
    platforms = ("cuda",)
    auto_ranks: ClassVar[Mapping[Platform, int]] = {"cuda": 0}
    built_suffixes = (".engine", ".plan")
    captures_each_batch = True

    def __init__(
        self, plan: TensorRtPlan, batch_size: int, precision: Precision | None = None
    ) -> None:
        self.precision = precision
        self.input_dtype = plan.input.dtype
        least, most = plan.min_rows, min(max(batch_size, plan.min_rows), plan.max_rows)
        self.batch_sizes = captured_batch_sizes(least, most)
        self._plan = plan
        self._contexts: dict[Hashable, BoundContext] = {}
        self._graphs = weakref.WeakKeyDictionary[EngineBatch[Any], _Captured]()
        self._specs: dict[Shape, list[TensorSpec]] = {}

    @classmethod
    def install_hint(cls, platform: Platform) -> str | None:
        return None if library.installed_tensorrt() else library.INSTALL

    @classmethod
    def preload(cls) -> None:
        library.library()

    @classmethod
    def create(cls, text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
        assert isinstance(device, GpuDevice)
        with device.waiting():
            path = cached_plan(network, options, device)
        plan = TensorRtPlan(path, device, functools.partial(_architecture, network, options))
        if set(plan.output_names) != set(network.outputs):
            raise ModelError(f"TensorRT gives it other outputs: {', '.join(plan.output_names)}")
        # Heads go by the file's order, which an engine need not keep.
        plan.output_names = list(network.outputs)
        return cls(plan, options.batch_size, network.precision(options.precision))

    @classmethod
    def load_built(cls, path: Path, device: Device) -> BuiltFile:
        assert isinstance(device, GpuDevice)
        plan = TensorRtPlan(path, device)
        return BuiltFile(plan.input, plan.metadata, plan.digest, functools.partial(cls, plan))

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        plan, rows = self._plan, self.batch_sizes[-1]
        if shape not in self._specs:
            context = plan.new_context((rows, *shape))
            self._specs[shape] = [
                TensorSpec.of(name, tuple(context.get_tensor_shape(name)), plan.dtype(name), rows)
                for name in plan.output_names
            ]
        return self._specs[shape]

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not (context := self._context(images, outputs, stream)).has_run:
            context.enqueue()
            stream.wait()

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        self._context(images, outputs, stream).enqueue()

    def prepare_batch(self, batch: EngineBatch[Any], stream: GpuStream) -> None:
        if batch not in self._graphs:
            self._graphs[batch] = self._capture(batch, stream)

    def run_batch(
        self, batch: EngineBatch[Made], stream: GpuStream, engines: Sequence[Engine]
    ) -> Made:
        self.prepare_batch(batch, stream)
        replay, context = self._graphs[batch]
        return cast(Made, replay()) if replay else _queue(batch, context)

    def _context(
        self, images: Tensor, outputs: Sequence[Tensor], stream: Stream, *, anew: bool = False
    ) -> BoundContext:
        """See Note [A context never changes]."""
        assert isinstance(stream, GpuStream)
        key = stream, images.shape, images.pointer, *[output.pointer for output in outputs]
        if anew or key not in self._contexts:
            self._contexts[key] = BoundContext(self._plan, images, outputs, stream)
        return self._contexts[key]

    def _capture(self, batch: EngineBatch[Any], stream: GpuStream) -> _Captured:
        context = self._context(batch.images, batch.outputs, stream)
        with stream.recording():
            _queue(batch, context)
            stream.wait()
        if not context.may_be_captured():
            return None, context
        try:
            return stream.capture(functools.partial(_queue, batch, context)), context
        except (DeviceError, ModelError) as error:
            # As with loops, data-dependent shapes, and plugins that wait for the GPU.
            log.debug("An input of %s runs without a CUDA graph: %s", batch.images.shape, error)
        # The failure may have left the context half way through a run.
        context = self._context(batch.images, batch.outputs, stream, anew=True)
        self.prepare(batch.images, batch.outputs, stream)
        return None, context


def _queue(batch: EngineBatch[Made], context: BoundContext) -> Made:
    batch.before()
    context.enqueue()
    return batch.after()


def _architecture(network: Network, options: EngineOptions) -> object:
    """Equal for networks that differ only in their weights."""

    def layers() -> bytes:
        graph = network.model.graph
        outline = [node.op_type for node in graph.node], [list(w.dims) for w in graph.initializer]
        return hashlib.sha256(repr(outline).encode()).digest()

    outline = memoized(("layers", network.digest), layers)
    return outline, options.largest, options.batch_size, options.precision
