"""Each head's kernel, the NMS kernel and their CPU references, against a float64 reference."""

import numpy as np
import pytest

from tests.support import reference
from tests.support.reference import sigmoid
from tests.support.tasks import SIZE, run_task

CLASSES = 5
ANCHORS = (((10, 13), (16, 30)), ((30, 61), (62, 45)), ((116, 90), (156, 198)))
GRIDS = [(SIZE[0] // stride, SIZE[1] // stride, stride) for stride in (8, 16, 32)]
CELLS = np.array(
    [(x, y, s) for rows, columns, s in GRIDS for y in range(rows) for x in range(columns)]
)


# Each case gives one row's outputs, and the centres, sizes and class scores that they stand for.
# `exact` rounds to the outputs' type first, so that both sides start from the same numbers.
def boxes_and_scores(random, exact, count, unit=(1, 1)):
    centres = exact(random.random((count, 2)) * SIZE[::-1] / unit)
    sizes = exact(random.uniform(5, 60, (count, 2)) / unit)
    return centres, sizes, exact(random.random((count, CLASSES)) ** 6)


def yolov8(random, exact):
    centres, sizes, scores = boxes_and_scores(random, exact, len(CELLS))
    return [np.hstack([centres, sizes, scores]).T], centres, sizes, scores


def yolov8_transposed_fractions(random, exact):
    centres, sizes, scores = boxes_and_scores(random, exact, len(CELLS), SIZE[::-1])
    return [np.hstack([centres, sizes, scores])], centres * SIZE[::-1], sizes * SIZE[::-1], scores


def yolov5(random, exact):
    centres, sizes, scores = boxes_and_scores(random, exact, 3 * len(CELLS))
    objectness = exact(random.random((len(scores), 1)))
    return [np.hstack([centres, sizes, objectness, scores])], centres, sizes, objectness * scores


def yolox(random, exact):
    table = exact(
        np.hstack([random.normal(0.5, 0.6, (len(CELLS), 4)), random.random((len(CELLS), 6))])
    )
    centres, sizes = (
        (table[:, :2] + CELLS[:, :2]) * CELLS[:, 2:],
        np.exp(table[:, 2:4]) * CELLS[:, 2:],
    )
    return [table], centres, sizes, table[:, 4:5] * table[:, 5:]


def yolox_decoded(random, exact):
    outputs, *meaning = yolov5(random, exact)
    return [outputs[0][: len(CELLS)]], *(part[: len(CELLS)] for part in meaning)


def yolov5_raw_fields_last(random, exact):
    outputs, parts = [], []
    for (rows, columns, stride), priors in zip(GRIDS, ANCHORS, strict=True):
        outputs.append(exact(random.normal(-1, 1.5, (2, rows, columns, 5 + CLASSES))))
        for prior, y, x in np.ndindex(2, rows, columns):
            s = sigmoid(outputs[-1][prior, y, x])
            centre, size = (2 * s[:2] - 0.5 + (x, y)) * stride, (2 * s[2:4]) ** 2 * priors[prior]
            parts.append([*centre, *size, *(s[4] * s[5:])])
    return outputs, *np.split(np.array(parts), [2, 4], axis=1)


def yolov5_raw_coarsest_first(random, exact):
    outputs, *meaning = yolov5_raw_fields_last(random, exact)
    planar = [level.transpose(0, 3, 1, 2).reshape(-1, *level.shape[1:3]) for level in outputs]
    return planar[::-1], *meaning


def listed(random, exact, unit):
    first, second, scores = boxes_and_scores(random, exact, 90, unit)
    return first, second, scores, [scores.max(1, keepdims=True), scores.argmax(1)[:, None]]


def yolo_nms_free(random, exact):
    corners, sizes, scores, ending = listed(random, exact, (1, 1))
    far = exact(corners + sizes)
    return [np.hstack([corners, far, *ending])], (corners + far) / 2, far - corners, scores


def rtdetr(random, exact):
    centres, sizes, scores, ending = listed(random, exact, SIZE[::-1])
    return [np.hstack([centres, sizes, *ending])], centres * SIZE[::-1], sizes * SIZE[::-1], scores


def detr(random, exact):
    centres, sizes, _ = boxes_and_scores(random, exact, 100, SIZE[::-1])
    logits = exact(random.normal(0, 3, (100, CLASSES + 1)))
    scores = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, :-1]
    return [logits, np.hstack([centres, sizes])], centres * SIZE[::-1], sizes * SIZE[::-1], scores


CASES = [
    ("yolov8", yolov8, True),
    ("yolov8", yolov8_transposed_fractions, True),
    ("yolov5", yolov5, True),
    ("yolov5_raw", yolov5_raw_fields_last, True),
    ("yolov5_raw", yolov5_raw_coarsest_first, True),
    ("yolox", yolox, True),
    ("yolox", yolox_decoded, True),
    ("yolo_nms_free", yolo_nms_free, False),
    ("rtdetr", rtdetr, False),
    ("rtdetr", yolov8_transposed_fractions, False),
    ("detr", detr, False),
]


def select(stream, head, outputs, confidence=0.3, max_objects=1000, **more):
    """Each row's objects, as rows of box, score and class."""
    settings = {"names": list("abcde"), "anchors": ANCHORS, "resize": "letterbox", **more}
    found = run_task(
        stream,
        "detect",
        outputs,
        head=head,
        confidence=confidence,
        max_objects=max_objects,
        **settings,
    )
    rows = [found[row : row + 1].objects for row in range(len(found))]
    return [np.column_stack([item.xyxy, item.confidence, item.class_id]) for item in rows]


def in_frame(rows):
    boxes = np.clip((rows[:, :4] - [0, 8, 0, 8]) * 2, 0, [320, 160, 320, 160])
    return np.hstack([boxes, rows[:, 4:]])[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]


def batch_of(case, dtype, count=3):
    random = np.random.default_rng(1)
    rows = [case(random, lambda values: values.astype(dtype).astype(float)) for _ in range(count)]
    outputs = [
        np.array(parts, dtype, order="C") for parts in zip(*(row[0] for row in rows), strict=True)
    ]
    return outputs, [row[1:] for row in rows]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(("head", "case", "suppresses"), CASES)
def test_head(stream, head, case, suppresses, dtype):
    outputs, meanings = batch_of(case, dtype)
    for found, meaning in zip(select(stream, head, outputs), meanings, strict=True):
        expected = reference.nms(reference.candidates(*meaning, 0.3), 0.45 if suppresses else 1)
        assert len(expected) > 10
        np.testing.assert_allclose(found, in_frame(expected), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("classes", [1, 4, 5])
@pytest.mark.parametrize("order", [1, -1])
def test_a_sigmoid_detr_gives_the_best_pairs_of_query_and_class(stream, dtype, classes, order):
    random = np.random.default_rng(0)
    logits = random.normal(0, 1.5, (3, 150, classes)).astype(dtype)
    boxes = random.uniform(0.1, 0.9, (3, 150, 4)).astype(dtype)
    names = list("abcde")[:classes]
    rows = select(stream, "sigmoid_detr", [logits, boxes][::order], max_objects=90, names=names)
    for found, own, box in zip(rows, logits.astype(float), boxes.astype(float), strict=True):
        queries, labels = np.divmod(np.argsort(-own.ravel(), kind="stable")[:90], classes)
        assert classes == 1 or len(set(queries)) < 90
        centres, sizes = box[queries, :2] * SIZE[::-1], box[queries, 2:] * SIZE[::-1]
        columns = centres - sizes / 2, centres + sizes / 2, sigmoid(own[queries, labels]), labels
        np.testing.assert_allclose(found, in_frame(np.column_stack(columns)), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("label_type", ["i8", "i4", "f4", None])
def test_labels_boxes_and_scores(stream, dtype, label_type):
    [table], meanings = batch_of(yolo_nms_free, dtype)
    outputs = {"scores": table[..., 4], "labels": table[..., 5], "boxes": table[..., :4]}
    types = dtype, label_type or dtype, dtype
    arrays = list(map(np.ascontiguousarray, outputs.values(), types))
    rows = select(stream, "labels_boxes_scores", arrays, output_names=list(outputs))
    for found, meaning in zip(rows, meanings, strict=True):
        expected = reference.nms(reference.candidates(*meaning, 0.3), 1)
        np.testing.assert_allclose(found, in_frame(expected), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(("head", "case"), [("yolov8", yolov8), ("detr", detr)])
def test_agnostic_nms_suppresses_across_classes(stream, head, case):
    outputs, meanings = batch_of(case, "f4")
    rows = select(stream, head, outputs, agnostic_nms=True, nms_iou=0.3)
    for found, meaning in zip(rows, meanings, strict=True):
        candidates = reference.candidates(*meaning, 0.3)
        survivors = reference.nms(candidates * [1, 1, 1, 1, 1, 0], 0.3)
        expected = candidates[[candidates[:, 4].tolist().index(row[4]) for row in survivors]]
        assert len(expected) < len(reference.nms(candidates, 0.3))
        np.testing.assert_allclose(found, in_frame(expected), rtol=1e-5, atol=1e-3)


def test_nms_is_exact_when_every_anchor_is_a_candidate_and_scores_tie(stream):
    centres, sizes, scores = boxes_and_scores(np.random.default_rng(2), np.round, 8400)
    scores = np.random.default_rng(3).integers(1, 9, scores.shape) / 8
    output = np.hstack([centres, sizes + 30, scores]).T[None].astype("f4", order="C")
    [found] = select(stream, "yolov8", [output], confidence=0)
    expected = reference.nms(reference.candidates(centres, sizes + 30, scores, 0), 0.45)
    np.testing.assert_allclose(found, in_frame(expected), atol=1e-3)


def test_unwanted_classes_and_the_object_limit(stream, caplog):
    outputs, [meaning] = batch_of(yolov8, "f4", 1)
    expected = reference.nms(reference.candidates(*meaning, 0.3), 0.45)
    expected = expected[np.isin(expected[:, 5], (1, 4))]
    for limit in (len(expected), len(expected) - 1):
        [found] = select(stream, "yolov8", outputs, labels=["b", "e"], max_objects=limit)
        assert ("Raise max_objects" in caplog.text) == (limit < len(expected))
        np.testing.assert_allclose(found, in_frame(expected[:limit]), atol=1e-3)


def test_empty_rows_and_boxes_that_are_not_numbers(stream):
    output = np.zeros((2, 4 + CLASSES, 40), "f4")
    output[0, :5, :3] = np.array(
        [[50, 50, 20, 20, 0.5], [np.nan, 9, 9, 9, 1], [9, 9, np.inf, 9, 1]]
    ).T
    found, nothing = select(stream, "yolov8", [output])
    np.testing.assert_allclose(found, [[80, 64, 120, 104, 0.5, 0]])
    assert len(nothing) == 0
