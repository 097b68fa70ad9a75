"""The ONNX Runtime engine: the default on the CPU, and the reference for the others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..devices.base import Shape, Stream, Tensor
from ..devices.cpu import host_tensor
from ..devices.gpu import GpuStream
from .base import Engine, EngineOptions, TensorSpec, batch_sizes_up_to
from .network import Network
from .sessions import cpu_session, onnxruntime_errors


class OnnxRuntimeEngine(Engine):
    """Runs on the CPU. On a GPU's stream it copies the tensors there and back."""

    name = "onnxruntime"

    def __init__(self, network: Network, options: EngineOptions) -> None:
        self.precision = network.precision("fp32")
        self.input_dtype = network.input.dtype
        self.batch_sizes = batch_sizes_up_to(options.batch_size, network.input.batch)
        self._input_name = network.input.name
        self._session = cpu_session(network.model, options.cpu_threads)
        self._output_names = [output.name for output in self._session.get_outputs()]
        self._specs: dict[Shape, list[TensorSpec]] = {}

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        if shape not in self._specs:
            rows = self.batch_sizes[0]
            images = np.zeros((rows, *shape), self.input_dtype)
            with onnxruntime_errors():
                arrays = self._session.run(None, {self._input_name: images})
            self._specs[shape] = [
                TensorSpec.of(name, array.shape, array.dtype, rows)
                for name, array in zip(self._output_names, arrays, strict=True)
            ]
        return self._specs[shape]

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not isinstance(stream, GpuStream):
            self._run_on_host(images, outputs)
            return
        staged = [
            host_tensor(stream.pinned(f"onnxruntime {index}", tensor.shape, tensor.dtype))
            for index, tensor in enumerate([images, *outputs])
        ]
        stream.download(images, staged[0].array, "tensors")
        stream.wait()
        self._run_on_host(staged[0], staged[1:])
        for result, output in zip(staged[1:], outputs, strict=True):
            stream.upload(result.array, output, "tensors")

    def _run_on_host(self, images: Tensor, outputs: Sequence[Tensor]) -> None:
        with onnxruntime_errors():
            binding = self._session.io_binding()
            binding.bind_cpu_input(self._input_name, images.array)
            for name, output in zip(self._output_names, outputs, strict=True):
                binding.bind_output(name, "cpu", 0, output.dtype.type, output.shape, output.pointer)
            self._session.run_with_iobinding(binding)
