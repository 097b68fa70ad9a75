"""Tracking inside a graph, answers carried along tracks, and rules."""

import re

import numpy as np
import pytest

import videoinfer as vi
from tests.support import networks
from tests.support.clips import Clip
from tests.support.running import run_graph
from videoinfer.graph.track_cache import TrackAttributeCache, forget_dead_tracks
from videoinfer.runtime.pool_sizes import PoolSizes

CLIP = Clip(frames=40)


@pytest.fixture
def video(videos):
    return videos.folder / "a.mp4"


def test_ids_last(each_device, video, shapes_model):
    results = list(vi.run(video, model=shapes_model, track=True, **each_device))
    assert [result.objects.tracker_id.tolist() for result in results] == [[0, 1]] * 40


def test_skipped_frames_get_predictions_on_request(video, shapes_model, colour_model):
    def graph(stream):
        objects = stream.infer(shapes_model, every=3)
        objects.track(predict=True).infer(colour_model, name="tracked")
        objects.infer(colour_model, name="detected")

    results, summary = run_graph(graph, video)
    assert summary["sources"]["a.mp4"]["processed"] == 40
    assert summary["models"]["shapes"]["images"] == 14
    for result in results[12:]:
        objects, guessed = result.objects, result.frame % 3 > 0
        CLIP.check_objects(objects, result.frame)
        assert objects.tracker_id.tolist() == [0, 1]
        assert objects.predicted.tolist() == [guessed] * 2
        assert [answer["label"] for answer in objects.attributes["tracked"]] == ["red", "green"]
        assert [answer is None for answer in objects.attributes["detected"]] == [guessed] * 2


def test_unwritten_answers_serve_later_nodes(video, shapes_model, colour_model):
    def rule(frame):
        names = [*frame.attributes, *(name for o in frame.objects for name in o.attributes)]
        frame.tag("seen", " ".join(names))

    def graph(stream):
        stream.infer(colour_model, name="scene", write=False)
        objects = stream.infer(shapes_model).track().infer(colour_model, name="hidden", write=False)
        objects.infer(colour_model, name="shown").rule(rule)

    results, _ = run_graph(graph, video)
    assert len(results) == 40
    for result in results:
        assert list(result.attributes) == ["seen"]
        assert result.attributes["seen"]["label"] == "scene hidden shown hidden shown"
        assert list(result.objects.attributes) == ["shown"]


def test_unwritten_objects_serve_later_nodes(video, shapes_model):
    def graph(stream, write):
        outer = stream.infer(shapes_model, write=write).where(label="rectangle").track()
        outer.zone(name="all", points=[[0, 0], [1, 0], [1, 1], [0, 1]])
        outer.infer(vi.model(shapes_model, name="inner"), pad=0.5)

    (hidden, _), (shown, _) = (run_graph(lambda s, w=w: graph(s, w), video) for w in (False, True))
    assert [result.events for result in hidden] == [result.events for result in shown]
    assert any(result.events for result in hidden)
    for result, whole in zip(hidden, shown, strict=True):
        inner = whole.objects[whole.objects.models == "inner"]
        assert len(inner) and result.objects.xyxy.tolist() == inner.xyxy.tolist()
        assert set(result.objects.parent) == {-1}


def test_two_trackers_never_share_an_id(video, shapes_model):
    def graph(stream):
        objects = stream.infer(shapes_model)
        objects.where(label="rectangle").track()
        objects.where(label="patch").track()

    results, _ = run_graph(graph, video)
    assert {tuple(result.objects.tracker_id) for result in results} == {(0, 10**9)}


def test_embeddings_reach_the_tracker(video, shapes_model, colour_model, monkeypatch):
    from videoinfer.graph.ops import track

    update, seen = track.update_trackers, []
    monkeypatch.setattr(track, "update_trackers", lambda *a: seen.append(a[-2]) or update(*a))
    embedder = vi.model(colour_model, task="embed")
    results, _ = run_graph(lambda s: s.infer(shapes_model).infer(embedder, every=2).track(), video)
    vectors = np.concatenate([item for item in seen if item is not None]).reshape(40, 2, 3)
    assert (vectors[::2].argmax(axis=2) == [0, 1]).all() and not vectors[1::2].any()
    assert results[-1].objects.tracker_id.tolist() == [0, 1]


