"""Runs translated networks: directly on the CPU, and as captured CUDA graphs on a GPU.

Note [Where a graph finds its weights]: a CUDA graph reads memory at fixed addresses, and models
that differ only in their weights should share one translation, compilation and set of graphs.

- "table": through each row's address. See Note [One launch for each architecture]. It serves every
  batch of a light network, and the batches of a heavy one that have several sets of weights.
- "own": at the addresses of the first model of its architecture, for cuDNN.
- "copy": in the stream's scratch, to which a later model's are copied before each of its batches.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from ...devices.base import Array, Device, Shape, Stream, Tensor
from ...devices.gpu import GpuDevice, GpuStream, Recording
from ...util.cache import cache_folder
from ..base import Engine, EngineBatch, EngineOptions, Made, TensorSpec, captured_batch_sizes
from ..network import Network
from . import graphs
from .convolution import WeightTable, has_tensor_cores
from .graphs import prepared, torch_work
from .kernels.launch import queued_on
from .mixing import can_mix, is_light, reading_weights, require_rows
from .program import TorchProgram, Translator
from .weights import NetworkLayout, SplitNetwork

log = logging.getLogger(__name__)

Forward = Callable[..., Sequence[torch.Tensor]]
_Source = Literal["table", "own", "copy"]


@dataclass(frozen=True)
class _CapturedGraph:
    """A CUDA graph of all the work for one batch.

    Attributes:
        returned: What the batch's `after` gave.
        addresses: The host memory from which it uploads the table of the rows' weights.
        weights: The scratch from which it reads them, if they are copied.
    """

    replay: Callable[[], None]
    returned: Any
    recording: Recording
    addresses: Array | None
    weights: Tensor | None


_Graphs = weakref.WeakKeyDictionary[EngineBatch[Any], _CapturedGraph]


class _BareBatch(EngineBatch[None]):
    """A batch with no work but the engine's."""

    def __init__(self, images: Tensor, outputs: Sequence[Tensor]) -> None:
        self.images, self.outputs = images, outputs

    def before(self) -> None:
        pass

    def after(self) -> None:
        pass


class _Architecture:
    """What the models of one architecture share on a device."""

    def __init__(self, layout: NetworkLayout, device: torch.device) -> None:
        self.layout = layout
        self.translator = Translator(layout, device)
        self.has_custom_layers = any(slot.kind for slot in layout.slots.values())
        self.programs: dict[Shape, TorchProgram] = {}
        self.compiled: dict[Shape, Forward] = {}
        self.specs: dict[Shape, list[TensorSpec]] = {}
        self.graphs: dict[_Source, _Graphs] = {"table": _Graphs(), "copy": _Graphs()}
        self.bare_batches = weakref.WeakKeyDictionary[GpuStream, dict[object, _BareBatch]]()
        # What has had its warm-up run, which mixed batches (True) and others need apart.
        self.warm_shapes: set[tuple[bool, Shape]] = set()
        self.warm_streams = {mixed: weakref.WeakSet[GpuStream]() for mixed in (False, True)}


_architectures = weakref.WeakValueDictionary[tuple[str, str, bool], _Architecture]()
_joining = threading.Lock()


