"""A model is read rightly or refused."""

import json

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer.models.loading import OnnxModel
from videoinfer.models.model_file import ModelFile

SIDE, CELLS = 256, 1344
RANDOM = np.random.default_rng(0)
ANCHORS = [[[1, 2]] * 3] * 3
POSE = {"task": "pose", "keypoint_shape": [2, 3]}
PLAIN = {"std": [1, 1, 1]}


def fields(count, low, high, rows=CELLS):
    return RANDOM.uniform(low, high, (rows, count))


def levels(low, high):
    return [RANDOM.uniform(low, high, (21, side, side)) for side in (32, 16, 8)]


# What real detectors give for a blank image, one row for each anchor.
BOXES = np.hstack([fields(2, 0, SIDE), fields(2, 5, 90)])
CORNERS = np.hstack([BOXES[:, :2], BOXES[:, :2] + BOXES[:, 2:]])
SCORES = fields(8, 0, 1e-4)
GIVEN_AN_OBJECT = RANDOM.dirichlet(np.ones(20), CELLS)
KEYPOINTS = np.hstack([BOXES[:, :2], fields(1, 0, 1)] * 2)


def dense(*parts):
    return [np.hstack(parts).T]


def listed(boxes):
    return [np.hstack([boxes, SCORES[:, :1], 0 * SCORES[:, :1]])[:300]]


DETECTOR = dense(BOXES, SCORES)
DETR = [np.hstack([fields(2, -9, 0, 100), fields(1, 1, 9, 100)]), fields(4, 0, 1, 100)]
VECTOR, PIXELS = [np.array([2.0, -1, 0])], [RANDOM.normal(size=(3, 16, 16))]


@pytest.fixture
def describe(tmp_path):
    def load(outputs, metadata=None, beside=None, **settings):
        model = networks.answering(outputs, SIDE, {"videoinfer": "{}", **(metadata or {})})
        path = networks.save(model, tmp_path / "net.onnx")
        path.with_suffix(".json").write_text(json.dumps(beside or {}))
        return OnnxModel(ModelFile(vi.model(path, **settings), path, "auto"), 1).info

    return load


MISREADINGS = {
    "pose": (dense(BOXES, SCORES[:, :1], KEYPOINTS), {}, "from 0 to 1.*keypoint_shape"),
    "pose in fractions": (
        dense(BOXES / SIDE, SCORES[:, :1], KEYPOINTS / ([SIDE, SIDE, 1] * 2)),
        {},
        "all over a blank image",
    ),
    "masks": (dense(BOXES, SCORES, fields(4, -2, 2)), {"head": "yolov8"}, "not from 0 to 1"),
    "oriented": (dense(BOXES, SCORES, fields(1, -0.7, 2.3)), {}, "oriented boxes"),
    "oriented, small angles": (dense(BOXES, SCORES, fields(1, 0, 0.9)), {}, "class 8 would be"),
    "logits": (dense(BOXES, fields(2, -15, -9)), {"names": ["a", "b"]}, "with its sigmoid"),
    "corners": (dense(CORNERS, SCORES), {}, "pairs of corners"),
    "objectness as a class": (dense(BOXES, SCORES[:, :1], GIVEN_AN_OBJECT), {}, "an objectness"),
    "a class as objectness": (DETECTOR, {"head": "yolov5"}, "Set head to yolov8"),
    "offsets": (
        [np.hstack([fields(4, -1, 2), SCORES[:, :1], GIVEN_AN_OBJECT])],
        {"head": "yolov5"},
        "Set head to yolox",
    ),
    "a grid without NMS": (DETECTOR, {"head": "rtdetr"}, "needs NMS"),
    "centres as corners": (
        listed(BOXES),
        {"head": "yolo_nms_free", "names": ["a"]},
        "not pairs of corners",
    ),
    "corners as centres": (listed(CORNERS), {"head": "rtdetr", "names": ["a"]}, "are pairs of"),
    "a second sigmoid": (levels(0, 1), {"anchors": ANCHORS}, "without its last sigmoid"),
    "no logit for no object": ([-DETR[0], DETR[1]], {"head": "detr"}, "no object"),
    "classes as keypoints": (DETECTOR, POSE, "would not lie at their boxes"),
    "levels as pixels": (levels(-9, 9), {"task": "semantic", **PLAIN}, "a detector's levels"),
    "a lone score": ([[0.5]], {"task": "classify", **PLAIN}, "Set activation"),
}


