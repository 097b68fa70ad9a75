"""The `preprocessor_config.json` of transformers, as settings that do what its processor does."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from .base import checked

_Side = Annotated[int, Meta(gt=0, le=100_000)]
_FILTERS = {2: "pillow_bilinear", 3: "pillow_bicubic"}
_BICUBIC, _SHORT = {"resample": 3}, {"default_to_square": False}
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_DETR = _SHORT | {"size": 800, "max_size": 1333}
# The processors whose steps are known, by name, with their defaults where those are unusual.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "beit": _BICUBIC,
    "bit": _BICUBIC | _SHORT | _CROPPED,
    "blip": _BICUBIC,
    "chineseclip": _BICUBIC | _SHORT | _CROPPED,
    "clip": _BICUBIC | _SHORT | _CROPPED,
    "conditionaldetr": _DETR,
    "convnext": _BICUBIC | _SHORT | {"crop_pct": 0.875},
    "deformabledetr": _DETR,
    "deit": _BICUBIC | _CROPPED,
    "depthpro": {},
    "detr": _DETR,
    "dinov3vit": {},
    "dpt": _BICUBIC,
    "efficientnet": _BICUBIC | {"include_top": True},
    "levit": _BICUBIC | _SHORT | _CROPPED,
    "mobilenetv1": _SHORT | _CROPPED,
    "mobilenetv2": _SHORT | _CROPPED,
    "mobilevit": _BICUBIC | _SHORT | _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "poolformer": _BICUBIC | _SHORT | _CROPPED | {"crop_pct": 0.9},
    "pvt": _BICUBIC,
    "rfdetr": _DETR,
    "rtdetr": _SHORT | {"do_normalize": False},
    "segformer": {},
    "siglip": _BICUBIC,
    "vit": {},
    "vitpose": {},
    "yolos": _DETR,
}
# The oldest files do not name their processor. These model types use another type's.
_BORROWED = {"cvt": "convnext", "regnet": "convnext", "resnet": "convnext", "swin": "vit"}
_WITHOUT_ANTIALIASING = "depthpro", "rfdetr"


class _Size(msgspec.Struct):
    """One of the library's ways to give a size."""

    height: _Side | None = None
    width: _Side | None = None
    shortest_edge: _Side | None = None
    longest_edge: _Side | None = None
    max_height: _Side | None = None
    max_width: _Side | None = None


class _Processor(msgspec.Struct):
    """The fields that bear on the input, with the defaults that most processors have."""

    do_resize: bool = True
    # Not a union of a side, a pair and a `_Size`, with which msgspec 0.23 crashes.
    size: Any = None
    max_size: _Side | None = None
    default_to_square: bool = True
    resample: int = 2
    keep_aspect_ratio: bool = False
    ensure_multiple_of: Annotated[float, Meta(gt=0)] = 1
    do_center_crop: bool = False
    crop_size: Any = None
    crop_pct: Annotated[float, Meta(ge=0.1, le=10)] = 1
    do_pad: bool = False
    pad_size: Any = None
    size_divisor: int | None = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: float | list[float] | None = None
    image_std: float | list[float] | None = None
    include_top: bool = False
    do_flip_channel_order: bool = False


