"""Top-down pose: peaks of heat maps and SimCC, and the keypoints that objects get from them."""

import json

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.running import run_graph
from tests.support.tasks import run_task
from videoinfer import devices
from videoinfer.tools.verify import verify

# The crop around the 320x160 frame of `run_task`, for its input of 160x96.
SPAN, CORNER = np.array([400, 240]), np.array([-40, -40])
PEAKS = np.random.default_rng(0).uniform(4, [35, 19], (3, 5, 2))
HEIGHTS = np.linspace(0.3, 0.9, 15).reshape(3, 5)


def bumps(peaks=PEAKS):
    y, x = np.indices((24, 40))
    squares = (x - peaks[..., 0, None, None]) ** 2 + (y - peaks[..., 1, None, None]) ** 2
    return np.exp(-squares / 8) * HEIGHTS[..., None, None]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_dark_finds_a_peak_between_cells(stream, dtype, axes):
    maps = bumps().astype(dtype)
    found = run_task(stream, "pose", [np.ascontiguousarray(maps.transpose(axes))])
    objects, scores = found.objects, maps.max(axis=(2, 3)).astype("f4")
    expected = CORNER + PEAKS * SPAN / [39, 23]
    np.testing.assert_allclose(objects.keypoints[..., :2], expected, atol=0.1)
    np.testing.assert_array_equal(objects.keypoints[..., 2], scores)
    np.testing.assert_allclose(objects.confidence, scores.mean(axis=1), atol=1e-6)
    assert objects.xyxy.tolist() == [[0, 0, 320, 160]] * 3


@pytest.mark.parametrize("stream", ["emulated", "gpu"], indirect=True)
@pytest.mark.parametrize("resize", ["affine", "affine_udp"])
def test_the_kernel_agrees_with_the_cpu_at_edges_and_on_flat_maps(stream, resize):
    maps = bumps(np.resize([[0, 0], [39.4, 11], [7.3, 23], [1.2, 1.2]], (3, 5, 2))).astype("f4")
    maps[2, 0], maps[2, 1] = 0, -1
    found, expected = (run_task(own, "pose", [maps], resize=resize) for own in (stream, None))
    np.testing.assert_allclose(found.objects.keypoints, expected.objects.keypoints, atol=0.01)


def test_without_udp_a_peak_moves_a_quarter_towards_its_higher_neighbour(stream):
    found = run_task(stream, "pose", [bumps().astype("f4")], head="heatmap", resize="affine")
    cells = np.rint(PEAKS) + np.sign(PEAKS - np.rint(PEAKS)) / 4
    expected = CORNER + cells * SPAN / [40, 24]
    np.testing.assert_allclose(found.objects.keypoints[..., :2], expected, atol=1e-3)


