"""Reads what exporters write in a model's metadata and in files beside it.

Note [Whose config?]: a `config.json` does not name its model, and another model's would give wrong
results in silence. So it is believed only if the model has the name that exporters give, or is the
only one in its folder, and only if the model's input and outputs are what the config describes.
"""

import os
import re
from pathlib import Path, PurePosixPath

import msgspec

from ...engines.network import Network
from ...errors import SettingsError
from ..settings import text_tower_beside
from . import paddleocr, rfdetr, timm_config, transformers_config
from .base import Exported, checked, read_json

__all__ = [
    "CONFIG_FILES",
    "EXPORT_KEY",
    "Exported",
    "config_paths",
    "read_exported",
    "read_processor",
    "related_names",
    "unused_config",
]

# The key in the metadata of the hub's exports. A change to `Exported` that old ones cannot be read
# with needs another.
EXPORT_KEY = "videoinfer_export_1"
CONFIG_FILES = "config.json", "preprocessor_config.json", "processor_config.json"
# Optimum and Transformers.js add words for the precision and the optimisations.
_USUAL_NAME = re.compile(
    r"(vision_)?model([_-](b?fp?(16|32)|q?u?int[48]|q[48](f16)?|bnb4|quantized|optimized|O[1-4]"
    r"|arm64|avx2|avx512|vnni))*\.onnx"
)
# Metadata with any of these describes the model by itself.
_OWN_KEYS = frozenset({"videoinfer", "task", "names"})


def read_exported(network: Network, path: Path, *, from_hub: bool) -> Exported | None:
    """What the model's exporter has stated, or None if nothing.

    A file `from_hub` never counts as alone in its folder: the hub's cache has only part of that.
    """
    try:
        if stored := network.metadata.get(EXPORT_KEY):
            return msgspec.json.decode(stored, type=Exported)
        if _OWN_KEYS & network.metadata.keys():
            return None
        found = rfdetr.read(network) or paddleocr.read(network, path)
        if found or not os.path.isfile(config := config_paths(path)[0]):
            return found
        # See Note [Whose config?].
        if _USUAL_NAME.fullmatch(path.name) or (not from_hub and _is_alone(path)):
            return _from_configs(network, config)
        return None
    except (SettingsError, msgspec.DecodeError) as error:
        reason = f"{error}. Mend that, or describe the model yourself"
        return Exported(origin="what its exporter wrote", unknown={"task": reason})


def unused_config(network: Network, path: Path) -> str | None:
    """For a model that `read_exported` knows nothing of, why an exporter's config is not its."""
    try:
        config = read_json(config_paths(path)[0])
    except (SettingsError, OSError):
        return None
    is_transformers = isinstance(config, dict) and "model_type" in config
    if _OWN_KEYS & network.metadata.keys() or not (is_transformers or timm_config.is_timms(config)):
        return None
    if not (_USUAL_NAME.fullmatch(path.name) or _is_alone(path)):
        return "it may be another ONNX file's; give the model a folder of its own"
    if timm_config.is_timms(config):
        return "the model has another input size or number of classes, or several outputs"
    if network.input.name != "pixel_values":
        return f"the model's input is named {network.input.name}, and not pixel_values"
    outputs = ", ".join(
        f"{name} {[size or '?' for size in shape]}" for name, shape in network.outputs.items()
    )
    return f"its architecture and id2label call for other outputs than {outputs}".replace("'", "")


def related_names(name: str) -> list[str]:
    """The files of a repository that may describe the model with this name there."""
    model = PurePosixPath(name)
    if model.stem == "inference":
        return [str(model.with_suffix(".yml"))]
    folders = [model.parent, *[model.parent.parent] * (model.parent.name == "onnx")]
    configs = [str(folder / config) for folder in folders for config in CONFIG_FILES]
    return configs if _USUAL_NAME.fullmatch(model.name) else []


def config_paths(model: Path) -> list[Path]:
    """The files that may describe a model, whether they exist or not. `config.json` is first."""
    folder = model.absolute().parent
    if folder.name == "onnx" and not os.path.isfile(folder / CONFIG_FILES[0]):
        folder = folder.parent
    return [*(folder / name for name in CONFIG_FILES), paddleocr.config_path(model)]


def read_processor(folder: Path) -> object:
    """The image processor's config, or None. Version 5 of transformers may nest it in another."""
    _, own, whole = (folder / name for name in CONFIG_FILES)
    outer = checked(read_json(whole), dict[str, object], whole.name) if whole.is_file() else {}
    if nested := outer.get("image_processor"):
        return nested
    return read_json(own) if os.path.isfile(own) else None


def _is_alone(model: Path) -> bool:
    folders = {model.absolute().parent, config_paths(model)[0].parent}
    found = (file for folder in folders for file in folder.glob("*.[oO][nN][nN][xX]"))
    return all(file.name in (model.name, text_tower_beside(model).name) for file in found)


def _from_configs(network: Network, path: Path) -> Exported | None:
    takes_pixel_values = network.input.name == "pixel_values"
    try:
        config = read_json(path)
    except (SettingsError, OSError):
        # Nothing suggests that it is this model's.
        if not takes_pixel_values:
            return None
        raise
    if timm_config.is_timms(config):
        return timm_config.read(config, network.input, network.outputs)
    if takes_pixel_values and isinstance(config, dict) and "model_type" in config:
        return transformers_config.read(config, read_processor(path.parent), network.outputs)
    return None
