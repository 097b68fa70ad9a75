"""A detector gives what its exported graph gives, whether its tail is cut off, padded or left."""

import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest

import videoinfer as vi
from tests.support import detectors, networks
from tests.support.reference import sigmoid
from videoinfer.models.loading import OnnxModel
from videoinfer.models.model_file import ModelFile

SIDE = detectors.SIDE
IMAGES = np.random.default_rng(0).integers(0, 256, (3, SIDE, SIDE, 3), np.uint8)
# In the last the networks see nothing.
IMAGES[-1] = 128
CPU = {"device": "cpu"}


@pytest.fixture
def save(tmp_path):
    return lambda model: networks.save(model, tmp_path / "net.onnx")


def exported(path, image, **others):
    session = onnxruntime.InferenceSession(path)
    pixels = (image.transpose(2, 0, 1) / 255).astype("f4")
    batch = pixels[None] if len(session.get_inputs()[0].shape) == 4 else pixels
    return session.run(None, {"images": batch, **others})


def found(path, backend=CPU, **settings):
    with vi.Model(path, precision="fp32", **backend, **settings) as model:
        return [future.result().objects for future in [model.commit(image) for image in IMAGES]]


def read(path, **settings):
    return OnnxModel(ModelFile(vi.model(path, **settings), path, "auto"), 1)


def is_cut(path, **settings):
    return read(path, **settings).network.operators.isdisjoint({"NonZero", "NonMaxSuppression"})


def assert_objects(objects, table):
    ours = np.column_stack([objects.xyxy, objects.confidence, objects.class_id])
    np.testing.assert_allclose(ours, table[table[:, 4] > 0, :6], atol=2e-3)


@pytest.mark.parametrize(
    "options", [{}, {"agnostic": True}, {"centres": True}, {"limit": 5}], ids=str
)
def test_our_nms_takes_the_place_of_ultralytics(save, each_device, options, caplog):
    path = save(detectors.ultralytics(**options))
    assert is_cut(path)
    results = found(path, each_device)
    for image, objects in zip(IMAGES, results, strict=True):
        assert_objects(objects, exported(path, image)[0][0])
    assert len(results[0]) > 2 and not len(results[-1])
    assert "Raise max_objects" not in caplog.text


@pytest.mark.parametrize("task", ["pose", "segment"])
def test_keypoints_and_masks_are_those_of_the_whole_graph(save, each_device, task, monkeypatch):
    path = save(detectors.ultralytics(task))
    assert is_cut(path)
    cut, info = found(path, each_device)[0], read(path).info
    monkeypatch.setattr("videoinfer.models.model_file.with_fixed_outputs", lambda whole, _: whole)
    assert not is_cut(path)
    whole, before = found(path)[0], read(path).info
    assert_objects(cut, exported(path, IMAGES[0])[0][0])
    if task == "pose":
        np.testing.assert_allclose(cut.keypoints, whole.keypoints, atol=2e-3)
    else:
        ours, theirs = (np.array([mask.to_array() for mask in it.masks]) for it in (cut, whole))
        assert (ours ^ theirs).sum() < theirs.sum() / 100
    assert info.fingerprint == before.fingerprint
    assert info.digest == hashlib.sha256(path.read_bytes()).hexdigest()


def test_our_rotated_nms_takes_the_place_of_ultralytics(save, each_device):
    path = save(detectors.ultralytics("obb", limit=detectors.ANCHORS))
    nms = read(path).info.task.nms
    assert is_cut(path) and (nms.confidence, nms.iou_limit) == pytest.approx((0.6, 0.7))
    # This tail has another measure of overlap, and suppresses less.
    objects, table = found(path, each_device)[0], exported(path, IMAGES[0])[0][0]
    ours = np.column_stack([objects.obb[:, :4], objects.confidence, objects.class_id])
    gaps = np.abs(np.column_stack([ours, objects.obb[:, 4]])[:, None] - table).max(axis=2)
    assert len(objects) > 2 and gaps[0, 0] < 2e-3 and (gaps.min(axis=1) < 2e-3).all()


