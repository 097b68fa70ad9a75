"""The weights that an ONNX file keeps in other files.

A model names those files itself, so it must not be able to name any file on the machine.
"""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..util.stamps import Stamps, stamps

# A protobuf message holds no more.
_MAX_BYTES = 2**31 - 1


def locations(model: onnx.ModelProto | bytes) -> list[str]:
    """The files that it names, relative to its folder. What is no ONNX file names none."""
    if isinstance(model, bytes):
        try:
            model = onnx.load_model_from_string(model)
        except DecodeError:
            return []
    return sorted({_location(tensor) for tensor in _external_tensors(model)})


def load_external_data(model: onnx.ModelProto, path: Path) -> Stamps:
    """Put the weights into the model that was read from `path`. Gives the files as they were."""
    files = {name: _data_file(path, name) for name in locations(model)}
    before, total = stamps(files.values()), 0
    for tensor in _external_tensors(model):
        name, entries = _location(tensor), {e.key: e.value for e in tensor.external_data}
        with files[name].open("rb") as file:
            size, offset = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                raise ModelError(f"its weights file {name} is cut short, or is another model's")
            if (total := total + length) > _MAX_BYTES:
                raise ModelError("its weights are over 2 GiB, which is the most that can be loaded")
            file.seek(offset)
            tensor.raw_data = file.read(length)
        # Exactly as the library onnx leaves it, since fingerprints depend on the model's bytes.
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return before


def _location(tensor: onnx.TensorProto) -> str:
    name = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    relative = PurePosixPath(name if isinstance(name, str) else "")
    if not relative.parts or relative.is_absolute() or ".." in relative.parts:
        raise ModelError(f"it wants weights from {name!r:.200}, which is not in its folder")
    return str(relative)


def _data_file(model: Path, name: str) -> Path:
    """Beside the model, or beside the file that the model is a link to."""
    folders = [model.parent.resolve(), model.resolve().parent]
    named = next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
    if named is None:
        raise ModelError(f"its weights are in {name}, which must be beside it")
    # The hub's cache links every file to its repository's blobs, and some of those to shared ones.
    if model.is_symlink():
        blobs = (model.parent / model.readlink()).parent.resolve()
        folders += [blobs, blobs.parent.parent / "blobs"] * (blobs.name == "blobs")
    if not any(map(named.resolve().is_relative_to, folders)):
        raise ModelError(f"its weights file {name} is a link out of its folder; copy it there")
    return named


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = (tensor for graph in (model.graph, *model.functions) for tensor in _tensors(graph))
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    if isinstance(graph, onnx.GraphProto):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    defaults = graph.attribute_proto if isinstance(graph, onnx.FunctionProto) else ()
    for attribute in chain(defaults, *(node.attribute for node in graph.node)):
        yield from (attribute.t, *attribute.tensors)
        for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
            yield from (sparse.values, sparse.indices)
        for inner in (attribute.g, *attribute.graphs):
            yield from _tensors(inner)
