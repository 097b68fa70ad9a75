"""Works out a model's settings and task from its file, and refuses those that are in doubt."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from .. import engines
from ..devices.base import Array, Shape
from ..engines.base import BuiltFile
from ..engines.network import Network
from ..errors import ModelError, SettingsError
from ..util.options import not_default
from ..util.stamps import stamps
from .exporters import Exported, read_exported
from .hub import DEFAULT_INDEX_MODEL, is_exported, text_tower_path
from .input_sizes import InputSizes
from .loaded import ModelInfo
from .outputs import HIDDEN_STATE, with_fixed_outputs, with_wanted_outputs
from .preprocess import PreprocessKernel
from .probe import ProbeOutputs
from .settings import (
    ModelSpec,
    Settings,
    is_ultralytics,
    metadata_settings,
    sidecar_settings,
    stored_settings,
    text_tower_beside,
)
from .tasks.base import Task, create_task
from .tasks.host import CustomTask

log = logging.getLogger(__name__)

NamedOutputs = tuple[list[str], list[Array]]
# The settings that say what a model is used for.
_PURPOSE = {"task", "head", "resize"}
# Those that only some tasks, heads and ways of resizing read.
_OPTIONAL = (
    "head names anchors normalized_boxes keypoint_shape activation crop_fraction fill confidence "
    "labels nms_iou agnostic_nms max_objects top_k multi_label masks maps depth_kind rounding "
    "prompts"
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

    With `legacy`, for a job that version 0.1.0 began, such a doubt is only logged.
    """

    spec: ModelSpec
    path: Path
    engine_choice: str
    legacy: bool = False
    exported: Exported | None = None

    @cached_property
    def _beside(self) -> Settings:
        return sidecar_settings(self.path)

    @property
    def _given(self) -> Settings:
        """All that the user has said, in the script and in the settings file."""
        return self.spec.settings.over(self._beside)

    @cached_property
    def _text_tower(self) -> Path:
        if path := text_tower_path(self.spec.file):
            return path
        raise SettingsError(
            "prompts need an image-text model, and this has no text tower. Use a CLIP or SigLIP, "
            f"such as {DEFAULT_INDEX_MODEL}, or put a local model's text tower beside it, as "
            f"{text_tower_beside(self.path).name}."
        )

    def with_exported(self, network: Network) -> Self:
        """A copy that also knows what its exporter has stated."""
        from_hub = self.spec.file.startswith("hf:")
        return replace(self, exported=read_exported(network, self.path, from_hub=from_hub))

    def is_described_in_full(self, network: Network) -> bool:
        """Whether the user's settings need nothing of the exporter's, and so stand alone.

        Results and embeddings that were made with them then hold, whatever lies beside the model.
        """
        if not self.exported or self.exported.source:
            return False
        given, said = self._given, self.exported.settings
        if given.output or given.short_side:
            return False
        if self.legacy or given.head == "detr":
            return True
        if self.spec.custom_head or given.task == "raw":
            return given.states_normalization or not any(said.get("mean") or ())
        if given.task in (None, "detect"):
            return said.get("head") == "detr" and bool(given.names)
        if given.task in ("classify", "embed"):
            is_pooled = next(iter(network.outputs)) != HIDDEN_STATE
            return (
                given.states_normalization
                and is_pooled
                and bool(given.size or network.input.height)
            )
        return given.task == "semantic" and given.states_normalization

    def warn_of_unapplied(self, final: Settings) -> None:
        """Name the exporter's preprocessing that is left out, since the user's settings suffice."""
        assert self.exported
        given = not_default(self._given)
        try:
            said = not_default(stored_settings(self.exported.settings, self.exported.origin))
        except SettingsError:
            return
        keys = ("size", "short_side", "resize", "crop_fraction", "interpolation", "mean", "std")
        lost = {k: said[k] for k in keys if k in said and k not in given}
        if lost := {key: value for key, value in lost.items() if value != getattr(final, key)}:
            log.warning(
                "%s: its own settings describe it in full, so these from %s are not applied: %s. "
                "To use them, add them, or remove task, head and names.",
                self.spec.file,
                self.exported.origin,
                json.dumps(lost),
            )

    def settings(self, file: Network | BuiltFile) -> Settings:
        """Merged, strongest first: the caller's, the settings file, metadata, the exporter's."""
        spec, beside = self.spec, self._beside
        settings = self._given.over(metadata_settings(file.metadata))
        if self._is_prompted(settings):
            # Raises for a model without one, which is clearer than an error about its outputs.
            _ = self._text_tower
            # Its network is read as an embedder's. `PromptTask` makes a classifier of that.
            settings = msgspec.structs.replace(settings, task="embed")
        if self.exported:
            purpose = Settings(task="raw" if spec.custom_head else None)
            settings = self.exported.under(settings.over(purpose), file.input)
        if settings.output and isinstance(file, BuiltFile):
            raise SettingsError("output cannot be chosen in a built file; give the ONNX file")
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
        exported = self.exported or Exported(origin="")
        stated = exported.outputs if exported.settings.get("task") == settings.task else ()
        wanted = with_wanted_outputs(network, settings, stated, exported.pooling)
        return with_fixed_outputs(wanted, settings)

    def describe(
        self, file: Network | BuiltFile, settings: Settings, run: Callable[[Shape], NamedOutputs]
    ) -> ModelInfo:
        """Choose and check the task, and compute the fingerprint.

        `run` gives the outputs for a grey input: their shapes do not tell all heads apart.
        """
        spec, sizes = self.spec, InputSizes.of(file.input, settings)
        shape = sizes.tensor_shape(sizes.default)
        names, outputs = run(shape)
        settings = sizes.layout.defaults_under(settings)
        if settings.task == "semantic" and is_ultralytics(file.metadata) and outputs[0].ndim == 2:
            # Only for its label maps: results of its exports with logits are tied to a stretch.
            settings = settings.over(Settings(resize="letterbox"))
        probe = ProbeOutputs(outputs, sizes.default, settings, names, file.metadata)
        head, beside = spec.custom_head, self._beside
        task = CustomTask(probe, head) if head else self._task(probe)
        recognised = Settings(head=task.settings.head).over(settings)
        if InputSizes.of(file.input, recognised) != sizes:
            # The head that was recognised takes another input size, so probe again at that.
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
        geometry: tuple[object, ...] = sizes, final.resize, final.crop_fraction or 1.0
        # Only where they are set, so that older fingerprints stand.
        later = sizes.short_side, final.rounding, final.output
        geometry += later if any(later) else ()
        digest = file.file_digest if isinstance(file, Network) else file.digest
        if self.exported and self.exported.source and is_exported(spec.file):
            # Each version of PyTorch exports the same weights as other bytes.
            digest = hashlib.sha256(self.exported.source.encode()).hexdigest()
        data_files = file.data_files if isinstance(file, Network) else ()
        if self.exported and self.exported.pooling:
            geometry += (self.exported.pooling,)
        exported = self.exported.in_force(final) if self.exported else {}
        if self._is_prompted(final):
            # An export's two towers are of one commit, which its digest names.
            if not is_exported(spec.file):
                with self._text_tower.open("rb") as tower:
                    exported["text_tower"] = hashlib.file_digest(tower, "sha256").hexdigest()
                data_files = (*data_files, *stamps([self._text_tower]))
            geometry += final.prompts, exported.get("text_tower")
        recipe = repr((digest, geometry, preprocess.recipe)).encode()
        row_bytes = 4 * math.prod(shape) + sum(array.nbytes for array in outputs)
        fingerprint = hashlib.sha256(recipe).hexdigest()[:16]
        given = self._given.over(Settings(name=self.path.stem))
        return ModelInfo(
            sizes, preprocess, task, row_bytes, fingerprint, digest, given, exported, data_files
        )

    def _is_prompted(self, settings: Settings) -> bool:
        """Whether prompts make it a classifier. Any other task refuses them as unused."""
        is_ours = not self.spec.custom_head and self._given.task in (None, "classify", "embed")
        return bool(settings.prompts) and is_ours

    def _task(self, probe: ProbeOutputs) -> Task:
        if not self._is_prompted(probe.settings):
            return create_task(probe)
        from .prompts import PromptTask
        from .text_encoder import TextEncoder

        return PromptTask(probe, TextEncoder(self._text_tower))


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
    stated = settings.states_normalization or is_ultralytics(metadata)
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
