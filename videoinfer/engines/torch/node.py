"""What an operator's translation may ask about its node, and the table of translations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from ...errors import ModelError

Call = Callable[..., Any]
OPERATORS: dict[str, Callable[[Node], Call]] = {}


def operator(*names: str) -> Callable[[Callable[[Node], Call]], Callable[[Node], Call]]:
    """Register a translation. Its result is called with the inputs not read through `constant`."""

    def register(translate: Callable[[Node], Call]) -> Callable[[Node], Call]:
        OPERATORS.update(dict.fromkeys(names, translate))
        return translate

    return register


def tensor_of(proto: onnx.TensorProto) -> torch.Tensor:
    return torch.from_numpy(onnx.numpy_helper.to_array(proto).copy())


class Node:
    """An ONNX node, with the values that its inputs have for one input shape."""

    def __init__(
        self,
        proto: onnx.NodeProto,
        opset: int,
        inputs: Sequence[torch.Tensor | None],
        is_constant: Sequence[bool],
    ) -> None:
        self.kind = proto.op_type
        self.opset = opset
        self.output_count = len(proto.output)
        self.resolved: set[int] = set()
        self._name = proto.name or proto.output[0]
        self._inputs = inputs
        self._is_constant = is_constant
        self._attributes = {
            item.name: onnx.helper.get_attribute_value(item) for item in proto.attribute
        }

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def example(self, index: int = 0) -> torch.Tensor:
        """An input whose shape and type, but not content, hold for every run."""
        value = self._inputs[index]
        assert value is not None
        return value

    def constant(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An input as Python numbers, or the attribute that older opsets have in its place."""
        self.resolved.add(index)
        value = self._inputs[index] if index < len(self._inputs) else None
        if value is None:
            return self.attribute(attribute, default)
        self.require(self._is_constant[index], f"an input {index} that depends on the image")
        return value.tolist()

    def require(self, condition: object, feature: str) -> None:
        if not condition:
            raise ModelError(
                f"the torch engine does not support {self.kind} with {feature} (node {self._name})"
            )
