"""Works out from a model's file and settings everything except the engine that will run it."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ..devices.base import Stream
from ..engines.base import Engine, EngineOptions, InputSpec, run_from_host
from ..engines.choice import EngineChoice
from ..errors import DeviceError, ModelError, SettingsError
from .geometry import InputSizes
from .heads.base import ProbeOutputs
from .output_check import check_outputs
from .resampler import PreprocessKernel
from .settings import ModelSpec, Settings, metadata_settings, sidecar_settings
from .settings_check import check_normalization, check_settings_used
from .tasks import TASKS
from .tasks.base import Task
from .tasks.host import CustomTask

log = logging.getLogger(__name__)


@contextmanager
def errors_naming(file: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except (ModelError, SettingsError, DeviceError) as error:
        raise type(error)(f"{file}: {error}") from error
    except OSError as error:
        raise ModelError(f"{file}: {error}") from error


def gather_settings(
    spec: ModelSpec, path: Path, metadata: Mapping[str, str], engine_choice: str
) -> Settings:
    beside, inside = sidecar_settings(path), metadata_settings(metadata)
    settings = spec.settings.over(beside).over(inside)
    # A provider's options name libraries to load and folders to write, so only the user gives them.
    is_the_users = spec.settings.engine or (beside.engine and not spec.file.startswith("hf:"))
    if not is_the_users and EngineChoice.parse(settings.engine or "auto").options:
        if EngineChoice.parse(engine_choice).engine == "auto":
            raise SettingsError(
                "a provider's options cannot come from a model's metadata or from the hub; "
                "choose the engine in --engine, the script or vi.model"
            )
        settings = msgspec.structs.replace(settings, engine=None)
    return settings.over(Settings(name=path.stem, task="raw" if spec.custom_head else "detect"))


def engine_options(
    image: InputSpec, settings: Settings, batch_size: int, threads: int
) -> EngineOptions:
    sizes = InputSizes.of(image, settings)
    return EngineOptions(
        smallest=sizes.tensor_shape(sizes.smallest),
        usual=sizes.tensor_shape(sizes.usual),
        largest=sizes.tensor_shape(sizes.largest),
        batch_size=settings.batch_size or batch_size,
        precision=settings.precision or "fp16",
        compile=bool(settings.compile),
        cpu_threads=threads,
    )


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """How to feed a model and read its outputs.

    Attributes:
        row_bytes: The input and outputs of one image of the usual size.
        fingerprint: Equal for two models only if their weights and preprocessing are.
        digest: Of its file.
        given: What the caller and its settings file say, without what its own file says.
    """

    sizes: InputSizes
    resampler: PreprocessKernel
    task: Task
    row_bytes: int
    fingerprint: str
    digest: str
    given: Settings

    @property
    def settings(self) -> Settings:
        return self.task.settings

    @property
    def gpu_batch_size(self) -> int:
        """32, or fewer if its tensors would pass 256 MB: such a model fills the GPU anyway."""
        return next((rows for rows in (32, 16, 8) if rows * self.row_bytes <= 256e6), 4)


@dataclass(frozen=True)
class ModelFile:
    """What an ONNX file and a built engine both tell."""

    input: InputSpec
    metadata: Mapping[str, str]
    digest: str
    path: Path


def describe(
    spec: ModelSpec,
    file: ModelFile,
    settings: Settings,
    engine: Engine,
    stream: Stream,
    legacy: bool,
) -> ModelInfo:
    """Run the model once, since the outputs' shapes alone do not tell all the heads apart.

    With `legacy`, for a job that version 0.1.0 began, a doubtful reading is only logged.
    """
    sizes = InputSizes.of(file.input, settings)
    shape = sizes.tensor_shape(sizes.usual)
    grey = np.full((engine.batch_sizes[0], *shape), 0.45, np.float32)
    outputs = [output[0] for output in run_from_host(engine, grey, stream, only_row=0)]
    names = [output.name for output in engine.output_specs(shape)]
    trial = ProbeOutputs(outputs, sizes.usual, settings, output_names=names)
    if spec.custom_head:
        task: Task = CustomTask(trial, spec.custom_head)
    else:
        task = TASKS[settings.task or "detect"](trial, file.metadata)
    beside = sidecar_settings(file.path)
    try:
        check_outputs(trial, task)
        check_settings_used(task, [spec.settings, beside])
        check_normalization(task, file.metadata)
    except (ModelError, SettingsError) as error:
        if not legacy:
            raise
        log.warning(
            "%s: %s The job goes on as it began. To redo it, correct that and pass --overwrite.",
            spec.file,
            error,
        )

    final, resampler = task.settings, PreprocessKernel(task.settings, focus=sizes.focus)
    geometry = sizes, final.resize, final.crop_fraction or 1.0
    recipe = repr((file.digest, geometry, resampler.recipe)).encode()
    row_bytes = sum(array.nbytes for array in [grey[0], *outputs])
    fingerprint = hashlib.sha256(recipe).hexdigest()[:16]
    given = spec.settings.over(beside).over(Settings(name=file.path.stem))
    return ModelInfo(sizes, resampler, task, row_bytes, fingerprint, file.digest, given)
