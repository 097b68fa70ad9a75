"""Lets an export for one image take a batch, where a trial run shows the same results."""

import copy
import logging
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ..devices.base import Array
from ..errors import ModelError
from .batch_axis import BatchTracker, with_batch_dimension
from .network import InputSpec
from .onnxruntime import cpu_session, onnxruntime_errors

log = logging.getLogger(__name__)

# Of a trial's images. Noise of one brightness would hide a statistic of the whole batch.
_BRIGHTNESS = np.reshape([1, 0.7, 0.3], (-1, 1, 1, 1))
_TRIES_WITH_TOP_K = 5


def with_free_batch(model: onnx.ModelProto, image: InputSpec) -> onnx.ModelProto:
    """The model with a free batch if a trial then gives the same results, or else as it is."""
    rewrites: list[Callable[[], onnx.ModelProto]] = [lambda: _with_open_reshapes(model)]
    if image.height and image.width:
        rewrites.insert(0, lambda: BatchTracker(model, image).rewritten())
    for rewrite in rewrites:
        try:
            if _passes_trial(freed := rewrite(), model, image):
                return freed
        except ModelError as error:
            log.debug("The batch cannot be freed: %s", error)
    log.warning("This model takes one image at a time. Export it with a dynamic batch for speed.")
    return model


def _passes_trial(freed: onnx.ModelProto, model: onnx.ModelProto, image: InputSpec) -> bool:
    """Whether each row of a batch gets what the export gives for that image alone.

    Rounding can make a TopK pick nearly equal scores in another order, which changes all that
    follows for that image. So there a row has further tries: a fault would show in each.
    """
    batched, single = (cpu_session(_without_fp16(each), 0) for each in (freed, model))
    picks, rows = any(node.op_type == "TopK" for node in model.graph.node), len(_BRIGHTNESS)
    tries, unproven = _TRIES_WITH_TOP_K if picks else 1, set(range(rows))
    for noise in np.split(image.noise(rows * tries), tries):
        images = (noise * _BRIGHTNESS).astype(np.uint8 if noise.dtype == np.uint8 else np.float32)
        with onnxruntime_errors():
            found = batched.run(None, {image.name: images})
            alone = {row: single.run(None, {image.name: images[[row]]}) for row in unproven}
        if any(output.shape[:1] != (rows,) for output in found):
            return False
        for row, expected in alone.items():
            if all(_agree(a[[row]], b, picks) for a, b in zip(found, expected, strict=True)):
                unproven.remove(row)
        if not unproven:
            return True
    return False


def _without_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime rounds to fp16 at other places in a changed graph, which would fail a trial."""
    model = copy.deepcopy(model)
    graph = model.graph
    attributes = [item for node in graph.node for item in node.attribute]
    for tensor in (*graph.initializer, *(item.t for item in attributes)):
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for item in attributes:
        if item.name == "to" and item.i == TensorProto.FLOAT16:
            item.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def _agree(found: Array, expected: Array, in_any_order: bool) -> bool:
    if found.shape != expected.shape:
        return False
    if in_any_order and found.ndim > 1:
        found, expected = np.sort(found, 1), np.sort(expected, 1)
    return np.allclose(found, expected, rtol=1e-3, atol=1e-3)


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
    return with_batch_dimension(freed)
