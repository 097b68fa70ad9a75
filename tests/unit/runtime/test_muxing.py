"""Live sources that go through their first steps as one batch get what each would get alone."""

import json
from collections import defaultdict

import pytest

import videoinfer as vi
from tests.support.clips import Clip
from videoinfer.graph.executor import MuxedBatch
from videoinfer.graph.ops import track
from videoinfer.runtime import muxer
from videoinfer.sinks.jsonl import encode_result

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
        objects.rule(lambda frame: frame.tag("objects", len(frame.objects)))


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
    assert records(function, files, each_device, "once") == expected
    assert max(members) > 1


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