def read_preprocessing(values: object, model_type: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and those that the user must give, each with the reason."""
    if values is None:
        return {}, {"mean": "there is no preprocessor_config.json to say how input is normalised"}
    said = checked(values, dict[str, Any], "preprocessor_config.json")
    name = str(said.get("image_processor_type") or said.get("feature_extractor_type") or model_type)
    kind = re.sub(r"[_-]|(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name).lower()
    kind = _BORROWED.get(kind, kind)
    said = _PROCESSORS.get(kind, {}) | {k: v for k, v in said.items() if v is not None}
    processor = checked(said, _Processor, "preprocessor_config.json")

    settings, unknown = dict[str, Any](), dict[str, str]()
    if geometry := _geometry(processor, kind):
        settings |= geometry
    else:
        unknown["resize"] = f"the way in which this {name} resizes, crops or pads is not built in"
        unknown["size"] = f"this {name} has no size that can be used"
    if kind not in _PROCESSORS:
        unknown["resize"] = f"the steps of {name} are not known"
    if kind in (*_WITHOUT_ANTIALIASING, "vitpose") and processor.resample == 2:
        settings["interpolation"] = "bilinear"
    elif processor.resample in _FILTERS:
        settings["interpolation"] = _FILTERS[processor.resample]
    else:
        unknown["interpolation"] = f"its filter (resample {processor.resample}) is not built in"
    if levels := _levels(processor, normalizes=processor.do_normalize and kind != "mobilevit"):
        settings |= levels
    else:
        unknown["mean"] = "it has no image_mean and image_std for each channel"
    return settings, unknown


def _levels(processor: _Processor, *, normalizes: bool) -> dict[str, Any] | None:
    """The settings for its normalisation, or None if it lacks a mean or std for each channel."""
    own_mean, own_std = (
        (value * 3 if len(value) == 1 else value) if isinstance(value, list) else [value] * 3
        for value in (processor.image_mean, processor.image_std)
    )
    mean: list[Any] = own_mean if normalizes else [0] * 3
    std: list[Any] = own_std if normalizes else [1] * 3
    again: list[Any] = own_std if processor.include_top else [1] * 3
    if None in (*mean, *std, *again) or {len(mean), len(std), len(again)} != {3}:
        return None
    # EfficientNet's processor can subtract 1 first, and divide by the deviation a second time.
    mean = [value + (processor.rescale_offset and processor.do_rescale) for value in mean]
    std = [first * second for first, second in zip(std, again, strict=True)]
    levels = {"scale": processor.rescale_factor if processor.do_rescale else 1}
    order = {"channels": "bgr"} if processor.do_flip_channel_order else {}
    return {**levels, **order, "mean": mean, "std": std}


def _geometry(processor: _Processor, kind: str) -> dict[str, Any] | None:
    """The settings for the processor's resize, crop and padding, or None if there are none such."""
    size = _as_size(processor.size, is_square=processor.default_to_square)
    crop = _as_size(processor.crop_size if processor.do_center_crop else None, is_square=True)
    short, height, width = size.shortest_edge, size.height, size.width
    padded = _as_size(processor.pad_size if processor.do_pad else None, is_square=True)
    canvas = [padded.height, padded.width]
    if not processor.do_resize or (processor.do_pad and processor.size_divisor):
        return None
    if all(canvas) and canvas == [size.max_height, size.max_width]:
        # It pads with 0 after normalising, and other DETRs are also told where by a mask.
        is_black = kind == "rtdetr" and not processor.do_normalize
        return {"size": canvas, "resize": "letterbox_top_left", "fill": 0} if is_black else None
    if (any(canvas) and canvas != [height, width]) or not (short or (height and width)):
        return None
    if kind == "convnext" and short:
        if short >= 384:
            return {"size": short, "resize": "stretch"}
        short, crop = int(short / processor.crop_pct), _Size(short, short)
    elif kind == "levit" and short:
        short = int(256 / 224 * short)
    elif kind == "poolformer":
        if not short and height != width:
            return None
        short = int((short or height or 0) / processor.crop_pct)

    if short and processor.do_center_crop | (kind == "convnext"):
        if not crop.height or crop.height != crop.width or crop.height > short or size.longest_edge:
            return None
        return _cropped("center_crop", [crop.height] * 2, crop.height / short)
    if short:
        longest = size.longest_edge or (not isinstance(processor.size, dict) and processor.max_size)
        stride = 16 if kind == "yolos" else 1
        sizes = {"short_side": short, "size": longest or None, "stride": stride}
        return sizes | {"resize": "stretch", "rounding": "down"}

    assert height and width
    if kind == "vitpose":
        return {"size": [height, width], "resize": "affine_udp"}
    if processor.do_center_crop and (crop.height, crop.width) != (height, width):
        if not (crop.height and crop.width) or crop.height * width != crop.width * height:
            return None
        fraction = crop.height / height
        return (
            _cropped("stretch_crop", [crop.height, crop.width], fraction) if fraction < 1 else None
        )
    stride = max(1, round(processor.ensure_multiple_of))
    if processor.keep_aspect_ratio:
        sizes = {"short_side": height, "stride": stride}
        return sizes | {"resize": "stretch"} if height == width else None
    return {
        "size": [round(side / stride) * stride for side in (height, width)],
        "resize": "stretch",
    }


def _cropped(resize: str, size: list[int], fraction: float) -> dict[str, Any]:
    return {"size": size, "resize": resize, "crop_fraction": fraction, "rounding": "down"}


def _as_size(value: object, *, is_square: bool) -> _Size:
    if isinstance(value, int | float):
        value = [value, value] if is_square else {"shortest_edge": value}
    if isinstance(value, list):
        value = dict(zip(("height", "width"), value, strict=False))
    return checked(value or {}, _Size, "a size in preprocessor_config.json")
