"""Builds an ONNX network into an engine file, through the cache and in another process."""

import logging
from pathlib import Path

from ...devices.gpu import GpuDevice
from ...errors import ModelError, SettingsError
from ...util import memo
from ..base import EngineOptions
from ..compiler_process import CompilerProcess
from ..network import Network
from .library import library

log = logging.getLogger(__name__)

# Raise this when a change to our own rewriting of networks outdates cached engines.
_RECIPE = 2


def cached_plan(network: Network, options: EngineOptions, gpu: GpuDevice | str) -> Path:
    """The engine file for this network and GPU, built if the cache lacks it.

    For TensorRT-RTX, `gpu` may be a compute capability. Call it outside `Device.activate`.
    """
    lib = library()
    device, capability = (None, gpu) if isinstance(gpu, str) else (gpu, gpu.architecture)
    target = _rtx_target(capability) if lib.is_rtx else None
    # An RTX engine suits every GPU of its compute capability; others are tuned on one model.
    model = device.description if device and not target else None
    platform = lib.trt.__name__, lib.trt.__version__, capability, model
    shapes = options.smallest, options.default, options.largest
    key = _RECIPE, network.digest, shapes, options.batch_size, options.precision, platform
    script = Path(__file__).with_name("compiler.py")
    compiler = CompilerProcess("TensorRT", script, device, options.closing)

    def refused(cause: bytes) -> ModelError:
        return ModelError(f"TensorRT{'-RTX' * lib.is_rtx} cannot build it: {cause.decode()}")

    def build() -> bytes:
        # Builds take turns, so each starts from the timings of all those before it.
        timings = memo.recall(("timings", platform)) or b""
        made = _build(network, options, compiler, target, timings)
        if "refusal" in made:
            memo.remember(("refusal", key), made["refusal"])
            raise refused(made["refusal"])
        if "new timings" in made:
            memo.remember(("timings", platform), made["new timings"])
        return made["plan"]

    # So that `auto` does not wait for the same refusal at every start.
    if cause := memo.recall(("refusal", key)):
        raise refused(cause)
    return compiler.cached(f"{network.name}.engine", key, build)


def _build(
    network: Network,
    options: EngineOptions,
    compiler: CompilerProcess,
    target: str | None,
    timings: bytes,
) -> dict[str, bytes]:
    from .rewrites import for_tensorrt

    log.info(
        "Building a TensorRT engine for %s. This is done once, and can take minutes.", network.name
    )
    network = for_tensorrt(network, options)
    min_rows, max_rows = network.input.batch or 1, network.input.batch or options.batch_size
    return compiler.run(
        {"network.onnx": network.model.SerializeToString(), "timings": timings},
        module=library().trt.__name__,
        target=target,
        shapes=[
            (min_rows, *options.smallest),
            (max_rows, *options.default),
            (max_rows, *options.largest),
        ],
    )


def _rtx_target(compute_capability: str) -> str:
    names = library().trt.ComputeCapability.__members__
    targets = {f"{name[2:-1]}.{name[-1]}": name for name in names if name.startswith("SM")}
    if compute_capability not in targets:
        raise SettingsError(
            f"TensorRT-RTX builds for compute capability {', '.join(targets)}, "
            f"not {compute_capability}"
        )
    return str(targets[compute_capability])
