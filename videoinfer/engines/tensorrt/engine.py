"""Runs a TensorRT engine. This file has been run against a stand-in only, never on a GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...devices.base import Shape, Stream, Tensor
from ...devices.gpu import GpuStream
from ..base import Engine, Precision, TensorSpec
from .library import library
from .plan import TensorRtPlan


class TensorRtEngine(Engine):
    name = "tensorrt"

    def __init__(
        self, plan: TensorRtPlan, batch_size: int, precision: Precision | None = None
    ) -> None:
        self.precision = precision
        self.input_dtype = plan.input.dtype
        most_rows = min(max(batch_size, plan.fewest_rows), plan.most_rows)
        self.batch_sizes = range(plan.fewest_rows, most_rows + 1)
        self._plan = plan
        self._lock = threading.Lock()
        # A context serves one batch at a time, so each stream has its own, with its scratch.
        self._contexts: dict[Stream, tuple[Any, Tensor]] = {}
        self._specs: dict[Shape, list[TensorSpec]] = {}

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
            # Engines take turns on a stream, so one block serves for the activations of them all.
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
                raise library().failure(f"take the address of {name}")
        if not context.execute_async_v3(stream.handle):
            raise library().failure("run it")

    def _new_context(self) -> Any:
        with self._lock:
            strategy = library().trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._plan.engine.create_execution_context(strategy)
        if context is None:
            raise library().failure("create an execution context")
        return context

    def _set_shape(self, context: Any, shape: Shape) -> None:
        if not context.set_input_shape(self._plan.input.name, shape):
            raise library().failure(f"take an input of {list(shape)}")
