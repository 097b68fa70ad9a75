"""A model that has been loaded before comes from the cache, unless anything has changed."""

import hashlib
import os

import numpy as np
import onnx
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer.devices.base import CpuDevice
from videoinfer.engines import onnx_file, onnxruntime
from videoinfer.engines.network import Network
from videoinfer.models.loading import OnnxModel, load_model
from videoinfer.models.model_file import ModelFile


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEOINFER_CACHE", str(tmp_path / "cache"))


def describe(path, **settings):
    return OnnxModel(ModelFile(vi.model(path, **settings), path, "auto"), 1).info


def detector(class_count):
    random = np.random.default_rng(0)
    return networks.answering(
        [np.vstack([random.uniform(8, 56, (4, 84)), random.random((class_count, 84)) / 1000])]
    )


def test_a_known_file_is_described_without_parsing_or_running_it(shapes_model, monkeypatch):
    first = describe(shapes_model)
    monkeypatch.delattr(onnx_file, "parse")
    monkeypatch.delattr(onnxruntime, "cpu_session")
    again = describe(shapes_model)
    assert again.digest == hashlib.sha256(onnx.load(shapes_model).SerializeToString()).hexdigest()
    for name in ("sizes", "row_bytes", "fingerprint", "digest", "given", "settings"):
        assert getattr(again, name) == getattr(first, name)


def test_a_file_that_changes_under_the_same_name_and_time_is_read_anew(tmp_path):
    for count in (2, 3):
        os.utime(networks.save(detector(count), tmp_path / "net.onnx"), (1, 1))
        assert len(describe(tmp_path / "net.onnx").task.names) == count


def test_another_size_is_probed_anew(shapes_model):
    assert describe(shapes_model, size=64).row_bytes < describe(shapes_model, size=128).row_bytes


def test_weights_in_another_file_are_part_of_a_network(tmp_path):
    path, graphs, digests = tmp_path / "net.onnx", set(), set()
    for seed in (0, 1):
        (tmp_path / "data").unlink(missing_ok=True)
        model = networks.convolutional(seed=seed)
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
        graphs.add(path.read_bytes())
        digests.add(Network.load(path).digest)
    assert (len(graphs), len(digests)) == (1, 2)


def test_a_file_is_parsed_as_it_was_when_it_was_read(tmp_path):
    path = networks.save(networks.convolutional(seed=0), tmp_path / "net.onnx")
    first, known = Network.load(path), Network.load(path)
    networks.save(networks.convolutional(seed=1), path)
    assert known.model == first.model


def test_an_engine_that_has_passed_needs_no_reference(shapes_model, monkeypatch):
    pytest.importorskip("torch")
    device = CpuDevice()
    load_model(vi.model(shapes_model), device, [device.stream()], "torch", 1)
    monkeypatch.delattr(onnxruntime, "cpu_session")
    model = load_model(vi.model(shapes_model), device, [device.stream()], "torch", 1)
    assert model.engine.name == "torch"
