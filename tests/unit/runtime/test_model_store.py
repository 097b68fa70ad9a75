"""How a store loads models: what they share, when that is freed, and what goes on meanwhile."""

import gc
import shutil
import threading
import weakref
from contextlib import closing

import pytest

import videoinfer as vi
from tests.conftest import emulate_gpus
from tests.support import networks
from tests.support.waiting import wait_for
from videoinfer import engines
from videoinfer.config import RunConfig
from videoinfer.devices import open_device
from videoinfer.engines.network import Network
from videoinfer.models.loaded import LoadedModel
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.runtime.store import ModelStore
from videoinfer.util.progress import PROGRESS


def open_store(backend):
    device = open_device(backend["device"])
    return closing(Store(device, RunConfig(**backend), PoolSizes.for_device(device)))


class Store(ModelStore):
    def close(self):
        super().close(discard=True)

    def models(self, *specs):
        return list(self.load(specs).values())


@pytest.fixture
def store(backend):
    with open_store(backend) as store:
        yield store


@pytest.fixture
def file(tmp_path):
    return networks.save(networks.shapes_detector(), tmp_path / "shapes.onnx")


def test_models_that_differ_in_no_option_of_the_engine_share_it(store, file, monkeypatch):
    readings, load = [], Network.load
    monkeypatch.setattr(Network, "load", lambda path: readings.append(path) or load(path))
    models = store.models(
        vi.model(file, confidence=0.3),
        vi.model(file, confidence=0.6, nms_iou=0.2),
        vi.model(file, name="other", max_objects=3, batch_timeout_seconds=1),
    )
    assert len(readings) == 1
    assert [model.settings.confidence for model in models[:2]] == [0.3, 0.6]
    models += store.models(vi.model(shutil.copy(file, file.with_stem("later")), confidence=0.9))
    assert len({model.engine for model in models}) == 1


def test_other_weights_or_options_get_an_engine_of_their_own(store, file, tmp_path):
    nets = [networks.save(networks.convolutional(seed=n), tmp_path / f"{n}.onnx") for n in (0, 1)]
    models = store.models(
        *(vi.model(net, task="raw", size=32) for net in nets),
        vi.model(file, size=64),
        vi.model(file, size=96),
        vi.model(file, size=64, batch_size=3),
    )
    assert len({model.engine for model in models}) == 5


def test_an_engine_is_freed_with_the_last_of_its_models(store, file):
    models = store.models(vi.model(file, confidence=0.3), vi.model(file, confidence=0.6))
    engine = weakref.ref(models.pop().engine)
    gc.collect()
    assert engine() is models.pop().engine
    gc.collect()
    assert engine() is None


def test_an_engine_that_cannot_be_made_is_tried_once_for_a_file(file, monkeypatch):
    tried, create = [], engines.create_engine

    def unless_torch(name, *arguments):
        tried.append(name)
        if name == "torch":
            raise vi.ModelError("it is no good")
        return create(name, *arguments)

    monkeypatch.setattr(engines, "engine_candidates", lambda *_: ["torch", "onnxruntime"])
    monkeypatch.setattr(engines, "create_engine", unless_torch)
    with open_store({"device": "cpu", "engine": "auto"}) as store:
        models = store.models(*(vi.model(file, confidence=value) for value in (0.3, 0.4, 0.5)))
    assert tried == ["torch", "onnxruntime"]
    assert {model.engine.name for model in models} == {"onnxruntime"}


def test_progress_is_told_and_other_work_done_while_models_are_prepared(file, monkeypatch, caplog):
    caplog.set_level(PROGRESS, "videoinfer")
    is_done, compile = threading.Event(), LoadedModel.compile

    def slowly(model, size):
        assert is_done.wait(20)
        if model.name == "second":
            wait_for(lambda: "Loading models: 1 of 2" in caplog.text)
        compile(model, size)

    monkeypatch.setattr(LoadedModel, "compile", slowly)
    with open_store({"device": "cpu", "engine": "torch"}) as store:
        specs = [vi.model(file, name=name) for name in ("first", "second")]
        assert list(store.load(specs, meanwhile=is_done.set)) == specs


def test_a_missing_file_is_told_without_waiting_for_other_work(tmp_path):
    calls = []
    with open_store({"device": "cpu", "engine": "auto"}) as store, pytest.raises(vi.ModelError):
        store.load([vi.model(tmp_path / "absent.onnx")], meanwhile=lambda: calls.append(1))
    assert not calls


def test_only_a_lone_model_leaves_batch_sizes_for_its_warm_up(file, colour_model, monkeypatch):
    def is_ready(model):
        streams = store.pools[model.device.name].streams
        return all(model.is_prepared(s, model.description.sizes.default) for s in streams)

    emulate_gpus(monkeypatch)
    with open_store({"device": "cuda", "engine": "onnxruntime"}) as store:
        [lone] = store.models(vi.model(file, size=64, batch_size=4))
        assert not is_ready(lone)
        store.warm_up([lone])
        assert is_ready(lone)
        several = store.models(vi.model(file, size=96, batch_size=4), vi.model(colour_model))
        assert list(map(is_ready, several)) == [True, True]
