"""A new engine is one file and one line in the registry."""

import json

import numpy as np
import pytest

import videoinfer as vi
from tests.fakes.numpy_engine import NumpyEngine
from tests.support.jobs import command
from videoinfer import engines
from videoinfer.devices import open_device
from videoinfer.engines.base import BuiltFile, EngineOptions
from videoinfer.engines.network import Network
from videoinfer.tools.doctor import Diagnostics

RED = np.full((48, 48, 3), (220, 30, 30), np.uint8)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(engines.ENGINES, "numpy", "tests.fakes.numpy_engine:NumpyEngine")


def answer(path, engine):
    with vi.Model(path, device="cpu", engine=engine) as model:
        return model.engine, model.commit(RED).result().attributes[path.stem]["label"]


def test_it_runs_a_model_from_python(colour_model):
    assert answer(colour_model, "numpy") == ("numpy", "red")


def test_it_runs_a_job_from_the_command_line(colour_model, videos, tmp_path):
    flags = "--model", colour_model, "--device", "cpu", "--engine", "numpy", "--out", tmp_path
    outcome = command("run", videos.folder / "gate/b.mp4", *flags)
    assert outcome.exit_code == 0, outcome.output
    summary = json.loads((tmp_path / "summary.json").read_bytes())
    assert summary["models"]["colour"]["engine"] == "numpy"
    assert len((tmp_path / "b.mp4.jsonl").read_text().splitlines()) == 13


def test_an_unknown_name_lists_the_registered_ones(colour_model):
    with pytest.raises(vi.SettingsError, match=r"'nmupy' is not one of auto, onnxruntime.*, numpy"):
        vi.Model(colour_model, device="cpu", engine="nmupy")


def test_auto_follows_its_rank_if_it_is_installed(colour_model, monkeypatch):
    cpu = open_device("cpu")
    assert engines.engine_candidates("auto", cpu) == ["onnxruntime", "numpy"]
    monkeypatch.setattr(NumpyEngine, "auto_ranks", {"cpu": -1})
    assert answer(colour_model, "auto") == ("numpy", "red")
    monkeypatch.setattr(NumpyEngine, "install_hint", lambda platform: "Run: pip install it")
    assert engines.engine_candidates("auto", cpu) == ["onnxruntime"]
    with pytest.raises(vi.DeviceError, match=r"is not installed for cpu\. Run: pip install it"):
        engines.engine_candidates("numpy", cpu)


def test_it_loads_its_own_built_files(colour_model, tmp_path, monkeypatch):
    def load_built(path, device):
        network, options = Network.load(path), EngineOptions((), (), (), batch_size=1)
        engine = NumpyEngine(network, options, device)
        return BuiltFile(network.input, network.metadata, network.digest, lambda _: engine)

    monkeypatch.setattr(NumpyEngine, "built_suffixes", (".built",))
    monkeypatch.setattr(NumpyEngine, "load_built", load_built)
    (built := tmp_path / "colour.built").write_bytes(colour_model.read_bytes())
    assert answer(built, "auto") == ("numpy", "red")


def test_doctor_tries_it_on_its_devices():
    checks = Diagnostics(lambda check, name, *_: (":" not in name or name == "cuda:0", ""))
    assert [check.device for check in checks if check.name == "numpy"] == ["cpu"]


def test_preload_asks_the_engine_that_comes_first(monkeypatch):
    calls = []
    monkeypatch.setattr(NumpyEngine, "preload", lambda: calls.append("numpy"))
    for choice in "auto", "numpy":
        engines.preload(choice, open_device("cpu"))
    assert calls == ["numpy"]