class TorchRunner(Engine):
    """Runs a network through torch. `TorchEngine.create` makes it."""

    name = "torch"
    captures_each_batch = True

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        self._device = graphs.torch_device(device)
        if isinstance(device, GpuDevice):
            custom_kernels = has_tensor_cores(device) and not options.compile
            split = SplitNetwork.for_gpu(network, options, custom_kernels=custom_kernels)
        else:
            split = SplitNetwork.for_cpu(network)
        self.precision, self.input_dtype = split.precision, np.dtype(split.input_dtype)
        self.batch_sizes = (
            [split.batch] if split.batch else captured_batch_sizes(1, options.batch_size)
        )
        # Short batches are rare when the GPU is what limits, so only the two longest are compiled.
        self._compiled_sizes = self.batch_sizes[-2:] if options.compile else []
        self._own_graphs = _Graphs()

        # Through this thread's stream, so that uploads need not wait for another's translation.
        with torch_work():
            self._block = torch.frombuffer(split.block, dtype=torch.uint8).to(self._device)
            self._finish_uploads()
        self._address = self._block.data_ptr()
        key = split.layout.digest, str(self._device), options.compile
        with _joining:
            shared = _architectures.get(key)
            self._source: _Source = "copy" if shared else "own"
            self._shared = _architectures[key] = shared or _Architecture(split.layout, self._device)
        if self._shared.has_custom_layers and len(self.batch_sizes) > 1:
            # At two sizes, since another axis may by chance be as long as one.
            ends = [self._program((self.batch_sizes[i], *options.default)) for i in (0, -1)]
            self.mixes_weights = all(can_mix(program.weighted_layers) for program in ends)
            if self.mixes_weights and is_light(ends[0].weighted_layers):
                self._source = "table"
        self._host_views = [] if isinstance(device, GpuDevice) else split.layout.views(self._block)

    @property
    def architecture(self) -> object:
        return self._shared, *self.batch_sizes

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        if shape not in self._shared.specs:
            self._program((self.batch_sizes[0], *shape))
        return self._shared.specs[shape]

    def prepare(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if isinstance(stream, GpuStream):
            self._graph(self._bare_batch(images, outputs, stream), stream, self._source)
        else:
            self._function(images.shape)

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        if isinstance(stream, GpuStream):
            self.run_batch(self._bare_batch(images, outputs, stream), stream, [self])
            return
        function = self._function(images.shape)
        with torch_work():
            _call(function, _views(images, *outputs), self._host_views)

    def prepare_batch(self, batch: EngineBatch[Any], stream: GpuStream) -> None:
        self._graph(batch, stream, self._source)
        if self._source == "copy" and self.mixes_weights and batch.images.shape[0] > 1:
            self._graph(batch, stream, "table")

    def run_batch(
        self, batch: EngineBatch[Made], stream: GpuStream, engines: Sequence[Engine]
    ) -> Made:
        is_alone = engines.count(self) == len(engines)
        graph = self._graph(batch, stream, self._source if is_alone else "table")
        if graph.addresses is not None:
            graph.addresses.fill(self._address)
            if not is_alone:
                runners = cast(Sequence[TorchRunner], engines)
                graph.addresses[: len(runners)] = [runner._address for runner in runners]
        if graph.weights:
            stream.copy(self._address, graph.weights.pointer, graph.weights.nbytes)
        for copy in graph.recording.copies:
            stream.device.copies.add(*copy)
        graph.replay()
        return cast(Made, graph.returned)

    def _bare_batch(
        self, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream
    ) -> _BareBatch:
        compiled = images.shape[0] in self._compiled_sizes
        key = (images.shape, compiled, images.pointer, *[output.pointer for output in outputs])
        batches = self._shared.bare_batches.setdefault(stream, {})
        return batches.get(key) or batches.setdefault(key, _BareBatch(images, outputs))

    def _graph(self, batch: EngineBatch[Any], stream: GpuStream, source: _Source) -> _CapturedGraph:
        captured = self._own_graphs if source == "own" else self._shared.graphs[source]
        return captured.get(batch) or captured.setdefault(
            batch, self._capture(batch, stream, source)
        )

    def _capture(
        self, batch: EngineBatch[Any], stream: GpuStream, source: _Source
    ) -> _CapturedGraph:
        shared, shape, is_mixed = self._shared, batch.images.shape, source == "table"
        function, tensors = self._function(shape), _views(batch.images, *batch.outputs)
        if is_mixed:
            require_rows(self._program(shape).weighted_layers)
        scratch, addresses, table = None, None, None
        if source == "copy":
            scratch = stream.scratch("weights", (len(self._block),), np.uint8)
            stream.copy(self._address, scratch.pointer, scratch.nbytes)
        weights = shared.layout.views(_views(scratch)[0] if scratch else self._block)
        if shared.has_custom_layers:
            addresses = stream.pinned("weight table", shape[:1], np.uint64)
            addresses.fill(self._address)
            table = stream.scratch("weight table", shape[:1], np.uint64)

        def network() -> None:
            rows = None
            if table and addresses is not None:
                stream.upload(addresses, table, "parameters")
                rows = WeightTable(stream, table.pointer, shape[0])
            with queued_on(stream), reading_weights("mixed" if is_mixed else "alike", rows):
                _call(function, tensors, weights)

        def everything() -> Any:
            batch.before()
            network()
            return batch.after()

        view = graphs.torch_stream(stream, self._device)
        with stream.recording():
            # On this thread, since these may allocate, which needs `Device.activate`.
            batch.before()
            if (is_mixed, shape) not in shared.warm_shapes or (
                stream not in shared.warm_streams[is_mixed]
            ):
                view.warm_up(network)
                shared.warm_shapes.add((is_mixed, shape))
                shared.warm_streams[is_mixed].add(stream)
            batch.after()
            stream.wait()
        with stream.recording() as recording:
            replay, returned = view.capture(everything)
        recording.memory += [tensors, table]
        return _CapturedGraph(replay, returned, recording, addresses, scratch)

    def _function(self, shape: Shape) -> Forward:
        program = self._program(shape)
        if shape[0] not in self._compiled_sizes:
            return program
        return self._shared.compiled.get(shape) or prepared(lambda: self._compile(program, shape))

    def _program(self, shape: Shape) -> TorchProgram:
        return self._shared.programs.get(shape) or prepared(lambda: self._translate(shape))

    def _example(self, shape: Shape) -> list[torch.Tensor]:
        dtype = getattr(torch, self.input_dtype.name)
        images = torch.zeros(shape, dtype=dtype, device=self._device)
        return [images, *self._shared.layout.views(self._block)]

    def _translate(self, shape: Shape) -> TorchProgram:
        shared = self._shared
        if shape not in shared.programs:
            with reading_weights("shapes"):
                program, results = shared.translator.translate(*self._example(shape))
            shared.specs[shape[1:]] = [
                TensorSpec.of(name, tuple(result.shape), _numpy_type(result), shape[0])
                for name, result in zip(program.output_names, results, strict=True)
            ]
            self._finish_uploads()
            shared.programs[shape] = program
        return shared.programs[shape]

    def _compile(self, program: TorchProgram, shape: Shape) -> Forward:
        if shape not in self._shared.compiled:
            function = _compiled(program, self._example(shape))
            self._finish_uploads()
            self._shared.compiled[shape] = function
        return self._shared.compiled[shape]

    def _finish_uploads(self) -> None:
        """They were queued on this thread's stream, and others will read them."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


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
