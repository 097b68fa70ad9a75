"""The ONNX Runtime engine: the default on the CPU, and the reference for the others."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..devices.base import Shape, Stream, Tensor
from ..devices.gpu import GpuStream
from .base import Array, Engine, EngineOptions, TensorSpec, batch_sizes_up_to
from .network import Network
from .sessions import cpu_session, onnxruntime_errors


class SessionEngine(Engine):
    """Works on host memory. A GPU writes the input there in place, and is sent the outputs."""

    def __init__(self, network: Network, batch_sizes: Sequence[int]) -> None:
        self.input_dtype = network.input.dtype
        self.batch_sizes = batch_sizes
        self._input_name = network.input.name
        self._output_names = [output.name for output in network.model.graph.output]
        self._specs: dict[Shape, list[TensorSpec]] = {}

    @abstractmethod
    def _session_for(self, shape: Shape) -> Any: ...

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        if shape not in self._specs:
            session, rows = self._session_for(shape), self.batch_sizes[0]
            images = np.zeros((rows, *shape), self.input_dtype)
            with onnxruntime_errors():
                arrays = session.run(self._output_names, {self._input_name: images})
            self._specs[shape] = [
                TensorSpec.of(name, array.shape, array.dtype, rows)
                for name, array in zip(self._output_names, arrays, strict=True)
            ]
        return self._specs[shape]

    def input_tensor(self, stream: Stream, shape: Shape) -> Tensor:
        if isinstance(stream, GpuStream):
            return stream.mapped("images", shape, self.input_dtype)
        return super().input_tensor(stream, shape)

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not isinstance(stream, GpuStream):
            self._run_on_host(images.array, [output.array for output in outputs])
            return
        assert images.host is not None
        results = [
            stream.pinned(f"onnxruntime {index}", output.shape, output.dtype)
            for index, output in enumerate(outputs)
        ]
        stream.wait()
        self._run_on_host(images.host, results)
        for result, output in zip(results, outputs, strict=True):
            stream.upload(result, output, "tensors")

    def _run_on_host(self, images: Array, outputs: Sequence[Array]) -> None:
        session = self._session_for(images.shape[1:])
        with onnxruntime_errors():
            binding = session.io_binding()
            binding.bind_cpu_input(self._input_name, images)
            for name, output in zip(self._output_names, outputs, strict=True):
                address = output.ctypes.data
                binding.bind_output(name, "cpu", 0, output.dtype.type, output.shape, address)
            # A provider with memory of its own copies the input there in the background.
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)


class OnnxRuntimeEngine(SessionEngine):
    """On ONNX Runtime's own CPU provider."""

    name = "onnxruntime"

    def __init__(self, network: Network, options: EngineOptions) -> None:
        super().__init__(network, batch_sizes_up_to(options.batch_size, network.input.batch))
        self.precision = network.precision("fp32")
        self._session = cpu_session(network.model, options.cpu_threads)

    def _session_for(self, shape: Shape) -> Any:
        return self._session
