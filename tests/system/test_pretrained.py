"""Real models on real pictures."""

import json
import subprocess
import sys

import cv2
import pytest

import videoinfer as vi
from tests.conftest import ROOT
from tests.support.reference import iou

YOLOS = ["yolov5n", "yolov5n_raw", "yolov8n", "yolox_nano"]


def has_match(objects, label, box, least_iou):
    return any(iou(box, other) >= least_iou for other in objects[objects.labels == label].xyxy)


def check_bus(third_party, key, objects):
    expected = json.loads((third_party.root / "models/expected.json").read_bytes())[key]["bus.jpg"]
    strong = [(label, box) for label, score, box in expected if score > 0.6]
    assert strong and all(has_match(objects, *item, 0.85) for item in strong), objects
    confident = objects[objects.confidence > 0.8]
    for label, box in zip(confident.labels, confident.xyxy, strict=True):
        assert any(label == name and iou(box, other) > 0.7 for name, _, other in expected)


@pytest.mark.parametrize("name", YOLOS)
def test_yolo_exports_need_no_settings(backend, third_party, name):
    [result] = vi.run(
        third_party.root / "models/bus.jpg", model=third_party.models / f"{name}.onnx", **backend
    )
    check_bus(third_party, name, result.objects)


def test_a_quantised_export_with_boxes_in_fractions(each_device, third_party):
    name = "yolo26n_person_qdq_int8"
    rgb = cv2.imread(third_party.root / "models/bus.jpg", cv2.IMREAD_COLOR_RGB)
    with vi.Model(third_party.models / f"{name}.onnx", names=["person"], **each_device) as model:
        check_bus(third_party, name, model.commit(rgb).result().objects)


def test_default_model_on_the_bus(each_device, third_party):
    [result] = vi.run(third_party.root / "models/bus.jpg", **each_device)
    check_bus(third_party, "detr_r50_480x640", result.objects)


def test_default_model_in_the_examples():
    def run(name):
        return subprocess.check_output([sys.executable, f"examples/{name}.py"], cwd=ROOT, text=True)

    lines = run("detect_folder").splitlines()
    for source, label in [("astronaut", "person"), ("cat", "cat"), ("coffee", "cup")]:
        assert any(line.startswith(f"{source}.mp4") and f"'{label}'" in line for line in lines)
    assert "cup" in run("detect_images")


@pytest.mark.parametrize("name", YOLOS)
def test_gpu_matches_cpu_on_real_footage(cuda, third_party, name):
    def run(**options):
        results = vi.run(
            third_party.root / "footage", model=third_party.models / f"{name}.onnx", **options
        )
        return {(result.source, result.frame): result.objects for result in results}

    on_cpu, on_gpu = run(device="cpu"), run(**cuda, require_zero_copy=True)
    assert on_cpu.keys() == on_gpu.keys()
    matches = [
        has_match(on_gpu[key], label, box, 0.9)
        for key, objects in on_cpu.items()
        for label, box, score in zip(objects.labels, objects.xyxy, objects.confidence, strict=True)
        if score > 0.4
    ]
    print(f"{name}: {sum(matches)} of {len(matches)} boxes match")
    assert len(matches) > 1000 and sum(matches) >= 0.98 * len(matches)
