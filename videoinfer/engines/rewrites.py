"""Rewrites of a network that a GPU needs for speed: a free batch size, fp16 and flat outputs."""

import copy
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .batching import with_free_batch
from .network import Network, Precision
from .precision import in_half_precision


def for_gpu(
    network: Network,
    wanted: Precision,
    batch_size: int,
    *,
    fp32_norms: bool = False,
    fuse: Callable[[onnx.ModelProto], onnx.ModelProto] | None = None,
) -> Network:
    """The same function in the form that runs fastest on a GPU.

    Args:
        fp32_norms: For an engine that would sum the norms and means of fp16 values in fp16.
        fuse: The engine's own rewrite, which is applied before there are casts in its way.
    """
    model = network.model
    if network.input.batch == 1 and batch_size > 1:
        model = with_free_batch(model, network.input)
    if fuse:
        model = fuse(model)
    if wanted == "fp16" and network.can_halve:
        model = in_half_precision(model, fp32_norms=fp32_norms)
    return Network(model, network.name)


def with_flat_outputs(network: Network) -> Network:
    """MIGraphX may leave an output as a transposed view, but not one that has a single axis."""
    model = copy.deepcopy(network.model)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), "flat shape"))
    for index, output in enumerate(graph.output):
        name = f"flat output {index}"
        graph.node.append(helper.make_node("Reshape", [output.name, "flat shape"], [name]))
        output.name = name
        output.type.tensor_type.ClearField("shape")
    return Network(model, network.name)