@pytest.mark.parametrize("burst", [1, 3, 16])
def test_every_counts_for_each_track_whatever_the_bursts(
    each_device, video, shapes_model, tmp_path, monkeypatch, burst
):
    monkeypatch.setattr(PoolSizes, "batch_frames", lambda *_: burst)
    embedder = networks.save(networks.texture_embedder(), tmp_path / "id.onnx")

    def hide_the_patch_at_first(frame):
        if frame.frame < 4:
            frame.objects[1].drop()

    def graph(stream):
        stream.infer(shapes_model).rule(hide_the_patch_at_first).track().infer(embedder, every=15)

    results, summary = run_graph(graph, video, **each_device)
    for index, asked in enumerate([[0, 15, 30], [5, 20, 35]]):
        answers = [
            r.objects.attributes["id"][index] if len(r.objects) > index else None for r in results
        ]
        assert [n for n in range(40) if answers[n] is not (answers[n - 1] if n else None)] == asked
    assert summary["models"]["id"]["images"] == 6


@pytest.mark.parametrize(
    ("keep", "expected"),
    [("latest", ("c", 0.2)), ("best", ("b", 0.9)), ("vote", ("a", 0.275))],
)
def test_keeping_labels(keep, expected):
    cache = TrackAttributeCache()
    for label, score in [("a", 0.6), ("b", 0.9), ("a", 0.5), ("c", 0.2)]:
        cache.add({"label": label, "score": score}, keep)
    assert (cache.prediction["label"], cache.prediction["score"]) == expected


def test_a_vote_of_embeddings_is_their_normalised_mean():
    cache = TrackAttributeCache()
    for vector in np.eye(3, dtype="f4")[:2]:
        cache.add({"embedding": vector}, "vote")
    assert cache.prediction["embedding"] == pytest.approx([0.5**0.5, 0.5**0.5, 0])


def test_dead_tracks_are_forgotten():
    by_track = dict.fromkeys(range(100))
    forget_dead_tracks(by_track, np.array([7, 99]))
    assert list(by_track) == [7, 99]


def test_a_rule_reads_drops_tags_and_emits(
    each_device, video, shapes_model, colour_model, tmp_path
):
    parts = networks.save(networks.box_lister([(0, 0, 32, 32, 0.9, 0)]), tmp_path / "parts.onnx")
    order = []

    def rule(frame):
        order.append(frame.frame)
        rectangle, patch, _, _ = frame.objects
        rectangle.drop()
        patch.tag("seen as", patch.attributes["colour"]["label"])
        frame.tag("parity", str(frame.frame % 2))
        frame.emit("spotted", track_id=patch.track_id, left=np.float32(round(patch.box[0], -1)))

    def graph(stream):
        stream.infer(shapes_model).track().infer(colour_model).infer(parts)
        stream.rule(rule)

    results, _ = run_graph(graph, video, **each_device)
    assert order == list(range(40))
    for result in results:
        objects = result.objects
        assert (list(objects.labels), list(objects.parent)) == (["patch", "thing"], [-1, 0])
        assert list(objects.attributes["seen as"]) == [{"label": "green", "score": 1.0}, None]
        assert result.attributes["parity"]["label"] == str(result.frame % 2)
        assert result.events == [
            {"type": "spotted", "track_id": 1, "left": pytest.approx(225, abs=5)}
        ]


