"""Oriented boxes from a detector and from DBNet's map, through the kernels and on the CPU."""

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.tasks import SIZE, run_task
from videoinfer.devices.base import CpuStream
from videoinfer.util.oriented import corner_distances, corners, scaled

NAMES = ["a", "b", "c"]
ANCHORS = 315
# Of the picture in `run_task`.
SCALE, TOP, FRAME = 2, 8, [320, 160]


def in_frame(obb):
    return (np.array(obb, float) - [0, TOP, 0, 0, 0]) * [SCALE, SCALE, SCALE, SCALE, 1]


def prob_iou(a, b):
    """From the Bhattacharyya distance of two Gaussians, as textbooks have it."""

    def covariance(box):
        turn = np.array([[np.cos(box[4]), -np.sin(box[4])], [np.sin(box[4]), np.cos(box[4])]])
        return turn @ np.diag(box[2:4] ** 2 / 12) @ turn.T

    first, second, gap = covariance(a), covariance(b), a[:2] - b[:2]
    mean, det = (first + second) / 2, np.linalg.det
    distance = gap @ np.linalg.solve(mean, gap) / 8
    distance += np.log(det(mean) / np.sqrt(det(first) * det(second))) / 2
    return 1 - np.sqrt(1 - np.exp(-distance))


def crowd(seed, dtype):
    random = np.random.default_rng(seed)
    centres = random.uniform((20, 20), (140, 76), (ANCHORS, 2))
    sizes = random.uniform(4, 50, (ANCHORS, 2))
    angles = random.uniform(-np.pi / 4, 3 * np.pi / 4, (ANCHORS, 1))
    return np.hstack([centres, sizes, random.random((ANCHORS, 3)) ** 12, angles]).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "fields_first", "settings"),
    [
        ("f4", True, {}),
        ("f2", False, {"agnostic_nms": True}),
        ("f4", True, {"nms_iou": 0.2, "labels": ["a", "c"], "max_objects": 5}),
    ],
)
def test_rotated_nms_keeps_what_no_better_box_overlaps(stream, dtype, fields_first, settings):
    tables = np.stack([crowd(seed, dtype) for seed in range(3)])
    tables[1, :, 4:7] = 0
    output = np.ascontiguousarray(tables.transpose(0, 2, 1)) if fields_first else tables
    found = run_task(stream, "obb", [output], names=NAMES, **settings)

    for row, table in enumerate(tables.astype(float)):
        obb, scores, classes = (
            table[:, [0, 1, 2, 3, 7]],
            table[:, 4:7].max(1),
            table[:, 4:7].argmax(1),
        )
        wanted = np.isin(np.array(NAMES)[classes], settings.get("labels", NAMES))
        order = [n for n in np.argsort(-scores, kind="stable") if scores[n] > 0.25 and wanted[n]]
        kept = [
            own
            for place, own in enumerate(order)
            if not any(
                prob_iou(obb[own], obb[other]) > settings.get("nms_iou", 0.45)
                for other in order[:place]
                if classes[other] == classes[own] or settings.get("agnostic_nms")
            )
        ][: settings.get("max_objects")]
        objects = found[row : row + 1].objects
        assert row == 1 or 5 <= len(kept) < len(order)
        assert objects.class_id.tolist() == classes[kept].tolist()
        np.testing.assert_allclose(objects.confidence, scores[kept])
        np.testing.assert_allclose(objects.obb, in_frame(obb[kept]), atol=1e-3)
        points = corners(objects.obb)
        around = np.hstack([points.min(axis=1), points.max(axis=1)]).clip(0, FRAME * 2)
        np.testing.assert_allclose(objects.xyxy, around, atol=1e-3)


def test_slanted_neighbours_stay_two_and_one_without_an_angle_goes(stream):
    output = np.zeros((1, 6, ANCHORS), np.float32)
    lines = [[80, 48, 60, 6, 0.9, 0.8], [86, 42, 60, 6, 0.8, 0.8], [81, 48, 60, 6, 0.7, 0.8]]
    output[0, :, :4] = np.transpose([*lines, [80, 48, 60, 6, 0.95, np.nan]])
    found = run_task(stream, "obb", [output], names=["ship"]).objects
    np.testing.assert_allclose(found.confidence, [0.9, 0.8])


def test_an_end_to_end_export_lists_centres_and_needs_no_nms(stream):
    lines = [[80, 48, 60, 10, 0.9, 1, 2.0], [80, 48, 60, 10, 0.8, 1, 2.0], [80, 2, 9, 2, 0.7, 0, 0]]
    output = np.array([[*lines, [0] * 7]], np.float32)
    found = run_task(stream, "obb", [output], names=NAMES, head="yolo_nms_free").objects
    assert found.labels.tolist() == ["b", "b"]
    np.testing.assert_allclose(found.obb, in_frame([[80, 48, 60, 10, 2.0]] * 2), atol=1e-4)


