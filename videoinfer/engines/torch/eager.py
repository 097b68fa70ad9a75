"""Runs a graph whose shapes depend on the pixels, as an R-CNN's do, a node at a time.

No CUDA graph can capture it, since it reads counts back as it goes.
"""

import copy
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch.utils.dlpack import from_dlpack

from ...devices.base import Device, Shape, Stream, Tensor
from ...devices.gpu import GpuStream
from ...errors import ModelError
from ..base import Engine, EngineOptions, OncePerShape, TensorSpec
from ..network import Network
from ..onnx_graph import names_read, opset_of
from . import graphs
from .control import nodes_taken, require_supported
from .operators.registry import OPERATORS, OnnxNode, TorchOp, as_tuple, tensor_of

# Smaller constants stay on the host, where shapes are worked out.
_MIN_UPLOADED = 17
_Values = dict[str, torch.Tensor | None]


class _Step(NamedTuple):
    """A node's translation, which holds for as long as its inputs are as they were.

    Attributes:
        seen: Each input itself if it does not depend on the pixels, or else its shape.
        arguments: For the call: a name to look up, or a constant that is on its device already.
        results: If they do not depend on the pixels either.
    """

    seen: list[Any]
    call: TorchOp
    device: torch.device
    arguments: list[Any]
    results: tuple[torch.Tensor, ...] | None


_Steps = dict[tuple[str, ...], _Step]


class EagerRunner(Engine):
    """Interprets a network as it was exported, one image at a time unless it fixes a batch."""

    name = "torch"

    def __init__(self, network: Network, options: EngineOptions, device: Device) -> None:
        super().__init__(network, options, device)
        # Such a graph may pool the objects of all its images.
        self.batch_sizes = [network.input.batch or 1]
        model, self._device = network.model, graphs.torch_device(device)
        require_supported(graph := model.graph)
        self._opset = opset_of(model)
        self._input_name, self._output_names = network.input.name, list(network.outputs)
        self._nodes = [copy.copy(node) for node in graph.node]
        last_reader = {name: node for node in self._nodes for name in names_read(node)}
        self._last_reads: dict[str, list[str]] = {}
        for name in last_reader.keys() - self._output_names:
            self._last_reads.setdefault(last_reader[name].output[-1], []).append(name)
        self._constants: _Values = {"": None}
        with graphs.torch_work():
            for item in graph.initializer:
                value = tensor_of(item)
                is_large = value.numel() >= _MIN_UPLOADED
                self._constants[item.name] = value.to(self._device) if is_large else value
        # Torch reuses freed memory at once on the stream that it was taken on.
        self._steps = weakref.WeakKeyDictionary[Stream, _Steps]()
        self._specs = OncePerShape(self._measure)

    def output_specs(self, shape: Shape) -> list[TensorSpec]:
        return self._specs.get(shape)

    def _measure(self, shape: Shape) -> list[TensorSpec]:
        rows = self.batch_sizes[0]
        with graphs.torch_work():
            images = torch.from_numpy(np.zeros((rows, *shape), self.input_dtype))
            results = [each.cpu().numpy() for each in self._outputs(images.to(self._device), {})]
        return [
            TensorSpec.of(name, result.shape, result.dtype, rows)
            for name, result in zip(self._output_names, results, strict=True)
        ]

    def run(self, images: Tensor, outputs: Sequence[Tensor], stream: Stream) -> None:
        on_stream: Any = nullcontext()
        if isinstance(stream, GpuStream) and self._device.type == "cuda":
            view = torch.cuda.get_stream_from_external(stream.handle, self._device)
            on_stream = torch.cuda.stream(view)
        with graphs.torch_work(), on_stream:
            results = self._outputs(from_dlpack(images.array), self._steps.setdefault(stream, {}))
            for name, output, result in zip(self._output_names, outputs, results, strict=True):
                if result.shape != output.shape:
                    raise ModelError(
                        f"its output {name} changes its size with the image; export the model "
                        "without built-in NMS"
                    )
                from_dlpack(output.array).copy_(result)

    def _outputs(self, images: torch.Tensor, steps: _Steps) -> list[Any]:
        values: _Values = {**self._constants, self._input_name: images}
        live = {self._input_name}
        for proto in nodes_taken(self._nodes, values):
            # Either branch of an If, or any round of a Loop, may make a value.
            key = *proto.input, *proto.output
            given = [(values[name], name in live) for name in proto.input]
            seen = [x.shape if is_live and x is not None else x for x, is_live in given]
            step = steps.get(key)
            if not (step and all(map(_is_same, step.seen, seen))):
                step, is_reusable = self._translated(proto, values, live, seen)
                if is_reusable:
                    steps[key] = step
            if step.results is None:
                live.update(proto.output)
            else:
                live.difference_update(proto.output)
            results = step.results or _called(step, values)
            values.update(zip(proto.output, results, strict=True))
            for name in self._last_reads.get(proto.output[-1], ()):
                values.pop(name, None)
        return [values[name] for name in self._output_names]

    def _translated(
        self, proto: onnx.NodeProto, values: _Values, live: set[str], seen: list[Any]
    ) -> tuple[_Step, bool]:
        """And whether it holds for other pixels, which it does unless it has read some values."""
        inputs = [values[name] for name in proto.input]
        node = OnnxNode.with_values(proto, self._opset, inputs)
        call = OPERATORS[proto.op_type](node)
        arguments = [
            name if name in live else value if value is None else value.to(node.device)
            for index, (name, value) in enumerate(zip(proto.input, inputs, strict=True))
            if index not in node.resolved
        ]
        is_reusable = live.isdisjoint(proto.input[index] for index in node.values_read)
        step = _Step(seen, call, node.device, arguments, None)
        if is_reusable and not any(isinstance(each, str) for each in arguments):
            step = step._replace(results=_called(step, values))
        return step, is_reusable


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) is torch.Size and before == now)


def _called(step: _Step, values: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    inputs = (values[x].to(step.device) if isinstance(x, str) else x for x in step.arguments)
    return as_tuple(step.call(*inputs))
