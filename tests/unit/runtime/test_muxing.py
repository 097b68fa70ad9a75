"""Live sources that go through their first steps as one batch get what each would get alone."""

import gc
import json
import threading
import time
import weakref
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.waiting import wait_for
from videoinfer.graph.executor import MuxedBatch, MuxedExecutor
from videoinfer.graph.ops import track
from videoinfer.media.decode.live.reader import LiveReader
from videoinfer.runtime import muxer
from videoinfer.runtime.batcher import Batcher
from videoinfer.runtime.live_source import LiveSource
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.runtime.store import ModelStore
from videoinfer.sinks.jsonl import encode_result
from videoinfer.sources.spec import SourceSpec

CLIPS = {
    "a": Clip(frames=12, b_frames=0),
    "b": Clip(frames=9, b_frames=0, mirrored=True),
    "c": Clip(frames=10, b_frames=0),
    "d": Clip(frames=12, b_frames=0, mirrored=True),
    "e": Clip(frames=7, b_frames=0, size=(240, 320)),
    "f": Clip(frames=11, b_frames=0),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("muxing")
    return {name: clip.write(folder / f"{name}.mp4") for name, clip in CLIPS.items()}


def records(function, files, backend, pace):
    found = defaultdict(list)
    with vi.Pipeline(vi.Graph(function), **backend) as pipeline:
        for name, path in files.items():
            pipeline.add_source(path, name=name, pace=pace)
        for result in pipeline:
            result.wall_time = None
            found[result.source].append(json.loads(encode_result(result), parse_float=rounded))
    counts = {name: own["at_max_objects"] for name, own in pipeline.summary()["sources"].items()}
    return found, counts


def rounded(text):
    return pytest.approx(float(text), abs=0.11)


def own_ending(stream, objects, classifier):
    """Each source has other steps behind those that they share."""
    if stream.name in "ab":
        objects.zone(name="left", points=[[0, 0], [0.5, 0], [0.5, 1], [0, 1]])
    elif stream.name == "c":
        objects.infer(classifier, every=3, keep="vote")
    elif stream.name == "d":
        objects.rule(lambda frame: frame.tag("objects", str(len(frame.objects))))


GRAPHS = {
    "tracked": lambda s, m, c: s.infer(m).track(),
    "own endings": lambda s, m, c: own_ending(s, s.infer(m).track(), c),
    "predicted": lambda s, m, c: own_ending(s, s.infer(m, every=3).track(predict=True), c),
    "filtered": lambda s, m, c: s.infer(m, every=2).where(label="patch").track(),
    "parallel": lambda s, m, c: (s.infer(m).track(), s.infer(c, every=2)),
    "at the limit": lambda s, m, c: s.infer(vi.model(m, max_objects=2)),
}


@pytest.mark.parametrize("graph", GRAPHS.values(), ids=GRAPHS)
def test_cameras_get_what_files_do(
    each_device, graph, files, shapes_model, colour_model, monkeypatch, patient
):
    def function(stream):
        detector = vi.model(shapes_model, size=160, batch_size=16)
        graph(stream, detector, vi.model(colour_model, task="classify"))

    expected, members, demux = (
        records(function, files, each_device, None),
        [],
        MuxedBatch.demux,
    )
    monkeypatch.setattr(muxer, "TICK_SECONDS", 0.09)
    monkeypatch.setattr(
        MuxedBatch, "demux", lambda self: members.append(len(self.members)) or demux(self)
    )
    tick, all_began = muxer.StreamMuxer._tick, threading.Event()

    def tick_once_all_began(self, now):
        # On a busy GPU, one clip can end before the next one's decoder has opened.
        if all_began.is_set() or len(self._waiting) == len(files):
            all_began.set()
            tick(self, now)

    monkeypatch.setattr(muxer.StreamMuxer, "_tick", tick_once_all_began)
    assert records(function, files, each_device, "once") == expected
    assert max(members) > 1
    assert not any("error" in record for own in expected[0].values() for record in own)


def test_a_tick_has_one_call_to_the_tracker(files, shapes_model, monkeypatch, patient):
    update, calls = track.update_trackers, []
    monkeypatch.setattr(muxer, "TICK_SECONDS", 0.15)
    monkeypatch.setattr(track, "update_trackers", lambda *a: calls.append(len(a[0])) or update(*a))
    model, alike = (
        vi.model(shapes_model, size=160, batch_size=32),
        dict.fromkeys("abcdef", files["a"]),
    )
    records(lambda stream: stream.infer(model).track(), alike, {"device": "cpu"}, "once")
    assert max(calls) == 6


def test_a_head_that_raises_fails_only_its_own_frame(files, colour_model, monkeypatch, patient):
    class Picky(vi.Head):
        finds_objects = True

        def decode(self, outputs):
            if np.ptp(outputs[0]) > 1:
                raise ValueError("not this colour")
            return [[5, 5, 20, 20, 0.9, 0]]

    model = vi.model(colour_model, head=Picky, names=["thing"], resize="stretch", batch_size=16)

    def function(stream):
        stream.region(box=[0.1, 0.2, 0.14, 0.3]).infer(model).track()

    expected = records(function, files, {"device": "cpu"}, None)
    assert {"error" in record for record in expected[0]["a"]} == {False, True}
    monkeypatch.setattr(muxer, "TICK_SECONDS", 0.09)
    assert records(function, files, {"device": "cpu"}, "once") == expected


def test_no_frame_goes_to_a_model_that_could_not_be_made_ready(files, shapes_model, monkeypatch):
    (failed := Future()).set_exception(RuntimeError("no memory"))
    take_turn = LiveSource.take_turn
    monkeypatch.setattr(ModelStore, "ready", lambda *_, **__: [failed])
    # Several ticks pass before a busy decode thread hears of it.
    monkeypatch.setattr(LiveSource, "take_turn", lambda self: time.sleep(0.05) or take_turn(self))
    with vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu") as pipeline:
        pipeline.add_source(files["a"], name="a", pace="loop")
        assert not list(pipeline)
    assert "no memory" in pipeline.summary()["sources"]["a"]["message"]


def test_a_silent_camera_keeps_no_replaced_model(files, shapes_model, colour_model, monkeypatch):
    with vi.Pipeline(vi.Graph(lambda s: s.infer(shapes_model)), device="cpu") as pipeline:
        pipeline.add_source(files["a"], pace="loop")
        (consumer := threading.Thread(target=list, args=[pipeline])).start()
        [model], [camera] = (
            map(weakref.ref, pipeline._core.models.values()),
            pipeline._core.cameras(),
        )
        wait_for(lambda: camera.processed)
        monkeypatch.setattr(LiveReader, "take", lambda *_: time.sleep(0.01) or [])
        time.sleep(0.1)
        pipeline.reconfigure(vi.Graph(lambda s: s.infer(colour_model)))
        wait_for(lambda: gc.collect() < 0 or not model(), seconds=5)
    consumer.join()


def test_closing_frees_the_frames_in_a_muxed_batch_at_once(files, shapes_model, monkeypatch):
    batches, enter = weakref.WeakSet(), MuxedExecutor.enter

    def noting(self, members):
        batches.update(own.batch for own in members)
        return enter(self, members)

    monkeypatch.setattr(Batcher, "add", lambda *_: None)
    monkeypatch.setattr(MuxedExecutor, "enter", noting)
    graph = vi.Graph(lambda s: s.infer(shapes_model))
    gc.disable()
    try:
        with vi.Pipeline(graph, device="cpu") as pipeline:
            pipeline.add_source(files["a"], pace="loop")
            wait_for(lambda: batches)
        assert not batches
    finally:
        gc.enable()


def test_a_hung_rule_holds_up_no_camera_that_shares_its_model_batch(
    files, shapes_model, monkeypatch
):
    def rule(frame):
        if first.setdefault("source", frame.source) == frame.source:
            over.wait(20)

    def function(stream):
        own = {"a": 0.3, "b": 0.4}[stream.name]
        model = vi.model(shapes_model, confidence=own, batch_size=8, batch_timeout_seconds=1)
        stream.infer(model).rule(rule)

    first, over, sizes = {}, threading.Event(), PoolSizes.for_device
    monkeypatch.setattr(muxer, "TICK_SECONDS", 0.15)
    monkeypatch.setattr(PoolSizes, "for_device", lambda *a: replace(sizes(*a), streams=2))
    with vi.Pipeline(vi.Graph(function), device="cpu") as pipeline:
        pipeline._core.add([SourceSpec(name, files["a"], pace="loop") for name in "ab"])
        result = next(iter(pipeline))
        over.set()
    assert result.source != first["source"]
