"""Chains of reshapes, transposes and slices, taken in one step.

Exporters merge a batch with the heads of attention, and part them again later. One step at a time
each merge is a copy, though the whole chain is only another way to index the same memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels.launch import is_queued

# Sizes and strides, outermost first. Several in a row may stand for one axis.
_Axes = list[tuple[int, int]]


class ViewStep(NamedTuple):
    """A call that only indexes its input, and the view that it gives of a contiguous one."""

    call: Callable[[Tensor], Tensor]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, call: Callable[[Tensor], Tensor], shape: Sequence[int]) -> Self | None:
        """None if it does more than that."""
        view = call(source := torch.empty(tuple(shape), device="meta"))
        if view.untyped_storage() is not source.untyped_storage() or not view.numel():
            return None
        return cls(call, tuple(view.shape), view.stride(), int(view.storage_offset()))


@dataclass(frozen=True)
class ViewChain:
    """Several steps, which copy only if the last one's result cannot be a view of the input."""

    steps: Sequence[ViewStep]

    def __call__(self, x: Tensor) -> Tensor:
        if not is_queued():
            for step in self.steps:
                x = step.call(x)
            return x
        shape, (axes, offset) = tuple(x.shape), _layout(x)
        for step in self.steps:
            if composed := _composed(axes, offset, step):
                axes, offset = composed
            else:
                x = step.call(_strided(x, axes, offset).reshape(shape))
                axes, offset = _layout(x)
            shape = step.shape
        return _strided(x, axes, offset).reshape(shape)


def _layout(x: Tensor) -> tuple[_Axes, int]:
    return list(zip(x.shape, x.stride(), strict=True)), int(x.storage_offset())


def _strided(x: Tensor, axes: _Axes, offset: int) -> Tensor:
    return x.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)


def _composed(axes: _Axes, offset: int, step: ViewStep) -> tuple[_Axes, int] | None:
    """The layout of the step's result, for an input that has this one.

    The step counts its input's elements in order. Such a count is a number with a digit for each
    of the input's axes, and strides can stand for it as long as no digit carries into the next.
    """
    digits: _Axes = []
    for size, stride in axes:
        if digits and digits[-1][1] == size * stride:
            digits[-1] = digits[-1][0] * size, stride
        elif size > 1:
            digits.append((size, stride))
    places = [math.prod(size for size, _ in digits[i + 1 :]) for i in range(len(digits))]
    reached = [step.offset // place % size for place, (size, _) in zip(places, digits, strict=True)]
    offset += sum(digit * stride for digit, (_, stride) in zip(reached, digits, strict=True))

    result: _Axes = []
    for count, jump in zip(step.shape[::-1], step.strides[::-1], strict=True):
        if count > 1 and not jump:
            result.append((count, 0))
        while count > 1 and jump:
            index = next(i for i, place in enumerate(places) if place <= jump)
            (size, stride), (pace, rest) = digits[index], divmod(jump, places[index])
            taken = count if (count - 1) * pace < size else size // pace
            reached[index] += (taken - 1) * pace
            if rest or taken < 2 or count % taken or reached[index] >= size:
                return None
            result.append((taken, pace * stride))
            count, jump = count // taken, jump * taken
    return result[::-1], offset
