"""The `config.json` of timm, whose `pretrained_cfg` gives the transform for evaluation."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...engines.network import InputSpec
from .base import Exported, Outputs, checked

_Positive = Annotated[int, Meta(gt=0)]
_Fraction = Annotated[float, Meta(gt=0, le=10)]


class _Transform(msgspec.Struct):
    """`pretrained_cfg`, with timm's defaults."""

    tag: str | None = None
    input_size: tuple[_Positive, _Positive, _Positive] = (3, 224, 224)
    test_input_size: tuple[_Positive, _Positive, _Positive] | None = None
    interpolation: str = "bicubic"
    crop_pct: _Fraction = 0.875
    test_crop_pct: _Fraction | None = None
    crop_mode: str = "center"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)


class _Config(msgspec.Struct):
    """What the file says of the network's output."""

    architecture: str
    pretrained_cfg: _Transform
    num_classes: int
    num_features: int = 0
    label_names: list[str] | dict[str, str] | None = None

    @property
    def is_projected(self) -> bool:
        """The image tower of a CLIP keeps its projection where others have their classifier."""
        name = f"{self.architecture}.{self.pretrained_cfg.tag}"
        is_tower = "clip" in name or "_pe_core_" in name
        return is_tower and not self.label_names and self.num_classes % 128 == 0


def is_timms(config: object) -> bool:
    return isinstance(config, dict) and "architecture" in config and "pretrained_cfg" in config


def read(values: dict[str, Any], image: InputSpec, outputs: Outputs) -> Exported | None:
    """What the config states of this input and these outputs. None if it is of another network."""
    config = checked(values, _Config, "config.json")
    transform, (output, *others) = config.pretrained_cfg, outputs.values()
    (channels, *size), fraction = transform.input_size, transform.crop_pct
    fixed = [image.height, image.width]
    if transform.test_input_size and size != fixed == list(transform.test_input_size[1:]):
        size, fraction = list(transform.test_input_size[1:]), transform.test_crop_pct or fraction
    if others or len(output) != 2 or image.channels not in (None, channels):
        return None
    if all(fixed) and fixed != size:
        return None

    settings: dict[str, Any]
    has_head = config.num_classes and output[1] in (0, config.num_classes)
    if has_head and not config.is_projected:
        settings = {"task": "classify", "names": config.label_names}
    elif has_head or not config.num_classes or output[1] == config.num_features:
        settings = {"task": "embed"}
    else:
        return None
    settings |= {"size": size, "mean": transform.mean, "std": transform.std}
    if channels == 1:
        settings |= {"channels": "grey"}

    unknown = {}
    if transform.interpolation in ("bilinear", "bicubic"):
        settings["interpolation"] = f"pillow_{transform.interpolation}"
    else:
        unknown["interpolation"] = f"its filter, {transform.interpolation}, is not built in"
    if transform.crop_mode not in ("center", "squash") or fraction > 1:
        unknown["resize"] = f"crop_mode {transform.crop_mode} at {fraction} is not built in"
    elif transform.crop_mode == "squash" and fraction == 1:
        settings["resize"] = "stretch"
    else:
        settings["resize"] = "center_crop" if transform.crop_mode == "center" else "stretch_crop"
        # timm rounds the size before the crop down, and we to the nearest.
        settings["crop_fraction"] = min(size) / math.floor(min(size) / fraction)
    return Exported(origin="config.json", settings=settings, unknown=unknown)
