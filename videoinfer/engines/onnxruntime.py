"""The ONNX Runtime engine: the default on the CPU, and the reference for the others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import onnxruntime

from ..devices.base import Array, Device, Platform, Shape, Stream, Tensor
from ..devices.gpu import GpuStream
from ..errors import ModelError
from .base import Engine, EngineOptions, TensorSpec
from .network import Network

if TYPE_CHECKING:
    import onnx


class SessionEngine(Engine):
    """Runs ONNX Runtime sessions in host memory, where a GPU writes their input in place."""

    on_host = True
    _session_for: Callable[[Shape], Any]

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        super().__init__(network, options, device)
        self._input_name = network.input.name
        self._output_names = [output.name for output in network.model.graph.output]
        self._specs: dict[Shape, list[TensorSpec]] = {}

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
    """ONNX Runtime on its own CPU provider."""

    name = "onnxruntime"
    auto_ranks: ClassVar[Mapping[Platform, int]] = {"cpu": 0}

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        super().__init__(network, options, device)
        session = cpu_session(network.model, options.cpu_threads)
        self._session_for = lambda shape: session


@contextmanager
def onnxruntime_errors(who: str = "ONNX Runtime") -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        raise ModelError(f"{who} cannot run it: {str(error).strip()}") from error


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its errors reach us as exceptions.
    options.log_severity_level = 4
    # Idle threads that spin would take the cores from the decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def cpu_session(model: onnx.ModelProto, threads: int) -> Any:
    """With 0 threads, ONNX Runtime takes one for each core."""
    with onnxruntime_errors():
        return onnxruntime.InferenceSession(
            model.SerializeToString(), session_options(threads), providers=["CPUExecutionProvider"]
        )


def run_once(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    """All its outputs, from a session that is made for this one run."""
    session = cpu_session(model, 0)
    with onnxruntime_errors():
        outputs: list[Array] = session.run(None, inputs)
    return outputs
