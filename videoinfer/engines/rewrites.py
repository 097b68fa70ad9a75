"""Rewrites of a network that a GPU needs for speed: a free batch size, fp16 and flat outputs."""

import copy
import logging

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..errors import ModelError
from .network import HEAVY_OPERATORS, InputSpec, Network, Precision
from .onnxruntime import cpu_session, onnxruntime_errors

log = logging.getLogger(__name__)

# Powers, exponentials, sums and quotients are absent: they overflow fp16 too easily.
_SAFE = HEAVY_OPERATORS | frozenset(
    "Add AveragePool BatchNormalization Clip Concat Expand Flatten Gather Gelu GlobalAveragePool "
    "HardSigmoid HardSwish Identity LayerNormalization LeakyRelu MaxPool Mish Mul Pad PRelu Relu "
    "Reshape Resize Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)
_LARGEST_HALF = float(np.finfo(np.float16).max)


def for_gpu(network: Network, wanted: Precision, batch_size: int) -> Network:
    """The same function in the form that runs fastest on a GPU."""
    model = network.model
    if network.input.batch == 1 and batch_size > 1:
        model = with_free_batch(model, network.input)
    if wanted == "fp16" and network.can_halve:
        model = in_half_precision(model)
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


def in_half_precision(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in fp16 from its first convolution or matrix product to its last.

    What comes after stays fp32. That is where detectors turn offsets into pixels, and fp16 steps by
    half a pixel between 512 and 1024. The input is fp16 if only fp16 nodes read it. TensorRT and
    PyTorch both run the result exactly as it is typed.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    floats = {
        value.name
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    weights = {
        initializer.name: numpy_helper.to_array(initializer)
        for initializer in graph.initializer
        if initializer.data_type == TensorProto.FLOAT
    }
    floats |= weights.keys()
    too_large = {
        name for name, value in weights.items() if np.abs(value).max(initial=0) > _LARGEST_HALF
    }
    halved = {
        index
        for index in _between_heavy_nodes(graph)
        if (node := graph.node[index]).op_type in _SAFE
        and node.output[0] in floats
        and too_large.isdisjoint(node.input)
    }

    # The name that each float tensor has in each type, filled in as consumers ask.
    names: dict[tuple[str, bool], str] = {(name, False): name for name in floats}
    image = graph.input[0]
    if all(
        index in halved or node.op_type == "Shape"
        for index, node in enumerate(graph.node)
        if image.name in node.input
    ):
        image.type.tensor_type.elem_type = TensorProto.FLOAT16
        names[image.name, True] = names.pop((image.name, False))
    nodes: list[onnx.NodeProto] = []

    def typed(name: str, half: bool) -> str:
        if (name, half) not in names:
            result = names[name, half] = f"{name}/fp16" if half else name
            if name in weights:
                halves = weights[name].astype("f2")
                graph.initializer.append(numpy_helper.from_array(halves, result))
            else:
                to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [names[name, not half]], [result], to=to))
        return names[name, half]

    for index, node in enumerate(graph.node):
        for position, name in enumerate(node.input):
            if node.op_type == "Shape":
                node.input[position] = names.get((name, True), name)
            elif name in floats:
                is_scale = node.op_type == "Resize" and position > 0
                node.input[position] = typed(name, index in halved and not is_scale)
        for position, name in enumerate(node.output):
            if index in halved and name in floats:
                del names[name, False]
                node.output[position] = names[name, True] = f"{name}/fp16"
        nodes.append(node)
    for output in graph.output:
        if output.name in floats:
            typed(output.name, False)

    used = {name for node in nodes for name in node.input} | {item.name for item in graph.output}
    kept = [initializer for initializer in graph.initializer if initializer.name in used]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model


def _between_heavy_nodes(graph: onnx.GraphProto) -> set[int]:
    """The nodes on a path of values (not shapes) from one heavy node to another, ends included."""
    nodes = [(index, node) for index, node in enumerate(graph.node) if node.op_type != "Shape"]
    after: set[int] = set()
    reached: set[str] = set()
    for index, node in nodes:
        if node.op_type in HEAVY_OPERATORS or not reached.isdisjoint(node.input):
            after.add(index)
            reached.update(filter(None, node.output))
    before: set[int] = set()
    needed: set[str] = set()
    for index, node in reversed(nodes):
        if node.op_type in HEAVY_OPERATORS or not needed.isdisjoint(node.output):
            before.add(index)
            needed.update(filter(None, node.input))
    return after & before
