"""Lets an export for one image take a batch, where a trial run shows the same results."""

import copy
import logging
from collections.abc import Callable, Iterable

import numpy as np
import onnx
from onnx import numpy_helper

from ..devices.base import Array
from ..errors import ModelError
from .batch_axis import BatchTracker
from .network import InputSpec
from .onnxruntime import cpu_session, onnxruntime_errors

log = logging.getLogger(__name__)


def with_free_batch(model: onnx.ModelProto, image: InputSpec) -> onnx.ModelProto:
    """The model with a free batch if a trial then gives the same results, or else as it is."""
    rewrites: list[Callable[[], onnx.ModelProto]] = [lambda: _with_open_reshapes(model)]
    if image.height and image.width:
        rewrites.insert(0, lambda: BatchTracker(model, image).rewritten())
    images, expected = image.noise(3), []
    # Scores that are nearly equal may be picked in another order.
    has_order = all(node.op_type != "TopK" for node in model.graph.node)
    for rewrite in rewrites:
        try:
            freed = _with_batch_dimension(rewrite())
            found = _outputs(freed, [images])
            expected = expected or _outputs(model, images[:, None])
        except ModelError as error:
            log.debug("The batch cannot be freed: %s", error)
            continue
        if all(_agree(*pair, has_order) for pair in zip(found, expected, strict=True)):
            return freed
    log.warning("This model takes one image at a time. Export it with a dynamic batch for speed.")
    return model


def _outputs(model: onnx.ModelProto, batches: Iterable[Array]) -> list[Array]:
    session = cpu_session(model, 0)
    with onnxruntime_errors():
        runs = [session.run(None, {model.graph.input[0].name: each}) for each in batches]
        return [np.concatenate(each) if each[1:] else each[0] for each in zip(*runs, strict=True)]


def _agree(found: Array, expected: Array, has_order: bool) -> bool:
    if found.shape != expected.shape:
        return False
    if not has_order and found.ndim > 1:
        found, expected = np.sort(found, 1), np.sort(expected, 1)
    return np.allclose(found, expected, rtol=1e-3, atol=1e-3)


def _with_batch_dimension(model: onnx.ModelProto) -> onnx.ModelProto:
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.shape.dim:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


def _with_open_reshapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """All that can be done without shapes: 0 in a Reshape's target means "as in the input"."""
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
    return freed
