"""An engine file on the GPU, and the execution contexts that run it."""

import hashlib
import json
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...devices.base import Shape, Tensor
from ...devices.gpu import GpuDevice, GpuStream
from ...errors import ModelError
from ...util import memo
from ..network import InputSpec
from .library import library


def split_metadata(content: bytes) -> tuple[dict[str, str], bytes]:
    """Ultralytics puts a length and a JSON object ahead of the engine. Gives it in ONNX's form."""
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] != b"{" or content[end - 1 : end] != b"}":
        return {}, content
    try:
        metadata = json.loads(content[4:end])
    except ValueError as error:
        raise ModelError(f"the metadata at its start is damaged ({error})") from error
    return {key: str(value) for key, value in metadata.items()}, content[end:]


class RuntimeCache:
    """The kernels that TensorRT-RTX compiles as an engine first runs, kept for the next start.

    Processes with one key compile the same kernels, so it does not matter which saves last.

    Attributes:
        config: For the engine's execution contexts, which this object must outlive.
    """

    def __init__(self, engine: Any, key: object) -> None:
        lib = library()
        self._key = "runtime cache", lib.trt.__version__, key
        config = engine.create_runtime_config()
        cache = None if config is None else config.create_runtime_cache()
        if cache is None:
            raise lib.failure("create a runtime cache")
        # In this order, so that each is freed before the one that made it.
        self._cache, self.config, self._engine = cache, config, engine
        stored = memo.recall(self._key)
        # One from another driver is refused, and leaves the cache empty.
        self._saved_bytes = len(stored) if stored and cache.deserialize(stored) else 0
        config.set_runtime_cache(cache)
        strategies = lib.trt.ExecutionContextAllocationStrategy
        config.set_execution_context_allocation_strategy(strategies.USER_MANAGED)
        # By default it begins with slow kernels, which a CUDA graph would keep for ever.
        eager = lib.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.dynamic_shapes_kernel_specialization_strategy = eager

    def save(self) -> None:
        memory = self._cache.serialize()
        if memory is not None and memory.nbytes != self._saved_bytes:
            memo.remember(self._key, bytes(memory))
            self._saved_bytes = memory.nbytes


class TensorRtPlan:
    """A built engine file, loaded on the current GPU, and the rows that a batch may have.

    Args:
        architecture: Gives what is equal for plans that need the same kernels.

    Attributes:
        setting_up: Held while a context is made or first run, which may change the runtime cache.
    """

    def __init__(
        self, path: Path, device: GpuDevice, architecture: Callable[[], object] | None = None
    ) -> None:
        lib = self.library = library()
        with device.waiting():
            self.metadata, content = split_metadata(path.read_bytes())
            self.digest = hashlib.sha256(content).hexdigest()
        runtime = lib.trt.Runtime(lib.logger)
        engine = self.engine = runtime.deserialize_cuda_engine(content)
        if engine is None:
            raise lib.failure(
                f"load {path}, which is damaged or built for another GPU or version, "
                "or needs a plugin that is not loaded"
            )
        self._read_tensors()
        self.runtime_cache = None
        if lib.is_rtx:
            key = architecture() if architecture else self.digest, device.description
            self.runtime_cache = RuntimeCache(engine, key)
        self.setting_up = threading.Lock()
        # Last, since it must outlive the engine.
        self._runtime = runtime

    def _read_tensors(self) -> None:
        trt, engine = self.library.trt, self.engine
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if name not in inputs]
        if len(inputs) != 1:
            raise ModelError(f"it needs one input, but has {', '.join(inputs) or 'none'}")
        for name in names:
            if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
                raise ModelError(f"its tensor {name} is not linear; build it with default formats")
            if engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
                raise ModelError(f"its tensor {name} is on the host; export it without that one")

        [name] = inputs
        shape = tuple(engine.get_tensor_shape(name))
        limits = engine.get_tensor_profile_shape(name, 0) if -1 in shape else [shape] * 3
        smallest, best, largest = (tuple(limit) for limit in limits)
        fixed = [low if low == high else -1 for low, high in zip(smallest, largest, strict=True)]
        image = InputSpec.of(name, self.dtype(name), fixed)
        sides = slice(1, 3) if image.channels_last else slice(2, 4)
        self.input = replace(image, limits=(smallest[sides], best[sides], largest[sides]))
        self.min_rows, self.max_rows = smallest[0], largest[0]

    def dtype(self, name: str) -> np.dtype[Any]:
        kind = self.engine.get_tensor_dtype(name)
        try:
            dtype: np.dtype[Any] = np.dtype(self.library.trt.nptype(kind))
        except TypeError:
            raise ModelError(f"its tensor {name} is {kind.name}; build it with float32") from None
        return dtype

    def new_context(self, shape: Shape) -> Any:
        """TensorRT's own object, for this shape of input and with no memory yet."""
        lib, cache = self.library, self.runtime_cache
        with self.setting_up:
            context = self.engine.create_execution_context(
                cache.config if cache else lib.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            )
            if context is None:
                raise lib.failure("create an execution context")
            # Keeps the cache until the context has gone, whichever the collector takes first.
            weakref.finalize(context, id, cache).atexit = False
            if not context.set_input_shape(self.input.name, shape):
                raise lib.failure(f"take an input of {list(shape)}")
        return context


class BoundContext:
    """An execution context for one stream, one shape and one set of addresses.

    Note [A context never changes]: a CUDA graph holds a context's shapes and addresses, and reads
    state that the context keeps for them. Reshaping the context would corrupt the graph, and would
    cost milliseconds even without one. So each shape has its own, and they share the activations.
    """

    def __init__(
        self, plan: TensorRtPlan, images: Tensor, outputs: Sequence[Tensor], stream: GpuStream
    ) -> None:
        context = self._context = plan.new_context(images.shape)
        self._plan, self._stream, self.has_run = plan, stream, False
        size = plan.engine.device_memory_size_v2
        # A stream runs one engine at a time, so one block serves for all their activations.
        activations = stream.scratch("activations", (max(size, 1),), np.uint8)
        self._memory = images, outputs, activations
        context.set_device_memory(activations.pointer, size)
        names = [plan.input.name, *plan.output_names]
        for name, tensor in zip(names, [images, *outputs], strict=True):
            # It would write past the end of an output that grows faster than the batch.
            if (shape := tuple(context.get_tensor_shape(name))) != tensor.shape:
                raise ModelError(
                    f"its output {name} is {list(shape)} for a batch of {images.shape[0]}; "
                    "export it with the batch first in every output, or set batch_size to 1"
                )
            if not context.set_tensor_address(name, tensor.pointer):
                raise plan.library.failure(f"take the address of {name}")

    def enqueue(self) -> None:
        """The first call also sets up what the shape needs, and so cannot be captured."""
        if self.has_run:
            return self._execute()
        with self._plan.setting_up:
            self._execute()
            if self._plan.runtime_cache:
                self._plan.runtime_cache.save()
        self.has_run = True

    def may_be_captured(self) -> bool:
        """Only TensorRT-RTX can tell without a trial."""
        is_rtx = self._plan.library.is_rtx
        return not is_rtx or bool(self._context.is_stream_capturable(self._stream.handle))

    def _execute(self) -> None:
        if not self._context.execute_async_v3(self._stream.handle):
            raise self._plan.library.failure("run it")
