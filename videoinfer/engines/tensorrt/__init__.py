"""The engine for TensorRT 10, 11 and RTX. It has run against a fake only, never on a GPU."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...devices.base import Device, Platform, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ..base import BuiltFile, Engine, EngineOptions, TensorSpec
from ..network import Network, Precision
from .library import INSTALL, TensorRtPlan, cached_plan, installed_tensorrt


class TensorRtEngine(Engine):
    """Runs a plan, with an execution context for each stream."""

    name = "tensorrt"
    platforms = ("cuda",)
    auto_ranks: ClassVar[Mapping[Platform, int]] = {"cuda": 0}
    built_suffixes = (".engine", ".plan")

    def __init__(
        self, plan: TensorRtPlan, batch_size: int, precision: Precision | None = None
    ) -> None:
        self.precision = precision
        self.input_dtype = plan.input.dtype
        max_rows = min(max(batch_size, plan.min_rows), plan.max_rows)
        self.batch_sizes = range(plan.min_rows, max_rows + 1)
        self._plan = plan
        self._lock = threading.Lock()
        # A context serves one batch at a time, so each stream has its own, with its scratch.
        self._contexts: dict[Stream, tuple[Any, Tensor]] = {}
        self._specs: dict[Shape, list[TensorSpec]] = {}

    @classmethod
    def install_hint(cls, platform: Platform) -> str | None:
        return None if installed_tensorrt() else INSTALL

    @classmethod
    def create(cls, text: str, network: Network, options: EngineOptions, device: Device) -> Engine:
        assert isinstance(device, GpuDevice)
        path = cached_plan(network, options, device.architecture, device.description)
        return cls(TensorRtPlan(path), options.batch_size, network.precision(options.precision))

    @classmethod
    def load_built(cls, path: Path, device: Device) -> BuiltFile:
        plan = TensorRtPlan(path)
        return BuiltFile(plan.input, plan.metadata, plan.digest, functools.partial(cls, plan))

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        plan, rows = self._plan, self.batch_sizes[0]
        if shape not in self._specs:
            context = self._new_context()
            self._set_shape(context, (rows, *shape))
            self._specs[shape] = [
                TensorSpec.of(name, tuple(context.get_tensor_shape(name)), plan.dtype(name), rows)
                for name in plan.output_names
            ]
        return self._specs[shape]

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if stream not in self._contexts:
            # A stream runs one engine at a time, so one block serves for all their activations.
            context, size = self._new_context(), self._plan.engine.device_memory_size_v2
            activations = stream.scratch("activations", (size,), np.uint8)
            context.set_device_memory(activations.pointer, size)
            self._contexts[stream] = context, activations

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        assert isinstance(stream, GpuStream)
        self.prepare(images, outputs, stream)
        context = self._contexts[stream][0]
        self._set_shape(context, images.shape)
        names = [self._plan.input.name, *self._plan.output_names]
        for name, tensor in zip(names, [images, *outputs], strict=True):
            if not context.set_tensor_address(name, tensor.pointer):
                raise self._plan.library.failure(f"take the address of {name}")
        if not context.execute_async_v3(stream.handle):
            raise self._plan.library.failure("run it")

    def _new_context(self) -> Any:
        with self._lock:
            strategy = self._plan.library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._plan.engine.create_execution_context(strategy)
        if context is None:
            raise self._plan.library.failure("create an execution context")
        return context

    def _set_shape(self, context: Any, shape: Shape) -> None:
        if not context.set_input_shape(self._plan.input.name, shape):
            raise self._plan.library.failure(f"take an input of {list(shape)}")
