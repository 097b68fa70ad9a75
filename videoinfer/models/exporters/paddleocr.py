"""PaddleOCR's models: the characters in a recogniser's metadata, and `inference.yml`."""

import os
from pathlib import Path
from typing import Any

import msgspec

from ...engines.network import Network
from ...errors import SettingsError
from ...util.memo import memoized
from ..settings import read_limited
from .base import Exported, checked

_DETECTOR = {"task": "obb", "head": "dbnet"}


class _Postprocessing(msgspec.Struct):
    """The part of `inference.yml` that tells the kind of model."""

    name: str = ""
    character_dict: list[str] = []


class _Preprocessing(msgspec.Struct):
    """Its steps, each of which is a name with its options."""

    transform_ops: list[dict[str, dict[str, Any] | str]] = []


class _Config(msgspec.Struct, rename={"before": "PreProcess", "after": "PostProcess"}):
    """`inference.yml`."""

    before: _Preprocessing = msgspec.field(default_factory=_Preprocessing)
    after: _Postprocessing = msgspec.field(default_factory=_Postprocessing)


def config_path(model: Path) -> Path:
    return model.absolute().with_name(f"{model.stem}.yml")


def read(network: Network, path: Path) -> Exported | None:
    if network.input.name != "x" or len(network.outputs) != 1:
        return None
    if os.path.isfile(config := config_path(path)) and (found := _from_config(config)):
        return found
    if isinstance(characters := network.metadata.get("character"), str):
        # Not splitlines, which knows line breaks that are characters here.
        names = characters.replace("\r\n", "\n").removesuffix("\n").split("\n")
        return Exported(origin="PaddleOCR's metadata", settings={"task": "text", "names": names})
    may_be_dbnet = {"ConvTranspose", "Sigmoid"} <= network.operators
    if may_be_dbnet and memoized(("dbnet", network.digest), lambda: b"y" * _is_dbnet(network)):
        return Exported(origin="PaddleOCR's detector", settings=_DETECTOR)
    return None


def _is_dbnet(network: Network) -> bool:
    """The detector has no metadata, but its head is two transposed convolutions to one map."""
    model = network.model
    if "paddle" not in (model.producer_name + model.graph.name).lower():
        return False
    shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    upsampling = [node for node in model.graph.node if node.op_type == "ConvTranspose"]
    kernels = [tuple(shapes.get(node.input[1], ())[1:]) for node in upsampling]
    return len(kernels) == 2 and kernels[1] == (1, 2, 2)


def _from_config(path: Path) -> Exported | None:
    import yaml

    try:
        # This loader makes only text, lists and dicts, so a character such as 1 or y stays one.
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        values = yaml.load(read_limited(path), loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path.name} is not valid YAML ({error})") from None
    if not isinstance(values, dict) or "PostProcess" not in values:
        return None
    config = checked(values, _Config, path.name)
    steps = {name: step for entry in config.before.transform_ops for name, step in entry.items()}

    def numbers(step: str, key: str) -> list[float]:
        options = steps.get(step)
        try:
            return [float(n) for n in (options.get(key, []) if isinstance(options, dict) else [])]
        except (TypeError, ValueError):
            raise SettingsError(f"{path.name}: {key} of {step} is no list of numbers") from None

    settings: dict[str, Any]
    if config.after.name == "CTCLabelDecode":
        size = [int(side) for side in numbers("RecResizeImg", "image_shape")[1:]]
        settings = {"task": "text", "names": config.after.character_dict, "size": size}
    elif config.after.name == "DBPostProcess":
        settings = _DETECTOR | {key: numbers("NormalizeImage", key) for key in ("mean", "std")}
    else:
        return None
    if isinstance(decoding := steps.get("DecodeImage"), dict):
        settings["channels"] = str(decoding.get("img_mode", "")).lower()
    return Exported(origin=path.name, settings={k: v for k, v in settings.items() if v})
