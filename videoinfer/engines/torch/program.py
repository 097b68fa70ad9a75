"""Turns an ONNX graph into a straight list of torch calls for one input shape.

With the shape fixed, all that does not depend on the pixels (shapes, grids, position embeddings)
is worked out once on the CPU. What is left never reads a value back, so a CUDA graph can record it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import onnx
import torch
from torch import Tensor

from ...errors import ModelError
from . import arithmetic, layers, shapes  # noqa: F401  (they fill OPERATORS)
from .fusion import fused
from .node import OPERATORS, Call, Node, tensor_of


@dataclass
class _Step:
    call: Call
    inputs: list[str]
    outputs: list[str]
    last_reads: list[str] = field(default_factory=list)


@dataclass
class Program:
    """Call it with a batch of the shape that it was made for, and the weights. Thread-safe."""

    input_name: str
    weight_names: list[str]
    output_names: list[str]
    constants: dict[str, Tensor | None]
    steps: list[_Step]

    def __call__(self, images: Tensor, *weights: Tensor) -> list[Tensor]:
        values = {**self.constants, self.input_name: _channels_last(images)}
        values.update(zip(self.weight_names, weights, strict=True))
        for step in self.steps:
            results = step.call(*[values[name] for name in step.inputs])
            values.update(zip(step.outputs, _as_tuple(results), strict=True))
            for name in step.last_reads:
                del values[name]
        return [values[name] for name in self.output_names]  # type: ignore[misc]


class Translator:
    """Makes programs for every network that differs from this one only in the named weights."""

    def __init__(
        self, model: onnx.ModelProto, weight_names: list[str], device: torch.device
    ) -> None:
        graph = model.graph
        self.output_names = [output.name for output in graph.output]
        self._input_name = graph.input[0].name
        self._device = device
        self._opset = max(i.version for i in model.opset_import if i.domain in ("", "ai.onnx"))
        unknown = {
            f"{node.domain}.{node.op_type}".lstrip(".")
            for node in graph.node
            if node.op_type not in OPERATORS or node.domain not in ("", "ai.onnx")
        }
        if unknown:
            raise ModelError(
                f"the torch engine does not support the operator {', '.join(sorted(unknown))}; "
                "use the tensorrt or onnxruntime engine"
            )
        self._weight_names = weight_names
        variable = set(weight_names)
        self._fixed = {i.name: tensor_of(i) for i in graph.initializer if i.name not in variable}
        self._nodes = fused(list(graph.node), self.output_names, self._fixed)
        self._fixed_on_device: dict[str, Tensor] = {}

    def translate(self, images: Tensor, *weights: Tensor) -> tuple[Program, list[Tensor]]:
        """The program for batches like this one, and its outputs for this one."""
        known: dict[str, Tensor | None] = {"": None, **self._fixed}
        live = {self._input_name: _channels_last(images)}
        live.update(zip(self._weight_names, weights, strict=True))
        program = Program(self._input_name, self._weight_names, self.output_names, {"": None}, [])
        reads_left = Counter(name for node in self._nodes for name in node.input)
        reads_left.update(self.output_names)

        def on_device(name: str) -> Tensor | None:
            if name not in live and name not in program.constants:
                program.constants[name] = self._moved(name, known[name])
            return live.get(name, program.constants.get(name))

        for proto in self._nodes:
            examples = [live.get(name, known.get(name)) for name in proto.input]
            node = Node(proto, self._opset, examples, [name in known for name in proto.input])
            call = OPERATORS[proto.op_type](node)
            inputs = [name for index, name in enumerate(proto.input) if index not in node.resolved]
            outputs = list(proto.output)
            if all(name in known for name in inputs):
                results = call(*[known[name] for name in inputs])
                known.update(zip(outputs, _as_tuple(results), strict=True))
            else:
                results = call(*[on_device(name) for name in inputs])
                live.update(zip(outputs, _as_tuple(results), strict=True))
                program.steps.append(_Step(call, inputs, outputs))
            # Dropping each value after its last use keeps a run's memory to a few layers' worth.
            for name in proto.input:
                reads_left[name] -= 1
                if not reads_left[name] and live.pop(name, None) is not None and program.steps:
                    program.steps[-1].last_reads.append(name)
        return program, [on_device(name) for name in self.output_names]  # type: ignore[misc]

    def _moved(self, name: str, value: Tensor | None) -> Tensor:
        assert value is not None
        moved = self._fixed_on_device.get(name)
        if moved is None:
            moved = _channels_last(value.to(self._device))
            if name in self._fixed:
                self._fixed_on_device[name] = moved
        return moved


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _channels_last(tensor: Tensor) -> Tensor:
    """The layout that tensor cores work in. Convolutions hand it on to their results."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
