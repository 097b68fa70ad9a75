"""Tiny detectors that end as their exporters' do, and find something else in each image."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support.networks import Builder

SIDE, ANCHORS, CLASSES = 32, 64, 3


def _fields(op, image, count):
    """`[batch, count, anchors]`, from 0 to 1."""
    weights = np.random.default_rng(count).normal(0, 0.5, (count, 3, 4, 4))
    centred = op.constant(weights - weights.mean(axis=(1, 2, 3), keepdims=True))
    grid = op("Sigmoid", op("Conv", image, centred, strides=[4, 4]))
    return op("Reshape", grid, op.integers(0, count, ANCHORS))


def _corners(op, image):
    """`[batch, 4, anchors]` in pixels. Many overlap."""
    spread = op("Mul", _fields(op, image, 4), op.constant(12))
    return op("Add", spread, op.constant([[2], [2], [17], [17]]))


def _rows(op, tensor, indices):
    return op("Gather", tensor, indices, axis=0)


def _above(op, scores, threshold):
    mask = op("Greater", scores, op.constant(threshold))
    return op("Reshape", op("Transpose", op("NonZero", mask)), op.integers(-1))


def _nms(op, boxes, scores, labels, limit, *, agnostic=False, per_class=10_000):
    """Classes are kept apart by moving their boxes apart."""
    if not agnostic:
        offsets = op("Mul", op("Cast", labels, to=TensorProto.FLOAT), op.constant(64))
        boxes = op("Add", boxes, op("Unsqueeze", offsets, op.integers(1)))
    inputs = op("Unsqueeze", boxes, op.integers(0)), op("Unsqueeze", scores, op.integers(0, 1))
    triples = op("NonMaxSuppression", *inputs, op.integers(per_class), op.constant([0.6]))
    kept = op("Gather", triples, op.constant(2, "int64"), axis=1)
    return op("Slice", kept, op.integers(0), op.integers(limit))


def _rotated_nms(op, boxes, scores, labels, limit):
    """Without the operator: a box goes if a better one of its class has all but the same centre."""
    _, order = op("TopK", scores, op("Shape", scores), outputs=2)
    centres = op("Slice", boxes, op.integers(0), op.integers(2), op.integers(1))
    offsets = op("Unsqueeze", op("Mul", labels, op.constant(99)), op.integers(1))
    places = _rows(op, op("Add", centres, offsets), order)
    gaps = op("Abs", op("Sub", op("Unsqueeze", places, op.integers(1)), places))
    overlaps = op("Exp", op("Neg", op("ReduceSum", gaps, op.integers(2), keepdims=0)))
    worst = op("ReduceMax", op("Trilu", overlaps, op.constant(1, "i8")), axes=[0], keepdims=0)
    free = op("NonZero", op("Not", op("Greater", worst, op.constant(0.7))))
    kept = _rows(op, order, op("Reshape", free, op.integers(-1)))
    return op("Slice", kept, op.integers(0), op.integers(limit))


def _declared(model, outputs):
    """`outputs` has a type and a rank for each."""
    for output, (kind, rank) in zip(model.graph.output, outputs, strict=True):
        output.type.CopyFrom(helper.make_tensor_type_proto(kind, [None] * rank))
    return model


def ultralytics(task="detect", *, centres=False, limit=20, drops=None, **nms):
    """An export with `nms=True`. Older ones turn centres into corners in their tail.

    Users add filters to it: it `drops` "narrow" boxes or a "class".
    """
    op = Builder()
    boxes, extra_fields = _corners(op, "images"), {"pose": 6, "segment": 5, "obb": 1}.get(task, 0)
    to_corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    if centres or task == "obb":
        boxes = op("MatMul", op.constant(np.linalg.inv(to_corners).T), boxes)
    parts, outputs = [boxes, _fields(op, "images", CLASSES)], []
    if task == "pose":
        parts.append(op("Mul", _fields(op, "images", 6), op.constant([[SIDE], [SIDE], [1]] * 2)))
    if task == "obb":
        parts.append(_fields(op, "images", 1))
    if task == "segment":
        parts.append(op("Sub", _fields(op, "images", 5), op.constant(0.5)))
        outputs.append(op("Reshape", parts[-1], op.integers(0, 5, 8, 8)))
    table = op("Transpose", op("Concat", *parts, axis=1), perm=[0, 2, 1])
    table = op("Gather", table, op.constant(0, "int64"))

    def columns(of, start, end):
        return op("Slice", of, op.integers(start), op.integers(end), op.integers(1))

    boxes, by_class = columns(table, 0, 4), columns(table, 4, 4 + CLASSES)
    if centres:
        centre, half = columns(boxes, 0, 2), op("Mul", columns(boxes, 2, 4), op.constant(0.5))
        boxes = op("Concat", op("Sub", centre, half), op("Add", centre, half), axis=1)
    scores = op("ReduceMax", by_class, axes=[1], keepdims=0)
    labels = op("Cast", op("ArgMax", by_class, axis=1, keepdims=0), to=TensorProto.FLOAT)
    if drops:
        widths = op(
            "Reshape", op("Sub", columns(boxes, 2, 3), columns(boxes, 0, 1)), op.integers(-1)
        )
        tests = {"narrow": ("Less", widths, 14), "class": ("Equal", labels, 1)}
        test, values, bound = tests[drops]
        scores = op("Where", op(test, values, op.constant(bound)), op.constant(0), scores)
    pair = [op("Unsqueeze", column, op.integers(1)) for column in (scores, labels)]
    extras = [columns(table, 4 + CLASSES, 99)] * bool(extra_fields)
    likely, select = _above(op, scores, 0.6), _rotated_nms if task == "obb" else _nms
    lines = _rows(op, op("Concat", boxes, *pair, *extras, axis=1), likely)
    kept = select(op, *(_rows(op, it, likely) for it in (boxes, scores, labels)), limit, **nms)
    zeros = op.constant(np.zeros((limit, 6 + extra_fields)))
    filled = op("Concat", _rows(op, lines, kept), zeros, axis=0)
    result = op(
        "Unsqueeze", op("Slice", filled, op.integers(0), op.integers(limit)), op.integers(0)
    )
    metadata = {"task": task, "names": "['a', 'b', 'c']", "args": "{'nms': True}"}
    metadata |= {"kpt_shape": "[2, 3]"} if task == "pose" else {}
    return op.model([1, 3, SIDE, SIDE], [result, *outputs], metadata)


def torchvision(kind, *, threshold=0.1, sides=(SIDE, SIDE), as_list=False):
    """Boxes, scores and labels with no batch axis. The R-CNNs select twice, and may have more."""
    op = Builder()
    image = "images" if as_list else op("Squeeze", "images", op.integers(0))
    image = op("Sub", image, op.constant(np.full((3, 1, 1), 0.5)))
    image = op("Unsqueeze", op("Pad", image, op.integers(0, 0, 0, 0, 8, 8)), op.integers(0))
    image = op("Resize", image, "", "", op.integers(1, 3, SIDE, SIDE), mode="linear")
    boxes, by_class = (
        op("Transpose", op("Squeeze", tensor, op.integers(0)))
        for tensor in (_corners(op, image), _fields(op, image, CLASSES))
    )

    def best(scores, count):
        likely = _above(op, scores, threshold)
        count = op("Min", op("Shape", likely), op.integers(count))
        mask = op("Transpose", op("NonZero", op("Greater", scores, op.constant(threshold))))
        values, order = op("TopK", op("GatherND", scores, mask), count, outputs=2)
        return values, _rows(op, likely, order)

    if kind == "ssd":
        by_class, found = op("Softmax", by_class), []
        for label in range(1, CLASSES):
            scores, anchors = best(op("Gather", by_class, op.constant(label, "i8"), axis=1), 12)
            value = onnx.numpy_helper.from_array(np.array([label]))
            labels = op("ConstantOfShape", op("Shape", scores), value=value)
            found.append((_rows(op, boxes, anchors), scores, labels))
        boxes, scores, labels = (op("Concat", *parts, axis=0) for parts in zip(*found, strict=True))
    else:
        count = op("Gather", op("Shape", by_class), op.constant(1, "int64"))
        scores, pairs = best(op("Reshape", by_class, op.integers(-1)), 40)
        boxes, labels = _rows(op, boxes, op("Div", pairs, count)), op("Mod", pairs, count)
    if kind.endswith("rcnn"):
        first = _nms(op, boxes, scores, labels, 30, agnostic=True)
        boxes, scores, labels = (_rows(op, item, first) for item in (boxes, scores, labels))
    kept = _nms(op, boxes, scores, labels, 8)
    boxes, scores, labels = (_rows(op, item, kept) for item in (boxes, scores, labels))
    outputs = {op("Mul", boxes, op.constant(0.9)): 2, scores: 1, labels: 1}
    # Scores fall from left to right, so that each object's mask ends somewhere else.
    if kind == "mask_rcnn":
        falling = np.tile(np.linspace(1, 0.3, SIDE), (1, 1, SIDE, 1))
        outputs[op("Mul", op("Unsqueeze", scores, op.integers(1, 2, 3)), op.constant(falling))] = 4
    if kind == "keypoint_rcnn":
        features = op("Unsqueeze", boxes, op.integers(2, 3))
        weights = np.random.default_rng(0).uniform(0, 0.4, (4, 2, 1, 3))
        points = op("Squeeze", op("ConvTranspose", features, op.constant(weights)), op.integers(2))
        outputs[points] = 3
        outputs[op("Sub", op("ReduceMax", points, axes=[2], keepdims=0), op.constant(16))] = 2
    model = op.model([3, *sides] if as_list else [1, 3, *sides], list(outputs))
    kinds = [TensorProto.INT64 if name == labels else TensorProto.FLOAT for name in outputs]
    return _declared(model, zip(kinds, outputs.values(), strict=True))


def official_detr(order=(0, 1, 2), *, threshold=None, nms=False):
    """Labels, boxes and scores of the best 20, in the pixels that a second input gives.

    Users add a threshold or NMS to it, which take the batch axis away.
    """
    op, count = Builder(), 20
    by_class = op("Transpose", _fields(op, "images", CLASSES), perm=[0, 2, 1])
    scores, pairs = op("TopK", op("Flatten", by_class), op.integers(count), outputs=2)
    queries = op("Div", pairs, op.constant(CLASSES, "int64"))
    labels = op("Sub", pairs, op("Mul", queries, op.constant(CLASSES, "int64")))
    sizes = op("Cast", op("Tile", "orig_target_sizes", op.integers(1, 2)), to=TensorProto.FLOAT)
    boxes = op("Div", op("Transpose", _corners(op, "images"), perm=[0, 2, 1]), op.constant(SIDE))
    boxes = op("Mul", boxes, op("Unsqueeze", sizes, op.integers(1)))
    rows = op("Tile", op("Unsqueeze", queries, op.integers(2)), op.integers(1, 1, 4))
    outputs = [labels, op("GatherElements", boxes, rows, axis=1), scores]
    rank = 2
    if threshold or nms:
        labels, boxes, scores = outputs = [_rows(op, it, op.constant(0, "i8")) for it in outputs]
        kept = _nms(op, boxes, scores, labels, count) if nms else _above(op, scores, threshold)
        outputs, rank = [_rows(op, item, kept) for item in outputs], 1
    types = [(TensorProto.INT64, rank), (TensorProto.FLOAT, rank + 1), (TensorProto.FLOAT, rank)]
    model = op.model(["batch", 3, SIDE, SIDE], [outputs[index] for index in order])
    second = helper.make_tensor_value_info("orig_target_sizes", TensorProto.INT64, ["batch", 2])
    model.graph.input.append(second)
    return _declared(model, [types[index] for index in order])
