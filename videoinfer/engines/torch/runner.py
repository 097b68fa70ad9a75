"""Runs translated networks: directly on the CPU, and as captured CUDA graphs on a GPU."""

import hashlib
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
import torch
from torch.utils.dlpack import from_dlpack

from ...devices.base import Device, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import DeviceError, ModelError, VideoInferError
from ...util.cache import cache_folder
from ..base import Engine, EngineOptions, TensorSpec
from ..network import Network
from ..rewrites import for_gpu
from .kernels import queued_on
from .program import Translator

log = logging.getLogger(__name__)

Returned = TypeVar("Returned")
Forward = Callable[..., Sequence[torch.Tensor]]
_LAYERS = frozenset(
    "BatchNormalization Conv ConvTranspose Gemm InstanceNormalization LayerNormalization "
    "MatMul".split()
)
_ALIGNMENT = 256


@dataclass
class _TorchStream:
    """Torch's view of one of our streams. Its graphs run one at a time, and share memory."""

    stream: Any
    pool: Any
    # Torch refuses a pool whose graphs have all been freed.
    first_graph: Any = None


@dataclass
class _CapturedGraph:
    """A CUDA graph for one batch shape, and the scratch from which it reads its weights."""

    graph: Any
    weights: torch.Tensor
    # Keeps the memory that the graph uses alive.
    tensors: Sequence[torch.Tensor]


class _Architecture:
    """What models of one architecture share. See Note [One capture for each architecture]."""

    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.functions: dict[tuple[Shape, bool], Forward] = {}
        self.specs: dict[Shape, list[TensorSpec]] = {}
        self.graphs = weakref.WeakKeyDictionary[GpuStream, dict[object, _CapturedGraph]]()


_torch_streams = weakref.WeakKeyDictionary[GpuStream, _TorchStream]()
_architectures = weakref.WeakValueDictionary[tuple[str, str], _Architecture]()
# One thread prepares everything. cuDNN remembers its choice of kernels for each thread alone, and
# can take many seconds to choose again; tracing and compiling use global state.
_preparer = ThreadPoolExecutor(1, "torch-preparer")


class TorchRunner(Engine):
    """Runs a network through torch. `TorchEngine.create` makes it."""

    name = "torch"

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        self.precision = network.precision("fp32")
        if isinstance(device, GpuDevice):
            require_gpu_build(device)
            self.precision = network.precision(options.precision)
            network = for_gpu(network, options.precision, options.batch_size)
        self.input_dtype = network.input.dtype
        # Each size needs a capture. Below 4 rows a batch takes hardly less time.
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
            self._captured(images, outputs, stream)
        else:
            self._function(images.shape)

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if not isinstance(stream, GpuStream):
            function = self._function(images.shape)
            with _torch_work():
                _call(function, _views(images, *outputs), self._host_views)
            return
        captured = self._captured(images, outputs, stream)
        stream.copy(
            self._weights.block.data_ptr(), captured.weights.data_ptr(), len(captured.weights)
        )
        with torch.cuda.stream(_torch_streams[stream].stream):
            captured.graph.replay()

    def _function(self, shape: Shape) -> Forward:
        key = shape, shape[0] in self._compiled_sizes
        return self._shared.functions.get(key) or _prepared(lambda: self._translate(*key))

    def _translate(self, shape: Shape, compiled: bool) -> Forward:
        shared, dtype = self._shared, getattr(torch, self.input_dtype.name)
        if (shape, compiled) not in shared.functions:
            images = torch.zeros(shape, dtype=dtype, device=self._device)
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

    def _captured(
        self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream
    ) -> _CapturedGraph:
        graphs = self._shared.graphs.setdefault(stream, {})
        compiled = images.shape[0] in self._compiled_sizes
        key = (images.shape, compiled, images.pointer, *[output.pointer for output in outputs])
        if key in graphs:
            return graphs[key]
        if stream not in _torch_streams:
            torch_stream = torch.cuda.get_stream_from_external(stream.handle, self._device)
            _torch_streams[stream] = _TorchStream(torch_stream, torch.cuda.graph_pool_handle())
        view, function = _torch_streams[stream], self._function(images.shape)
        scratch = stream.scratch("weights", (len(self._weights.block),), np.uint8)
        block, *tensors = _views(scratch, images, *outputs)
        weights = self._weights.views(block)

        def queue() -> None:
            with queued_on(stream):
                _call(function, tensors, weights)

        def warm_up() -> None:
            """What a first run sets up on a stream cannot be captured."""
            with torch.cuda.stream(view.stream):
                block.copy_(self._weights.block)
                queue()
                view.stream.synchronize()

        def capture() -> Any:
            with torch.cuda.stream(view.stream):
                # Warm-up runs leave memory in torch's cache that the graphs never use.
                torch.cuda.empty_cache()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(view.pool, capture_error_mode="thread_local")
                try:
                    queue()
                finally:
                    graph.capture_end()
                return graph

        _prepared(warm_up)
        with stream.device.capturing():
            graph = _prepared(capture)
        view.first_graph = view.first_graph or graph
        return graphs.setdefault(key, _CapturedGraph(graph, block, tensors))


