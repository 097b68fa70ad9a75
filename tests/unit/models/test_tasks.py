"""Masks, keypoints, pixel labels, classes and embeddings, against a float64 reference."""

import numpy as np
import pytest
from pycocotools import mask as coco

from tests.support import reference
from tests.support.tasks import run_task
from videoinfer.results import mask_from_window

# In the input, and in the frame. The last covers every row of the frame.
BOXES = np.array([[10, 12, 50, 60], [60, 20, 75, 31], [80, 0, 160, 96]])
FRAME_BOXES = np.array([[20, 8, 100, 104], [120, 24, 150, 46], [160, 0, 320, 160]])
ANCHORS = [200, 3, 77]


@pytest.fixture(params=["f4", "f2"])
def dtype(request):
    return request.param


def detector_output(head, extras):
    """For each row of `extras`, an output with the three boxes and these extra fields."""
    centred = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2]])
    scores = np.array([[0.9], [0.8], [0.7]])
    fields = {"yolov8": [centred, scores], "yolov5": [centred, scores, scores * 0 + 1]}
    fields["yolo_nms_free"] = [BOXES, scores, scores * 0]
    output = np.zeros((len(extras), 315, np.hstack(fields[head]).shape[1] + extras.shape[2]))
    for row, own in zip(output, extras, strict=True):
        row[ANCHORS] = np.hstack([*fields[head], own])
    return np.ascontiguousarray(
        output.transpose(0, 2, 1) if head == "yolov8" else output, extras.dtype
    )


@pytest.mark.parametrize("head", ["yolov8", "yolov5", "yolo_nms_free"])
@pytest.mark.parametrize("depth", [2, 3])
def test_keypoints(stream, dtype, head, depth):
    points = (np.random.default_rng(0).random((2, 3, 40, 3)) * [160, 96, 1]).astype(dtype)
    output = detector_output(head, points[..., :depth].reshape(2, 3, -1))
    found = run_task(stream, "pose", [output], head=head, names=["a"], keypoint_shape=[40, depth])
    expected = (points.astype(float).reshape(6, 40, 3) - [0, 8, 0]) * [2, 2, 1]
    expected[..., depth:] = 1
    np.testing.assert_allclose(found.objects.xyxy, [*FRAME_BOXES] * 2)
    np.testing.assert_allclose(found.objects.keypoints, expected, atol=1e-3)


@pytest.mark.parametrize("head", ["yolov8", "yolo_nms_free"])
@pytest.mark.parametrize("grid", [(24, 40), (96, 160)])
def test_instance_masks(stream, dtype, head, grid, monkeypatch):
    """Noise, so the finer grid has more edges than the first try has room for."""
    monkeypatch.setattr("videoinfer.models.tasks.instances._TOGGLES_PER_ROW", 4096)
    random = np.random.default_rng(0)
    mixes, prototypes = (
        random.normal(size=(2, 3, 5)).astype(dtype),
        random.normal(size=(2, 5, *grid)).astype(dtype),
    )
    found = run_task(
        stream, "segment", [detector_output(head, mixes), prototypes], head=head, names=["a"]
    )
    y, x = np.mgrid[:160, :320] + 0.5
    assert len(found.objects) == 6
    for (row, index), mask in zip(np.ndindex(2, 3), found.objects.masks, strict=True):
        logits = np.tensordot(mixes[row, index].astype(float), prototypes[row].astype(float), 1)
        logits = reference.bilinear(logits, x / 2 * grid[1] / 160, (y / 2 + 8) * grid[0] / 96)
        x0, y0, x1, y1 = FRAME_BOXES[index]
        expected = (logits > 0) & (x > x0) & (x < x1) & (y > y0) & (y < y1)
        assert (
            expected.any() and not ((mask.to_array() != expected) & (np.abs(logits) > 1e-3)).any()
        )
        theirs = coco.encode(np.asfortranarray(mask.to_array()))
        assert mask.to_rle() == {"size": [160, 320], "counts": theirs["counts"].decode()}


