"""Lua functions as rules: what they see, what they change, and how they fail."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lupa.lua55 import LuaRuntime

from videoinfer.graph.builder import Graph, nodes_for
from videoinfer.graph.lua import sandbox
from videoinfer.graph.ops.rule import RuleError, RuleFrame, RuleObject


def an_object(**fields):
    usual = {"box": [1.0, 2.0, 30.0, 40.0], "label": "car", "class_id": 2, "score": 0.5}
    usual |= {"model": "net", "track_id": None, "predicted": False, "keypoints": None}
    return RuleObject(**{"attributes": {}, **usual, **fields})


def a_frame(number=0, objects=None, **fields):
    usual = {"source": "gate", "frame": number, "time": number / 25, "width": 64, "height": 48}
    usual |= {"objects": objects or [an_object()], "attributes": {}, "segmentation": {}}
    return RuleFrame(**usual | fields)


@pytest.fixture
def graph_with(tmp_path):
    def make(body):
        """The body starts on line 3."""
        (tmp_path / "g.lua").write_text(
            "function graph(stream)\n"
            f"  stream:infer('detr-resnet-50'):rule(function(frame)\n{body}\nend)\nend"
        )
        return Graph.from_lua(tmp_path / "g.lua")

    return make


@pytest.fixture
def rule_with(graph_with):
    return lambda body: nodes_for(graph_with(body), "gate")[-1].callback


def test_a_rule_sees_plain_copies(rule_with):
    answers = {
        "reid": {"embedding": np.array([0.5, 0.25], np.float32)},
        "raw": {"tensors": [np.zeros(3)]},
        "kind": {"score": np.float32(0.5), "top": ({"label": "é"},), "other": object()},
    }
    tracked = an_object(track_id=np.int64(7), keypoints=[[1.0, 2.0, 0.5]], attributes=answers)
    scene = {"scene": {"shares": {"road": 0.75}, "masks": {"road": np.ones((2, 2))}}}
    frame = a_frame(5, [an_object(), tracked], segmentation=scene)
    rule_with("frame:emit('seen', frame) frame.objects[1].box[1] = 9")(frame)
    plain = {"box": [1, 2, 30, 40], "label": "car", "class_id": 2, "score": 0.5, "model": "net"}
    plain |= {"predicted": False, "attributes": [], "zones": []}
    seen = {"reid": {"embedding": [0.5, 0.25]}, "raw": []}
    seen |= {"kind": {"score": 0.5, "top": [{"label": "é"}]}}
    objects = [plain, plain | {"track_id": 7, "keypoints": [[1, 2, 0.5]], "attributes": seen}]
    event = {"type": "seen", "source": "gate", "frame": 5, "time": 0.2, "width": 64, "height": 48}
    event |= {"objects": objects, "attributes": [], "events": []}
    assert frame.emitted == [event | {"segmentation": {"scene": {"shares": {"road": 0.75}}}}]
    assert frame.objects[0].box[0] == 1


def test_a_rule_drops_tags_and_emits(rule_with):
    frame = a_frame(objects=[an_object(), an_object(score=0.9)])
    rule_with("""
        table.sort(frame.objects, function(a, b) return a.score > b.score end)
        local best, other = table.unpack(frame.objects)
        best:tag("rank", "best", 0.25)
        other:drop()
        frame:tag("state", best.attributes.rank.label)
        frame:emit "plain"
        frame:emit("full", { track_id = best.track_id, self = { 1, 2 } })""")(frame)
    assert [found.dropped for found in frame.objects] == [True, False]
    assert frame.objects[1].tags == {"rank": {"label": "best", "score": 0.25}}
    assert frame.tags == {"state": {"label": "best", "score": 1.0}}
    assert frame.emitted == [{"type": "plain"}, {"type": "full", "self": [1, 2]}]


def test_state_is_per_source_and_follows_it_across_threads(graph_with):
    graph = graph_with("calls = (calls or 0) + 1 frame:emit('count', { calls = calls })")
    first, second = (nodes_for(graph, name)[-1].callback for name in "ab")
    frame = a_frame()
    for rule in (first, first, second, first):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(rule, frame).result()
    assert [event["calls"] for event in frame.emitted] == [1, 2, 1, 3]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("error 'no good'", "no good"),
        ("local x = frame.objects[2].label", "attempt to index a nil value"),
        ("local x = frame.objects[1].lable", "did you mean 'label'"),
        ("frame:emti 'a'", "did you mean 'emit'"),
        ("frame.emit 'a'", "write :emit with a colon"),
        ("return frame:emit()", "got nothing"),
        ("frame:emit('a', { type = 'b' })", "one type"),
        ("frame:emit('a', { f = print })", "f cannot be a function"),
        ("frame:emit('a', { s = stream })", "cannot hold"),
        ("frame:emit('a', { 1 })", "needs a name"),
        ("local t = {} t.t = t frame:emit('a', t)", "contains itself"),
        ("for _ = 1, 1001 do frame:emit 'a' end", "at most 1000 events"),
        ("frame:tag('a', 1)", "got a string, a number"),
        ("frame:tag('a', 'b', 0 / 0)", "two strings and a number"),
        ("earlier.objects[1]:drop()", "earlier call's frame"),
        ("stream:track()", "cannot be called in a rule"),
        ("while true do end", "endless loop"),
        ("local s = 'x' while true do s = s .. s end", "64 MiB"),
    ],
)
def test_a_failure_gives_its_line_and_spares_the_next_frame(rule_with, statement, cause):
    rule = rule_with(f"if frame.frame == 1 then {statement} end earlier = frame frame:emit 'ok'")
    rule(a_frame(0))
    with pytest.raises(RuleError, match=r"^g\.lua:3: ") as caught:
        rule(a_frame(1))
    assert cause in str(caught.value)
    rule(frame := a_frame(2))
    assert frame.emitted == [{"type": "ok"}]


def test_an_object_of_another_rule_cannot_be_dropped(graph_with):
    graph = graph_with("kept = frame.objects[2] end):rule(function(frame) kept:drop()")
    _, first, second = nodes_for(graph, "a")
    first.callback(a_frame(objects=[an_object(), an_object()]))
    with pytest.raises(RuleError, match="earlier call"):
        second.callback(a_frame())


@pytest.mark.parametrize("keep", ["kept = { kept, frame }", "frame.before = kept kept = frame"])
def test_keeping_every_frame_fails_frames_and_not_the_process(rule_with, monkeypatch, keep):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 2**20)
    rule = rule_with(f"{keep} frame:emit('a', {{ n = frame.frame }})")
    failures = []
    for number in range(200):
        try:
            rule(a_frame(number, [an_object() for _ in range(number % 40)]))
        except RuleError as error:
            failures.append(str(error))
    assert len(failures) > 50
    assert all(text.startswith("g.lua:") and "1 MiB of memory" in text for text in failures)


def test_only_running_rules_keep_a_runtime_and_without_a_cycle(graph_with):
    def runtimes():
        return sum(type(item) is LuaRuntime for item in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = runtimes()
        graph = graph_with("frame:emit 'a'")
        assert runtimes() == before
        nodes = nodes_for(graph, "a")
        assert runtimes() == before
        rule = nodes[-1].callback
        rule(a_frame())
        saved = rule.memory.save()
        assert runtimes() == before + 1
        rule.memory.release()
        assert runtimes() == before
        rule.memory.restore(saved)
        assert runtimes() == before + 1
        del rule
        del nodes
        assert runtimes() == before
    finally:
        gc.enable()
