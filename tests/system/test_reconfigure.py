"""Changing the graph of a running pipeline."""

import gc
import os
import time
import weakref
from itertools import groupby

import psutil
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.brokers import Mosquitto
from tests.support.clips import Clip
from videoinfer.models.loading import ModelLoader
from videoinfer.runtime.file_source import FileSource
from videoinfer.runtime.live_source import LiveSource
from videoinfer.runtime.pool_sizes import PoolSizes


@pytest.fixture
def loaded(monkeypatch):
    """Each model that is loaded, by name and without keeping it alive."""
    load, models = ModelLoader.load, []

    def recording(*arguments):
        for model in load(*arguments):
            models.append((model.name, weakref.ref(model)))
            yield model

    monkeypatch.setattr(ModelLoader, "load", recording)
    return models


def keep_abreast(monkeypatch, *names):
    """Otherwise one file may end while the other is far behind."""
    turn, entered = FileSource.take_turn, dict.fromkeys(names, 0)

    def unless_ahead(run):
        if run.entered > min(entered.values()):
            time.sleep(0.001)
            return True
        more = turn(run)
        entered[run.name] = run.entered
        return more

    monkeypatch.setattr(FileSource, "take_turn", unless_ahead)


def test_fifty_changes_lose_nothing_and_leak_nothing(
    each_device, shapes_model, colour_model, tmp_path, loaded, monkeypatch
):
    monkeypatch.setattr(PoolSizes, "batch_frames", lambda *_: 2)
    keep_abreast(monkeypatch, "a.mp4", "b.mp4")
    detector = vi.model(shapes_model, size=160)

    def graph(number):
        def function(stream):
            tracked = stream.infer(detector).track()
            tracked.infer(colour_model, name="kept", every=10**6)
            tracked.infer(vi.model(colour_model, name=f"model {number}"))
            stream.rule(lambda frame: frame.emit("graph", number=number))

        return vi.Graph(function)

    clip = Clip(frames=420, size=(160, 120))
    os.link(clip.write(tmp_path / "a.mp4"), tmp_path / "b.mp4")
    results, memory, changes = [], [], 0
    # Or each of fifty collections would walk all that earlier tests have imported and compiled.
    gc.collect()
    gc.freeze()
    with vi.Pipeline(graph(0), **each_device) as pipeline:
        pipeline.add_source(tmp_path)
        for result in pipeline:
            results.append(result)
            # Each change waits until both sources have shown the one before.
            if (
                changes < 50
                and len({r.source for r in results[-40:] if r.revision == changes}) == 2
            ):
                changes += 1
                pipeline.reconfigure(graph(changes))
                alive = [name for name, model in loaded if model()]
                assert len(alive) <= 4, alive
                gc.collect()
                memory.append((psutil.Process().memory_info().rss, gpu_memory(each_device)))

    assert changes == 50
    for name in ("a.mp4", "b.mp4"):
        own = [result for result in results if result.source == name]
        assert [result.frame for result in own] == list(range(420))
        assert [revision for revision, _ in groupby(r.revision for r in own)] == list(range(51))
        for result in own:
            assert result.events == [{"type": "graph", "number": result.revision}]
            assert list(result.objects.attributes) == ["kept", f"model {result.revision}"]
            assert result.objects.attributes["kept"][1] is own[0].objects.attributes["kept"][1]
            assert result.objects.tracker_id[1] == 1
    assert [name for name, _ in loaded].count("shapes") == 1
    assert pipeline.summary()["models"]["colour"]["images"] < 40
    assert memory[-1][0] - memory[20][0] < 30e6 and memory[-1][1] - memory[20][1] < 30e6


def gpu_memory(backend):
    if backend["engine"] != "torch":
        return 0
    import torch

    return torch.cuda.memory_allocated()


