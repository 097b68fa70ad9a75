"""From what the user calls a model to a file on this machine."""

import logging
import threading
from pathlib import Path, PurePath

from ..errors import ModelError
from ..util.cache import cached_file
from .hub_cache import CachedExport
from .repository import HubName, Repository
from .settings import text_tower_beside

log = logging.getLogger(__name__)

DEFAULT_MODEL = "detr-resnet-50"
DEFAULT_INDEX_MODEL = "hf:google/siglip-base-patch16-224"
# Pinned, so that its vectors have one fingerprint on whichever machine and day they are made.
_DEFAULT_INDEX_COMMIT = "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
_DEFAULT_REPOSITORY = "facebook/detr-resnet-50"
# If this changes, raise _DETR_RECIPE too: the cache's key does not hold the commit.
_DEFAULT_COMMIT = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
# Raise this when a change to the conversion outdates cached files.
_DETR_RECIPE = 1


def model_path(file: str, closing: threading.Event | None = None) -> Path:
    """The model's file, which is first fetched or exported if need be. `closing` ends an export."""
    if file in (DEFAULT_MODEL, _DEFAULT_REPOSITORY) and not Path(file).is_file():
        key = (_DEFAULT_REPOSITORY, _DETR_RECIPE)
        return cached_file("models", f"{DEFAULT_MODEL}.onnx", key, _converted_default)
    if file.startswith("hf:"):
        name = HubName.parse(file)
        if name.file:
            return _downloaded(Repository(name.repository, name.revision), name.file)
        return _export(file, closing).model()
    path = Path(file)
    if path.suffix in (".pt", ".pth"):
        raise ModelError(
            f"export it to ONNX first, as with: yolo export model={path.name} format=onnx"
        )
    if path.is_dir():
        raise ModelError(f"it is a folder. Name the model in it, such as {path / 'model.onnx'}")
    if not path.is_file():
        raise ModelError(
            "no such file. A model is an ONNX file, a TensorRT engine, a MIGraphX .mxr file, "
            f"hf:org/repo, hf:org/repo/file.onnx or {DEFAULT_MODEL}"
        )
    return path


def text_tower_path(file: str, closing: threading.Event | None = None) -> Path | None:
    """The file that turns words into vectors for this model, if it has one."""
    if is_exported(file):
        return _export(file, closing).text_tower()
    if not file.startswith("hf:") and (path := text_tower_beside(Path(file))).is_file():
        return path
    return None


def export_text_tower(file: str) -> Path | None:
    """Export it ahead of its use. A cached model lacks it if that failed or was interrupted."""
    return _export(file).try_text_tower() if is_exported(file) else None


def pinned_name(file: str) -> str:
    """A name that gives the same weights later and elsewhere, for a model that has been loaded.

    On the hub that has the commit in place of a branch, and for a file it is an absolute path.
    """
    if is_exported(file):
        return f"hf:{_export(file).source()}"
    if file.startswith("hf:"):
        name = HubName.parse(file)
        (repository := Repository(name.repository, name.revision)).download(str(name.file))
        return f"hf:{repository.source}/{name.file}"
    return str(Path(file).absolute()) if Path(file).is_file() else file


def is_exported(file: str) -> bool:
    """Whether it names a whole repository, which we export, and not a file."""
    return file.startswith("hf:") and not HubName.parse(file).file


def model_stem(file: str) -> str:
    """The stem of its `model_path`, which is its name unless it is given one."""
    return HubName.parse(file).stem if file.startswith("hf:") else PurePath(file).stem


def _converted_default() -> bytes:
    from .detr_conversion import detr_to_onnx

    log.info("Fetching and converting %s (167 MB). This is done once.", _DEFAULT_REPOSITORY)
    repository = Repository(_DEFAULT_REPOSITORY, _DEFAULT_COMMIT)
    files = [repository.download(name) for name in ("model.safetensors", "config.json")]
    return bytes(detr_to_onnx(*files).SerializeToString())


def _export(file: str, closing: threading.Event | None = None) -> CachedExport:
    name = HubName.parse(file)
    pin = _DEFAULT_INDEX_COMMIT if name == HubName.parse(DEFAULT_INDEX_MODEL) else None
    return CachedExport(name, pin, closing or threading.Event())


def _downloaded(repository: Repository, name: str) -> Path:
    """Download a model, and beside it its external data, settings file and exporter's configs."""
    from .exporters import related_names

    path = repository.download(name)
    for data in _data_names(path) if path.suffix == ".onnx" else ():
        repository.download((PurePath(name).parent / data).as_posix())
    for other in (f"{name.rpartition('.')[0] or name}.json", *related_names(name)):
        try:
            repository.download_if_present(other)
        except ModelError as error:
            log.warning("Going on without %s, if the model has one: %s", other, error)
    return path


def _data_names(path: Path) -> list[str]:
    content = path.read_bytes()
    # Quicker than importing onnx: this is how protobuf stores the key of external data.
    if b"\x08location" not in content:
        return []
    from ..engines.external_data import locations

    return locations(content)
