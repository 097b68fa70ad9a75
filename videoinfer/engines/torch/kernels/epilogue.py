"""What follows a layer's sums in the same pass: its bias, an activation and a residual."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .launch import (
    address_of,
    depth_in_groups,
    has_whole_groups,
    is_dense_like,
    is_queued,
    launch_groups,
    pitch_in_groups,
)

# `struct Epilogue` of the kernels.
EPILOGUE = np.dtype([("gate", "i4"), ("curve", "f4", 5), ("bounds", "f4", 3)])
_ROOT = math.sqrt(8 / math.pi)
# Each activation as a torch call, and as the kernels' `gate` and `curve`. Exact GELU's curve is a
# fit, which is within 4e-6 of it everywhere.
_GATES: dict[str, tuple[Callable[[Tensor], Tensor], int, Sequence[float]]] = {
    "": (lambda x: x, 0, [0] * 5),
    "silu": (functional.silu, 1, [0] * 5),
    "gelu none": (
        functional.gelu,
        2,
        [1.59565515, 0.0729398614, -2.50952324e-4, -6.09344114e-5, 2.22526424e-6],
    ),
    "gelu tanh": (
        partial(functional.gelu, approximate="tanh"),
        2,
        [_ROOT, 0.044715 * _ROOT, 0, 0, 0],
    ),
    "gelu sigmoid": (lambda x: x * torch.sigmoid(1.702 * x), 2, [1.702, 0, 0, 0, 0]),
}


class Activation(NamedTuple):
    """What follows a layer in the same kernel: SiLU or a kind of GELU, a clamp, or both."""

    gate: str = ""
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_gelu(self) -> bool:
        return self.gate.startswith("gelu")

    def __call__(self, x: Tensor) -> Tensor:
        x = _GATES[self.gate][0](x)
        return x.clamp(self.low, self.high) if self.low > -math.inf or self.high < math.inf else x


class Epilogue(NamedTuple):
    """All that is done to a layer's sums, in this order. Its tensors have their channels second.

    Attributes:
        residual: Added after the activation.
        final_relu: Whether ReLU follows the residual.
        out: Memory that may be used for the result.
    """

    bias: Tensor | None = None
    activation: Activation = Activation()
    residual: Tensor | None = None
    final_relu: bool = False
    out: Tensor | None = None

    @property
    def packed(self) -> tuple[object, ...]:
        """As an `EPILOGUE`."""
        gate, low, high = self.activation
        return *_GATES[gate][1:], (low, high, 0 if self.final_relu else -math.inf)

    def __call__(self, y: Tensor) -> Tensor:
        """Apply it to a layer's sums, which it may overwrite."""
        bias, activation, residual, final_relu, out = self
        if bias is None and residual is None and activation == Activation():
            return y
        if not (
            is_queued()
            and has_whole_groups(y)
            and is_dense_like(bias, y)
            and (residual is None or has_whole_groups(residual))
        ):
            y = activation(y if bias is None else y + bias[:, None, None])
            if residual is None:
                return y
            return (y + residual).relu_() if final_relu else y + residual
        target = out if out is not None and has_whole_groups(out) else y
        source = address_of(y), pitch_in_groups(y), depth_in_groups(y), address_of(bias)
        added = address_of(residual), pitch_in_groups(y if residual is None else residual)
        launch_groups(
            "layers",
            "activate",
            target,
            pitch_in_groups(target),
            *source,
            *added,
            np.array(self.packed, EPILOGUE),
        )
        return target