def test_a_bad_graph_changes_nothing(videos, shapes_model, colour_model, loaded):
    def bad_for_one_source(stream):
        stream.infer(colour_model)
        stream.infer(shapes_model).where(label="typo" if stream.name == "b" else "patch")

    with vi.Pipeline(vi.Graph(lambda stream: stream.infer(shapes_model)), device="cpu") as pipeline:
        for name in "ab":
            pipeline.add_source(videos.folder / "a.mp4", name=name)
        with pytest.raises(vi.SettingsError, match="unknown label 'typo'"):
            pipeline.reconfigure(vi.Graph(bad_for_one_source))
        with pytest.raises(vi.ModelError, match="absent"):
            pipeline.reconfigure(vi.Graph(lambda stream: stream.infer("absent.onnx")))
        pipeline.add_source(videos.folder / "a.mp4", name="c")
        results = list(pipeline)
        gc.collect()
        assert [name for name, model in loaded if model()] == ["shapes"]
    assert len(results) == 120 and not any(
        result.revision or result.attributes for result in results
    )


def test_a_camera_that_ends_meanwhile_leaves_the_new_publisher_in_use(
    videos, shapes_model, tmp_path, monkeypatch
):
    def graph(topic):
        model = vi.model(shapes_model, size=160)
        return vi.Graph(lambda stream: stream.infer(model).publish(url=broker.url(topic)))

    def end_the_other(run, graph):
        if run.name == "stays":
            other = pipeline._core.remove("ends")
            next(result for result in pipeline if not other.graph)

    monkeypatch.setattr(LiveSource, "prepare_for", end_the_other)
    with Mosquitto(tmp_path) as broker, vi.Pipeline(graph("old"), device="cpu") as pipeline:
        for name in ("stays", "ends"):
            pipeline.add_source(videos.folder / "a.mp4", name=name, pace="loop")
        pipeline.reconfigure(graph("new"))
        options = pipeline._core.sources["stays"].graph.nodes[-1].options
        assert options.topic == "new" and not pipeline._core.publishers.get(options).retired


def test_a_new_tracker_never_reuses_an_id(shapes_model, tmp_path):
    def graph(**options):
        return vi.Graph(lambda stream: stream.infer(shapes_model).track(**options))

    with vi.Pipeline(graph(), device="cpu") as pipeline:
        pipeline.add_source(Clip(frames=80).write(tmp_path / "a.mp4"))
        first = next(iter(pipeline))
        pipeline.reconfigure(graph(lost_seconds=3))
        *_, last = pipeline
    assert last.revision == 1 and last.objects.tracker_id.min() > first.objects.tracker_id.max()


def test_tracks_follow_their_branch_through_small_changes(shapes_model, colour_model, tmp_path):
    def before(stream):
        objects = stream.infer(shapes_model)
        for label in ("rectangle", "patch"):
            objects.where(label=label).track()

    def after(stream):
        objects = stream.infer(vi.model(shapes_model, confidence=0.3)).infer(colour_model)
        objects.rule(lambda frame: None).where(min_score=0.1).where(label="patch").track()

    with vi.Pipeline(vi.Graph(before), device="cpu") as pipeline:
        pipeline.add_source(Clip(frames=80).write(tmp_path / "a.mp4"))
        results = [next(iter(pipeline))]
        pipeline.reconfigure(vi.Graph(after))
        results += pipeline
    assert results[-1].revision == 1
    assert {result.objects.tracker_id[1] for result in results} == {10**9}


def test_a_replaced_file_is_loaded_again_and_an_idle_pipeline_checks_too(videos, tmp_path):
    path = networks.save(networks.texture_embedder(), tmp_path / "model.onnx")
    graph = vi.Graph(lambda stream: stream.infer(path))
    with vi.Pipeline(graph, device="cpu") as pipeline:

        def answer():
            pipeline.add_source(videos.folder / "gate/c.MKV")
            return list(pipeline)[-1].attributes["model"]

        assert "embedding" in answer()
        networks.save(networks.colour_classifier(), path)
        with pytest.raises(vi.ModelError, match="absent"):
            pipeline.reconfigure(vi.Graph(lambda stream: stream.infer("absent.onnx")))
        assert "embedding" in answer()
        pipeline.reconfigure(graph)
        assert "label" in answer()
    assert len({model["fingerprint"] for model in pipeline.summary()["models"].values()}) == 2
