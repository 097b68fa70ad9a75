"""Small ONNX networks whose right answers are known."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.clips import COLOURS

# These networks take pixels from 0 to 1, and their metadata says so unless a test gives its own.
_PLAIN_INPUT = {"videoinfer": json.dumps({"std": [1, 1, 1]})}


class Builder:
    def __init__(self):
        self.nodes, self.weights = [], []

    def constant(self, value, dtype="float32"):
        self.weights.append(
            numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.weights)}")
        )
        return self.weights[-1].name

    def integers(self, *values):
        return self.constant(values, "int64")

    def __call__(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def model(self, input_shape, outputs, metadata=None, opset=17):
        image = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, input_shape)
        results = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
        ]
        graph = helper.make_graph(self.nodes, "test", [image], results, self.weights)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9
        )
        helper.set_model_props(model, _PLAIN_INPUT | (metadata or {}))
        return model


def save(model, path):
    onnx.save(model, path)
    return path


def rename_outputs(model, names):
    for output, name in zip(model.graph.output, names, strict=True):
        model.graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    return model


def shapes_detector(batch="batch", free=True):
    """Finds the clips' two shapes by colour, to 7 levels, with the outputs of a YOLOv8 export.

    A wrong matrix or range loses a shape, and a wrong turn or letterbox moves its box.
    """
    op = Builder()
    number = op.constant

    def step(value):
        return op("Clip", value, number(0), number(1))

    def extent(mask, across):
        covered = step(op("Sub", op("ReduceSum", mask, op.integers(across), keepdims=0), number(4)))
        count = op("Cast", op("Gather", op("Shape", covered), number(2, "int64")), to=1)
        centres = op("Add", op("Range", number(0), count, number(1)), number(0.5))
        length = op("ReduceSum", covered, op.integers(2))
        moment = op("ReduceSum", op("Mul", covered, centres), op.integers(2))
        return op("Div", moment, op("Add", length, number(1e-3))), length

    # A convolution, so that the fp16 rewrite has something to work on.
    levels = op("Conv", "images", number(255 * np.eye(3).reshape(3, 3, 1, 1)))
    columns = []
    for index, colour in enumerate(COLOURS.values()):
        offset = op("Abs", op("Sub", levels, number(np.reshape(colour, (1, 3, 1, 1)))))
        mask = step(op("Sub", number(8), op("ReduceMax", offset, axes=[1])))
        (x, width), (y, height) = extent(mask, 2), extent(mask, 3)
        found = step(op("Sub", width, number(8)))
        scores = [op("Mul", found, number((0.9 - 0.2 * k) * (index == k))) for k in range(2)]
        columns.append(op("Concat", x, y, width, height, *scores, axis=1))
    table = op("Reshape", op("Concat", *columns, axis=2), op.integers(1 if batch == 1 else 0, 6, 2))
    pixels = op("Mul", op("Shape", "images", start=2, end=3), op("Shape", "images", start=3))
    cells = op("Div", op("Mul", pixels, op.integers(21)), op.integers(1024))
    padding = op("Concat", op.integers(0, 0, 0, 0, 0), op("Sub", cells, op.integers(2)), axis=0)
    metadata = {"task": "detect", "names": str(dict(enumerate(COLOURS))), "imgsz": "[320, 320]"}
    shape = [batch, 3, *(("height", "width") if free else (320, 320))]
    return op.model(shape, [op("Pad", table, padding)], metadata)


def convolutional(batch="batch", sides=("height", "width"), seed=0):
    """A few layers as in a YOLO, with two outputs, of which one is scaled to pixels at the end."""
    op, random = Builder(), np.random.default_rng(seed)

    def convolve(x, inputs, outputs, stride):
        weight = random.normal(0, 1.5 / np.sqrt(9 * inputs), (outputs, inputs, 3, 3))
        bias = op.constant(random.normal(0, 0.1, outputs))
        return op("Conv", x, op.constant(weight), bias, strides=[stride] * 2, pads=[1] * 4)

    x = convolve("images", 3, 8, 2)
    x = op("Mul", x, op("Sigmoid", x))
    pooled = op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = op("Concat", x, op("Resize", pooled, "", op.constant([1, 1, 2, 2])), axis=1)
    x = op("Sigmoid", convolve(x, 16, 6, 2))
    boxes = op(
        "Add", op("Reshape", x, op.integers(1 if batch == 1 else 0, 6, -1)), op.constant(1000)
    )
    return op.model([batch, 3, *sides], [boxes, x])


def answering(outputs, side=64, metadata=None, channels=3):
    """Gives these outputs for every image."""
    op = Builder()
    zero = op("Mul", op("ReduceMean", "images", axes=[1, 2, 3]), op.constant(0))
    names = [
        op("Add", op("Reshape", zero, op.integers(-1, *[1] * np.ndim(output))), op.constant(output))
        for output in outputs
    ]
    return op.model(["batch", channels, side, side], names, metadata)


def colour_classifier():
    """Logits for "red", "green" and "blue" from an image's mean colour. It serves to embed, too."""
    op = Builder()
    pooled = op(
        "GlobalAveragePool", op("Conv", "images", op.constant(4 * np.eye(3).reshape(3, 3, 1, 1)))
    )
    metadata = {"task": "classify", "names": "['red', 'green', 'blue']"}
    return op.model(["batch", 3, 16, 16], [op("Flatten", pooled)], metadata)


def texture_embedder():
    """An embedding that changes if a crop moves by one pixel."""
    op = Builder()
    weights = op.constant(np.random.default_rng(0).normal(size=(3 * 16 * 16, 24)))
    centred = op("Sub", op("Flatten", "images"), op.constant(0.5))
    return op.model(["batch", 3, 16, 16], [op("MatMul", centred, weights)], {"task": "embed"})


def box_lister(boxes, names=("thing",)):
    """Finds these rows of x0, y0, x1, y1 (in 0-64), score and class in every image."""
    settings = {
        "head": "yolo_nms_free",
        "resize": "stretch",
        "max_objects": 1000,
        "normalized_boxes": False,
    }
    return answering(
        [np.array(boxes)], metadata={"names": str(names), "videoinfer": json.dumps(settings)}
    )