def test_semantic_shares_and_masks_leave_out_the_padding(stream, dtype):
    scores = np.random.default_rng(0).normal(size=(2, 4, 48, 80)).astype(dtype)
    scores[:, 2] = -9
    settings = {"names": list("abcd"), "labels": list("acd"), "resize": "letterbox", "masks": True}
    for answer, own in zip(run_task(stream, "semantic", [scores], **settings), scores, strict=True):
        labels = own.argmax(axis=0)[4:44].repeat(4, 0).repeat(4, 1)
        assert answer["shares"] == pytest.approx(
            {"a": np.mean(labels == 0), "d": np.mean(labels == 3)}, abs=1e-6
        )
        np.testing.assert_array_equal(answer["masks"]["d"].to_array(), labels == 3)


@pytest.mark.parametrize("form", [reference.sigmoid, np.asarray])
def test_semantic_with_one_channel_of_probabilities_or_logits(stream, dtype, form):
    logits = np.random.default_rng(0).integers(-4, 5, size=(1, 1, 21, 35)) * 1.0
    [answer] = run_task(
        stream, "semantic", [form(logits).astype(dtype)], names=["a"], confidence=0.8
    )
    assert answer == {"shares": {"a": pytest.approx(np.mean(logits >= 2), abs=1e-6)}}


def ranking(names, scores, count):
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[:count]
    return [{"label": names[i], "score": pytest.approx(scores[i], abs=2e-4)} for i in order]


def test_top_classes_of_logits_and_of_probabilities(stream, dtype):
    names = [f"class {index}" for index in range(300)]
    logits = np.random.default_rng(0).normal(-2, 3, (3, 300)).round(1).astype(dtype)
    scores = np.exp(logits.astype(float)) / np.exp(logits.astype(float)).sum(axis=1, keepdims=True)
    for output, meaning in [(logits, scores), (scores.astype(dtype), scores.astype(dtype))]:
        top = [ranking(names, row.tolist(), 6) for row in meaning]
        assert run_task(stream, "classify", [output], names=names) == [row[0] for row in top]
        found = run_task(stream, "classify", [output], names=names, top_k=6)
        assert found == [row[0] | {"top": row} for row in top]


def test_multi_label_lists_all_above_the_confidence(stream, dtype):
    logits = np.array([[2, -1, 3, 0.5], [-2, -1, -3, 9]], dtype)
    found = run_task(
        stream, "classify", [logits], names=list("abcd"), multi_label=True, labels=list("abc")
    )
    top = ranking("abc", reference.sigmoid(np.array([2.0, -1, 3])), 2)
    assert found == [top[0] | {"top": top}, None]


def test_embeddings_have_length_one(stream, dtype):
    output = np.random.default_rng(0).normal(0, 30, (3, 300, 1, 1)).astype(dtype)
    output[2] = 0
    found = [answer["embedding"] for answer in run_task(stream, "embed", [output])]
    vectors = output[:2, :, 0, 0].astype(float)
    expected = [*(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)), np.zeros(300)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_raw_tensors(stream, dtype):
    outputs = [np.arange(12, dtype=dtype).reshape(2, 2, 3), np.array([[1], [2]], "i8")]
    tensors = run_task(stream, "raw", outputs)[1]["tensors"]
    assert {name: array.tolist() for name, array in tensors.items()} == {
        "output0": [[6, 7, 8], [9, 10, 11]],
        "output1": [2],
    }


def test_rle_of_empty_and_full_masks():
    for value in (False, True):
        pixels = np.full((7, 5), value)
        expected = coco.encode(np.asfortranarray(pixels))["counts"].decode()
        assert mask_from_window(pixels, 0, 0, (7, 5)).to_rle()["counts"] == expected


@pytest.mark.parametrize("activation", ["sigmoid", "none"])
def test_a_lone_score(stream, activation):
    scores = np.full((2, 1), 0.5, "f4")
    found = run_task(stream, "classify", [scores], names=["a"], activation=activation)
    assert found == [{"label": "a", "score": 0.6225 if activation == "sigmoid" else 0.5}] * 2