@pytest.mark.parametrize("box", [(9, 7, 50, 4, 0.6), (9, 7, 4, 50, 2.1), (9, 7, 30, 20, np.pi / 2)])
def test_a_stretched_box_keeps_its_long_axis_and_its_area(box):
    box, scale = np.array([box]), np.array([3.0, 1.5])
    [result], [exact] = scaled(box, scale, [5, 1]), corners(box) * scale + [5, 1]
    [own] = corners(result[None])
    ends = [1, 2] if box[0, 2] > box[0, 3] else [2, 3]
    np.testing.assert_allclose(own[ends].mean(axis=0), exact[ends].mean(axis=0))
    np.testing.assert_allclose(result[:2], exact.mean(axis=0))
    assert result[2] * result[3] == pytest.approx(box[0, 2] * box[0, 3] * 4.5)
    assert abs(result[4] - box[0, 4]) < np.pi / 4


@pytest.mark.parametrize(("last", "message"), [(0.0001, "is a score"), (45, "no angle in radians")])
def test_a_last_field_that_is_no_angle_is_refused(tmp_path, last, message):
    output = np.tile([[32], [32], [9], [9], [0.0001], [last]], 84)
    path = networks.save(networks.answering([output]), tmp_path / "plain.onnx")
    with pytest.raises(vi.ModelError, match=message):
        vi.Model(path, device="cpu", task="obb")


def text_map(*boxes, level=0.9):
    y, x = np.indices(SIZE) + 0.5
    map = np.zeros(SIZE, np.float32)
    for cx, cy, width, height, angle in boxes:
        along = (x - cx) * np.cos(angle) + (y - cy) * np.sin(angle)
        across = (y - cy) * np.cos(angle) - (x - cx) * np.sin(angle)
        map[(abs(along) < width / 2) & (abs(across) < height / 2)] = level
    return map


def lines_in(stream, *maps, **settings):
    return run_task(stream, "obb", [np.stack(maps)[:, None]], head="dbnet", **settings)


def test_a_blob_is_scored_within_its_box_and_unclipped(stream):
    faint, thin = text_map((120, 70, 30, 8, 0), level=0.45), text_map((120, 30, 30, 2, 0))
    in_padding = text_map((80, 4, 60, 8, 0))
    found = lines_in(stream, text_map((50, 40, 60, 10, 0)) + faint + thin + in_padding).objects
    growth = 2 * 1.6 * 60 * 10 / (2 * 70)
    expected = in_frame([[50, 40, 60 + growth, 10 + growth, 0]])
    np.testing.assert_allclose(found.obb, expected, atol=1e-3)
    assert found.confidence.tolist() == [pytest.approx(0.9 * 60 * 10 / (61 * 11))]
    assert found.labels.tolist() == ["text"]


def test_the_width_of_a_line_runs_along_it(stream):
    angles = np.radians([-70, -30, 20, 60, 90])
    found = lines_in(stream, *[text_map((80, 48, 70, 10, angle)) for angle in angles])
    assert found.counts.tolist() == [1] * 5
    np.testing.assert_allclose(found.objects.obb[:, 4], angles, atol=0.02)
    # Dilating adds up to a pixel and a half to a slanted one.
    np.testing.assert_allclose(found.objects.obb[:, :4], [[160, 80, 171, 51]] * 5, atol=3.1)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_kernels_find_the_blobs_that_opencv_does(stream, dtype):
    noise = np.random.default_rng(0).normal(size=(2, *SIZE)).astype(np.float32)
    smooth = [cv2.GaussianBlur(own, (0, 0), 2.2) for own in noise]
    blobs = [1 / (1 + np.exp(-40 * (own - 0.12))) for own in smooth]
    ring = text_map((70, 48, 110, 66, 0.1)) - text_map((70, 48, 70, 40, 0.1))
    nested = ring + text_map((70, 48, 30, 9, -0.4))
    maps = np.array([*blobs, nested, np.ones(SIZE), np.zeros(SIZE)], dtype)
    found, expected = (lines_in(own, *maps, confidence=0.2) for own in (stream, CpuStream()))
    assert found.counts.tolist() == expected.counts.tolist()
    assert found.counts[:2].min() > 20 and found.counts[2:].tolist() == [2, 1, 0]
    # Two boxes of different angles may be equally small, and either is right.
    a, b = found.objects, expected.objects
    is_same = np.array([corner_distances(a.obb, b.obb[[n]]).min() < 0.01 for n in range(len(b))])
    assert is_same.mean() > 0.9 and is_same[-3:].all()
    np.testing.assert_allclose(a.confidence, b.confidence, atol=0.03)
    best = lines_in(stream, maps[0], confidence=0.2, max_objects=3).objects
    np.testing.assert_array_equal(best.obb, a.obb[:3])


def test_a_map_of_logits_is_refused(tmp_path):
    path = networks.save(networks.answering([np.full((1, 64, 64), -9)]), tmp_path / "map.onnx")
    with pytest.raises(vi.ModelError, match="export it with its sigmoid"):
        vi.Model(path, device="cpu", task="obb", head="dbnet")
