"""Works out a model's settings and task from its file, and refuses a doubtful reading."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from .. import engines
from ..devices.base import Array, Shape
from ..engines.base import BuiltFile
from ..engines.network import Network
from ..errors import ModelError, SettingsError
from ..util.options import not_default
from .loaded import InputSizes, ModelInfo
from .outputs import with_fixed_outputs, with_wanted_outputs
from .preprocess import PreprocessKernel
from .probe import ProbeOutputs
from .settings import ModelSpec, Settings, is_ultralytics, metadata_settings, sidecar_settings
from .tasks.base import Task, create_task
from .tasks.host import CustomTask

log = logging.getLogger(__name__)

NamedOutputs = tuple[list[str], list[Array]]
# The settings that say what a model is used for.
_PURPOSE = {"task", "head", "resize"}
# Those that only some tasks, heads and ways of resizing read.
_OPTIONAL = (
    "head names anchors normalized_boxes keypoint_shape activation crop_fraction fill confidence "
    "labels nms_iou agnostic_nms max_objects top_k multi_label masks maps depth_kind rounding"
).split()
# Values that ask for nothing, and so are never refused.
_NEUTRAL = Settings(
    normalized_boxes=False,
    activation="none",
    crop_fraction=1,
    agnostic_nms=False,
    multi_label=False,
    masks=False,
    maps=False,
)


@dataclass(frozen=True)
class ModelFile:
    """A model's file on this machine, from which its settings and its task are worked out.

    With `legacy`, for a job that version 0.1.0 began, a doubtful reading is only logged.
    """

    spec: ModelSpec
    path: Path
    engine_choice: str
    legacy: bool = False

    def settings(self, metadata: Mapping[str, str]) -> Settings:
        spec, beside = self.spec, sidecar_settings(self.path)
        settings = spec.settings.over(beside).over(metadata_settings(metadata))
        # A provider's options name libraries to load and folders to write: only a user gives them.
        is_the_users = spec.settings.engine or (beside.engine and not spec.file.startswith("hf:"))
        if not is_the_users and engines.EngineChoice.parse(settings.engine or "auto").options:
            if engines.EngineChoice.parse(self.engine_choice).engine == "auto":
                raise SettingsError(
                    "a provider's options cannot come from a model's metadata or from the hub; "
                    "choose the engine in --engine, the script or vi.model"
                )
            settings = msgspec.structs.replace(settings, engine=None)
        task = "raw" if spec.custom_head else "detect"
        return settings.over(Settings(name=self.path.stem, task=task))

    def network_to_run(self, network: Network, settings: Settings) -> Network:
        """With only the outputs that are read, and without a tail that our kernels replace."""
        return with_fixed_outputs(with_wanted_outputs(network, settings), settings)

    def describe(
        self, file: Network | BuiltFile, settings: Settings, run: Callable[[Shape], NamedOutputs]
    ) -> ModelInfo:
        """`run` gives the outputs for a grey input: their shapes do not tell all heads apart."""
        spec, sizes = self.spec, InputSizes.of(file.input, settings)
        shape = sizes.tensor_shape(sizes.default)
        names, outputs = run(shape)
        settings = sizes.layout.defaults_under(settings)
        probe = ProbeOutputs(outputs, sizes.default, settings, names, file.metadata)
        head, beside = spec.custom_head, sidecar_settings(self.path)
        task = CustomTask(probe, head) if head else create_task(probe)
        recognised = Settings(head=task.settings.head).over(settings)
        if InputSizes.of(file.input, recognised) != sizes:
            return self.describe(file, recognised, run)
        try:
            _check_outputs(probe, task)
            _check_settings_used(task, [spec.settings, beside])
            _check_normalization(task, file.metadata)
        except (ModelError, SettingsError) as error:
            if not self.legacy:
                raise
            advice = "The job goes on as it began. To redo it, correct that and pass --overwrite."
            log.warning("%s: %s %s", spec.file, error, advice)

        final, preprocess = task.settings, PreprocessKernel(task.settings, sizes.layout)
        geometry = sizes, final.resize, final.crop_fraction or 1.0
        digest = file.file_digest if isinstance(file, Network) else file.digest
        data_files = file.data_files if isinstance(file, Network) else ()
        recipe = repr((digest, geometry, preprocess.recipe)).encode()
        row_bytes = 4 * math.prod(shape) + sum(array.nbytes for array in outputs)
        fingerprint = hashlib.sha256(recipe).hexdigest()[:16]
        given = spec.settings.over(beside).over(Settings(name=self.path.stem))
        return ModelInfo(sizes, preprocess, task, row_bytes, fingerprint, digest, given, data_files)


def _check_outputs(probe: ProbeOutputs, task: Task) -> None:
    if problem := task.misreading(probe):
        reading = f"task {task.settings.task!r}"
        if "head" in task.uses:
            reading += f" and head {task.settings.head!r}"
        raise ModelError(f"it cannot be read with {reading}: {probe.described}, and {problem}")


def _check_normalization(task: Task, metadata: Mapping[str, str]) -> None:
    """A detector's head tells how it was trained. Nothing in these tasks' outputs does."""
    settings = task.settings
    # Every model of Ultralytics' takes pixels from 0 to 1.
    stated = settings.mean or settings.std or settings.scale or is_ultralytics(metadata)
    if stated or not task.needs_normalization:
        return
    raise SettingsError(
        "nothing says how its input is normalised, and a guess would give wrong answers. Set mean "
        "and std as in its training, in the script, vi.model or a .json file of the same name "
        'beside it. For torchvision and most of timm that is "mean": [0.485, 0.456, 0.406], '
        '"std": [0.229, 0.224, 0.225]; for pixels from -1 to 1, 0.5 throughout; and for pixels '
        'from 0 to 1, "std": [1, 1, 1] alone.'
    )


def _check_settings_used(task: Task, layers: Sequence[Settings]) -> None:
    """Refuse a setting that would be ignored. `layers` are the user's own, strongest first."""
    final, resize = task.settings, task.settings.resize or ""
    crops = resize.endswith("_crop")
    used = task.uses + ("fill",) * (resize != "stretch" and not crops)
    used += ("crop_fraction",) * (crops or resize.startswith("affine"))
    used += ("rounding",) * (crops or bool(final.short_side))
    implied = task.implies.over(_NEUTRAL)
    ignored = {key: getattr(implied, key) for key in _OPTIONAL if key not in used}
    found: dict[str, None] = {}
    for position, layer in enumerate(layers):
        given = not_default(layer)
        # A settings file may describe another use of the model than the script makes of it.
        replaced = any(given[key] != getattr(final, key) for key in given.keys() & _PURPOSE)
        if position and (replaced or isinstance(task, CustomTask)):
            break
        found |= {key: None for key in given if key in ignored and given[key] != ignored[key]}
    if not found:
        return
    reader = f"task {final.task!r}"
    if "head" in task.uses:
        reader += f" with head {final.head!r}"
    elif isinstance(task, CustomTask):
        reader = "a head of your own"
    if found.keys() & {"crop_fraction", "rounding", "fill"}:
        reader += f" and resize {final.resize!r}"
    raise SettingsError(
        f"{reader} has no use for {', '.join(found)}. Remove that, or correct task or head."
    )
