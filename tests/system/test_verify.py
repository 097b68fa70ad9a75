"""`videoinfer verify` on every engine, and on pretrained models and real footage."""

import re

import pytest

import videoinfer as vi
from tests.conftest import _backend
from tests.system.test_pretrained_kinds import SETTINGS
from tests.unit.tools.test_verify import command, compare

REAL = {
    **{name: {} for name in "yolov5n yolov5n_raw yolov8n yolox_nano".split()},
    **{"yolov8n-seg": {}, "yolov8n-pose": {}, "yolo26n_person_qdq_int8": {"names": ["person"]}},
    **SETTINGS,
}


def test_a_healthy_run_agrees(backend, shapes_model, videos):
    result = command(shapes_model, videos.folder / "a.mp4", "--frames", 5, **backend)
    assert result.exit_code == 0, result.output
    assert "5 (0, 8, ..., 32)" in result.output
    if backend == {"device": "cpu", "engine": "onnxruntime"}:
        assert "compared only with itself" in result.output and "agree" not in result.output
        assert "videoinfer eval" in result.output
    else:
        assert re.search(r"end to end +final objects +agrees +20 of 20 objects", result.output)


@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose", "selfie_seg", "mobilenet_v2"])
def test_real_models_agree_on_the_kernels(monkeypatch, third_party, name):
    emulated = _backend("emulated-onnxruntime", monkeypatch)
    spec = vi.model(third_party.models / f"{name}.onnx", **REAL[name])
    assert not compare(spec, third_party.root / "models/bus.jpg", emulated).differing


@pytest.mark.parametrize("name", [*REAL, "detr-resnet-50"])
def test_real_models_agree_in_fp16(cuda, third_party, name):
    spec = vi.model(third_party.models / f"{name}.onnx", **REAL[name]) if name in REAL else name
    videos = sorted((third_party.root / "footage").glob("*.mp4"))
    reports = [compare(spec, video, cuda, frames=8) for video in videos]
    for video, report in zip(videos, reports, strict=True):
        print(name, video.name, *(f"\n  {s.name}: {s.measure}" for s in report.stages))
    assert [report.differing for report in reports] == [[]] * 3
    assert all("nvdec" in report.chosen for report in reports)
