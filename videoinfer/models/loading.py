"""From a model's description to a detector that is ready on a device."""

from __future__ import annotations

import logging
from itertools import pairwise
from pathlib import Path

from ..devices.base import Device, Stream
from ..devices.cpu import CpuStream
from ..devices.gpu import GpuDevice
from ..engines import create_engine, engine_candidates
from ..engines.network import Network
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..engines.tensorrt.build import cached_plan
from ..engines.tensorrt.engine import TensorRtEngine
from ..engines.tensorrt.library import library
from ..engines.tensorrt.plan import Plan
from ..errors import DeviceError, SettingsError, VideoInferError
from .description import GPU_BATCH_SIZE, describe, engine_options, errors_naming, gather_settings
from .detector import Detector
from .engine_check import check_engine
from .hub import model_path
from .settings import ModelSpec

log = logging.getLogger(__name__)

_BUILT_SUFFIXES = (".engine", ".plan")


def load_detector(
    spec: ModelSpec, device: Device, stream: Stream, engine_choice: str, cpu_threads: int
) -> Detector:
    """Call it inside `device.working`, holding the stream."""
    with errors_naming(spec.file):
        path = model_path(spec.file)
        if path.suffix.lower() in _BUILT_SUFFIXES:
            return _load_built(spec, path, device, stream, engine_choice)
        return _load_onnx(spec, path, device, stream, engine_choice, cpu_threads)


def build_for_absent_gpu(spec: ModelSpec, compute_capability: str) -> Path:
    """Put a TensorRT-RTX engine in the cache. It is checked when a GPU first loads it."""
    with errors_naming(spec.file):
        if not library().is_rtx:
            raise DeviceError(
                "only TensorRT-RTX builds for an absent GPU: see the [nvidia-rtx] extra"
            )
        path = model_path(spec.file)
        network = Network.load(path)
        settings = gather_settings(spec, path, network.metadata)
        options = engine_options(network.input, settings, GPU_BATCH_SIZE, 1)
        return cached_plan(network, options, compute_capability, None)


def _load_built(
    spec: ModelSpec, path: Path, device: Device, stream: Stream, engine_choice: str
) -> Detector:
    if engine_choice not in ("auto", "tensorrt"):
        raise SettingsError(
            f"a built TensorRT engine cannot run on {engine_choice}; give the ONNX file"
        )
    engine_candidates("tensorrt", device)
    plan = Plan(path)
    settings = gather_settings(spec, path, plan.metadata)
    engine = TensorRtEngine(plan, settings.batch_size or GPU_BATCH_SIZE)
    return Detector(
        spec.file, describe(plan.input, plan.metadata, settings, engine, stream), engine
    )


def _load_onnx(
    spec: ModelSpec, path: Path, device: Device, stream: Stream, engine_choice: str, threads: int
) -> Detector:
    candidates = engine_candidates(engine_choice, device)
    network = Network.load(path)
    settings = gather_settings(spec, path, network.metadata)
    # Batches gain nothing on a CPU, where they only push the activations out of the cache.
    batch_size = GPU_BATCH_SIZE if isinstance(device, GpuDevice) else 1
    options = engine_options(network.input, settings, batch_size, threads)
    reference = OnnxRuntimeEngine(network, options)
    description = describe(network.input, network.metadata, settings, reference, CpuStream())

    def detector_on(name: str) -> Detector:
        if name == reference.name:
            return Detector(spec.file, description, reference)
        detector = Detector(spec.file, description, create_engine(name, network, options, device))
        detector.prepare(stream, description.sizes.usual)
        if settings.check_engine is not False:
            check_engine(detector.engine, reference, description, stream)
        return detector

    for name, following in pairwise(candidates):
        try:
            return detector_on(name)
        except VideoInferError as error:
            log.warning("%s: using %s in place of %s. %s", spec.file, following, name, error)
    return detector_on(candidates[-1])
