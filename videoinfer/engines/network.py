"""An ONNX file in memory, and what it says of its input."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..devices.base import Shape
from ..errors import ModelError

Precision = Literal["fp16", "fp32"]
HEAVY_OPERATORS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_NOT_HALVED = frozenset({"QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"})
_IMAGE_TYPES = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.FLOAT16: np.float16}


@dataclass(frozen=True)
class InputSpec:
    """What a model file says of its image input. None is a free dimension."""

    name: str
    dtype: np.dtype[Any]
    batch: int | None
    channels: int
    height: int | None
    width: int | None

    @classmethod
    def of(cls, name: str, dtype: np.dtype[Any], dimensions: Sequence[int]) -> Self:
        """From a shape in which free dimensions are zero or negative."""
        sizes = [size if size > 0 else None for size in dimensions]
        if len(sizes) != 4 or sizes[1] not in (3, 12, None):
            shape = ", ".join(str(size or "?") for size in sizes)
            raise ModelError(
                f"its input is [{shape}]; export it with an input of [batch, 3, height, width]"
            )
        return cls(name, dtype, sizes[0], sizes[1] or 3, sizes[2], sizes[3])


def _digest(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.SerializeToString()).hexdigest()


class Network:
    """An ONNX graph with one image input. `model` must not be changed."""

    def __init__(self, model: onnx.ModelProto, name: str) -> None:
        self.model = model
        self.name = name
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.input = _image_input(model.graph)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            model = onnx.load(path, format="protobuf")
        except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"it is not a whole ONNX file ({error})") from error
        if not model.graph.node:
            raise ModelError("it is not an ONNX file: it holds no graph")
        # Before any rewriting, which a later version may do otherwise: results are tied to it.
        digest = _digest(model)
        _tidy(model.graph)
        # Before version 4, every initializer had to be an input too.
        model.ir_version = max(model.ir_version, 4)
        network = cls(model, path.stem)
        network.digest = digest
        return network

    @functools.cached_property
    def digest(self) -> str:
        return _digest(self.model)

    def precision(self, wanted: Precision) -> Precision:
        """The precision that `rewrites.for_gpu` gives."""
        halved = wanted == "fp16" and self.can_halve
        return "fp16" if halved or self.input.dtype == np.float16 else "fp32"

    @property
    def can_halve(self) -> bool:
        """False for networks that are already fp16 or quantised, or have control flow."""
        operators = {node.op_type for node in self.model.graph.node}
        is_float = self.input.dtype == np.float32
        return is_float and bool(operators & HEAVY_OPERATORS) and not operators & _NOT_HALVED

    def with_input_shape(self, shape: Shape) -> onnx.ModelProto:
        """A copy of the graph with no free dimension in its input."""
        model = copy.deepcopy(self.model)
        dimensions = model.graph.input[0].type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, shape, strict=True):
            dimension.dim_value = size
        return model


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
    _sort(graph)
    constants = {initializer.name for initializer in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in constants:
            del graph.input[index]


def _sort(graph: onnx.GraphProto) -> None:
    """Put each node after those that feed it, which some fp16 converters do not."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {
        index: [makers[name] for name in node.input if name in makers]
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
        nodes = [copy.copy(graph.node[index]) for index in order]
        del graph.node[:]
        graph.node.extend(nodes)


def _image_input(graph: onnx.GraphProto) -> InputSpec:
    if len(graph.input) != 1:
        names = ", ".join(value.name for value in graph.input)
        raise ModelError(
            f"it has {len(graph.input)} inputs ({names}); export it with the image alone"
        )
    tensor = graph.input[0].type.tensor_type
    if tensor.elem_type not in _IMAGE_TYPES:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        raise ModelError(f"its input is {kind}; export it with a float32 or float16 input")
    dimensions = [dimension.dim_value for dimension in tensor.shape.dim]
    return InputSpec.of(graph.input[0].name, np.dtype(_IMAGE_TYPES[tensor.elem_type]), dimensions)
