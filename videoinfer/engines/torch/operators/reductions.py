"""Operators that work along axes: reductions, sorting, softmax and the rarer norms."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from .registry import OnnxNode, TorchOp, operator


def _extreme(x: Tensor, axes: list[int], *, largest: bool) -> Tensor:
    if all(x.shape[axis] for axis in axes):
        return x.amax(axes, True) if largest else x.amin(axes, True)
    # Torch has no answer for an empty set, which a detector that finds nothing asks for.
    if x.dtype == torch.bool:
        return x.sum(axes, True).fill_(not largest)
    if x.is_floating_point():
        return x.sum(axes, True).fill_(-torch.inf if largest else torch.inf)
    limits = torch.iinfo(x.dtype)
    return x.sum(axes, True).fill_(limits.min if largest else limits.max)


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


# Each keeps the axes that it reduces.
_REDUCTIONS: dict[str, TorchOp] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_real(x), dim=axes, keepdim=True),
    "ReduceLogSum": lambda x, axes: x.sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: x.double().logsumexp(axes, True),
    "ReduceMax": functools.partial(_extreme, largest=True),
    "ReduceMean": lambda x, axes: _real(x).mean(axes, True),
    "ReduceMin": functools.partial(_extreme, largest=False),
    "ReduceProd": lambda x, axes: functools.reduce(lambda y, axis: y.prod(axis, True), axes, x),
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


@operator(*_REDUCTIONS)
def _reduce(node: OnnxNode) -> TorchOp:
    reduce, axes = _REDUCTIONS[node.proto.op_type], node.constant(1, "axes")
    axes = [axes] if isinstance(axes, int) else axes
    if not node.example().ndim or (not axes and node.attribute("noop_with_empty_axes")):
        return lambda x: reduce(x[None], [0])[0].to(x.dtype)
    axes = axes or list(range(node.example().ndim))
    if node.attribute("keepdims", 1):
        return lambda x: reduce(x, axes).to(x.dtype)
    return lambda x: reduce(x, axes).squeeze(axes).to(x.dtype)


@operator("GlobalMaxPool")
def _global_max_pool(node: OnnxNode) -> TorchOp:
    return lambda x: x.amax(list(range(2, x.ndim)), True)


@operator("ArgMax", "ArgMin")
def _arg_extreme(node: OnnxNode) -> TorchOp:
    find = torch.argmax if node.proto.op_type == "ArgMax" else torch.argmin
    axis, keep = node.attribute("axis", 0), bool(node.attribute("keepdims", 1))
    if node.attribute("select_last_index"):
        return lambda x: x.shape[axis] - 1 - find(x.flip(axis), axis, keep)
    return lambda x: find(x, axis, keep)


@operator("TopK")
def _top_k(node: OnnxNode) -> TorchOp:
    count = node.number(1, "k")
    axis, largest = node.attribute("axis", -1), bool(node.attribute("largest", 1))
    return lambda x: tuple(x.topk(count, axis, largest))


@operator("CumSum")
def _cumulative_sum(node: OnnxNode) -> TorchOp:
    axis = node.number(1)

    def forwards(x: Tensor) -> Tensor:
        if is_exclusive:
            x = x.roll(1, axis)
            x.narrow(axis, 0, 1).zero_()
        return x.cumsum(axis, dtype=x.dtype)

    is_exclusive = node.attribute("exclusive")
    return (lambda x: forwards(x.flip(axis)).flip(axis)) if node.attribute("reverse") else forwards


@operator("Softmax", "LogSoftmax")
def _softmax(node: OnnxNode) -> TorchOp:
    softmax = torch.softmax if node.proto.op_type == "Softmax" else torch.log_softmax
    if node.opset >= 13:
        axis = node.attribute("axis", -1)
        return lambda x: softmax(x, axis)
    first_axis = node.attribute("axis", 1)
    return lambda x: softmax(x.flatten(first_axis), -1).reshape(x.shape)


@operator("LpNormalization")
def _lp_norm(node: OnnxNode) -> TorchOp:
    power, axis = node.choice("p", 2, 1), node.attribute("axis", -1)
    return lambda x: functional.normalize(x.float(), power, axis, 1e-37).to(x.dtype)


@operator("RMSNormalization")
def _rms_norm(node: OnnxNode) -> TorchOp:
    shape = list(node.example().shape[node.attribute("axis", -1) :])
    epsilon = node.attribute("epsilon", 1e-5)
    if list(node.example(1).shape) == shape:
        return lambda x, scale: functional.rms_norm(x, shape, scale, epsilon)
    return lambda x, scale: functional.rms_norm(x, shape, eps=epsilon) * scale


@operator("GroupNormalization")
def _group_norm(node: OnnxNode) -> TorchOp:
    groups, epsilon = node.attribute("num_groups"), node.attribute("epsilon", 1e-5)
    node.require(len(node.example(1)) == node.example().shape[1], "a scale for each group")
    return lambda x, scale, bias: functional.group_norm(x, groups, scale, bias, epsilon)


@operator("LRN")
def _local_response_norm(node: OnnxNode) -> TorchOp:
    size, alpha = node.attribute("size"), node.attribute("alpha", 1e-4)
    beta, bias = node.attribute("beta", 0.75), node.attribute("bias", 1.0)
    node.require(size % 2, "an even size")
    return lambda x: functional.local_response_norm(x.float(), size, alpha, beta, bias).to(x.dtype)
