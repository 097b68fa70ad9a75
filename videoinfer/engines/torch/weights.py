"""A network's weights as one flat block, apart from the architecture that many models may share."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal, Self

import msgspec
import numpy as np
import onnx
import torch

from ...util import memo
from ..base import EngineOptions
from ..network import Network, Precision
from ..onnx_graph import names_read
from .kernels.launch import GROUP
from .rewrites.epilogues import with_epilogues
from .rewrites.folding import simplified

# The layers that kernels/convolution.cu runs, by the way that it wants their weights.
LayerKind = Literal["dense", "depthwise", "transposed", "columns", "rows"]
_AXES: dict[LayerKind, tuple[int, ...]] = {
    "dense": (0, 2, 3, 1),
    "depthwise": (1, 2, 3, 0),
    "transposed": (2, 3, 1, 0),
    "columns": (1, 0),
    "rows": (0, 1),
}
_LAYERS = frozenset(
    "BatchNormalization Conv ConvTranspose Gemm InstanceNormalization LayerNormalization "
    "MatMul".split()
)
_ALIGNMENT = 256


class WeightSlot(msgspec.Struct, frozen=True):
    """Where and how one weight lies in a block.

    Attributes:
        start: In bytes.
        strides: In values.
        kind: Of the layers that read it, if it is laid out for the custom kernels.
    """

    start: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    kind: LayerKind | None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def view(self, block: torch.Tensor) -> torch.Tensor:
        values = block[self.start :].view(getattr(torch, self.dtype))
        return values.as_strided(self.shape, self.strides).detach()


class NetworkLayout(msgspec.Struct, frozen=True):
    """All of a network but its weights' values. Models that have it in common are one architecture.

    Attributes:
        graph: A serialised ONNX model without those weights.
        slots: By the weight's name.
    """

    graph: bytes
    slots: dict[str, WeightSlot]

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self)).hexdigest()

    def views(self, block: torch.Tensor) -> list[torch.Tensor]:
        return [slot.view(block) for slot in self.slots.values()]


class SplitNetwork(msgspec.Struct, frozen=True):
    """A network as the torch engine runs it: its layout, and the block of its weights.

    Attributes:
        batch: The only batch size that it takes, if there is one.
    """

    layout: NetworkLayout
    block: bytearray
    precision: Precision
    input_dtype: str
    batch: int | None

    @classmethod
    def for_cpu(cls, network: Network) -> Self:
        layout, block = _split(simplified(network.model), custom_kernels=False)
        image = network.input
        return cls(layout, block, network.precision("fp32"), image.dtype.name, image.batch)

    @classmethod
    def for_gpu(cls, network: Network, options: EngineOptions, *, custom_kernels: bool) -> Self:
        """After `rewrites.for_gpu`. It is cached, and then the network's graph is never read."""
        takes_batches = options.batch_size > 1
        key = "torch", network.digest, options.precision, takes_batches, custom_kernels
        if stored := memo.recall(key):
            return msgspec.msgpack.decode(stored, type=cls)
        # It imports ONNX Runtime.
        from ..rewrites import for_gpu

        rewritten = for_gpu(network, options.precision, options.batch_size, fuse=simplified)
        layout, block = _split(rewritten.model, custom_kernels)
        image, precision = rewritten.input, network.precision(options.precision)
        split = cls(layout, block, precision, image.dtype.name, image.batch)
        # A model that cannot take batches must give its warning each time.
        if not (takes_batches and split.batch == 1):
            memo.remember(key, msgspec.msgpack.encode(split))
        return split


def _split(model: onnx.ModelProto, custom_kernels: bool) -> tuple[NetworkLayout, bytearray]:
    """Convolutions' weights have their channels last."""
    graph = with_epilogues(model).graph
    sizes = {item.name: math.prod(item.dims) for item in graph.initializer}
    # Any other use may need the values while translating.
    structural = {output.name for output in graph.output} | {
        name
        for node in graph.node
        for name in names_read(node)
        if node.op_type not in _LAYERS and not (node.op_type == "Add" and sizes.get(name, 0) > 16)
    }
    weights = {item.name: item for item in graph.initializer if item.name not in structural}
    kinds = _layer_kinds(graph, weights) if custom_kernels else {}

    slots, block = {}, bytearray()
    for name, item in weights.items():
        array, kind = onnx.numpy_helper.to_array(item), kinds.get(name)
        plain = _AXES["dense"] if array.ndim == 4 else tuple(range(array.ndim))
        axes = _AXES[kind] if kind else plain
        stored = array.transpose(axes)
        if kind and (missing := -stored.shape[-1] % GROUP):
            stored = np.pad(stored, [(0, 0)] * (array.ndim - 1) + [(0, missing)])
        strides = [math.prod(stored.shape[axes.index(axis) + 1 :]) for axis in range(array.ndim)]
        slots[name] = WeightSlot(len(block), array.dtype.name, array.shape, tuple(strides), kind)
        block += stored.tobytes()
        block += bytes(-len(block) % _ALIGNMENT)

    fixed = [item for item in graph.initializer if item.name not in weights]
    bare = onnx.ModelProto(
        graph=onnx.helper.make_graph(graph.node, "", graph.input, graph.output, fixed),
        opset_import=model.opset_import,
    )
    layout = NetworkLayout(bare.SerializeToString(), slots)
    return layout, block or bytearray(_ALIGNMENT)


def _layer_kinds(
    graph: onnx.GraphProto, weights: Mapping[str, onnx.TensorProto]
) -> dict[str, LayerKind | None]:
    """For each weight that only layers of one kind read."""
    uses = defaultdict[str, set[LayerKind | None]](set)
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in weights:
                uses[name].add(_layer_kind(node, weights) if position == 1 else None)
    return {name: kinds.pop() for name, kinds in uses.items() if len(kinds) == 1}


def _layer_kind(node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> LayerKind | None:
    weight, shape = weights[node.input[1]], list(weights[node.input[1]].dims)
    given = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    groups, kind = given.get("group", 1), None
    if node.op_type == "Conv" and len(shape) == 4:
        kind = "dense" if groups == 1 else "depthwise" if shape[:2] == [groups, 1] else None
    elif node.op_type == "ConvTranspose" and len(shape) == 4 and groups == 1:
        # Each output pixel then comes from one input pixel.
        extras = [*given.get("pads", ()), *given.get("output_padding", ()), "output_shape" in given]
        tiles = given.get("strides", [1, 1]) == shape[2:] and not any(extras)
        kind = "transposed" if tiles and given.get("dilations", [1, 1]) == [1, 1] else None
    elif node.op_type == "Gemm" and len(shape) == 2:
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        kind = None if not is_plain else "rows" if given.get("transB") else "columns"
    if not kind or weight.data_type != onnx.TensorProto.FLOAT16 or node.input[0] in weights:
        return None
    outputs = [shape[kind in ("transposed", "columns")]]
    biases = filter(None, node.input[2:])
    return kind if all(n in weights and weights[n].dims == outputs for n in biases) else None  # type: ignore[return-value]