def test_settings_narrow_what_the_tail_kept(save, each_device, caplog):
    path = save(detectors.ultralytics(agnostic=True, limit=8))
    table = exported(path, IMAGES[0])[0][0]
    assert_objects(found(path, each_device, confidence=0.01, head="yolo_nms_free")[0], table)
    middle = float(table[2:4, 4].mean())
    assert_objects(found(path, each_device, confidence=middle)[0], table[:3])
    wanted = table[table[:, 5] != table[0, 5]]
    labels = sorted({"abc"[int(number)] for number in wanted[:, 5]})
    assert_objects(found(path, each_device, labels=labels)[0], wanted)
    assert "Raise max_objects" not in caplog.text
    assert_objects(found(path, each_device, labels=labels, max_objects=1)[0], wanted[:1])
    assert "more than 1 objects" in caplog.text


def test_settings_may_change_its_nms(save):
    expected = exported(save(detectors.ultralytics()), IMAGES[0])[0][0]
    path = save(detectors.ultralytics(agnostic=True))
    assert_objects(found(path, agnostic_nms=False)[0], expected)
    assert len(found(path, nms_iou=0.1)[0]) < len(found(path)[0])


@pytest.mark.parametrize(
    "options", [{"per_class": 2}, {"drops": "narrow"}, {"drops": "class"}], ids=str
)
def test_a_tail_that_does_something_else_stays(save, options):
    path = save(detectors.ultralytics(**options))
    assert not is_cut(path)
    assert_objects(found(path)[0], exported(path, IMAGES[0])[0][0])


def test_raw_outputs_are_those_that_were_exported(save):
    path = save(detectors.ultralytics())
    with vi.Model(path, task="raw", **CPU) as model:
        [answer] = model.commit(IMAGES[0]).result().attributes.values()
    [table] = answer["tensors"].values()
    np.testing.assert_allclose(table, exported(path, IMAGES[0])[0][0], atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "cut"),
    [
        ("ssd", {}, True),
        ("ssd", {"as_list": True, "threshold": 0.4}, True),
        ("retinanet", {"threshold": 0.7}, True),
        ("ssd", {"sides": ("height", "width")}, False),
        ("faster_rcnn", {"threshold": 0.7}, False),
    ],
    ids=str,
)
def test_torchvision(save, each_device, kind, options, cut):
    path = save(detectors.torchvision(kind, **options))
    model = read(path, size=SIDE)
    assert (is_cut(path), model.network.input.batch) == (cut, None if cut else 1)
    assert len(model.info.task.names) == detectors.CLASSES
    results = found(path, each_device, size=SIDE)
    for image, objects in zip(IMAGES[:2], results, strict=False):
        assert len(objects) > 2
        assert_objects(objects, np.column_stack(exported(path, image)))
    assert bool(len(results[-1])) == ("threshold" not in options)


def test_mask_rcnn_gives_masks_unless_only_boxes_are_asked_for(save, each_device):
    path = save(detectors.torchvision("mask_rcnn", threshold=0.7))
    *columns, masks = exported(path, IMAGES[0])
    objects, _, nothing = found(path, each_device)
    assert_objects(objects, np.column_stack(columns))
    for mask, whole, box in zip(objects.masks, masks, np.rint(objects.xyxy), strict=True):
        x0, y0, x1, y1 = box.astype(int)
        expected = np.zeros((SIDE, SIDE), bool)
        expected[y0:y1, x0:x1] = whole[0, y0:y1, x0:x1] > 0.5
        assert expected.any() and (mask.to_array() == expected).all()
    assert not len(nothing) and found(path, task="detect")[0].masks is None


def test_keypoint_rcnn_gives_keypoints(save, each_device):
    path = save(detectors.torchvision("keypoint_rcnn", threshold=0.7))
    *columns, points, logits = exported(path, IMAGES[0])
    objects, _, nothing = found(path, each_device)
    assert_objects(objects, np.column_stack(columns))
    points[..., 2] = sigmoid(logits)
    np.testing.assert_allclose(objects.keypoints, points, atol=2e-3)
    assert not len(nothing)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_the_official_detr_export_needs_no_sizes(save, each_device, order):
    path = save(detectors.official_detr(order))
    for image, objects in zip(IMAGES[:2], found(path, each_device), strict=False):
        outputs = exported(path, image, orig_target_sizes=np.array([[SIDE, SIDE]]))
        assert_objects(objects, np.column_stack([outputs[order.index(n)][0] for n in (1, 2, 0)]))
    assert read(path).info.task.names == ("0", "1", "2")
    with pytest.raises(vi.ModelError, match=r"2 class names, but .* 3 classes"):
        read(path, names=["a", "b"])