def test_a_rule_that_raises_fails_its_frame_alone(video, shapes_model):
    def rule(frame):
        frame.emit("before")
        frame.emit("bad", value=object() if frame.frame == 9 else 1 / (frame.frame - 7))

    results, summary = run_graph(lambda s: s.infer(shapes_model).rule(rule).track(), video)
    failed = [result for result in results if result.error]
    assert [(item.frame, len(item.objects), item.events) for item in failed] == [
        (7, 0, []),
        (9, 0, []),
    ]
    line = rule.__code__.co_firstlineno + 2
    assert failed[0].error == f"test_tracking_nodes.py:{line}: ZeroDivisionError: division by zero"
    assert re.match(rf"test_tracking_nodes\.py:{line}: .*JSON", failed[1].error)
    assert results[-1].objects.tracker_id.tolist() == [0, 1]
    source = summary["sources"]["a.mp4"]
    assert (source["status"], source["processed"], source["failed"]) == ("partial", 38, 2)
    assert "frame 7: test_tracking_nodes.py" in source["message"]


def test_parts_of_tracked_objects_can_be_tracked_in_turn(video, shapes_model, tmp_path):
    parts = networks.save(networks.box_lister([(0, 0, 32, 32, 0.9, 0)]), tmp_path / "parts.onnx")

    def patch_comes_late(frame):
        for item in frame.objects:
            if item.label == "patch" and frame.frame < 5:
                item.drop()

    def graph(stream):
        stream.infer(shapes_model).rule(patch_comes_late).track().infer(parts, every=3).track()

    results, _ = run_graph(graph, video)
    assert len(results) == 40
    for result in results[9:]:
        ids = result.objects[result.objects.labels == "thing"].tracker_id.tolist()
        assert ids == ([] if result.frame % 3 else [10**9, 10**9 + 1])


@pytest.mark.parametrize(
    ("answer", "keep", "kept"),
    [
        ({"text": "AB", "country": "D"}, "vote", {"text": "AB", "country": "D", "score": 1.0}),
        ({"embedding": [2.0, 0.0]}, "vote", {"embedding": pytest.approx([1, 0])}),
        ({"age": 31}, "vote", None),
        ({"text": "A", "score": None}, "best", None),
    ],
)
def test_keeping_the_answers_of_a_users_head(video, shapes_model, colour_model, answer, keep, kept):
    class Constant(vi.Head):
        def decode(self, outputs):
            return answer

    reader = vi.model(colour_model, head=Constant)
    results, _ = run_graph(lambda s: s.infer(shapes_model).track().infer(reader, keep=keep), video)
    if kept:
        assert results[-1].objects.attributes["colour"][0] == kept
    else:
        assert f"keep = {keep!r} cannot use this answer" in results[-1].error


def test_a_rule_changes_nothing_by_editing_its_copy(video, shapes_model, colour_model):
    def vandal(frame):
        frame.objects[0].attributes["colour"]["embedding"] *= 0

    embedder = vi.model(colour_model, task="embed")
    results, _ = run_graph(lambda s: s.infer(shapes_model).infer(embedder).rule(vandal), video)
    assert results[0].objects.attributes["colour"][0]["embedding"].any()


def test_a_rule_may_close_the_pipeline(video, shapes_model):
    graph = vi.Graph(lambda s: s.infer(shapes_model).rule(lambda frame: pipeline.close()))
    with vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(video)
        assert list(pipeline) == []
    assert pipeline.summary()["sources"]["a.mp4"]["status"] == "failed"


@pytest.mark.parametrize(("size", "ids"), [((640, 480), [0, 1]), ((512, 240), [2, 3])])
def test_tracks_outlast_a_new_resolution_but_not_a_new_shape(size, ids, shapes_model, tmp_path):
    path, still = tmp_path / "a.ts", {"frames": 5, "container": "mpegts"}
    parts = [Clip(size=each, **still).write(path).read_bytes() for each in [(320, 240), size]]
    path.write_bytes(b"".join(parts))
    whole = {"name": "all", "points": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    results, summary = run_graph(lambda s: s.infer(shapes_model).track().zone(**whole), path)
    assert [sorted(result.objects.tracker_id) for result in results] == [[0, 1]] * 5 + [ids] * 5
    zone = summary["sources"]["a.ts"]["zones"]["all"]
    assert (zone["entered"], zone["most"]) == (max(ids) + 1, 2)
