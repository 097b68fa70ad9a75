"""Parses an ONNX file into the one form that engines and rewrites take."""

import hashlib
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..util.stamps import Stamps
from .detector_graph import prepare_detector
from .external_data import load_external_data
from .onnx_graph import names_read, set_nodes

_IMAGE_TYPES = {
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.FLOAT16: "float16",
    onnx.TensorProto.UINT8: "uint8",
}


class ParsedFile(NamedTuple):
    """An ONNX file's model, in that form.

    Attributes:
        digest: From before any rewriting, which a later version may do otherwise: results are
            tied to it.
        data_files: The other files that some of its weights came from.
    """

    model: onnx.ModelProto
    digest: str
    data_files: Stamps


def parse(content: bytes, path: Path) -> ParsedFile:
    try:
        model = onnx.load_model_from_string(content)
        data_files = load_external_data(model, path)
    except (DecodeError, ValueError) as error:
        raise ModelError(f"it is not a whole ONNX file ({error})") from error
    if not model.graph.node:
        raise ModelError("it is not an ONNX file: it holds no graph")
    whole = model.SerializeToString()
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    _tidy(model.graph)
    _drop_unread_extras(model.graph)
    prepare_detector(model)
    _sort(model.graph)
    # Before version 4, every initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    return ParsedFile(model, hashlib.sha256(whole).hexdigest(), data_files)


def image_input(graph: onnx.GraphProto) -> tuple[str, str, list[int]]:
    """Its name, NumPy's name for its type, and its dimensions, of which the free ones are 0."""
    if len(graph.input) != 1:
        names = ", ".join(value.name for value in graph.input)
        raise ModelError(
            f"it has {len(graph.input)} inputs ({names}); export it with the image alone"
        )
    tensor = graph.input[0].type.tensor_type
    if tensor.elem_type not in _IMAGE_TYPES:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        raise ModelError(f"its input is {kind}; export it with a float32, float16 or uint8 input")
    dimensions = [dimension.dim_value for dimension in tensor.shape.dim]
    return graph.input[0].name, _IMAGE_TYPES[tensor.elem_type], dimensions


def _tidy(graph: onnx.GraphProto) -> None:
    """Make every constant an initializer and no initializer an input: one form for all passes."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].name != "sparse_value":
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if not isinstance(value, onnx.TensorProto):
                is_float = node.attribute[0].name.startswith("value_float")
                value = onnx.numpy_helper.from_array(np.array(value, "f4" if is_float else None))
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]
    constants = {initializer.name for initializer in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]


def _drop_unread_extras(graph: onnx.GraphProto) -> None:
    """Exporters name a pool's indices and a norm's statistics, which few engines can give."""
    read = {name for node in graph.node for name in names_read(node)}
    read.update(output.name for output in graph.output)
    for node in graph.node:
        if node.op_type in ("LayerNormalization", "MaxPool") and read.isdisjoint(node.output[1:]):
            del node.output[1:]


def _sort(graph: onnx.GraphProto) -> None:
    """Put each node after those that feed it, which some fp16 converters do not."""
    producers = {
        name: index for index, node in enumerate(graph.node) for name in node.output if name
    }
    needs = {
        index: [producers[name] for name in names_read(node) if name in producers]
        for index, node in enumerate(graph.node)
    }
    if any(need >= index for index, earlier in needs.items() for need in earlier):
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            node = graph.node[error.args[1][0]]
            raise ModelError(
                f"its graph has a cycle: the {node.op_type} node that gives {node.output[0]!r} "
                "depends on its own output. Export it again."
            ) from None
        set_nodes(graph, (graph.node[index] for index in order))