@pytest.mark.parametrize("order", [1, -1])
def test_simcc(stream, order):
    bins = np.rint(PEAKS * 8)
    x = HEIGHTS[..., None] - np.abs(np.arange(320) - bins[..., :1])
    y = 0.7 - np.abs(np.arange(192) - bins[..., 1:])
    found = run_task(stream, "pose", [x.astype("f4"), y.astype("f4")][::order], confidence=0.5)
    assert found.counts.tolist() == [0, 1, 1]
    expected = np.dstack([CORNER + bins * SPAN / [320, 192], np.minimum(HEIGHTS, 0.7)])
    np.testing.assert_allclose(found.objects.keypoints, expected[1:], atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keypoint_shape": [17, 3]}, r"17 keypoints, but its outputs are \[batch, 5, 24, 40\]"),
        ({"head": "simcc"}, r"head 'simcc' needs \[batch, keypoints, bins\]"),
        ({"names": ["a", "b"]}, "names is the one class"),
        ({"head": "heatmap", "task": "segment"}, "is for task 'pose'"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(vi.VideoInferError, match=message):
        run_task(None, "pose", [bumps().astype("f4")], **settings)


@pytest.fixture
def spot_finder(tmp_path):
    """Each colour of its crop is a heat map."""
    op = networks.Builder()
    maps = op("Conv", "images", op.constant(np.eye(3).reshape(3, 3, 1, 1)))
    settings = json.dumps({"task": "pose", "resize": "affine_udp", "mean": 0, "std": 1})
    model = op.model(["batch", 3, 32, 24], [maps], {"videoinfer": settings})
    return networks.save(model, tmp_path / "pose.onnx")


SPOTS = np.array([[[20.3, 30], [34, 52.6], [12, 70]], [[100, 20], [118.2, 40], [95, 60.5]]])


@pytest.fixture
def scene(tmp_path):
    y, x = np.indices((128, 128, 1, 1))[:2]
    spots = np.exp(-((x - SPOTS[..., 0]) ** 2 + (y - SPOTS[..., 1]) ** 2) / 40).sum(axis=2)
    cv2.imwrite(tmp_path / "spots.png", np.rint(spots[..., ::-1] * 255).astype(np.uint8))
    boxes = [[2, 10, 22, 40, 0.9, 0], [20, 45, 40, 60, 0.8, 1], [44, 5, 64, 35, 0.7, 0]]
    finder = networks.save(networks.box_lister(boxes, ["person", "car"]), tmp_path / "finder.onnx")
    return tmp_path / "spots.png", finder


@pytest.mark.parametrize("write", [True, False])
def test_objects_get_their_keypoints_in_the_frame(each_device, spot_finder, scene, write):
    seen = []

    def graph(stream):
        stream.infer(scene[1]).where(label="person").infer(spot_finder, write=write)
        stream.rule(lambda frame: seen.extend(found.keypoints for found in frame.objects))

    [result], _ = run_graph(graph, scene[0], **each_device)
    assert result.objects.labels.tolist() == ["person", "car", "person"] and seen[1] is None
    np.testing.assert_allclose(np.array(seen[::2])[..., :2], SPOTS, atol=0.1)
    if write:
        np.testing.assert_array_equal(result.objects.keypoints[::2], seen[::2])
    else:
        assert result.objects.keypoints is None


def test_each_kind_of_object_can_have_a_model_of_its_own(spot_finder, scene):
    def graph(stream):
        found = stream.infer(scene[1])
        for label in ("person", "car"):
            found.where(label=label).infer(spot_finder)

    [result], _ = run_graph(graph, scene[0], device="cpu")
    np.testing.assert_allclose(result.objects.keypoints[::2, :, :2], SPOTS, atol=0.1)
    assert np.isfinite(result.objects.keypoints[1]).all()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda s, finder, pose: s.infer(finder).infer(pose).infer(pose), "has one set"),
        (
            lambda s, finder, pose: (
                s.infer(finder).infer(pose).where(label="car").infer(pose, write=False)
            ),
            "the same write",
        ),
        (lambda s, _, pose: s.infer(pose).infer(pose, write=False), "the keypoints of pose"),
    ],
)
def test_no_node_loses_the_keypoints_of_another(spot_finder, scene, graph, message):
    with pytest.raises(vi.SettingsError, match=message):
        run_graph(lambda stream: graph(stream, scene[1], spot_finder), scene[0], device="cpu")


def test_a_whole_image_is_one_object(each_device, spot_finder, scene):
    crop = cv2.imread(scene[0], cv2.IMREAD_COLOR_RGB)[:90, :64]
    with vi.Model(spot_finder, **each_device) as model:
        objects = model.commit(crop).result().objects
    assert (objects.xyxy.tolist(), objects.labels.tolist()) == ([[0, 0, 64, 90]], ["object"])
    np.testing.assert_allclose(objects.keypoints[..., :2], SPOTS[:1], atol=0.2)

    device = devices.open_device(each_device["device"])
    report = verify(vi.model(spot_finder), scene[0], device, each_device["engine"], frames=1)
    assert not report.differing and "about the centre" in report.recipe["resize"]


def test_its_class_is_none_to_pixelate_where_it_only_adds_keypoints(spot_finder, scene, tmp_path):
    def graph(stream):
        stream.infer(scene[1]).infer(vi.model(spot_finder, names=["face"]))
        stream.video(pixelate=["face"])

    with pytest.raises(vi.SettingsError, match="unknown label 'face'"):
        run_graph(graph, scene[0], device="cpu", out=tmp_path / "out")
