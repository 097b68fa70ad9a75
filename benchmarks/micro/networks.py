"""Well-known networks with seeded random weights, and their ONNX exports. Nothing is downloaded.

Libraries start some layers at or near zero, which would hide a fault in the branch before them. So
those get weights of a trained layer's size, and batch norms get the statistics of real frames.
"""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

os.environ.update(HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
os.environ.update(YOLO_VERBOSE="false")
# Its checks read tensors back, which a CUDA graph cannot capture.
os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"

OBJECTS_PER_FRAME = 10


class Detections(nn.Module):
    """A detector of transformers that gives only the outputs that Optimum exports."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(images)
        return outputs.logits, outputs.pred_boxes


class Embeddings(nn.Module):
    """An image tower of transformers that gives only its pooled output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).pooler_output


def classifier(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def detr() -> nn.Module:
    from transformers import DetrConfig, DetrForObjectDetection

    return Detections(DetrForObjectDetection(DetrConfig(num_labels=91)))


def rt_detr() -> nn.Module:
    from transformers import RTDetrConfig, RTDetrForObjectDetection

    return Detections(RTDetrForObjectDetection(RTDetrConfig(num_labels=80)))


def siglip() -> nn.Module:
    """The image tower of the index's default model, which is the library's default too."""
    from transformers import SiglipVisionConfig, SiglipVisionModel

    return Embeddings(SiglipVisionModel(SiglipVisionConfig()))


def yolo() -> nn.Module:
    from ultralytics import YOLO

    return YOLO("yolo11m.yaml").model


def export_with_torch(model: nn.Module, images: Tensor, path: Path, dynamo: bool) -> None:
    outputs = ["logits", "pred_boxes"][: 1 + isinstance(model, Detections)]
    names = {"input_names": ["pixel_values"], "output_names": outputs}
    if dynamo:
        shapes = [{0: torch.export.Dim("batch")}]
        torch.onnx.export(model, (images,), path, dynamic_shapes=shapes, verbose=False, **names)
    else:
        axes = {name: {0: "batch"} for name in ("pixel_values", *outputs)}
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
        torch.onnx.export(model, (images[:1],), path, **options, **names)
    if isinstance(model, Detections):
        model.model.config.architectures = [type(model.model).__name__]
        model.model.config.save_pretrained(path.parent)
        size = {"height": images.shape[2], "width": images.shape[3]}
        processor = {"size": size, "do_resize": True, "do_rescale": True, "do_normalize": False}
        path.with_name("preprocessor_config.json").write_text(json.dumps(processor))


def export_as_from_hub(model: nn.Module, images: Tensor, path: Path, dynamo: bool) -> None:
    """With the exporter and the settings that `hf:org/repo` gets."""
    from transformers import SiglipImageProcessorPil

    from videoinfer.models.hub_networks import exported

    with tempfile.TemporaryDirectory() as checkpoint:
        model.model.save_pretrained(checkpoint)
        SiglipImageProcessorPil().save_pretrained(checkpoint)
        path.write_bytes(exported(Path(checkpoint), "seeded/siglip@0").SerializeToString())


def export_with_ultralytics(model: nn.Module, images: Tensor, path: Path, dynamo: bool) -> None:
    """It chooses the exporter itself."""
    from ultralytics import YOLO

    wrapper = YOLO("yolo11m.yaml")
    wrapper.model.load_state_dict(model.state_dict())
    wrapper.model.pt_path = str(path.with_suffix(".pt"))
    wrapper.export(format="onnx", imgsz=images.shape[2], dynamic=True, simplify=False, device="cpu")


@dataclass(frozen=True)
class Recipe:
    """How a network is made and exported, and the side and number of its images in a batch.

    Attributes:
        can_be_captured: Whether a CUDA graph can hold its PyTorch code.
    """

    build: Callable[[], nn.Module]
    side: int
    batch: int
    export: Callable[[nn.Module, Tensor, Path, bool], None] = export_with_torch
    can_be_captured: bool = True


NETWORKS = {
    "vit-b16": Recipe(partial(classifier, "vit_base_patch16_224"), 224, 64),
    "siglip": Recipe(siglip, 224, 64, export_as_from_hub),
    "convnext-t": Recipe(partial(classifier, "convnext_tiny"), 224, 64),
    "resnet-50": Recipe(partial(classifier, "resnet50"), 224, 64),
    "detr": Recipe(detr, 800, 16),
    "yolo11m": Recipe(yolo, 640, 32, export_with_ultralytics),
    "rt-detr": Recipe(rt_detr, 640, 32, can_be_captured=False),
}


@torch.no_grad()
def calibrated(name: str, images: Tensor) -> nn.Module:
    torch.manual_seed(0)
    model = NETWORKS[name].build().eval()
    hooks = []
    for path, layer in model.named_modules():
        if hasattr(layer, "running_var"):
            # With a bias, fewer units are near their kink, and errors do not grow by each layer.
            layer.weight.uniform_(0.3, 0.6)
            layer.bias.uniform_(0.3, 0.6)
            hooks.append(layer.register_forward_pre_hook(_take_statistics))
        elif isinstance(layer, nn.LayerNorm):
            layer.weight.uniform_(0.8, 1.2)
            layer.bias.normal_(0, 0.05)
        elif isinstance(layer, nn.Linear):
            gain = 0.1 if "bbox_embed" in path else 0.7
            layer.weight.normal_(0, gain * layer.in_features**-0.5)
            if layer.bias is not None:
                layer.bias += 0.05 * torch.randn_like(layer.bias)
        if isinstance(getattr(layer, "gamma", None), Tensor):
            layer.gamma.uniform_(0.2, 0.6)
    if name == "rt-detr":
        hooks.append(model.model.model.decoder.class_embed[-1].register_forward_hook(_find_a_few))
    model(images)
    for hook in hooks:
        hook.remove()
    return model


def _take_statistics(norm: nn.Module, inputs: tuple[Tensor]) -> None:
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance + 0.01 * variance.mean())


def _find_a_few(scores: nn.Linear, inputs: tuple[Tensor], logits: Tensor) -> None:
    """So that a job has about as many objects to track and write as with trained weights."""
    deviation, mean = torch.std_mean(logits, (0, 1))
    gain = 3 / deviation
    last = ((logits - mean) * gain).amax(2).flatten().topk(OBJECTS_PER_FRAME * len(logits))[0][-1]
    scores.weight *= gain[:, None]
    scores.bias.copy_((scores.bias - mean) * gain - last)
