"""Counting at the lines and zones that come with a source."""

import re
from dataclasses import replace

import pytest

import videoinfer as vi
from tests.support.clips import Clip
from videoinfer.graph.builder import nodes_for, one_model_graph, with_outputs
from videoinfer.graph.ops.drawn import check_drawings
from videoinfer.sources.spec import SourceSpec
from videoinfer.stats import Drawing

GATE = Drawing(kind="line", name="gate", points=((0.4, 0.9), (0.4, 0.1)))
CORNERS = (0.32, 0), (0.5, 0), (0.5, 1), (0.32, 1)
LANE = Drawing(kind="zone", name="lane", points=CORNERS, linger_seconds=0.4)


@pytest.fixture
def run(videos):
    def run(graph, **drawings):
        """By source, its events and its part of the summary."""
        events = {name: [] for name in drawings}
        with vi.Pipeline(graph, device="cpu") as pipeline:
            video = SourceSpec("", videos.folder / "a.mp4")
            pipeline._add([replace(video, name=n, drawings=own) for n, own in drawings.items()])
            for result in pipeline:
                events[result.source] += [
                    event | {"frame": result.frame} for event in result.events
                ]
        return events, pipeline._core.summary().sources

    return run


def plain(model):
    return one_model_graph(vi.model(model), every=1, track=False)


def test_each_source_counts_as_the_same_calls_would(run, shapes_model, tmp_path):
    def scripted(stream):
        objects = stream.infer(shapes_model).track().line(name="gate", points=GATE.points)
        objects.zone(name="lane", points=CORNERS, linger_seconds=0.4)

    script = tmp_path / "drawn.lua"
    script.write_text(f'function graph(s) s:infer("{shapes_model}"):track():drawn() end')
    expected = run(vi.Graph(scripted), a=())[0]["a"]
    assert [(event["frame"], event["type"]) for event in expected] == [
        (10, "enter"),
        (19, "cross"),
        (20, "linger"),
        (27, "leave"),
    ]
    for graph in vi.Graph.from_lua(script), plain(shapes_model):
        events, sources = run(graph, both=(GATE, LANE), gate=(GATE,), bare=())
        assert events == {"both": expected, "gate": expected[1:2], "bare": []}
        assert [own.geometry for own in sources.values()] == [[GATE, LANE], [GATE], []]


def test_without_a_script_only_drawings_imply_a_tracker(shapes_model):
    assert [node.verb for node in nodes_for(plain(shapes_model), "a")] == ["infer"]


def test_the_flag_clips_adds_what_the_graph_lacks(shapes_model):
    def sinks(graph):
        nodes = nodes_for(with_outputs(graph, clips=True), "a")[1:]
        return [(node.verb, node.options.events) for node in nodes]

    assert sinks(plain(shapes_model)) == [("crops", None), ("clips", None)]
    own = vi.Graph(lambda stream: stream.infer(shapes_model).clips(events="linger"))
    assert sinks(own) == [("clips", ("linger",)), ("crops", None)]


def test_options_and_a_zone_that_only_some_sources_have(run, shapes_model):
    def graph(stream):
        inside = stream.infer(shapes_model).track().drawn(anchor="right").where(zone="lane")
        inside.rule(lambda frame: frame.objects and frame.emit("inside"))

    events, _ = run(vi.Graph(graph), lane=(LANE,), bare=())
    first = [(event["frame"], event["type"]) for event in events["lane"][:2]]
    assert first == [(2, "enter"), (2, "inside")] and not events["bare"]


def test_other_drawings_and_linger_seconds_change_and_counts_go_on(shapes_model, tmp_path):
    whole = Drawing(kind="zone", name="all", points=((0, 0), (1, 0), (1, 1), (0, 1)))
    lingering = Drawing(kind="zone", name="all", points=whole.points, linger_seconds=0.1)
    spec = SourceSpec("a", Clip(frames=140).write(tmp_path / "a.mp4"), drawings=(GATE, whole))
    model, events = vi.model(shapes_model, labels="rectangle"), []
    with vi.Pipeline(one_model_graph(model, every=1, track=False), device="cpu") as pipeline:
        pipeline._add([spec])
        for result in pipeline:
            events += [event for event in result.events if event["name"] != "lane"]
            if result.frame == 0:
                [graph] = pipeline._core.compile([replace(spec, drawings=(LANE, lingering, GATE))])
                pipeline._core.sources["a"].change_graph(graph)
    assert [event["count"] for event in events if event["type"] == "cross"] == [1, 2, 3]
    stats = pipeline._core.summary().sources["a"]
    assert stats.geometry == [LANE, lingering, GATE]
    assert stats.zones["all"]["entered"] == sum(event["type"] == "enter" for event in events)
    lingerers = [event["track_id"] for event in events if event["type"] == "linger"]
    assert lingerers and len(set(lingerers)) == len(lingerers)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda o: o.drawn(), "drawn needs tracked objects; call track first"),
        (lambda o: o.track().drawn().drawn(), "drawn may be used once"),
        (lambda o: o.track().drawn(name="a"), "drawn: unknown option 'name'"),
        (
            lambda o: o.track().drawn().zone(name="lane", points=CORNERS),
            "the script's zone 'lane' has the name of one that is drawn on a; rename either",
        ),
        (lambda o: o.track().zone(name="lane", points=CORNERS).drawn(), "the script's zone 'lane'"),
        (
            lambda o: o.zone(name="a", points=CORNERS, linger_seconds=1),
            "linger_seconds needs tracked objects; call track first",
        ),
    ],
)
def test_mistakes_in_a_script(build, message, run, shapes_model):
    with pytest.raises(vi.SettingsError, match=rf"test_drawn.py:\d+: {re.escape(message)}"):
        run(vi.Graph(lambda stream: build(stream.infer(shapes_model))), a=(LANE,))


def test_a_model_that_finds_no_objects(run, colour_model):
    with pytest.raises(vi.SettingsError, match="finds no objects, so lines and zones cannot count"):
        run(plain(colour_model), a=(GATE,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "gate"}, "two lines are named 'gate'"),
        ({"name": " "}, "a line needs a name"),
        ({"points": ((0, 0), (640, 480))}, "the line 'b': points are fractions of the frame"),
        ({"points": ((0, 0), (float("nan"), 1))}, "the line 'b': points are fractions"),
        ({"linger_seconds": 5}, "only a zone can have linger_seconds"),
        ({"kind": "zone"}, "the zone 'b': points must be from 3"),
        ({"kind": "zone", "points": CORNERS, "linger_seconds": 0}, "linger_seconds cannot be 0"),
    ],
)
def test_mistakes_in_drawings(changes, message):
    check_drawings([GATE, LANE, Drawing(kind="zone", name="gate", points=CORNERS)])
    wrong = Drawing(**{"kind": "line", "name": "b", "points": GATE.points} | changes)
    with pytest.raises(vi.SettingsError, match=re.escape(message)):
        check_drawings([GATE, wrong])
