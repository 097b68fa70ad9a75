"""The registry `OPERATORS`, and the `OnnxNode` from which each of them makes a torch call.

Note [What a call may do]: a CUDA graph captures it, so it reads no value back, uploads nothing, and
its results' shapes follow from its inputs' shapes. Tables are made while translating, on
`OnnxNode.device`. Any value that decides a shape is read through `OnnxNode.constant`, which refuses
one that depends on the image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor

from ....errors import ModelError
from ...onnx_graph import attribute_of

TorchOp = Callable[..., Any]
Translation = Callable[["OnnxNode"], TorchOp]
OPERATORS: dict[str, Translation] = {}


def operator(*names: str) -> Callable[[Translation], Translation]:
    """Register a translation. Its result is called with the inputs not read through `constant`."""

    def register(translate: Translation) -> Translation:
        OPERATORS.update(dict.fromkeys(names, translate))
        return translate

    return register


def as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A call gives a single output as it is, and several as a tuple."""
    return results if isinstance(results, tuple) else (results,)


def tensor_of(proto: onnx.TensorProto) -> torch.Tensor:
    torch_type(proto.data_type)
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


def torch_type(onnx_type: int) -> torch.dtype:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx_type)
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        name = onnx.TensorProto.DataType.Name(onnx_type).lower()
        raise ModelError(f"the torch engine does not support the type {name}")
    return torch.from_numpy(np.empty(0, dtype)).dtype


@dataclass
class OnnxNode:
    """An ONNX node, with the values that its inputs have for one input shape."""

    proto: onnx.NodeProto
    opset: int
    inputs: Sequence[Tensor | None]
    is_constant: Sequence[bool]
    # The inputs that the translation has read already, and that its call is not given.
    resolved: set[int] = field(default_factory=set)
    # Those of them whose values it has read, and not just their shapes.
    values_read: set[int] = field(default_factory=set)

    @classmethod
    def with_values(
        cls, proto: onnx.NodeProto, opset: int, inputs: Sequence[Tensor | None]
    ) -> Self:
        """A node that may read any input's value, since all are known."""
        return cls(proto, opset, inputs, [True] * len(inputs))

    @property
    def device(self) -> torch.device:
        """Where its call runs. One that reads only constants runs on the CPU."""
        devices = (value.device for value in self.inputs if value is not None)
        return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))

    def has(self, index: int) -> bool:
        """Whether an optional input is given."""
        return index < len(self.inputs) and self.inputs[index] is not None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute_of(self.proto, name, default)

    def example(self, index: int = 0) -> torch.Tensor:
        """An input whose shape and type, but not content, hold for every run."""
        value = self.inputs[index]
        assert value is not None
        return value

    def constant(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input as Python numbers, or the attribute that older opsets have in its place."""
        if self.has(index):
            return self.constant_tensor(index).tolist()
        self.resolved.add(index)
        return self.attribute(attribute, default)

    def constant_tensor(self, index: int) -> Tensor:
        self.require(self.is_constant[index], f"an input {index} that depends on the image")
        self.resolved.add(index)
        self.values_read.add(index)
        return self.example(index)

    def number(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """As `constant`, for one value, which exporters write with or without an axis."""
        values = np.ravel(self.constant(index, attribute, default)).tolist()
        return values[0] if values else default

    def choice(self, name: str, *allowed: Any) -> Any:
        """An attribute that must have one of these values, of which the first is its default."""
        value = self.attribute(name, allowed[0])
        self.require(value in allowed, f"{name} {value}")
        return value

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            kind, name = self.proto.op_type, self.proto.name or self.proto.output[0]
            raise ModelError(
                f"the torch engine does not support {kind} with {feature} (node {name})"
            )
