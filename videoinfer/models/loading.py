"""From a `ModelSpec` to a model that is ready on a device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import resources
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..devices.base import CpuDevice, CpuStream, Device, Stream
from ..devices.gpu import GpuDevice
from ..engines import (
    EngineChoice,
    create_engine,
    engine_candidates,
    engine_class,
    engine_for_built_file,
)
from ..engines.base import Engine, EngineOptions, run_in_last_row
from ..engines.network import Network
from ..engines.onnxruntime import OnnxRuntimeEngine
from ..errors import DeviceError, ModelError, SettingsError, VideoInferError
from ..frames import rgb_picture
from .describe import describe, engine_options, gather_settings
from .hub import model_path
from .loaded import LoadedModel, ModelInfo, errors_naming
from .preprocess import letterbox, whole_frame
from .settings import ModelSpec, Settings
from .tasks.host import RawTask

log = logging.getLogger(__name__)


class OnnxModel:
    """An ONNX file that has been read and described on the CPU alone, and can go to a device."""

    def __init__(
        self, spec: ModelSpec, path: Path, threads: int, engine_choice: str, legacy: bool = False
    ) -> None:
        self._spec, self._threads, self._engine_choice = spec, threads, engine_choice
        self.network = network = Network.load(path)
        settings = gather_settings(spec, path, network.metadata, engine_choice)
        # Batches gain nothing on a CPU, where they only push the activations out of the cache.
        options = engine_options(network.input, settings, 1, threads)
        self._reference = OnnxRuntimeEngine(network, options, CpuDevice())
        self.info = describe(spec, path, network, settings, self._reference, CpuStream(), legacy)

    def options(self, engine: str, *, on_gpu: bool) -> EngineOptions:
        limit = engine_class(engine).max_default_batch if on_gpu else 1
        batch_size = min(self.info.gpu_batch_size, limit)
        return engine_options(self.network.input, self.info.settings, batch_size, self._threads)

    def load(
        self, device: Device, streams: Sequence[Stream], closing: threading.Event
    ) -> LoadedModel:
        """On the first of the candidate engines that can run it."""
        spec, info, reference = self._spec, self.info, self._reference
        settings, engine_choice = info.settings, self._engine_choice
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
        if candidates == [reference.name]:
            return LoadedModel(spec.file, info, reference, device)
        check = None if settings.check_engine is False else EngineCheck(reference, info)

        def model_on(name: str) -> LoadedModel:
            options = self.options(name, on_gpu=isinstance(device, GpuDevice))
            weight_bytes = self.network.model.ByteSize() // (
                2 if options.precision == "fp16" else 1
            )
            tensor_bytes = len(streams) * options.batch_size * info.row_bytes
            with _memory_guard(device, weight_bytes, tensor_bytes, streams):
                with device.activate():
                    engine = create_engine(
                        name, self.network, replace(options, closing=closing), device
                    )
                model = LoadedModel(spec.file, info, engine, device)
                model.compile(info.sizes.default)
                for stream in streams:
                    with stream.lock, device.activate():
                        model.prepare(stream, info.sizes.default)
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
        if builder := engine_for_built_file(path):
            model = _load_built(spec, path, builder, device, streams[0], engine_choice, legacy)
        else:
            onnx = OnnxModel(spec, path, threads, engine_choice, legacy)
            model = onnx.load(device, streams, closing or threading.Event())
        if isinstance(model.task, RawTask):
            device.copies.allow("tensors", "its outputs are read on the host")
        return model


def _load_built(
    spec: ModelSpec,
    path: Path,
    builder: type[Engine],
    device: Device,
    stream: Stream,
    engine_choice: str,
    legacy: bool,
) -> LoadedModel:
    name, chosen = builder.name, EngineChoice.parse(engine_choice).engine
    if chosen not in ("auto", name):
        raise SettingsError(f"a file built by {name} cannot run on {chosen}; give the ONNX file")
    engine_candidates(name, device)
    with _memory_guard(device, path.stat().st_size), stream.lock, device.activate():
        file = builder.load_built(path, device)
        settings = gather_settings(spec, path, file.metadata, engine_choice)
        engine = file.engine_for(settings.batch_size or builder.max_default_batch)
        info = describe(spec, path, file, settings, engine, stream, legacy)
        return LoadedModel(spec.file, info, engine, device)


@contextmanager
def _memory_guard(
    device: Device, weight_bytes: int, tensor_bytes: int = 0, streams: Sequence[Stream] = ()
) -> Iterator[None]:
    """Refuse a model that cannot fit: beforehand where that is plain, or when memory runs out."""
    if not isinstance(device, GpuDevice):
        yield
        return
    free, total = device.memory()

    def too_large() -> DeviceError:
        tensors = f", {tensor_bytes / 1e6:,.0f} MB for its batches" if tensor_bytes else ""
        return DeviceError(
            f"it does not fit on {device.name}, which has {free / 1e6:,.0f} of "
            f"{total / 1e6:,.0f} MB free. It needs {weight_bytes / 1e6:,.0f} MB for its weights"
            f"{tensors} and more for its activations. "
            "Lower batch_size or size, or load fewer models."
        )

    # Scratch memory that other models have already taken is shared.
    if weight_bytes + max(0, tensor_bytes - sum(s.scratch_bytes for s in streams)) > free:
        raise too_large()
    try:
        yield
    except MemoryError as error:
        raise too_large() from error


class EngineCheck:
    """Compares an engine with ONNX Runtime on one photograph, to catch one that is plainly wrong.

    Creating it runs the reference, which needs no GPU and can be done before one is taken.
    """

    def __init__(self, reference: Engine, model: ModelInfo) -> None:
        self._model = model
        content = resources.files(__package__).joinpath("astronaut.jpg").read_bytes()
        photo: Any = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
        picture, size = rgb_picture(photo), model.sizes.default
        [row] = letterbox(
            picture.format, whole_frame(picture.format), size, Settings(resize="stretch")
        )
        self._image = np.empty(model.sizes.tensor_shape(size), np.float32)
        model.resampler.fill(picture, row, self._image)
        self._expected = run_in_last_row(
            reference, self._image, reference.batch_sizes[0], CpuStream()
        )

    def require_agreement(self, engine: Engine, stream: Stream) -> None:
        found = run_in_last_row(engine, self._image, engine.batch_sizes[-1], stream)
        expected = self._expected
        pairs = zip(found, expected, strict=True)
        if [item.shape for item in found] != [item.shape for item in expected]:
            fault: str | None = "its outputs have other shapes"
        elif any(np.isfinite(ours).sum() < np.isfinite(theirs).sum() for ours, theirs in pairs):
            fault = "its outputs hold NaN or infinity"
        else:
            fault = self._model.task.disagreement(found, expected, self._model.sizes.default)
        if fault:
            # Only an engine that was given fp16 can be asked for fp32: providers choose their own.
            advice = "precision fp32 or " if engine.precision == "fp16" else ""
            raise ModelError(
                f"the {engine.name} engine disagrees with ONNX Runtime on a test picture: {fault}. "
                f"Try {advice}another engine. To use it anyway, pass "
                "--skip-engine-check or set check_engine to false."
            )
