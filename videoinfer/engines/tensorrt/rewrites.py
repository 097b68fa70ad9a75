"""Rewrites of a network that TensorRT would otherwise refuse, or run with too little precision."""

import copy

import onnx
from onnx import helper

from ..base import EngineOptions
from ..network import Network
from ..rewrites import for_gpu
from .quantisation import with_supported_quantisation

# They give the values of their first input in another order.
_MOVING = frozenset(
    "Flatten Gather Identity Reshape Slice Split Squeeze Transpose Unsqueeze".split()
)


def for_tensorrt(network: Network, options: EngineOptions) -> Network:
    # In a strongly typed network, a norm computes in the type of its input.
    network = for_gpu(network, options.precision, options.batch_size, fp32_norms=True)
    return with_supported_quantisation(_with_bytes_cast_first(network))


def _with_bytes_cast_first(network: Network) -> Network:
    """TensorRT can do nothing with uint8 but cast it, and exporters often transpose it before."""
    image, moved = network.input.name, set[str]()
    if network.input.dtype != "uint8":
        return network
    for node in network.model.graph.node:
        read = [name == image or name in moved for name in node.input]
        if not any(read) or node.op_type in ("Cast", "Shape"):
            continue
        if not (all(read) if node.op_type == "Concat" else node.op_type in _MOVING):
            return network
        moved.update(node.output)
    if not moved or any(output.name in moved for output in network.model.graph.output):
        return network

    model, cast = copy.deepcopy(network.model), f"{image}/cast"
    for node in model.graph.node:
        node.input[:] = [cast if name == image else name for name in node.input]
    # It holds every byte exactly.
    model.graph.node.insert(
        0, helper.make_node("Cast", [image], [cast], to=onnx.TensorProto.FLOAT16)
    )
    del model.graph.value_info[:]
    return Network(model, network.name)
