"""Rewrites of a network that a GPU needs for speed: a free batch size, fp16 and flat outputs."""

import copy
import logging
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..errors import ModelError
from .network import InputSpec, Network, Precision
from .onnxruntime import cpu_session, onnxruntime_errors
from .precision import in_half_precision

log = logging.getLogger(__name__)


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


def with_free_batch(model: onnx.ModelProto, image: InputSpec) -> onnx.ModelProto:
    """Let an export for one image take a batch, if a test run then gives the same results."""
    freed = _with_batch_dimension(model)
    images = image.noise(3)
    try:
        original = cpu_session(model, 0)
        with onnxruntime_errors():
            singly = [original.run(None, {image.name: row[None]}) for row in images]
            together = cpu_session(freed, 0).run(None, {image.name: images})
    except ModelError as error:
        log.debug("The batch cannot be freed: %s", error)
    else:
        expected = [np.concatenate(rows) for rows in zip(*singly, strict=True)]
        if all(
            found.shape == wanted.shape and np.allclose(found, wanted, rtol=1e-3, atol=1e-3)
            for found, wanted in zip(together, expected, strict=True)
        ):
            return freed
    log.warning("This model takes one image at a time. Export it with a dynamic batch for speed.")
    return model


def _with_batch_dimension(model: onnx.ModelProto) -> onnx.ModelProto:
    """Exporters write the batch into the targets of Reshape; 0 there means "as in the input"."""
    freed = copy.deepcopy(model)
    graph = freed.graph
    constants = {initializer.name: initializer for initializer in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type != "Reshape" or node.input[1] not in constants:
            continue
        target = numpy_helper.to_array(constants[node.input[1]]).copy()
        if target.size and target[0] == 1:
            target[0] = 0
            node.input[1] = f"{node.input[1]}/free batch {index}"
            graph.initializer.append(numpy_helper.from_array(target, node.input[1]))
            del node.attribute[:]  # allowzero
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return freed
