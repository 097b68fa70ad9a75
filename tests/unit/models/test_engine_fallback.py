"""What runs a model that a GPU engine refuses or gets wrong."""

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from videoinfer.devices import open_device
from videoinfer.devices.base import CopyCounter
from videoinfer.engines.tensorrt import TensorRtEngine
from videoinfer.models.loading import load_model

GREEN = np.full((16, 16, 3), (20, 200, 40), np.uint8)


@pytest.fixture
def device(torch_on_gpu, monkeypatch):
    """A GPU on which torch is the only engine."""
    monkeypatch.setattr(TensorRtEngine, "install_hint", lambda platform: "Install it.")
    return torch_on_gpu["device"]


def classifier(path, *, gain=1.0, last="Identity"):
    op, eye = networks.Builder(), np.eye(3).reshape(3, 3, 1, 1)
    x = "images"
    for factor in gain, gain, 1 / gain, 4 / gain:
        x = op("Conv", x, op.constant(factor * eye))
    logits = op(last, op("Flatten", op("GlobalAveragePool", x)))
    metadata = {"task": "classify", "names": "['red', 'green', 'blue']"}
    return networks.save(op.model(["batch", 3, 16, 16], [logits], metadata), path / "m.onnx")


def label(model):
    [answer] = model.commit(GREEN).result().attributes.values()
    return answer["label"]


def test_a_model_that_no_gpu_engine_takes_runs_on_the_cpu_with_a_notice(device, tmp_path, caplog):
    with vi.Model(classifier(tmp_path, last="Shrink"), device=device) as model:
        assert (model.engine, label(model)) == ("onnxruntime", "green")
    assert "using ONNX Runtime on the CPU" in caplog.text
    assert "operator Shrink" in caplog.text


def test_not_if_an_engine_was_named_or_zero_copy_is_required(device, tmp_path):
    path = classifier(tmp_path, last="Shrink")
    with pytest.raises(vi.ModelError, match="operator Shrink"):
        vi.Model(path, device=device, engine="torch")
    strict = open_device(device, CopyCounter(require_zero_copy=True))
    with strict.activate():
        streams = [strict.stream()]
    with pytest.raises(vi.ModelError, match="operator Shrink"):
        load_model(vi.model(path), strict, streams, "auto", 1)


def test_a_model_that_overflows_in_fp16_runs_in_fp32(device, tmp_path, caplog):
    path = classifier(tmp_path, gain=1000)
    with vi.Model(path, device=device, batch_size=2) as model:
        assert (model.engine, label(model)) == ("torch", "green")
    assert "using torch in fp32" in caplog.text
    with pytest.raises(vi.ModelError, match="NaN or infinity"):
        vi.Model(path, device=device, batch_size=2, engine="torch", precision="fp16")