@pytest.mark.parametrize("case", MISREADINGS)
def test_a_reading_that_the_values_contradict_is_refused(describe, case):
    outputs, settings, message = MISREADINGS[case]
    with pytest.raises(vi.ModelError, match=f"cannot be read with task .*{message}"):
        describe(outputs, **settings)


@pytest.mark.parametrize(
    ("outputs", "settings", "classes"),
    [
        (DETECTOR, {}, 8),
        (dense(BOXES, SCORES[:, :1], KEYPOINTS), POSE, 1),
        (dense(BOXES, SCORES[:, :1], GIVEN_AN_OBJECT), {"head": "yolov5"}, 20),
        # YOLOv5 and YOLOX, exported with only a few of their classes.
        ([np.vstack([np.hstack([BOXES, SCORES[:, :4]])] * 3)], {}, 3),
        ([np.hstack([fields(4, -1, 2), SCORES[:, :4]])], {}, 3),
        # As YOLOv6 does.
        (dense(BOXES, np.ones((CELLS, 1)), SCORES), {"head": "yolov5"}, 8),
        (dense(BOXES, SCORES[:, :1], fields(1, 0, 1)), {"names": ["thing", "wall"]}, 2),
        ([np.full((300, 6), -1)], {"head": "yolo_nms_free", "names": ["a"]}, 1),
        (DETR, {"head": "detr"}, 2),
    ],
)
def test_a_right_reading_passes(describe, outputs, settings, classes):
    assert len(describe(outputs, **settings).task.names) == classes


@pytest.mark.parametrize(
    ("task", "outputs"), [("classify", VECTOR), ("embed", VECTOR), ("semantic", PIXELS)]
)
def test_normalization_must_be_stated(describe, task, outputs):
    with pytest.raises(vi.SettingsError, match="Set mean and std"):
        describe(outputs, task=task)
    assert describe(outputs, task=task, mean=[0.5] * 3).settings.mean == (0.5,) * 3
    assert describe(outputs, beside={"scale": 1}, task=task).settings.scale == 1
    # Stating what was once assumed keeps the fingerprint that is stored with embeddings.
    metadata = {"author": "Ultralytics"}
    fingerprint = describe(outputs, metadata, task=task).fingerprint
    assert describe(outputs, metadata, task=task, **PLAIN).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("outputs", "settings", "ignored"),
    [
        (DETECTOR, {}, {"anchors": ANCHORS}),
        (DETECTOR, {}, {"activation": "sigmoid"}),
        (DETECTOR, {}, {"keypoint_shape": [2, 3], "top_k": 2, "multi_label": True, "masks": True}),
        (DETECTOR, {}, {"crop_fraction": 0.9}),
        (DETR, {"head": "detr"}, {"normalized_boxes": False, "fill": 0, "nms_iou": 0.5}),
        (VECTOR, {"task": "classify", **PLAIN}, {"head": "yolov8", "max_objects": 3}),
        (VECTOR, {"task": "embed", **PLAIN}, {"names": ["a"], "confidence": 0, "labels": ["a"]}),
        (PIXELS, {"task": "semantic", **PLAIN}, {"confidence": 0.5}),
    ],
)
def test_a_setting_that_would_be_ignored_is_an_error(describe, outputs, settings, ignored):
    for given in (ignored, {"beside": ignored}):
        with pytest.raises(vi.SettingsError, match=f"has no use for {', '.join(ignored)}\\."):
            describe(outputs, **settings, **given)


def test_a_settings_file_may_be_for_another_use_of_the_model(describe):
    beside = {"task": "classify", "top_k": 2, **PLAIN}
    assert describe(VECTOR, beside=beside, task="embed").settings.task == "embed"
    assert describe(DETECTOR, masks=False, activation="none").settings.head == "yolov8"
