"""Runs translated networks: directly on the CPU, and as recorded CUDA graphs on a GPU."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ...devices.base import Device, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError, VideoInferError
from ...util.cache import cache_folder
from ..base import Engine, EngineOptions, TensorSpec
from ..network import Network
from .passes import queued_on
from .program import Translator
from .weights import Weights

log = logging.getLogger(__name__)

Outcome = TypeVar("Outcome")
Function = Callable[..., Sequence[torch.Tensor]]


@dataclass
class _Lane:
    """Torch's view of one of our streams. Its graphs run in turn, so they share their memory."""

    stream: Any
    pool: Any
    # Torch refuses a pool whose graphs have all been freed.
    first_graph: Any = None


@dataclass
class _Recording:
    graph: Any
    weights: torch.Tensor
    # Keeps the memory that the graph uses alive.
    tensors: Sequence[torch.Tensor]


class _Architecture:
    """What models share. See Note [One recording for each architecture]."""

    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.functions: dict[tuple[Shape, bool], Function] = {}
        self.specs: dict[Shape, list[TensorSpec]] = {}
        self.recordings = weakref.WeakKeyDictionary[GpuStream, dict[object, _Recording]]()


_lanes = weakref.WeakKeyDictionary[GpuStream, _Lane]()
_architectures = weakref.WeakValueDictionary[tuple[str, str], _Architecture]()
# One thread prepares everything. cuDNN remembers its choice of kernels for each thread alone, and
# can take many seconds to choose again; tracing and compiling use global state.
_preparer = ThreadPoolExecutor(1, "torch-preparer")