def require_gpu_build(device: GpuDevice) -> None:
    is_amd = device.platform == "hip"
    if not torch.cuda.is_available() or bool(torch.version.hip) != is_amd:
        raise DeviceError(
            f"PyTorch {torch.__version__} cannot use {device.name}; install its "
            f"{'ROCm' if is_amd else 'CUDA'} build from pytorch.org"
        )


def _prepared(work: Callable[[], Returned]) -> Returned:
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
    function: Forward, tensors: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]
) -> None:
    images, *outputs = tensors
    for target, result in zip(outputs, function(images, *weights), strict=True):
        target.copy_(result)


def _numpy_type(tensor: torch.Tensor) -> Any:
    return torch.empty(0, dtype=tensor.dtype).numpy().dtype


def _compiled(program: Forward, example: Sequence[torch.Tensor]) -> Forward:
    shape = list(example[0].shape)
    log.info("Compiling for batches of %s. The first time, this takes a minute.", shape)
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder("torch")))
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda images, weights: program(images, *weights))(example[0], example[1:])
    compiled = torch.compile(traced, dynamic=False)
    compiled(example[0], example[1:])
    return lambda images, *weights: compiled(images, weights)


@dataclass(frozen=True)
class _WeightSlot:
    """Where one weight lies in the block, in bytes."""

    start: int
    end: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """Splits a network into one flat `block` of weights, their `names`, and an `architecture` hash.

    Note [One capture for each architecture]: a CUDA graph reads its weights at fixed addresses.
    Each batch first copies its model's block to the stream's scratch, which takes microseconds, so
    any number of models that differ only in their weights share one translation, one compilation
    and one set of captured graphs.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, digest = model.graph, hashlib.sha256()
        sizes = {item.name: math.prod(item.dims) for item in graph.initializer}
        # Any other use may need the values while translating.
        structural = {output.name for output in graph.output} | {
            name
            for node in graph.node
            for name in node.input
            if node.op_type not in _LAYERS
            and not (node.op_type == "Add" and sizes.get(name, 0) > 16)
        }
        for message in (*graph.node, *graph.input, *graph.output, *model.opset_import):
            digest.update(message.SerializeToString())

        self.names: list[str] = []
        self._slots: list[_WeightSlot] = []
        parts = bytearray()
        for item in graph.initializer:
            if item.name in structural:
                digest.update(item.SerializeToString())
                continue
            array = onnx.numpy_helper.to_array(item)
            start = len(parts)
            parts += (array.transpose(0, 2, 3, 1) if array.ndim == 4 else array).tobytes()
            self.names.append(item.name)
            dtype = getattr(torch, array.dtype.name)
            self._slots.append(_WeightSlot(start, len(parts), array.shape, dtype))
            parts += bytes(-len(parts) % _ALIGNMENT)
        digest.update(repr((self.names, self._slots)).encode())
        self.architecture = digest.hexdigest()
        self.block = torch.from_numpy(np.frombuffer(parts or bytearray(1), np.uint8))

    def views(self, block: torch.Tensor) -> list[torch.Tensor]:
        """Each weight in a copy of the block, with convolutions' channels last."""
        views = []
        for slot in self._slots:
            flat, shape = block[slot.start : slot.end].view(slot.dtype), slot.shape
            if len(shape) == 4:
                views.append(flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).detach())
            else:
                views.append(flat.view(shape).detach())
        return views
