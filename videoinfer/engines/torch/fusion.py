"""Saves passes over memory: our convolutions add residuals, and write into their Concat."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .kernels import joined_in
from .mixing import WeightedLayer
from .operators import TorchOp
from .weights import GROUP


@dataclass(eq=False)
class TorchCall:
    """One call of a program, by the names of its values. `last_reads` are freed after it.

    Attributes:
        operator: The ONNX operator that it stands for.
        keywords: The values that it is given by keyword.
    """

    operator: str
    call: TorchOp
    inputs: list[str]
    outputs: list[str]
    keywords: dict[str, str] = field(default_factory=dict)
    last_reads: list[str] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.keywords.values()]

    @property
    def is_own_convolution(self) -> bool:
        own = self.call.own if isinstance(self.call, WeightedLayer) else None
        return own is not None and own.weight.kind == "dense"


# Of the fp16 values that have four axes.
Shapes = Mapping[str, tuple[int, ...]]


def with_residuals(steps: list[TorchCall], shapes: Shapes, outputs: list[str]) -> list[TorchCall]:
    """A convolution takes the place of the Add that alone reads it."""
    reads = Counter([*outputs, *(name for step in steps for name in step.reads)])
    convolutions = {
        step.outputs[0]: step
        for step in steps
        if step.is_own_convolution and reads[step.outputs[0]] == 1
    }
    fused, absorbed = [], set()
    for step in steps:
        if step.operator == "Add" and len({shapes.get(name, name) for name in step.inputs}) == 1:
            first, second = sorted(step.inputs, key=convolutions.__contains__, reverse=True)
            if plain := convolutions.get(first):
                absorbed.add(plain)
                step = TorchCall("Conv", plain.call, plain.inputs, step.outputs, {"plus": second})
        fused.append(step)
    return [step for step in fused if step not in absorbed]


def with_concats_in_place(
    steps: list[TorchCall], shapes: Shapes, device: torch.device
) -> list[TorchCall]:
    """A Concat of channels gets its memory before the convolutions that fill parts of it."""
    makers = {name: step for step in steps for name in step.outputs}
    ordered = list(steps)
    for concat in steps:
        parts, [result] = concat.inputs, concat.outputs[:1]
        if concat.operator != "Concat" or not shapes.keys() >= {*parts, result}:
            continue
        starts = [0, *accumulate(shapes[name][1] for name in parts)]
        if starts[-1] != shapes[result][1] or any(start % GROUP for start in starts):
            continue
        writers = []
        for index, name in enumerate(parts):
            writer, count = makers.get(name), 1
            # The Split's parts are views, so they lie in place if what it splits does.
            if writer and writer.operator == "Split":
                count = len(writer.outputs)
                is_whole = parts[index : index + count] == writer.outputs
                writer = makers.get(writer.inputs[0]) if is_whole else None
            if not (writer and writer.is_own_convolution and "into" not in writer.keywords):
                continue
            channels = slice(starts[index], starts[index + count])
            if shapes[writer.outputs[0]][1] == channels.stop - channels.start:
                writer.keywords["into"] = f"{result} from {channels.start}"
                writers.append((writer, channels))
        if writers:
            whole = concat.keywords["whole"] = f"{result} unfilled"
            names = [whole, *[writer.keywords["into"] for writer, _ in writers]]
            allocate: Callable[[], Any] = partial(
                _allocate, shapes[result], [channels for _, channels in writers], device
            )
            first = min(ordered.index(writer) for writer, _ in writers)
            ordered.insert(first, TorchCall("", allocate, [], names))
            concat.call = joined_in
    return ordered


def _allocate(
    shape: tuple[int, ...], parts: list[slice], device: torch.device
) -> tuple[Tensor, ...]:
    layout = torch.channels_last
    whole = torch.empty(shape, dtype=torch.float16, device=device, memory_format=layout)
    return whole, *[whole[:, channels] for channels in parts]
