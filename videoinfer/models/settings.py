"""A model's settings: from its metadata, the JSON file beside it, and the caller."""

import ast
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from ..devices import DEVICE_PATTERN
from ..engines import EngineChoice
from ..errors import SettingsError
from ..util import hints
from ..util.options import parse_options
from .custom import Head

# The values of the setting `task`, and each `Task` subclass, which is imported on first use.
TASKS = {
    "detect": "videoinfer.models.tasks.detect:DetectTask",
    "segment": "videoinfer.models.tasks.instances:SegmentTask",
    "obb": "videoinfer.models.tasks.oriented:ObbTask",
    "depth": "videoinfer.models.tasks.depth:DepthTask",
    "semantic": "videoinfer.models.tasks.semantic:SemanticTask",
    "pose": "videoinfer.models.tasks.instances:PoseTask",
    "classify": "videoinfer.models.tasks.vectors:ClassifyTask",
    "embed": "videoinfer.models.tasks.vectors:EmbedTask",
    "text": "videoinfer.models.tasks.text:TextTask",
    "raw": "videoinfer.models.tasks.host:RawTask",
}
# The values of the setting `head`, and what makes each `BoxHead`, which is imported on first use.
# A head that has postprocessing of its own is a `Task`.
HEADS = {
    "yolov5": "videoinfer.models.heads:YoloV5Head",
    "yolov5_raw": "videoinfer.models.heads:YoloV5RawHead",
    "yolov8": "videoinfer.models.heads:YoloV8Head",
    "yolo_nms_free": "videoinfer.models.heads:NmsFreeHead",
    "yolox": "videoinfer.models.heads:YoloxHead",
    "detr": "videoinfer.models.heads:DetrHead",
    "rtdetr": "videoinfer.models.heads:rtdetr_head",
    "sigmoid_detr": "videoinfer.models.heads:SigmoidDetrHead",
    "labels_boxes_scores": "videoinfer.models.heads:labels_boxes_scores_head",
    "dbnet": "videoinfer.models.tasks.dbnet:DbnetTask",
    "heatmap": "videoinfer.models.tasks.top_down:HeatmapTask",
    "simcc": "videoinfer.models.tasks.top_down:SimccTask",
}
HeightWidth = tuple[int, int]
Resize = Literal[
    "letterbox",
    "letterbox_top_left",
    "stretch",
    "center_crop",
    "stretch_crop",
    "fit_height",
    "affine",
    "affine_udp",
]
Interpolation = Literal["bilinear", "pillow_bilinear", "pillow_bicubic"]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Positive = Annotated[float, Meta(gt=0, le=1e6)]
_Finite = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Side = Annotated[int, Meta(ge=2, le=8192)]
MAX_OBJECTS_PER_FRAME = 10_000
_MAX_CLASSES = 100_000
_MAX_PROMPTS = 1000
_MAX_SETTINGS_BYTES = 16 * 2**20
# What Ultralytics does for a task, where that is not the task's default.
_ULTRALYTICS_TASKS = {
    "classify": {"resize": "center_crop", "interpolation": "pillow_bilinear"},
    "depth": {"depth_kind": "metric"},
}


class Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model's settings, of which None is "not set". The manual gives each one's default."""

    name: Annotated[str, Meta(min_length=1)] | None = None
    task: str | None = None
    head: str | None = None
    output: Annotated[str, Meta(min_length=1)] | None = None
    names: tuple[str, ...] | None = None
    prompts: Annotated[tuple[str, ...], Meta(min_length=1, max_length=_MAX_PROMPTS)] | None = None
    anchors: tuple[tuple[tuple[_Positive, _Positive], ...], ...] | None = None
    normalized_boxes: bool | None = None
    keypoint_shape: tuple[Annotated[int, Meta(ge=1, le=1000)], Literal[2, 3]] | None = None
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    depth_kind: Literal["metric", "inverse", "relative"] | None = None

    # Not a union with a plain side: msgspec 0.23 then crashes the garbage collector.
    size: tuple[_Side, _Side] | None = None
    short_side: _Side | None = None
    stride: Annotated[int, Meta(ge=1, le=8192)] | None = None
    resize: Resize | None = None
    crop_fraction: Annotated[float, Meta(ge=0.1, le=1)] | None = None
    rounding: Literal["nearest", "down"] | None = None
    interpolation: Interpolation | None = None
    fill: Annotated[float, Meta(ge=0, le=255)] | None = None
    channels: Literal["rgb", "bgr", "grey"] | None = None
    scale: _Positive | None = None
    mean: tuple[_Finite, _Finite, _Finite] | None = None
    std: tuple[_Positive, _Positive, _Positive] | None = None

    confidence: _Fraction | None = None
    nms_iou: _Fraction | None = None
    agnostic_nms: bool | None = None
    labels: Annotated[tuple[str, ...], Meta(min_length=1)] | None = None
    max_objects: Annotated[int, Meta(ge=1, le=MAX_OBJECTS_PER_FRAME)] | None = None
    top_k: Annotated[int, Meta(ge=1, le=1000)] | None = None
    multi_label: bool | None = None
    masks: bool | None = None
    maps: bool | None = None

    device: Annotated[str, Meta(pattern=f"^({DEVICE_PATTERN})$")] | None = None
    engine: str | None = None
    batch_size: Annotated[int, Meta(ge=1, le=256)] | None = None
    batch_timeout_seconds: Annotated[float, Meta(ge=0, le=10)] | None = None
    precision: Literal["fp16", "fp32"] | None = None
    compile: bool | None = None
    check_engine: bool | None = None

    @property
    def states_normalization(self) -> bool:
        return bool(self.mean or self.std or self.scale)

    @classmethod
    def parse(cls, values: Mapping[str, Any], origin: str) -> Self:
        values = dict(values)
        if isinstance(values.get("names"), Mapping):
            values["names"] = _names_in_order(values["names"], origin)
        elif isinstance(values.get("names"), str) and values.get("task") == "text":
            values["names"] = list(values["names"])
        if isinstance(values.get("size"), int):
            values["size"] = [values["size"]] * 2
        for key in "mean", "std":
            # One value serves every channel, of which a grey model has only the first.
            if isinstance(value := values.get(key), int | float):
                values[key] = [value] * 3
            elif isinstance(value, list | tuple) and len(value) == 1:
                values[key] = [*value] * 3
        for key in "labels", "prompts":
            if isinstance(values.get(key), str):
                values[key] = [values[key]]
        if isinstance(values.get("prompts"), set | frozenset):
            # Each process would otherwise have its own order, and so its own fingerprint.
            values["prompts"] = sorted(values["prompts"], key=str)
        for key, known in ("task", TASKS), ("head", HEADS):
            if (value := values.get(key)) is not None and not (
                isinstance(value, str) and value in known
            ):
                raise SettingsError(
                    f"{origin}: {key} cannot be {value!r:.80}: choose from {', '.join(known)}"
                )
        settings = parse_options(cls, values, origin)
        if settings.engine is not None:
            try:
                if EngineChoice.parse(settings.engine).engine == "auto":
                    # It is no choice, so it must not outrank one.
                    return msgspec.structs.replace(settings, engine=None)
            except SettingsError as error:
                raise SettingsError(f"{origin}: {error}") from None
        return settings

    def over(self, weaker: Self) -> Self:
        """These settings, with the gaps filled from `weaker`."""
        values = msgspec.structs.asdict(self)
        return msgspec.structs.replace(weaker, **{k: v for k, v in values.items() if v is not None})


@dataclass(frozen=True)
class ModelSpec:
    """A model that is described but not loaded. Equal descriptions are loaded once."""

    file: str
    settings: Settings
    custom_head: type[Head] | None = None


def model(file: str | os.PathLike[str] | ModelSpec, **settings: Any) -> ModelSpec:
    """Describe a model for a graph, without loading it.

    Args:
        file: An ONNX file, a built engine, `hf:org/repo`, `hf:org/repo/file.onnx` or a built-in
            name.
        **settings: Those of docs/reference/models.md, such as `labels=["car"]`. `head`
            may be a subclass of `Head`.

    Raises:
        SettingsError: If a setting is unknown or has a wrong value.
    """
    if not isinstance(file, str | os.PathLike | ModelSpec):
        raise SettingsError(f"a model is a path or a name, not {type(file).__name__}")
    hints.refuse_options(settings, hints.MODEL_SETTINGS)
    base = file if isinstance(file, ModelSpec) else ModelSpec(os.fspath(file), Settings())
    custom_head = None if settings.get("head") else base.custom_head
    if isinstance(settings.get("head"), type) and issubclass(settings["head"], Head):
        custom_head = settings.pop("head")
    elif not settings:
        return base
    return ModelSpec(
        base.file, Settings.parse(settings, base.file).over(base.settings), custom_head
    )


def sidecar_paths(model_path: Path) -> list[Path]:
    """Those of `yolo.json` and `yolo.onnx.json` that lie beside `yolo.onnx`."""
    candidates = {model_path.parent / f"{name}.json" for name in (model_path.stem, model_path.name)}
    return sorted(filter(os.path.isfile, candidates))


def text_tower_beside(model_path: Path) -> Path:
    """Where the text tower of an image-text model is, if it has one."""
    return model_path.parent / f"{model_path.stem}.text.onnx"


def sidecar_settings(model_path: Path) -> Settings:
    paths = sidecar_paths(model_path)
    if not paths:
        return Settings()
    if len(paths) > 1:
        raise SettingsError(f"both {paths[0]} and {paths[1]} hold settings; keep one of them")
    path = paths[0]
    content = read_limited(path)
    try:
        values = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SettingsError(f'{path} must hold an object of settings, such as {{"head": "yolov8"}}')
    return stored_settings(values, str(path))


def read_limited(path: Path) -> bytes:
    if path.stat().st_size > _MAX_SETTINGS_BYTES:
        raise SettingsError(f"{path} is over 16 MiB, too large for a file of settings")
    return path.read_bytes()


def is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics"


def metadata_settings(metadata: Mapping[str, str]) -> Settings:
    """From the Python literals that Ultralytics writes, and our own JSON under `videoinfer`."""
    origin = "the model's metadata"
    values: dict[str, Any] = {"task": metadata.get("task")}
    if is_ultralytics(metadata):
        values |= _ULTRALYTICS_TASKS.get(values["task"], {})
    if "rtdetr" in (metadata.get("head", "") + metadata.get("description", "")).lower():
        values["head"] = "rtdetr"
    keys = {key: key for key in ("names", "stride", "anchors")}
    keys |= {"imgsz": "size", "kpt_shape": "keypoint_shape"}
    try:
        values |= {keys[key]: ast.literal_eval(metadata[key]) for key in keys if key in metadata}
        values |= json.loads(metadata.get("videoinfer", "{}"))
    except (ValueError, SyntaxError, TypeError) as error:
        raise SettingsError(f"{origin} cannot be read: {error}") from None
    return stored_settings(values, origin)


def stored_settings(values: Mapping[str, Any], origin: str) -> Settings:
    """Parse settings from a file, which cannot name a device: that is chosen before it is read."""
    if "device" in values:
        raise SettingsError(f"{origin}: device belongs in the script, vi.model or --device")
    return Settings.parse(values, origin)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{key!r} is given twice")
        values[key] = value
    return values


def _names_in_order(names: Mapping[Any, Any], origin: str) -> list[str]:
    if not all(str(key).isdecimal() and int(key) < _MAX_CLASSES for key in names):
        raise SettingsError(f"{origin}: names must be a list, or have class numbers as its keys")
    by_number = {int(key): str(name) for key, name in names.items()}
    return [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]
