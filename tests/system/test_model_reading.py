"""Pretrained models, and those of stored jobs, are read rightly or refused."""

import contextlib

import onnx
import pytest

import videoinfer as vi
from tests.contract.test_stored_jobs import unpack
from tests.support import networks
from tests.support.jobs import command
from videoinfer.models.loading import OnnxModel
from videoinfer.models.model_file import ModelFile


@pytest.mark.parametrize("workers", [1, 2])
def test_only_a_stored_job_goes_on_with_unstated_normalization(tmp_path, workers):
    unpack("job-1", tmp_path)
    flags = "--graph", tmp_path / "graph.lua", "--plugin", tmp_path / "plugin.py"
    run = "run", tmp_path / "in", *flags, "--device", "cpu", "--workers", workers, "--out"
    if workers == 1:
        for words in ([tmp_path / "new"], [tmp_path / "out", "--overwrite"]):
            refused = command(*run, *words)
            assert refused.exit_code == 2 and "Set mean and std" in refused.stderr
    said = command(*run, tmp_path / "out").stderr
    assert "goes on as it began" in said and (tmp_path / "out/long.mp4.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("yolov8n", ("detect", "yolov8")),
        ("yolov8n-pose", ("pose", "yolov8")),
        ("yolov8n-seg", ("segment", "yolov8")),
        ("yolov5n", ("detect", "yolov5")),
        ("yolox_nano", ("detect", "yolox")),
    ],
)
def test_real_models_without_metadata_have_one_reading(third_party, tmp_path, name, right):
    model = onnx.load(third_party.models / f"{name}.onnx")
    del model.metadata_props[:]
    path, readings = networks.save(model, tmp_path / "bare.onnx"), set()
    tasks = {"task": "segment"}, {"task": "pose", "keypoint_shape": [17, 3]}
    for settings in ({}, *tasks, *({"head": h} for h in ("yolov5", "yolov8", "yolox", "rtdetr"))):
        with contextlib.suppress(vi.ModelError):
            final = OnnxModel(ModelFile(vi.model(path, **settings), path, "auto"), 1).info.settings
            readings.add((final.task, final.head))
    assert readings == {right}
