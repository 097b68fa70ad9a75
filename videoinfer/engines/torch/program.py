"""Turns an ONNX graph into a straight list of torch calls for one input shape.

With the shape fixed, all that does not depend on the pixels (shapes, grids, position embeddings)
is worked out once on the CPU. The rest never reads a value back, so a CUDA graph can capture it.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx
import torch
from torch import Tensor

from ..pruning import names_read
from . import indexing, layers, reductions, resampling, tokens  # noqa: F401  (they add OPERATORS)
from .control import nodes_taken, require_supported
from .fusion import TorchCall, with_concats_in_place, with_residuals
from .kernels import Activation
from .mixing import WeightedLayer
from .operators import OPERATORS, OnnxNode, TorchOp, clip_bounds, tensor_of
from .weights import NetworkLayout

Nodes = list[onnx.NodeProto]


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

    @property
    def weighted_layers(self) -> list[WeightedLayer]:
        return [step.call for step in self.steps if isinstance(step.call, WeightedLayer)]

    def __call__(self, images: Tensor, *weights: Tensor) -> list[Tensor]:
        values = {**self.constants, self.input_name: self.arrange(images)}
        values.update(zip(self.weight_names, weights, strict=True))
        for step in self.steps:
            keywords = {keyword: values[name] for keyword, name in step.keywords.items()}
            results = step.call(*[values[name] for name in step.inputs], **keywords)
            values.update(zip(step.outputs, _as_tuple(results), strict=True))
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
        self._opset = max(i.version for i in model.opset_import if i.domain in ("", "ai.onnx"))
        require_supported(graph)
        self._slots = layout.slots
        self._fixed = {item.name: tensor_of(item) for item in graph.initializer}
        nodes = _with_silu(list(graph.node), self.output_names)
        self._nodes = _with_activations(nodes, self.output_names, self._fixed)
        self._fixed_on_device: dict[str, Tensor] = {}
        # Our own kernels reorder the images as they pad their channels.
        readers = [node for node in self._nodes if self._input_name in node.input]
        slots = [self._slots.get(name) for node in readers for name in node.input]
        is_ours = any(slot and slot.kind for slot in slots)
        self._arrange: TorchOp = _unchanged if is_ours else _channels_last

    def translate(self, images: Tensor, *weights: Tensor) -> tuple[TorchProgram, list[Tensor]]:
        """The program for batches like this one, and its outputs for this one."""
        known: dict[str, Tensor | None] = {"": None, **self._fixed}
        live = {self._input_name: self._arrange(images)}
        live.update(zip(self._slots, weights, strict=True))
        program = TorchProgram(self._input_name, [*self._slots], self.output_names, self._arrange)
        reads_left = _reads(self._nodes, self.output_names)
        shapes: dict[str, tuple[int, ...]] = {}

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
            if all(name in known for name in inputs):
                results = call(*[known[name] for name in inputs])
                known.update(zip(outputs, _as_tuple(results), strict=True))
            else:
                results = call(*[on_device(name) for name in inputs])
                live.update(zip(outputs, _as_tuple(results), strict=True))
                # The caller copies each output to its place, which converts it in the same pass.
                is_last = outputs[0] in self.output_names and reads_left[outputs[0]] == 1
                if is_last and proto.op_type == "Cast" and results.dtype == torch.float32:
                    call = _unchanged
                program.steps.append(TorchCall(proto.op_type, call, inputs, outputs))
                for name in outputs:
                    if live[name].ndim == 4 and live[name].dtype == torch.float16:
                        shapes[name] = tuple(live[name].shape)
            for name in proto.input:
                reads_left[name] -= 1
                if not reads_left[name]:
                    live.pop(name, None)
        fused = with_residuals(program.steps, shapes, self.output_names)
        program.steps = with_concats_in_place(fused, shapes, self._device)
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


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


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


def _reads(nodes: Nodes, outputs: list[str]) -> Counter[str]:
    """How many times each value is read."""
    return Counter([*outputs, *(name for node in nodes for name in names_read(node))])


def _with_silu(nodes: Nodes, outputs: list[str]) -> Nodes:
    """x * sigmoid(x), which follows nearly every YOLO convolution."""
    reads = _reads(nodes, outputs)
    sigmoid_of = {
        node.input[0]: node.output[0]
        for node in nodes
        if node.op_type == "Sigmoid" and reads[node.output[0]] == 1
    }
    joined, absorbed = [], set()
    for node in nodes:
        if node.op_type == "Mul" and sigmoid_of.get(node.input[0]) == node.input[1]:
            absorbed.add(node.input[1])
            node = onnx.helper.make_node("Silu", node.input[:1], node.output)
        joined.append(node)
    return [node for node in joined if node.output[0] not in absorbed]


def _with_activations(nodes: Nodes, outputs: list[str], constants: Mapping[str, Tensor]) -> Nodes:
    """A convolution takes on, as attributes, the activation that alone reads it."""
    reads = _reads(nodes, outputs)
    convolutions = {
        node.output[0]: node
        for node in nodes
        if node.op_type == "Conv" and reads[node.output[0]] == 1
    }
    joined, absorbed = [], set()
    for node in nodes:
        if (activation := _activation(node, constants)) and node.input[0] in convolutions:
            absorbed.add(node.input[0])
            plain = convolutions[node.input[0]]
            node = onnx.helper.make_node(
                "Conv", plain.input, node.output, plain.name, **activation._asdict()
            )
            node.attribute.extend(plain.attribute)
        joined.append(node)
    return [node for node in joined if node.output[0] not in absorbed]


def _activation(node: onnx.NodeProto, constants: Mapping[str, Tensor]) -> Activation | None:
    if node.op_type == "Silu":
        return Activation(silu=True)
    if node.op_type == "Relu":
        return Activation(low=0.0)
    if node.op_type != "Clip" or any(name and name not in constants for name in node.input[1:]):
        return None
    inputs = [constants.get(name) for name in node.input]
    low, high = clip_bounds(OnnxNode(node, 0, inputs, [True] * len(inputs)))
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return Activation(low=min(low, high), high=high)
