"""Lets a network that was exported for one image take a batch, which a GPU needs for speed."""

from __future__ import annotations

import logging

import numpy as np
import onnx
from onnx import numpy_helper

from ..errors import ModelError
from .base import InputSpec
from .sessions import cpu_session, onnxruntime_errors

log = logging.getLogger(__name__)


def with_free_batch(model: onnx.ModelProto, image: InputSpec) -> onnx.ModelProto:
    """The rewritten network if a trial shows that it gives the same results, else the original."""
    freed = _rewritten(model)
    shape = (3, image.channels, image.height or 128, image.width or 128)
    images = np.random.default_rng(0).random(shape).astype(image.dtype)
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


def _rewritten(model: onnx.ModelProto) -> onnx.ModelProto:
    """Exporters write the batch into the targets of Reshape; 0 there means "as in the input"."""
    freed = onnx.ModelProto()
    freed.CopyFrom(model)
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