class TorchEngine(Engine):
    name = "torch"

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        self.precision = network.precision("fp32")
        if isinstance(device, GpuDevice):
            require_gpu_build(device)
            self.precision = network.precision(options.precision)
            network = network.for_gpu(options.precision, options.batch_size)
        self.input_dtype = network.input.dtype
        # Each size needs a recording. Below 4 rows a batch takes hardly less time.
        steps = [size for size in (1, 4, 8, 16, 32, 64, 128) if size < options.batch_size]
        fixed = network.input.batch
        self.batch_sizes = [fixed] if fixed else [*steps, options.batch_size]
        # Short batches are rare when the GPU is what limits, so only the two longest are compiled.
        self._compiled_sizes = self.batch_sizes[-2:] if options.compile else []
        # PyTorch's ROCm build calls its GPUs "cuda" too.
        self._device = torch.device(device.name.replace("hip", "cuda"))
        self._weights = weights = Weights(network.model)
        self._shared = _prepared(lambda: self._join_architecture(network))
        self._host_views = [] if weights.block.is_cuda else weights.views(weights.block)

    def _join_architecture(self, network: Network) -> _Architecture:
        weights = self._weights
        weights.block = weights.block.to(self._device)
        self._finish_uploads()
        key = weights.architecture, str(self._device)
        return _architectures.get(key) or _architectures.setdefault(
            key, _Architecture(Translator(network.model, weights.names, self._device))
        )

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        if shape not in self._shared.specs:
            self._function((self.batch_sizes[0], *shape))
        return self._shared.specs[shape]

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if isinstance(stream, GpuStream):
            self._recording(images, outputs, stream)
        else:
            self._function(images.shape)

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not isinstance(stream, GpuStream):
            function = self._function(images.shape)
            with _torch_work():
                _call(function, _views(images, *outputs), self._host_views)
            return
        recording = self._recording(images, outputs, stream)
        stream.copy(
            self._weights.block.data_ptr(), recording.weights.data_ptr(), len(recording.weights)
        )
        with torch.cuda.stream(_lanes[stream].stream):
            recording.graph.replay()

    def _function(self, shape: Shape) -> Function:
        key = shape, shape[0] in self._compiled_sizes
        return self._shared.functions.get(key) or _prepared(lambda: self._translate(*key))

    def _translate(self, shape: Shape, compiled: bool) -> Function:
        shared = self._shared
        if (shape, compiled) not in shared.functions:
            images = torch.zeros(
                shape, dtype=getattr(torch, self.input_dtype.name), device=self._device
            )
            example = images, *self._weights.views(self._weights.block)
            program, results = shared.translator.translate(*example)
            shared.specs[shape[1:]] = [
                TensorSpec.of(name, tuple(result.shape), _numpy_type(result), shape[0])
                for name, result in zip(program.output_names, results, strict=True)
            ]
            function = _compiled(program, example) if compiled else program
            self._finish_uploads()
            shared.functions[shape, compiled] = function
        return shared.functions[shape, compiled]

    def _finish_uploads(self) -> None:
        """They were queued on this thread's stream, and others will read them."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _recording(
        self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream
    ) -> _Recording:
        recordings = self._shared.recordings.setdefault(stream, {})
        compiled = images.shape[0] in self._compiled_sizes
        key = (images.shape, compiled, images.pointer, *[output.pointer for output in outputs])
        if key in recordings:
            return recordings[key]
        if stream not in _lanes:
            torch_stream = torch.cuda.get_stream_from_external(stream.handle, self._device)
            _lanes[stream] = _Lane(torch_stream, torch.cuda.graph_pool_handle())
        lane, function = _lanes[stream], self._function(images.shape)
        scratch = stream.scratch("weights", (len(self._weights.block),), np.uint8)
        block, *tensors = _views(scratch, images, *outputs)
        weights = self._weights.views(block)

        def queue() -> None:
            with queued_on(stream):
                _call(function, tensors, weights)

        def try_once() -> None:
            """What a first run sets up on a stream cannot be recorded."""
            with torch.cuda.stream(lane.stream):
                block.copy_(self._weights.block)
                queue()
                lane.stream.synchronize()

        def record() -> Any:
            with torch.cuda.stream(lane.stream):
                # Trial runs leave memory in torch's cache that the graphs never use.
                torch.cuda.empty_cache()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(lane.pool, capture_error_mode="thread_local")
                try:
                    queue()
                finally:
                    graph.capture_end()
                return graph

        _prepared(try_once)
        with stream.device.recording():
            graph = _prepared(record)
        lane.first_graph = lane.first_graph or graph
        return recordings.setdefault(key, _Recording(graph, block, tensors))


def require_gpu_build(device: GpuDevice) -> None:
    is_amd = device.platform == "hip"
    if not torch.cuda.is_available() or bool(torch.version.hip) != is_amd:
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use {device.name}; install its "
            f"{'ROCm' if is_amd else 'CUDA'} build from pytorch.org"
        )


def _prepared(work: Callable[[], Outcome]) -> Outcome:
    return _preparer.submit(_torch_work()(work)).result()


@contextmanager
def _torch_work() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except VideoInferError:
        raise
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error).partition(" If reserved")[0]) from error
    except RuntimeError as error:
        raise ModelError(f"PyTorch cannot run it: {error}") from error


def _views(*tensors: Tensor) -> list[torch.Tensor]:
    return [from_dlpack(tensor.array) for tensor in tensors]


def _call(
    function: Function, tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> None:
    images, *outputs = tensors
    for target, result in zip(outputs, function(images, *weights), strict=True):
        target.copy_(result)


def _numpy_type(tensor: torch.Tensor) -> Any:
    return torch.empty(0, dtype=tensor.dtype).numpy().dtype


def _compiled(program: Function, example: Sequence[torch.Tensor]) -> Function:
    shape = list(example[0].shape)
    log.info("Compiling for batches of %s. The first time, this takes a minute.", shape)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("torch")))
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda images, weights: program(images, *weights))(example[0], example[1:])
    compiled = torch.compile(traced, dynamic=False)
    compiled(example[0], example[1:])
    return lambda images, *weights: compiled(images, weights)