@pytest.mark.parametrize("sides", [(4, 4), ("height", "width")], ids=str)
def test_a_pixel_mask_hides_nothing(save, sides):
    op = networks.Builder()
    model = op.model(["batch", 3, SIDE, SIDE], [op("Cast", "pixel_mask", to=1)], {"task": "raw"})
    model.graph.input.append(networks.helper.make_tensor_value_info("pixel_mask", 7, [0, *sides]))
    with vi.Model(save(model), **CPU) as loaded:
        [answer] = loaded.commit(IMAGES[0]).result().attributes.values()
    [mask] = answer["tensors"].values()
    assert mask.all() and mask.shape == (sides if sides[0] == 4 else (SIDE, SIDE))


def test_boxes_are_known_as_fractions_though_a_blank_image_gives_none(save, each_device):
    path = save(detectors.official_detr(threshold=0.7))
    objects, _, nothing = found(path, each_device)
    labels, *others = exported(path, IMAGES[0], orig_target_sizes=np.array([[SIDE, SIDE]]))
    assert len(objects) > 2 and not len(nothing)
    assert_objects(objects, np.column_stack([*others, labels]))


def test_one_class_is_counted_in_a_simplified_graph(save):
    model = detectors.official_detr()
    [labels] = [node for node in model.graph.node if node.output == [model.graph.output[0].name]]
    labels.input[1] = labels.input[0]
    assert read(save(model)).info.task.names == ("0",)


def test_labels_that_are_looked_up_in_a_table_are_all_kept(save):
    model, ids = detectors.official_detr(), np.array([1, 5, 9])
    labels = model.graph.output[0]
    model.graph.initializer.append(onnx.numpy_helper.from_array(ids, "ids"))
    model.graph.node.append(networks.helper.make_node("Gather", ["ids", labels.name], ["mapped"]))
    labels.name = "mapped"
    expected = exported(save(model), IMAGES[0], orig_target_sizes=np.array([[SIDE, SIDE]]))[0]
    assert found(save(model))[0].class_id.tolist() == expected[0].tolist()


def test_a_list_without_a_threshold_gets_one(save):
    assert read(save(detectors.official_detr(nms=True))).info.task.nms.confidence == 0.5
    assert read(save(detectors.official_detr(threshold=0.2))).info.task.nms.confidence == 0


def test_a_dino_backbone_takes_imagenets_mean(save):
    model = detectors.official_detr()
    model.graph.node[0].name = "/encoder/fpn_blocks.0/pan_blocks.0"
    assert read(save(model)).info.settings.mean is None
    model.graph.node[1].name = "/backbone/dinov3/blocks.0"
    assert read(save(model)).info.settings.mean == (0.485, 0.456, 0.406)


@pytest.mark.parametrize(
    ("name", "box", "message"),
    [("detection_boxes", [2, 4, 20, 30], "y before x"), ("boxes", [20, 20, 8, 8], "of corners")],
)
def test_other_layouts_of_listed_boxes_are_refused(save, name, box, message):
    model = networks.answering([np.zeros(10), np.tile(box, (10, 1)), np.full(10, 0.1)])
    with pytest.raises(vi.ModelError, match=message):
        read(save(networks.rename_outputs(model, ["classes", name, "scores"])), names=["a"])


def test_boxes_may_be_rounded_to_the_pixels_of_the_target_size(save):
    model = detectors.official_detr()
    [expected, *_] = found(save(model), CPU)
    boxes = model.graph.output[1]
    model.graph.node.append(networks.helper.make_node("Round", [boxes.name], ["rounded"]))
    boxes.name = "rounded"
    [objects, *_] = found(save(model), CPU)
    assert len(expected) > 2
    np.testing.assert_allclose(objects.xyxy, expected.xyxy, atol=0.1)


def test_labels_may_count_from_one(save):
    model = detectors.official_detr()
    labels = model.graph.output[0]
    model.graph.initializer.append(networks.helper.make_tensor("one", 7, [], [1]))
    model.graph.node.append(networks.helper.make_node("Add", [labels.name, "one"], ["from 1"]))
    labels.name = "from 1"
    assert read(save(model)).info.task.names == ("0", "1", "2", "3")
