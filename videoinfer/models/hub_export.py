"""Fetches a model of transformers or timm, and has a child process export it to ONNX.

The libraries take seconds to import and gigabytes to export, and all of that ends with the child.
It is given a folder and kept off the network, so it cannot fetch code.
"""

import logging
import os
import signal
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ..errors import ModelError, VideoInferError
from ..util.process import describe_exit, end_with_parent, start_helper
from .exporters import CONFIG_FILES, read_processor
from .exporters.base import checked, read_json
from .exporters.timm_config import is_timms
from .exporters.transformers_config import task_of
from .repository import Repository

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_INSTALL = "Install it with: pip install 'videoinfer[hub]'"
# What the child calls. Their modules import PyTorch.
_IMAGE_EXPORT = "videoinfer.models.hub_networks:exported"
_TEXT_EXPORT = "videoinfer.models.hub_text:exported_text"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    # Kernels on the hub are code.
    "USE_HUB_KERNELS": "0",
    # Assertions on a tensor's values have no ONNX form.
    "TRANSFORMERS_DISABLE_TORCH_CHECK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def export(repository: Repository, while_waiting: Callable[[], None]) -> bytes:
    """The ONNX file's content. `while_waiting` may end the export by raising."""
    folder = repository.download("config.json").parent
    config = checked(read_json(folder / "config.json"), dict[str, Any], "config.json")
    if not is_timms(config):
        for name in CONFIG_FILES[1:]:
            repository.download_if_present(name)
        _require_image_model(config, folder)
    _require_libraries("timm" if is_timms(config) else "transformers")
    log.info("Fetching and exporting %s. This is done once.", repository.name)
    _download_weights(repository)
    return _in_child(_IMAGE_EXPORT, folder, repository.source, while_waiting)


def export_text(repository: Repository, while_waiting: Callable[[], None]) -> bytes:
    """Likewise for the text tower, of a model that `has_text_tower`."""
    folder = repository.download("config.json").parent
    _require_libraries("transformers")
    for name in "tokenizer_config.json", "special_tokens_map.json":
        repository.download_if_present(name)
    # Older CLIPs have only the second form.
    forms = ["tokenizer.json"], ["vocab.json", "merges.txt"]
    if not any(all(map(repository.download_if_present, files)) for files in forms):
        raise ModelError("it has no tokenizer.json, which words need")
    log.info("Exporting the text tower of %s. This is done once.", repository.name)
    _download_weights(repository)
    return _in_child(_TEXT_EXPORT, folder, repository.source, while_waiting)


def _require_libraries(own: str) -> None:
    for library in "torch", "onnxscript", own:
        if not find_spec(library):
            raise ModelError(f"exporting it needs {library}, of the extra hub. {_INSTALL}")


def _require_image_model(config: dict[str, Any], folder: Path) -> None:
    """Refuse what cannot be exported, before its weights are fetched."""
    if "model_type" not in config:
        raise ModelError(
            "it is no model of transformers or timm. If it has an ONNX file, name that, as in "
            "hf:org/repo/file.onnx"
        )
    architecture, *_ = checked(config.get("architectures") or ["Model"], list[str], "config.json")
    if not task_of(architecture) or read_processor(folder) is None:
        raise ModelError(
            f"it is a {config['model_type']} {architecture}. What can be exported is a model with "
            "an image processor, for classification, embedding, detection, semantic segmentation, "
            "depth or top-down pose"
        )
    if config.get("quantization_config"):
        raise ModelError("its weights are quantised for PyTorch; name the model that it came from")


def _download_weights(repository: Repository) -> None:
    """Safetensors if it has them. PyTorch's own files are later read for their tensors alone."""
    for name in "model.safetensors", "pytorch_model.bin":
        if repository.download_if_present(name):
            return
        if index := repository.download_if_present(f"{name}.index.json"):
            shards = checked(read_json(index), dict[str, Any], index.name).get("weight_map")
            for shard in set(checked(shards, dict[str, str], index.name).values()):
                repository.download(shard)
            return
    try:
        repository.download("model.safetensors")
    except ModelError as error:
        example = f"hf:{repository.name}/onnx/model.onnx"
        raise ModelError(f"{error} If it has only ONNX files, name one, as in {example}") from error


def _in_child(function: str, folder: Path, source: str, while_waiting: Callable[[], None]) -> bytes:
    with tempfile.TemporaryFile() as output:
        process, connection = start_helper(_serve, output=output.fileno())
        try:
            connection.send((function, folder, source))
            while not connection.poll(_POLL_SECONDS):
                while_waiting()
            if problem := connection.recv():
                raise ModelError(problem)
            return connection.recv_bytes()
        except (EOFError, OSError):
            ending = describe_exit(process.wait())
            output.seek(0)
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ModelError(f"its export ended with {ending}. {last_line:.300}") from None
        finally:
            process.kill()
            process.wait()
            connection.close()


def _serve(connection: Connection) -> None:
    """The child's side. It sends what went wrong, or else None and then the file."""
    # The parent waits in a thread, which Ctrl-C does not reach.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ.update(_ENVIRONMENT)
    function, folder, source = connection.recv()
    end_with_parent(connection)
    try:
        content = resolve_name(function)(folder, source).SerializeToString()
    except Exception as error:  # The libraries raise every kind.
        cause = " ".join(str(error).split())[:600]
        if isinstance(error, ImportError):
            cause = f"a library of the extra hub is missing ({cause}). {_INSTALL}"
        elif not isinstance(error, VideoInferError):
            cause = f"it cannot be exported: {type(error).__name__}: {cause}"
        connection.send(cause)
    else:
        connection.send(None)
        connection.send_bytes(content)
