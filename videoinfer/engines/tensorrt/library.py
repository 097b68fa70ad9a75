"""Whichever TensorRT is installed: loading an engine file, and building one through the cache."""

import functools
import hashlib
import json
import logging
import threading
from collections import deque
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DeviceError, ModelError, SettingsError
from ...util.cache import cached_file
from ..base import EngineOptions
from ..network import InputSpec, Network
from ..rewrites import for_gpu

log = logging.getLogger(__name__)

INSTALL = "Install videoinfer with its [nvidia] extra."
# Raise this when a change to our own rewriting of networks outdates cached engines.
_RECIPE = 1
# A build times its choices of kernel, which another beside it would upset.
_building = threading.Lock()


def installed_tensorrt() -> str | None:
    return next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)


class TensorRtLibrary:
    """The installed module `trt`, with the one logger that it wants for the whole process."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = hasattr(trt, "ComputeCapability")
        errors = self._errors = deque[str](maxlen=3)

        class Logger(trt.ILogger):  # type: ignore[misc]
            """Keeps the last errors, for `failure`."""

            def __init__(self) -> None:
                trt.ILogger.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                log.debug("TensorRT: %s", message)
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def failure(self, action: str) -> ModelError:
        """TensorRT reports failure as None or False, and gives the cause only to the logger."""
        causes = " ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return ModelError(f"TensorRT cannot {action}: {causes}")


@functools.cache
def library() -> TensorRtLibrary:
    try:
        trt = import_module(installed_tensorrt() or "tensorrt")
    except (ImportError, OSError) as error:
        raise DeviceError(f"TensorRT cannot be loaded ({error}). {INSTALL}") from error
    return TensorRtLibrary(trt)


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


class TensorRtPlan:
    """A built engine file, loaded on the current GPU, and the rows that a batch may have."""

    def __init__(self, path: Path) -> None:
        lib = self.library = library()
        trt = lib.trt
        self.metadata, content = split_metadata(path.read_bytes())
        self.digest = hashlib.sha256(content).hexdigest()
        # The runtime must outlive the engine.
        self._runtime = trt.Runtime(lib.logger)
        self.engine = self._runtime.deserialize_cuda_engine(content)
        if self.engine is None:
            raise lib.failure(f"load {path}, which is damaged or built for another GPU or version")

        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        inputs = [n for n in names if self.engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        self.output_names = [name for name in names if name not in inputs]
        if len(inputs) != 1 or self.dtype(inputs[0]) not in (np.float32, np.float16):
            raise ModelError(f"it needs one float32 or float16 input, but has {', '.join(inputs)}")
        for name in names:
            if self.engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
                raise ModelError(f"its tensor {name} is not linear; build it with default formats")

        shape = tuple(self.engine.get_tensor_shape(inputs[0]))
        self.input = InputSpec.of(inputs[0], self.dtype(inputs[0]), shape)
        self.min_rows = self.max_rows = shape[0]
        if self.input.batch is None:
            smallest, _, largest = self.engine.get_tensor_profile_shape(inputs[0], 0)
            self.min_rows, self.max_rows = smallest[0], largest[0]

    def dtype(self, name: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(library().trt.nptype(self.engine.get_tensor_dtype(name)))
        return dtype


def cached_plan(
    network: Network, options: EngineOptions, compute_capability: str, gpu_name: str | None
) -> Path:
    """The engine file for this network and GPU, built if the cache lacks it."""
    lib = library()
    key = (
        _RECIPE,
        network.digest,
        (options.smallest, options.default, options.largest, options.batch_size, options.precision),
        (lib.trt.__name__, lib.trt.__version__),
        # An RTX engine suits every GPU of its compute capability; others are tuned on one model.
        (compute_capability, None if lib.is_rtx else gpu_name),
    )
    with _building:
        build = functools.partial(_build, network, options, compute_capability)
        return cached_file("tensorrt", f"{network.name}.engine", key, build)


def _build(network: Network, options: EngineOptions, compute_capability: str) -> bytes:
    lib = library()
    trt = lib.trt
    builder = trt.Builder(lib.logger)
    config = builder.create_builder_config()
    if lib.is_rtx:
        _set_target(trt, config, compute_capability)
    log.info(
        "Building a TensorRT engine for %s. This is done once, and can take minutes.", network.name
    )
    network = for_gpu(network, options.precision, options.batch_size)

    # Strong typing, the only mode of TensorRT 11 and RTX, takes precisions from the file.
    definition = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(definition, lib.logger)
    if not parser.parse(network.model.SerializeToString()):
        causes = " ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise ModelError(f"TensorRT cannot read it: {causes}")

    if -1 in tuple(definition.get_input(0).shape):
        min_rows, max_rows = network.input.batch or 1, network.input.batch or options.batch_size
        profile = builder.create_optimization_profile()
        profile.set_shape(
            network.input.name,
            (min_rows, *options.smallest),
            (max_rows, *options.default),
            (max_rows, *options.largest),
        )
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(definition, config)
    if plan is None:
        raise lib.failure("build it")
    return bytes(plan)


def _set_target(trt: Any, config: Any, compute_capability: str) -> None:
    targets = {
        f"{name[2:-1]}.{name[-1]}": target
        for name, target in trt.ComputeCapability.__members__.items()
        if name.startswith("SM")
    }
    if compute_capability not in targets:
        raise SettingsError(
            f"TensorRT-RTX builds for compute capability {', '.join(targets)}, "
            f"not {compute_capability}"
        )
    config.num_compute_capabilities = 1
    config.set_compute_capability(targets[compute_capability], 0)
