"""Real models of the kinds beyond detection."""

import json

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support.reference import iou
from tests.support.running import run_graph
from tests.system.test_pretrained import check_bus

SIGNED = {"mean": [0.5] * 3, "std": [0.5] * 3}
SETTINGS = {
    "deeplabv3_mnv2_voc": {"task": "semantic", "masks": True, **SIGNED},
    "selfie_seg": {"task": "semantic", "masks": True, "std": [1, 1, 1]},
    "mobilenet_v2": {
        "task": "classify",
        "top_k": 3,
        "resize": "center_crop",
        "interpolation": "pillow_bilinear",
        **SIGNED,
    },
    "osnet_x0_25_msmt17": {
        "task": "embed",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    },
}


@pytest.fixture
def model(third_party):
    def describe(name):
        return vi.model(third_party.models / f"{name}.onnx", name="it", **SETTINGS.get(name, {}))

    return describe


@pytest.fixture
def bus(third_party):
    return cv2.imread(third_party.root / "models/bus.jpg", cv2.IMREAD_COLOR_RGB)


@pytest.fixture
def expected(third_party):
    return json.loads((third_party.root / "models/expected.json").read_bytes())


def infer(spec, images, backend):
    with vi.Model(spec, **backend) as loaded:
        return [future.result() for future in [loaded.commit(image) for image in images]]


@pytest.mark.parametrize(
    "name", ["yolov8n-seg", "yolov8n-pose", "yolo26n_person_qdq_int8", *SETTINGS]
)
def test_the_torch_engine_passes_its_check(model, name):
    with vi.Model(model(name), device="cpu", engine="torch") as loaded:
        assert loaded.engine == "torch"


def test_instance_masks(each_device, third_party, model, bus):
    [result] = infer(model("yolov8n-seg"), [bus], each_device)
    check_bus(third_party, "yolov8n-seg", result.objects)
    for (x0, y0, x1, y1), mask in zip(result.objects.xyxy, result.objects.masks, strict=True):
        assert 0.3 < mask.to_array().sum() / ((x1 - x0) * (y1 - y0)) < 0.9


def test_keypoints(each_device, third_party, model, bus):
    [result] = infer(model("yolov8n-pose"), [bus], each_device)
    check_bus(third_party, "yolov8n-pose", result.objects)
    walker = result.objects[result.objects.xyxy[:3, 0].argmin()]
    (x0, y0, x1, y1), (nose, shoulder, hip, ankle) = (
        walker.xyxy[0],
        walker.keypoints[0, [0, 5, 11, 15]],
    )
    assert y0 < nose[1] < shoulder[1] < hip[1] < ankle[1] < y1 and x0 < hip[0] < x1


def test_semantic(each_device, model, bus, expected):
    [result] = infer(model("deeplabv3_mnv2_voc"), [bus], each_device)
    answer = result.segmentation["it"]
    for label, share in expected["deeplabv3_mnv2_voc"]["bus.jpg"].items():
        assert answer["shares"][label] == pytest.approx(share, abs=0.01)
        assert answer["masks"][label].to_array().mean() == pytest.approx(share, abs=0.01)


def test_binary_semantic(each_device, model, bus):
    [result] = infer(model("selfie_seg"), [bus[390:640, 40:260]], each_device)
    mask = result.segmentation["it"]["masks"]["person"].to_array()
    assert mask[170, 90] and not mask[10, 200]


def test_classification(each_device, model, bus, expected):
    # The expected scores are for this crop and filter.
    square = cv2.resize(bus[135:945], (224, 224), interpolation=cv2.INTER_AREA)
    result, whole = infer(model("mobilenet_v2"), [square, bus], each_device)
    assert whole.attributes["it"]["label"] == "minibus"
    found = [[item["label"], item["score"]] for item in result.attributes["it"]["top"]]
    assert found == [
        [label, pytest.approx(s, abs=0.02)] for label, s in expected["mobilenet_v2"]["bus.jpg"]
    ]


