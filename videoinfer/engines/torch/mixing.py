"""Batches whose rows are of different models, which have one architecture.

Note [One launch for each architecture]: a CUDA graph reads memory at fixed addresses. So a mixed
graph reads only a table at one, which has the address of each row's block of weights.
Convolutions and matrix products follow that table in custom kernels. Any other layer with
weights, such as a norm, gets a copy of each row's, and is mapped over the rows by `torch.vmap`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor

from ...errors import ModelError
from ..network import HEAVY_OPERATORS
from .convolution import CustomLayer, WeightTable
from .kernels.epilogue import Epilogue
from .kernels.launch import queued_on
from .kernels.products import linear_epilogue
from .operators.registry import OnnxNode, TorchOp
from .weights import WeightSlot

# "mixed": each row has its own weights. "alike": all have those that the program is called with.
# "shapes": only the shapes of the results matter. "plain": torch does everything.
Mode = Literal["mixed", "alike", "shapes", "plain"]
# Beyond this for each row, copying weights would cost more than short batches do.
_MAX_GATHERED_BYTES = 1 << 20
# Products for each value that the layers read or write. On an H100, YOLOv8n-seg is still a tenth
# faster without cuDNN.
_MAX_LIGHT_NETWORK_INTENSITY = 150
_reading = ContextVar[tuple[Mode, WeightTable | None]]("reading", default=("plain", None))


@contextmanager
def reading_weights(mode: Mode, table: WeightTable | None = None) -> Iterator[None]:
    token = _reading.set((mode, table))
    try:
        yield
    finally:
        _reading.reset(token)


def is_mixed() -> bool:
    return _reading.get()[0] == "mixed"


class WeightedLayer:
    """Runs a node that reads weights, in the way that `reading_weights` has chosen.

    Attributes:
        custom: The same through the custom kernels, if they take it.
        keeps_rows: Whether all that it reads but weights and constants has the batch first.
        is_slow_to_mix: Whether it is a convolution or product that only torch can run, or a layer
            norm, whose own kernel takes one set of weights.
    """

    def __init__(
        self, node: OnnxNode, call: TorchOp, slots: Sequence[WeightSlot | None], rows: int
    ) -> None:
        self._call, self._slots, self._rows = call, slots, rows
        self.name = node.proto.name or node.proto.output[0]
        self._is_linear = node.proto.op_type == "Gemm"
        self._by_row = [
            index for index, slot in enumerate(slots) if not (slot or node.is_constant[index])
        ]
        examples = [node.example(index) for index in self._by_row]
        self.keeps_rows = bool(examples) and all(x.ndim > 1 and len(x) == rows for x in examples)
        # Broadcasting against a weight of more axes would move the batch.
        most_axes = max(len(slot.shape) for slot in slots if slot)
        self.keeps_rows &= all(x.ndim >= most_axes for x in examples)
        _, weight, bias, *_ = *slots, None, None
        self.custom = None
        if weight and weight.kind and self.keeps_rows:
            self.custom = CustomLayer.of(node, weight, bias)
        kind = node.proto.op_type
        self.is_slow_to_mix = not self.custom and kind in (*HEAVY_OPERATORS, "LayerNormalization")

    @property
    def gathered_bytes(self) -> int:
        """What is copied for each row of a mixed batch."""
        return 0 if self.custom else sum(slot.nbytes for slot in self._slots if slot)

    def __call__(self, *inputs: Any, **rest: Any) -> Any:
        """A convolution or matrix product may be given the rest of an `Epilogue`."""
        mode, table = _reading.get()
        is_fastest = self.custom and table and self.custom.is_fastest(table.stream.device)
        if self.custom and (is_fastest if mode == "alike" else mode != "plain"):
            return self.custom(inputs[0], table, **rest)
        if mode != "mixed":
            return self._call(*inputs, **rest)
        assert table
        y = self._mapped(table, list(inputs))
        return linear_epilogue(y, Epilogue(**rest)) if self._is_linear else Epilogue(**rest)(y)

    def _mapped(self, table: WeightTable, inputs: list[Any]) -> Tensor:
        axes: list[int | None] = [None] * len(inputs)
        for index, slot in enumerate(self._slots):
            if slot:
                inputs[index], axes[index] = table.gathered(slot, inputs[index]), 0
            elif index in self._by_row:
                inputs[index], axes[index] = inputs[index][:, None], 0
        # Mapped tensors have no address to give our kernels.
        with queued_on(None):
            result: Tensor = torch.vmap(self._call, tuple(axes))(*inputs)
        return result.squeeze(1)


def can_mix(layers: Sequence[WeightedLayer]) -> bool:
    gathered = sum(layer.gathered_bytes for layer in layers)
    return all(layer.keeps_rows for layer in layers) and gathered <= _MAX_GATHERED_BYTES


def require_rows(layers: Sequence[WeightedLayer]) -> None:
    """A network that mixes at its default size might not at another."""
    if layer := next((layer for layer in layers if not layer.keeps_rows), None):
        raise ModelError(f"its node {layer.name} does not have the batch first at this size")


def is_light(layers: Sequence[WeightedLayer]) -> bool:
    """Whether cuDNN would gain little even where all rows have the same weights."""
    if any(layer.is_slow_to_mix for layer in layers):
        return False
    custom = [layer.custom for layer in layers if layer.custom]
    products = sum(layer.products for layer in custom)
    values = sum(layer.values for layer in custom)
    return products <= _MAX_LIGHT_NETWORK_INTENSITY * values
