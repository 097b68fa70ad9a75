"""Turns an ONNX graph into a straight list of torch calls for one input shape.

With the shape fixed, all that does not depend on the pixels (shapes, grids, position embeddings)
is worked out once on the CPU. The rest never reads a value back, so a CUDA graph can capture it.
"""

from collections import Counter
from dataclasses import dataclass, field

import onnx
import torch
from torch import Tensor

from ..onnx_graph import names_read, opset_of
from .control import nodes_taken, require_supported
from .fusion import fuse
from .fusion.steps import StepGraph, TorchCall, ValueType
from .mixing import WeightedLayer, can_mix
from .operators.registry import OPERATORS, OnnxNode, TorchOp, as_tuple, tensor_of
from .weights import NetworkLayout


@dataclass
class TorchProgram:
    """The calls for one shape of batch. Call it with the images and the weights. Thread-safe.

    An output that should be fp32 may be left in the type that it was to be cast from.
    """

    input_name: str
    weight_names: list[str]
    output_names: list[str]
    arrange: TorchOp
    # ONNX gives an omitted input the empty name.
    constants: dict[str, Tensor | None] = field(default_factory=lambda: {"": None})
    steps: list[TorchCall] = field(default_factory=list)
    weighted_layers: list[WeightedLayer] = field(default_factory=list)

    def __call__(self, images: Tensor, *weights: Tensor) -> list[Tensor]:
        values = {**self.constants, self.input_name: self.arrange(images)}
        values.update(zip(self.weight_names, weights, strict=True))
        for step in self.steps:
            keywords = {keyword: values[name] for keyword, name in step.keywords.items()}
            results = step.call(*[values[name] for name in step.inputs], **keywords, **step.options)
            values.update(zip(step.outputs, as_tuple(results), strict=True))
            for name in step.last_reads:
                del values[name]
        return [values[name] for name in self.output_names]


class Translator:
    """Makes programs for every network that has this layout."""

    def __init__(self, layout: NetworkLayout, device: torch.device) -> None:
        model = onnx.ModelProto.FromString(layout.graph)
        graph = model.graph
        self.output_names = [output.name for output in graph.output]
        self._input_name = graph.input[0].name
        self._device = device
        self._opset = opset_of(model)
        require_supported(graph)
        self._slots = layout.slots
        self._fixed = {item.name: tensor_of(item) for item in graph.initializer}
        self._nodes = list(graph.node)
        self._fixed_on_device: dict[str, Tensor] = {}
        # The custom kernels reorder the images as they pad their channels.
        readers = [node for node in self._nodes if self._input_name in node.input]
        slots = [self._slots.get(name) for node in readers for name in node.input]
        self._packs_images = any(slot and slot.kind for slot in slots)
        self._convolves_images = any(node.op_type == "Conv" for node in readers)

    def translate(self, images: Tensor, *weights: Tensor) -> tuple[TorchProgram, list[Tensor]]:
        """The program for batches like this one, and its outputs for this one."""
        known: dict[str, Tensor | None] = {"": None, **self._fixed}
        # They may have their channels last already.
        is_planar = self._convolves_images or images.shape[-1] > 3
        arrange = _channels_last if is_planar and not self._packs_images else _unchanged
        live = {self._input_name: arrange(images)}
        live.update(zip(self._slots, weights, strict=True))
        program = TorchProgram(self._input_name, [*self._slots], self.output_names, arrange)
        reads_left = Counter(name for node in self._nodes for name in names_read(node))
        reads_left.update(self.output_names)
        types: dict[str, ValueType] = {}

        def on_device(name: str) -> Tensor | None:
            if name not in live and name not in program.constants:
                program.constants[name] = self._moved(name, known[name])
            return live.get(name, program.constants.get(name))

        for proto in nodes_taken(self._nodes, known):
            examples = [live.get(name, known.get(name)) for name in proto.input]
            node = OnnxNode(proto, self._opset, examples, [name in known for name in proto.input])
            call = OPERATORS[proto.op_type](node)
            inputs = [name for index, name in enumerate(proto.input) if index not in node.resolved]
            outputs = list(proto.output)
            if any(slots := [self._slots.get(name) for name in inputs]):
                call = WeightedLayer(node, call, slots, len(images))
                program.weighted_layers.append(call)
            if all(name in known for name in inputs):
                results = call(*[known[name] for name in inputs])
                known.update(zip(outputs, as_tuple(results), strict=True))
            else:
                results = call(*[on_device(name) for name in inputs])
                live.update(zip(outputs, as_tuple(results), strict=True))
                # The caller copies each output to its place, which converts it in the same pass.
                is_last = outputs[0] in self.output_names and reads_left[outputs[0]] == 1
                if is_last and proto.op_type == "Cast" and results.dtype == torch.float32:
                    call = _unchanged
                program.steps.append(TorchCall(proto.op_type, call, inputs, outputs, proto=proto))
                for name in (*inputs, *outputs):
                    if (value := live.get(name, known.get(name))) is not None:
                        types[name] = ValueType(tuple(value.shape), value.dtype)
            for name in proto.input:
                reads_left[name] -= 1
                if not reads_left[name]:
                    live.pop(name, None)
        is_mixable = can_mix(program.weighted_layers) and any(s.kind for s in self._slots.values())
        graph = StepGraph(
            program.steps,
            self.output_names,
            types,
            known,
            opset=self._opset,
            rows=len(images),
            is_mixable=is_mixable,
        )
        program.steps = fuse(graph, self._device)
        read = {name for step in program.steps for name in step.reads}
        program.constants = {name: c for name, c in program.constants.items() if name in read}
        _mark_last_reads(program.steps, self.output_names)
        return program, [on_device(name) for name in self.output_names]  # type: ignore[misc]

    def _moved(self, name: str, value: Tensor | None) -> Tensor:
        assert value is not None
        moved = self._fixed_on_device.get(name)
        if moved is None:
            moved = _channels_last(value.to(self._device))
            if name in self._fixed:
                self._fixed_on_device[name] = moved
        return moved


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _channels_last(tensor: Tensor) -> Tensor:
    """The layout that tensor cores work in. Convolutions hand it on to their results."""
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _mark_last_reads(steps: list[TorchCall], outputs: list[str]) -> None:
    """Dropping each value after its last use keeps a run's memory to a few layers' worth."""
    needed = set(outputs)
    for step in reversed(steps):
        step.last_reads = list(set(step.reads) - needed)
        needed.update(step.reads)
