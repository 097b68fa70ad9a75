"""Works out from a model's file and settings everything except the engine that will run it."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ..devices.base import Stream
from ..engines.base import Engine, EngineOptions, InputSpec, run_from_host
from ..errors import DeviceError, ModelError, SettingsError
from .coco import COCO_NAMES
from .geometry import InputSizes
from .heads import HEADS, recognise_head
from .heads.base import Trial
from .preprocess import Preprocessor
from .selection import Selector
from .settings import ModelSpec, Settings, metadata_settings, sidecar_settings, unknown

log = logging.getLogger(__name__)

GPU_BATCH_SIZE = 32


@contextmanager
def errors_naming(file: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except (ModelError, SettingsError, DeviceError) as error:
        raise type(error)(f"{file}: {error}") from error
    except OSError as error:
        raise ModelError(f"{file}: {error}") from error


def gather_settings(spec: ModelSpec, path: Path, metadata: Mapping[str, str]) -> Settings:
    settings = spec.settings.over(sidecar_settings(path)).over(metadata_settings(metadata))
    if settings.task not in (None, "detect"):
        raise ModelError(f"its task is {settings.task!r}, and only 'detect' is supported")
    return settings.over(Settings(name=path.stem))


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
class Description:
    """How to feed a detector and read its outputs."""

    settings: Settings
    names: tuple[str, ...]
    sizes: InputSizes
    preprocessor: Preprocessor
    selector: Selector


def describe(
    image: InputSpec,
    metadata: Mapping[str, str],
    settings: Settings,
    engine: Engine,
    stream: Stream,
) -> Description:
    """Run the model once, since the outputs' shapes alone do not tell all the heads apart."""
    sizes = InputSizes.of(image, settings)
    grey = np.full((engine.batch_sizes[0], *sizes.tensor_shape(sizes.usual)), 0.45)
    outputs = [output[0] for output in run_from_host(engine, grey, stream)]
    trial = Trial(outputs, sizes.usual, settings)
    head_name = settings.head or recognise_head(trial, metadata)
    settings = msgspec.structs.replace(settings, head=head_name)
    trial = Trial(outputs, sizes.usual, settings)
    trial.require(outputs[0].dtype in (np.float32, np.float16), "float32 or float16 outputs")
    head = HEADS[head_name](trial)

    usual = Settings(resize="letterbox", confidence=0.25, nms_iou=0.45, max_objects=300)
    settings = settings.over(head.defaults).over(usual)
    assert settings.confidence is not None and settings.nms_iou is not None and settings.max_objects
    names = _class_names(settings, head.class_count)
    for label in settings.labels or ():
        if label not in names:
            raise SettingsError(unknown("label", label, names))
    wanted = np.isin(names, settings.labels or names).astype(np.uint8)
    selector = Selector(head, settings.confidence, settings.nms_iou, settings.max_objects, wanted)
    return Description(settings, names, sizes, Preprocessor(settings, focus=sizes.focus), selector)


def _class_names(settings: Settings, class_count: int) -> tuple[str, ...]:
    if settings.names:
        if len(settings.names) != class_count:
            raise ModelError(
                f"it has {len(settings.names)} class names, but read with head {settings.head!r} "
                f"its output has {class_count} classes. Correct names or head."
            )
        return settings.names
    if class_count == len(COCO_NAMES):
        log.warning(
            "%s names no classes; taking its 80 as COCO's. Set names otherwise.", settings.name
        )
        return COCO_NAMES
    log.warning("%s names no classes, so their numbers serve as labels. Set names.", settings.name)
    return tuple(map(str, range(class_count)))
