"""Runs translated networks: directly on the CPU, and as recorded CUDA graphs on a GPU."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from ...cache import cache_folder
from ...devices.base import Device, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError, VideoInferError
from ..base import Engine, EngineOptions, TensorSpec
from ..network import Network
from .program import Translator

log = logging.getLogger(__name__)

Function = Callable[[torch.Tensor], Sequence[torch.Tensor]]


@dataclass
class _Lane:
    """Torch's view of one of our streams. Its graphs run in turn, so they share their memory."""

    stream: Any
    pool: Any
    # Torch refuses a pool whose graphs have all been freed.
    first_graph: Any = None


_lanes: weakref.WeakKeyDictionary[GpuStream, _Lane] = weakref.WeakKeyDictionary()
# Tracing and compiling use global state, and the rest of the preparation is bound by the GIL.
_preparing = threading.Lock()


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        self._compile = options.compile
        self.precision = network.precision("fp32")
        if isinstance(device, GpuDevice):
            if not torch.cuda.is_available():
                raise DeviceError(
                    f"PyTorch {torch.__version__} cannot use CUDA; install a CUDA build"
                )
            self.precision = network.precision(options.precision)
            network = network.for_gpu(options.precision, options.batch_size)
        self.input_dtype = network.input.dtype
        # Each size needs a recording. Below 4 rows a batch takes hardly less time.
        steps = [size for size in (1, 4, 8, 16, 32, 64, 128) if size < options.batch_size]
        fixed = network.input.batch
        self.batch_sizes = [fixed] if fixed else [*steps, options.batch_size]
        self._device = torch.device(device.name)
        self._input_type = getattr(torch, self.input_dtype.name)
        self._translator = Translator(network.model, self._device)
        self._functions: dict[Shape, Function] = {}
        self._specs: dict[Shape, list[TensorSpec]] = {}
        self._graphs: dict[tuple[object, ...], Any] = {}

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        if shape not in self._specs:
            self._function((self.batch_sizes[0], *shape))
        return self._specs[shape]

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if isinstance(stream, GpuStream):
            self._graph(images, outputs, stream)
        else:
            self._function(images.shape)

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not isinstance(stream, GpuStream):
            function = self._function(images.shape)
            with _torch_work():
                _call(function, _views(images, outputs))
            return
        graph = self._graph(images, outputs, stream)
        with torch.cuda.stream(_lanes[stream].stream):
            graph.replay()

    def _function(self, shape: Shape) -> Function:
        if shape in self._functions:
            return self._functions[shape]
        with _preparing, _torch_work():
            if shape not in self._functions:
                example = torch.zeros(shape, dtype=self._input_type, device=self._device)
                program, results = self._translator.translate(example)
                self._specs[shape[1:]] = [
                    TensorSpec.of(name, tuple(result.shape), _numpy_type(result), shape[0])
                    for name, result in zip(program.output_names, results, strict=True)
                ]
                # Short batches are rare when the GPU is what limits, so only full ones compile.
                compiled = self._compile and shape[0] == self.batch_sizes[-1]
                function = _compiled(program, example) if compiled else program
                if example.is_cuda:
                    # Its constants were uploaded on this stream, and others will read them.
                    torch.cuda.current_stream().synchronize()
                self._functions[shape] = function
        return self._functions[shape]

    def _graph(self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream) -> Any:
        key = (stream.handle, images.shape, images.pointer, *(output.pointer for output in outputs))
        if key in self._graphs:
            return self._graphs[key]
        if stream not in _lanes:
            torch_stream = torch.cuda.get_stream_from_external(stream.handle, self._device)
            _lanes[stream] = _Lane(torch_stream, torch.cuda.graph_pool_handle())
        lane = _lanes[stream]
        with torch.cuda.stream(lane.stream), _torch_work():
            function, views = self._function(images.shape), _views(images, outputs)
            # cuDNN chooses its kernels on a thread's first run, which cannot be recorded.
            _call(function, views)
            stream.wait()
            with stream.device.recording():
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(lane.pool, capture_error_mode="thread_local")
                try:
                    _call(function, views)
                finally:
                    graph.capture_end()
                if images.shape[0] == self.batch_sizes[0]:
                    # The trial runs leave memory in torch's cache that the graphs never use.
                    torch.cuda.empty_cache()
        lane.first_graph = lane.first_graph or graph
        self._graphs[key] = graph
        return graph


@contextmanager
def _torch_work() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except VideoInferError:
        raise
    except RuntimeError as error:
        raise ModelError(f"PyTorch cannot run it: {error}") from error


def _views(images: Tensor, outputs: Sequence[Tensor]) -> list[torch.Tensor]:
    return [from_dlpack(tensor.array) for tensor in (images, *outputs)]


def _call(function: Function, views: Sequence[torch.Tensor]) -> None:
    for target, result in zip(views[1:], function(views[0]), strict=True):
        target.copy_(result)


def _numpy_type(tensor: torch.Tensor) -> Any:
    return torch.empty(0, dtype=tensor.dtype).numpy().dtype


def _compiled(program: Function, example: torch.Tensor) -> Function:
    log.info(
        "Compiling for batches of %s. The first time, this takes a minute.", list(example.shape)
    )
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("torch")))
    from torch.fx.experimental.proxy_tensor import make_fx

    function: Function = torch.compile(
        make_fx(lambda images: program(images))(example), dynamic=False
    )
    function(example)
    return function
