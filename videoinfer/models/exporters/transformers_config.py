"""The `config.json` of transformers, which tells a model's task, head and classes."""

import re
from typing import Any

import msgspec

from ..outputs import EMBEDDINGS, HIDDEN_STATE, Pooling
from .base import Exported, Outputs, checked
from .image_processor import read_preprocessing

# By the end of an architecture's name, the task, and the outputs that it reads.
TASKS = {
    "ImageClassification": ("classify", ("logits",)),
    "ImageClassificationWithTeacher": ("classify", ("logits",)),
    "ObjectDetection": ("detect", ("logits", "pred_boxes")),
    "SemanticSegmentation": ("semantic", ("logits",)),
    "DepthEstimation": ("depth", ("predicted_depth",)),
    "PoseEstimation": ("pose", ("heatmaps",)),
}
_HEADS = dict.fromkeys(["detr", "table-transformer", "yolos"], "detr") | dict.fromkeys(
    "conditional_detr d_fine dab-detr deformable_detr deimv2 lw_detr rf_detr rt_detr "
    "rt_detr_v2".split(),
    "sigmoid_detr",
)
_DEPTH_KINDS = {
    "depth_anything": "inverse",
    "depth_pro": "inverse",
    "dpt": "inverse",
    "glpn": "metric",
    "zoedepth": "metric",
}
# Optimum leaves the pooled output out, so we pool these model types ourselves. Others pool with
# weights, which it leaves out too.
_POOLED: dict[Pooling, str] = {
    "first_token": "deit dinov2 dinov2_with_registers dinov3_vit vit vit_msn",
    "token_mean": "focalnet ijepa levit swin swinv2",
    "spatial_mean": "bit efficientnet mobilenet_v1 mobilenet_v2 regnet resnet",
}


class _Config(msgspec.Struct):
    """The fields that bear on the reading, with the library's defaults."""

    model_type: str
    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    problem_type: str | None = None
    use_focal_loss: bool = True
    depth_estimation_type: str | None = None
    num_channels: int = 3
    image_size: int | list[int] | None = None


def task_of(architecture: str) -> tuple[str, tuple[str, ...]] | None:
    """Its task and outputs, or None if no task reads it. An embedder's outputs are left open."""
    if re.search(r"(Model|WithProjection|ForPreTraining|ForMaskedImageModeling)$", architecture):
        return "embed", ()
    return TASKS.get(architecture.rpartition("For")[2])


def has_text_tower(config: object) -> bool:
    """Whether it has one that we export. SigLIP 2 at a fixed size calls itself a `siglip`."""
    if not isinstance(config, dict) or config.get("model_type") not in ("clip", "siglip"):
        return False
    return config.get("architectures") in (None, ["CLIPModel"], ["SiglipModel"])


def read(values: dict[str, Any], processor: object, outputs: Outputs) -> Exported | None:
    """What the config and the image `processor`'s state. None if they are of another network."""
    config = checked(values, _Config, "config.json")
    task, read_outputs = _shown_task(outputs)
    settings, unknown = read_preprocessing(processor, config.model_type)
    if processor is None and config.image_size:
        settings["size"] = config.image_size
    if config.num_channels == 1:
        settings["channels"] = "grey"
    architecture, *_ = config.architectures or [""]
    stated = task_of(architecture)
    if architecture and not stated:
        unknown = {"task": f"no task reads the outputs of a {architecture}"} | unknown
        return Exported(origin="config.json", settings=settings, unknown=unknown)
    # A classifier can be exported for its features.
    if not task or (stated and stated[0] not in (task, "classify" if task == "embed" else task)):
        return None

    labels = config.id2label or {0: "LABEL_0", 1: "LABEL_1"}
    shape, count, pooling = outputs[read_outputs[0]], max(labels) + 1, None
    settings["task"] = task
    if task in ("classify", "semantic", "detect"):
        settings["names"] = labels
    if task == "detect":
        settings["head"] = head = _HEADS.get(config.model_type) if config.use_focal_loss else None
        if not head:
            unknown["head"] = f"the head of a {config.model_type} is not known"
        counts = {"detr": [count + 1], "sigmoid_detr": [count], None: [count, count + 1]}[head]
        if shape and shape[-1] not in (0, *counts):
            return None
    elif task in ("classify", "semantic"):
        if shape[1] not in (0, count):
            return None
        if config.problem_type == "regression":
            settings["activation"] = "none"
        elif count == 1:
            settings["activation"] = "sigmoid"
        elif config.problem_type == "multi_label_classification":
            settings["multi_label"] = True
    elif task == "depth":
        is_metric = config.depth_estimation_type == "metric"
        settings["depth_kind"] = "metric" if is_metric else _DEPTH_KINDS.get(config.model_type)
    elif task == "pose":
        settings["head"] = "heatmap"
    else:
        width = shape[1 if len(shape) == 4 else -1] if shape else 0
        if width and (widths := _widths(values)) and width not in widths:
            return None
        pooling = next((k for k, v in _POOLED.items() if config.model_type in v.split()), None)
        if read_outputs == (HIDDEN_STATE,) and not pooling:
            reason = f"the export of this {config.model_type} lacks its pooler_output, and so can"
            unknown["task"] = f"{reason} only be read with task 'raw'"
    return Exported(
        origin="config.json and preprocessor_config.json",
        settings=settings,
        unknown=unknown,
        outputs=read_outputs,
        pooling=pooling,
    )


def _shown_task(outputs: Outputs) -> tuple[str | None, tuple[str, ...]]:
    """The task that the outputs' names and ranks show, and those of them that it reads."""
    for task, names in TASKS.values():
        rank = {"classify": 2, "semantic": 4}.get(task)
        if outputs.keys() >= set(names) and rank in (None, len(outputs[names[0]])):
            return task, names
    names = tuple(name for name in (*EMBEDDINGS, HIDDEN_STATE) if name in outputs)
    return "embed" if names else None, names[:1]


def _widths(config: dict[str, Any]) -> list[object]:
    """The lengths that an embedding may have, under the names that the families give them."""
    keys = "hidden_size hidden_dim projection_dim projection_size hidden_sizes".split()
    found = [config[key] for key in keys if key in config]
    if isinstance(tower := config.get("vision_config"), dict):
        # Older files leave out what is the default.
        return found + _widths(tower) if "hidden_size" in tower else []
    return [size for value in found for size in (value if isinstance(value, list) else [value])]
