"""Operators whose results' shapes depend on values, which are read as they are translated.

`Translator` takes them where they read only constants. The rest is for `EagerRunner`.
"""

import torch
from torch import Tensor

from .registry import OnnxNode, TorchOp, operator

# How many boxes are compared with each other at once.
_NMS_BLOCK = 1024


@operator("NonZero")
def _non_zero(node: OnnxNode) -> TorchOp:
    x = node.constant_tensor(0)
    return lambda: (x if x.ndim else x[None]).nonzero().T


@operator("Compress")
def _compress(node: OnnxNode) -> TorchOp:
    kept, axis = node.constant_tensor(1).to(node.device).nonzero()[:, 0], node.attribute("axis")
    return lambda x: x.flatten()[kept] if axis is None else x.index_select(axis, kept)


@operator("NonMaxSuppression")
def _non_max_suppression(node: OnnxNode) -> TorchOp:
    boxes, scores = (node.constant_tensor(index).to(node.device) for index in (0, 1))
    limit, overlap = node.number(2, default=0), node.number(3, default=0)
    threshold = node.number(4, default=-torch.inf)
    first, second = boxes[..., :2], boxes[..., 2:]
    if node.attribute("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners = torch.cat([first.minimum(second), first.maximum(second)], -1)

    def suppress() -> Tensor:
        found = [torch.empty((0, 3), dtype=torch.int64, device=node.device)]
        ranked, order = scores.sort(descending=True, stable=True)
        for image, counts in enumerate((ranked > threshold).sum(-1).tolist()):
            for label, count in enumerate(counts):
                kept = _survivors(corners[image], order[image, label, :count], overlap, limit)
                columns = torch.full_like(kept, image), torch.full_like(kept, label), kept
                found.append(torch.stack(columns, 1))
        return torch.cat(found)

    return suppress


def _survivors(corners: Tensor, order: Tensor, overlap: float, limit: int) -> Tensor:
    """Greedy NMS, a block of boxes at a time."""
    kept = order[:0]
    for block in torch.split(order, _NMS_BLOCK):
        if len(kept) >= limit:
            break
        block = block[~(_overlaps(corners[kept], corners[block]) > overlap).any(0)]
        beats = (_overlaps(corners[block], corners[block]) > overlap).triu(1)
        # A box survives unless a better survivor beats it. Each round settles at least one more.
        alive = torch.ones_like(block, dtype=torch.bool)
        while not alive.equal(following := ~(beats & alive[:, None]).any(0)):
            alive = following
        kept = torch.cat([kept, block[alive]])
    return kept[:limit]


def _overlaps(a: Tensor, b: Tensor) -> Tensor:
    a = a[:, None]
    both = (a[..., 2:].minimum(b[:, 2:]) - a[..., :2].maximum(b[:, :2])).clamp(min=0).prod(-1)
    areas = [(each[..., 2:] - each[..., :2]).prod(-1) for each in (a, b)]
    return both / (areas[0] + areas[1] - both)
