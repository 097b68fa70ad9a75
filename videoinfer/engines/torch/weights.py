"""Splits a network into its architecture and one flat block of weights.

Note [One recording for each architecture]: a CUDA graph reads its weights at fixed addresses. Each
batch first copies its model's block to the stream's scratch, which takes microseconds, so any
number of models that differ only in their weights share one translation, one compilation and one
set of recordings.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import onnx
import torch

_LAYERS = frozenset(
    "BatchNormalization Conv ConvTranspose Gemm InstanceNormalization LayerNormalization "
    "MatMul".split()
)
_ALIGNMENT = 256


@dataclass(frozen=True)
class _Slot:
    start: int
    end: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class Weights:
    """Has the `block` of bytes, the `names` in it, and the `architecture`'s hash."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph, digest = model.graph, hashlib.sha256()
        sizes = {item.name: math.prod(item.dims) for item in graph.initializer}
        # Any other use may need the values while translating.
        structural = {output.name for output in graph.output} | {
            name
            for node in graph.node
            for name in node.input
            if node.op_type not in _LAYERS
            and not (node.op_type == "Add" and sizes.get(name, 0) > 16)
        }
        for message in (*graph.node, *graph.input, *graph.output, *model.opset_import):
            digest.update(message.SerializeToString())

        self.names: list[str] = []
        self._slots: list[_Slot] = []
        parts = bytearray()
        for item in graph.initializer:
            if item.name in structural:
                digest.update(item.SerializeToString())
                continue
            array = onnx.numpy_helper.to_array(item)
            start = len(parts)
            parts += (array.transpose(0, 2, 3, 1) if array.ndim == 4 else array).tobytes()
            self.names.append(item.name)
            self._slots.append(
                _Slot(start, len(parts), array.shape, getattr(torch, array.dtype.name))
            )
            parts += bytes(-len(parts) % _ALIGNMENT)
        digest.update(repr((self.names, self._slots)).encode())
        self.architecture = digest.hexdigest()
        self.block = torch.from_numpy(np.frombuffer(parts or bytearray(1), np.uint8))

    def views(self, block: torch.Tensor) -> list[torch.Tensor]:
        """Each weight in a copy of the block, with convolutions' channels last."""
        views = []
        for slot in self._slots:
            flat, shape = block[slot.start : slot.end].view(slot.dtype), slot.shape
            if len(shape) == 4:
                views.append(flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).detach())
            else:
                views.append(flat.view(shape).detach())
        return views
