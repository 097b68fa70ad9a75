"""ONNX to a serialised TensorRT engine, through the cache."""

from __future__ import annotations

import functools
import logging
import threading
from pathlib import Path
from typing import Any

from ...errors import ModelError, SettingsError
from ...util.cache import cached_file
from ..base import EngineOptions
from ..network import Network
from ..rewrites import for_gpu
from .library import library

log = logging.getLogger(__name__)

# Raise this when a change to our own rewriting of networks outdates cached engines.
_RECIPE = 1
# A build times its choices of kernel, which another beside it would upset.
_building = threading.Lock()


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
