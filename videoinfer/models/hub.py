"""From what the user calls a model to a file on this machine."""

import logging
from pathlib import Path

from ..errors import ModelError
from ..util.cache import cached_file

log = logging.getLogger(__name__)

DEFAULT_MODEL = "detr-resnet-50"
_DEFAULT_REPOSITORY = "facebook/detr-resnet-50"
# Raise this when a change to the conversion outdates cached files.
_DETR_RECIPE = 1


def model_path(file: str) -> Path:
    if file in (DEFAULT_MODEL, _DEFAULT_REPOSITORY) and not Path(file).is_file():
        key = (_DEFAULT_REPOSITORY, _DETR_RECIPE)
        return cached_file("models", f"{DEFAULT_MODEL}.onnx", key, _converted_default)
    if file.startswith("hf:"):
        parts = file.removeprefix("hf:").split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise ModelError("a model on the hub is written hf:org/repo/file.onnx")
        repository, name = "/".join(parts[:2]), parts[2]
        path = _download(repository, name)
        _download_settings(repository, name)
        return path
    path = Path(file)
    if path.suffix in (".pt", ".pth"):
        raise ModelError(
            f"export it to ONNX first, as with: yolo export model={path.name} format=onnx"
        )
    if not path.is_file():
        raise ModelError(
            "no such file. A model is an ONNX file, a TensorRT engine, a MIGraphX .mxr file, "
            f"hf:org/repo/file.onnx or {DEFAULT_MODEL}"
        )
    return path


def _converted_default() -> bytes:
    from .detr_conversion import detr_to_onnx

    log.info("Fetching and converting %s (167 MB). This is done once.", _DEFAULT_REPOSITORY)
    files = [_download(_DEFAULT_REPOSITORY, name) for name in ("model.safetensors", "config.json")]
    return bytes(detr_to_onnx(*files).SerializeToString())


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # They come from the hub's client, its HTTP library and the disk.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"cannot fetch {name} from {repository} on Hugging Face: {cause}"
        ) from error


def _download_settings(repository: str, name: str) -> None:
    """A repository may hold a settings file, which the download puts beside the model."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        _download(repository, f"{name.rpartition('.')[0] or name}.json")
    except ModelError as error:
        if not isinstance(error.__cause__, EntryNotFoundError):
            log.warning("Going on without the model's settings file, if it has one: %s", error)
