"""From a model's description to a model that is ready on a device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ..devices.base import Device, Stream
from ..devices.cpu import CpuStream
from ..devices.gpu import GpuDevice
from ..engines import create_engine, engine_candidates
from ..engines.base import Engine, EngineOptions
from ..engines.choice import EngineChoice
from ..engines.migraphx.engine import MxrEngine
from ..engines.network import Network
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..engines.tensorrt.build import cached_plan
from ..engines.tensorrt.engine import TensorRtEngine
from ..engines.tensorrt.library import library
from ..engines.tensorrt.plan import TensorRtPlan
from ..errors import DeviceError, SettingsError, VideoInferError
from .engine_check import EngineCheck
from .hub import model_path
from .info import ModelFile, ModelInfo, describe, engine_options, errors_naming, gather_settings
from .loaded import LoadedModel
from .settings import ModelSpec
from .tasks.host import RawTask

log = logging.getLogger(__name__)

BUILT_SUFFIXES = {".engine": "tensorrt", ".plan": "tensorrt", ".mxr": "migraphx"}
# It pads every batch to the full size, which a few cameras would seldom fill if it were 32.
_MIGRAPHX_BATCH_SIZE = 8


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX file that has been understood, which takes the CPU alone."""

    network: Network
    reference: OnnxRuntimeEngine
    description: ModelInfo

    @classmethod
    def open(
        cls, spec: ModelSpec, path: Path, threads: int, engine_choice: str, legacy: bool = False
    ) -> OnnxModel:
        network = Network.load(path)
        settings = gather_settings(spec, path, network.metadata, engine_choice)
        # Batches gain nothing on a CPU, where they only push the activations out of the cache.
        reference = OnnxRuntimeEngine(network, engine_options(network.input, settings, 1, threads))
        file = ModelFile(network.input, network.metadata, network.digest, path)
        description = describe(spec, file, settings, reference, CpuStream(), legacy)
        return cls(network, reference, description)

    def options(self, engine: str, *, on_gpu: bool, threads: int = 1) -> EngineOptions:
        # A provider pads every batch to the full size, so it gets large ones only on request.
        batched = on_gpu and not EngineChoice.parse(engine).provider
        batch_size = self.description.gpu_batch_size if batched else 1
        if engine == "migraphx":
            batch_size = min(batch_size, _MIGRAPHX_BATCH_SIZE)
        return engine_options(self.network.input, self.description.settings, batch_size, threads)


def load_model(
    spec: ModelSpec,
    device: Device,
    streams: Sequence[Stream],
    engine_choice: str,
    threads: int,
    closing: threading.Event | None = None,
    legacy: bool = False,
) -> LoadedModel:
    """Make a model ready on each stream. Each is taken only briefly, so that others can run.

    Setting `closing` ends the model's compilations, now or later, where they can be ended.
    For `legacy`, see `describe`.
    """
    with errors_naming(spec.file):
        path = model_path(spec.file)
        if path.suffix.lower() in BUILT_SUFFIXES:
            model = _load_built(spec, path, device, streams[0], engine_choice, legacy)
        else:
            onnx = OnnxModel.open(spec, path, threads, engine_choice, legacy)
            closing = closing or threading.Event()
            model = _load_onnx(spec, onnx, device, streams, engine_choice, threads, closing)
        if isinstance(model.task, RawTask):
            device.copies.allow("tensors", "its outputs are read on the host")
        return model


def build_for_absent_gpu(spec: ModelSpec, compute_capability: str) -> Path:
    """Put a TensorRT-RTX engine in the cache. It is checked when a GPU first loads it."""
    with errors_naming(spec.file):
        if not library().is_rtx:
            raise DeviceError(
                "only TensorRT-RTX builds for an absent GPU: see the [nvidia-rtx] extra"
            )
        model = OnnxModel.open(spec, model_path(spec.file), 0, "tensorrt")
        options = model.options("tensorrt", on_gpu=True)
        return cached_plan(model.network, options, compute_capability, None)