def test_embeddings_tell_people_apart(each_device, model, bus, expected):
    boxes = [
        box
        for label, score, box in expected["yolov8n"]["bus.jpg"]
        if label == "person" and score > 0.6
    ]
    crops = [bus[y0:y1, x0:x1] for x0, y0, x1, y1 in boxes]
    changed = [(crop[8:, :3:-1] * 0.8).astype(np.uint8) for crop in crops]
    results = infer(model("osnet_x0_25_msmt17"), crops + changed, each_device)
    vectors = np.array([result.attributes["it"]["embedding"] for result in results])
    [cosines] = expected["osnet_x0_25_msmt17"].values()
    # The expected figures come from other re-crops, so they serve as bounds.
    found, same = vectors[:3] @ vectors[3:].T, np.eye(3, dtype=bool)
    assert found[same].min() >= np.min(cosines, where=same, initial=1)
    assert found[~same].max() <= np.max(cosines, where=~same, initial=0)


@pytest.fixture
def both(cuda, third_party):
    """Runs a graph on the footage, and gives each frame's results on the CPU and on the GPU."""

    def run(graph):
        runs = [
            run_graph(graph, third_party.root / "footage", **options)[0] for options in ({}, cuda)
        ]
        return list(zip(*(sorted(r, key=lambda r: (r.source, r.frame)) for r in runs), strict=True))

    return run


def matched(pairs):
    """The CPU's confident objects, each with the GPU's of the same box."""
    for on_cpu, on_gpu in pairs:
        for index in np.flatnonzero(on_cpu.objects.confidence > 0.4):
            own = on_cpu.objects[index]
            alike = on_gpu.objects[on_gpu.objects.labels == own.labels[0]]
            overlaps = [iou(own.xyxy[0], box) for box in alike.xyxy]
            if max(overlaps, default=0) > 0.9:
                yield own, alike[int(np.argmax(overlaps))]


def mask_iou(a, b):
    a, b = a.to_array(), b.to_array()
    return (a & b).sum() / max((a | b).sum(), 1)


def report(name, values, good):
    """Where fp16 tips NMS to a neighbouring anchor, that anchor's own extras come with it."""
    values = np.array(values)
    print(
        f"agreement, {name}: {good(values).sum()} of {len(values)}, median {np.median(values):.4f}"
    )
    assert len(values) > 30 and good(values).mean() >= 0.98


def test_gpu_masks_agree(both, model):
    pairs = matched(both(lambda s: s.infer(model("yolov8n-seg"), every=10)))
    report("mask IoU", [mask_iou(a.masks[0], b.masks[0]) for a, b in pairs], lambda x: x >= 0.95)


def test_gpu_keypoints_agree(both, model):
    pairs = matched(both(lambda s: s.infer(model("yolov8n-pose"), every=5)))
    gaps = [
        np.hypot(*(a.keypoints - b.keypoints)[a.keypoints[..., 2] > 0.5, :2].T) for a, b in pairs
    ]
    report("keypoint pixels", np.concatenate(gaps), lambda x: x <= 2)


def test_gpu_pixel_labels_agree(both, model):
    ious = [
        mask_iou(a.segmentation["it"]["masks"][label], b.segmentation["it"]["masks"][label])
        for a, b in both(lambda s: s.infer(model("deeplabv3_mnv2_voc"), every=20))
        for label, share in a.segmentation["it"]["shares"].items()
        if share > 0.01
    ]
    report("semantic IoU", ious, lambda x: x >= 0.95)


def test_gpu_classes_and_embeddings_agree(both, model):
    def graph(stream):
        for index, box in enumerate([[0, 0, 1, 1], [0.3, 0.2, 0.6, 0.9]]):
            stream.region(box=box).infer(model("mobilenet_v2"), name=f"class{index}", every=10)
            stream.region(box=box).infer(model("osnet_x0_25_msmt17"), name=f"id{index}", every=10)

    pairs = [(a.attributes, b.attributes, index) for a, b in both(graph) for index in range(2)]
    same = [a[f"class{i}"]["label"] == b[f"class{i}"]["label"] for a, b, i in pairs]
    tops = [a[f"class{i}"]["top"] for a, _, i in pairs]
    leads = np.array([top[0]["score"] - top[1]["score"] for top in tops])
    print(
        f"agreement, top class: {sum(same)} of {len(same)}, others led by {leads[~np.array(same)]}"
    )
    assert np.array(same)[leads > 0.01].all() and np.mean(leads > 0.01) > 0.7
    cosines = [a[f"id{i}"]["embedding"] @ b[f"id{i}"]["embedding"] for a, b, i in pairs]
    report("cosine", cosines, lambda x: x >= 0.99)