def _load_built(
    spec: ModelSpec, path: Path, device: Device, stream: Stream, engine_choice: str, legacy: bool
) -> LoadedModel:
    name, chosen = BUILT_SUFFIXES[path.suffix.lower()], EngineChoice.parse(engine_choice).engine
    if chosen not in ("auto", name):
        raise SettingsError(f"a file built by {name} cannot run on {chosen}; give the ONNX file")
    engine_candidates(name, device)
    assert isinstance(device, GpuDevice)
    engine: Engine
    with _fitting(device, path.stat().st_size), stream.lock, device.activate():
        if name == "migraphx":
            engine = MxrEngine(path, device)
            settings = gather_settings(spec, path, {}, engine_choice)
            file = ModelFile(engine.input, {}, engine.digest, path)
        else:
            plan = TensorRtPlan(path)
            settings = gather_settings(spec, path, plan.metadata, engine_choice)
            engine = TensorRtEngine(plan, settings.batch_size or 32)
            file = ModelFile(plan.input, plan.metadata, plan.digest, path)
        description = describe(spec, file, settings, engine, stream, legacy)
        return LoadedModel(spec.file, description, engine, device)


def _load_onnx(
    spec: ModelSpec,
    onnx: OnnxModel,
    device: Device,
    streams: Sequence[Stream],
    engine_choice: str,
    threads: int,
    closing: threading.Event,
) -> LoadedModel:
    description, settings = onnx.description, onnx.description.settings
    if settings.engine and not spec.settings.engine:
        own, chosen = (
            EngineChoice.parse(text.lower()) for text in (settings.engine, engine_choice)
        )
        if chosen.engine != "auto" and own != chosen:
            log.warning(
                "%s: its settings file or metadata overrides the chosen engine with %s. "
                "To prevent that, set engine in the script or vi.model.",
                spec.file,
                settings.engine,
            )
    candidates = engine_candidates(settings.engine or engine_choice, device)
    if candidates == [onnx.reference.name]:
        return LoadedModel(spec.file, description, onnx.reference, device)
    check = None if settings.check_engine is False else EngineCheck(onnx.reference, description)

    def model_on(name: str) -> LoadedModel:
        options = onnx.options(name, on_gpu=isinstance(device, GpuDevice), threads=threads)
        weight_bytes = onnx.network.model.ByteSize() // (2 if options.precision == "fp16" else 1)
        tensor_bytes = len(streams) * options.batch_size * description.row_bytes
        with _fitting(device, weight_bytes, tensor_bytes, streams):
            with device.activate():
                engine = create_engine(
                    name, onnx.network, replace(options, closing=closing), device
                )
            model = LoadedModel(spec.file, description, engine, device)
            model.compile(description.sizes.usual)
            for stream in streams:
                with stream.lock, device.activate():
                    model.prepare(stream, description.sizes.usual)
                    if check and stream is streams[0]:
                        check.require_agreement(engine, stream)
        return model

    for name, following in pairwise(candidates):
        try:
            return model_on(name)
        except VideoInferError as error:
            if closing.is_set():
                raise
            log.warning("%s: using %s in place of %s. %s", spec.file, following, name, error)
    return model_on(candidates[-1])


@contextmanager
def _fitting(
    device: Device, weight_bytes: int, tensor_bytes: int = 0, streams: Sequence[Stream] = ()
) -> Iterator[None]:
    """Refuse a model that cannot fit: beforehand where that is plain, or when memory runs out."""
    if not isinstance(device, GpuDevice):
        yield
        return
    free, total = device.memory()

    def refusal() -> DeviceError:
        tensors = f", {tensor_bytes / 1e6:,.0f} MB for its batches" if tensor_bytes else ""
        return DeviceError(
            f"it does not fit on {device.name}, which has {free / 1e6:,.0f} of "
            f"{total / 1e6:,.0f} MB free. It needs {weight_bytes / 1e6:,.0f} MB for its weights"
            f"{tensors} and more for its activations. "
            "Lower batch_size or size, or load fewer models."
        )

    # Scratch memory that other models have already taken is shared.
    if weight_bytes + max(0, tensor_bytes - sum(s.scratch_bytes for s in streams)) > free:
        raise refusal()
    try:
        yield
    except MemoryError as error:
        raise refusal() from error
