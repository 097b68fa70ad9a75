"""Lines, zones and crops inside a graph."""

import re

import cv2
import numpy as np
import pytest

import videoinfer as vi
from tests.support.clips import COLOURS, Clip
from tests.support.jobs import command, records, summary
from tests.support.running import run_graph
from videoinfer.analytics.tracker import StreamTracker
from videoinfer.models.tasks.detect import Nms

# The rectangle's middle goes from x = 64 to 220, in steps of 4, and the patch rests on the right.
CLIP = Clip(frames=40)
GATE = {"name": "gate", "points": [[0.4, 0.9], [0.4, 0.1]]}
LANE = {"name": "lane", "points": [[0.32, 0], [0.5, 0], [0.5, 1], [0.32, 1]]}
ALL = {"name": "all", "points": [[0, 0], [1, 0], [1, 1], [0, 1]]}


@pytest.fixture
def video(videos):
    return videos.folder / "a.mp4"


def events_of(results):
    return [(result.frame, event) for result in results for event in result.events]


def test_events_objects_and_summary(each_device, video, shapes_model):
    def graph(stream):
        stream.infer(shapes_model).track().line(**GATE).zone(**LANE)

    results, report = run_graph(graph, video, **each_device)
    events = events_of(results)
    assert [(frame, event["type"], event["label"]) for frame, event in events] == [
        (10, "enter", "rectangle"),
        (19, "cross", "rectangle"),
        (27, "leave", "rectangle"),
    ]
    inside = [r.frame for r in results if r.objects[r.objects.zones["lane"]].labels.tolist()]
    assert inside == list(range(10, 27))
    assert np.nanmax(results[20].objects.dwell_seconds["lane"]) == pytest.approx(0.4)
    source = report["sources"]["a.mp4"]
    assert source["lines"] == {"gate": {"in": 1, "out": 0}}
    totals = {"occupancy": 0, "most": 1, "entered": 1, "left": 1, "dwell_seconds": 0.68}
    assert source["zones"] == {"lane": totals}


def test_with_guesses_filters_and_a_model_in_the_zone(video, shapes_model, colour_model):
    def graph(stream):
        objects = stream.infer(shapes_model, every=3).track(predict=True)
        objects.where(label="patch").zone(**ALL)
        objects.zone(**LANE).where(zone="lane").infer(colour_model)

    results, _ = run_graph(graph, video)
    for result in results:
        objects = result.objects
        assert objects.labels[objects.zones["all"]].tolist() == ["patch"]
        asked = [answer is not None for answer in objects.attributes["colour"]]
        assert asked == objects.zones["lane"].tolist()
    assert [r.frame for r in results if r.objects.zones["lane"].any()] == list(range(12, 27))


def test_a_script_with_rules_and_crops(each_device, video, shapes_model, tmp_path):
    script = tmp_path / "count.lua"
    script.write_text(f"""
        function graph(stream)
          local objects = stream:infer("{shapes_model}"):track()
          objects:line {{ name = "gate", points = {{ {{ 0.4, 0.9 }}, {{ 0.4, 0.1 }} }} }}
          objects:zone {{ name = "lane", points = {{ {{0.32, 0}}, {{0.5, 0}}, {{0.5, 1}}, {{0.32, 1}} }} }}
          objects:rule(function(frame)
            for _, event in ipairs(frame.events) do
              if event.direction then frame:emit("seen", {{ way = event.direction }}) end
            end
            for _, object in ipairs(frame.objects) do
              if object.zones.lane == 0.6 then frame:emit("loiter", {{ track_id = object.track_id }}) end
            end
          end)
          stream:crops {{ events = {{ "cross", "loiter", "seen" }}, pad = 0 }}
        end""")  # noqa: E501
    flags = [f"--{name}={value}" for name, value in each_device.items()]
    out = tmp_path / "out"
    assert command("run", video, "--graph", script, "--out", out, *flags).exit_code == 0
    lines = records(out / "a.mp4.jsonl")
    assert [item.get("zones") for item in lines[20]["objects"]] == [["lane"], None]
    events = [event for line in lines for event in line.get("events", ())]
    assert [(event["type"], event.get("crop")) for event in events] == [
        ("enter", None),
        ("cross", "a.mp4.crops/19-0.jpg"),
        ("seen", None),
        ("loiter", "a.mp4.crops/25-0.jpg"),
        ("leave", None),
    ]
    crop = cv2.imread(str(out / "a.mp4.crops/19-0.jpg"), cv2.IMREAD_COLOR_RGB)
    np.testing.assert_allclose(crop.shape, (60, 64, 3), atol=3)
    np.testing.assert_allclose(crop[5:-5, 5:-5].mean((0, 1)), COLOURS["rectangle"], atol=4)
    assert summary(out)["sources"]["a.mp4"]["lines"] == {"gate": {"in": 1, "out": 0}}


def test_totals_outlast_a_new_graph(tmp_path, shapes_model):
    def graph(confidence):
        model = vi.model(shapes_model, confidence=confidence)
        return vi.Graph(lambda stream: stream.infer(model).track().line(**GATE))

    with vi.Pipeline(graph(0.3), device="cpu") as pipeline:
        pipeline.add_source(Clip(frames=140).write(tmp_path / "a.mp4"))
        results = []
        for result in pipeline:
            results.append(result)
            if result.frame == 30:
                pipeline.reconfigure(graph(0.31))
    assert results[-1].revision == 1
    assert [event["count"] for _, event in events_of(results)] == [1, 2, 3]


def test_lingering_behind_a_motion_gate(tmp_path, shapes_model):
    class Still(Clip):
        def boxes(self, index):
            return super().boxes(0)

    def graph(stream):
        objects = stream.motion(hold_seconds=0.1, refresh_seconds=1.2).infer(shapes_model).track()
        objects.where(label="patch").zone(**ALL, linger_seconds=2)

    results, _ = run_graph(graph, Still(frames=100).write(tmp_path / "a.mp4"))
    [(_, enter), (frame, linger)] = events_of(results)
    assert (enter["type"], linger["type"], linger["dwell_seconds"]) == (
        "enter",
        "linger",
        frame / 25,
    )
    assert frame == min(result.frame for result in results if result.time >= 2) > 50


def test_crops_of_a_type_that_only_other_sources_emit(video, shapes_model, tmp_path):
    def graph(stream):
        stream.infer(shapes_model, every=50).crops(events="crowded")

    assert run_graph(graph, video, out=tmp_path)[0]


def test_new_tracks_do_not_double_the_occupancy(tmp_path, shapes_model):
    """They start with a frame of another shape, and with a new graph's tracker."""
    model = vi.model(shapes_model, labels="patch")

    def graph(min_iou):
        return vi.Graph(lambda s: s.infer(model).track(min_iou=min_iou).zone(**ALL))

    path = tmp_path / "a.ts"
    clips = [Clip(size, frames, "mpegts") for size, frames in [((320, 240), 5), ((512, 240), 140)]]
    path.write_bytes(b"".join([clip.write(path).read_bytes() for clip in clips]))
    with vi.Pipeline(graph(0.3), device="cpu") as pipeline:
        pipeline.add_source(path)
        kinds = []
        for result in pipeline:
            kinds += [event["type"] for event in result.events]
            if result.frame == 10:
                # Twice, so that no frame sees the graph that brings the new tracker.
                pipeline.reconfigure(graph(0.31))
                pipeline.reconfigure(graph(0.31))
    assert kinds == ["enter", "leave"] * 2 + ["enter"]
    assert pipeline.summary()["sources"]["a.ts"]["zones"]["all"]["most"] == 1


def test_a_crop_that_cannot_be_written_harms_no_other_source(
    video, shapes_model, tmp_path, patient
):
    graph = vi.Graph(lambda stream: stream.infer(shapes_model).track().line(**GATE).crops())
    (tmp_path / "file.crops").touch()
    (tmp_path / "camera.crops").touch()
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        for name, pace in [("camera", "once"), ("file", None), ("other", None)]:
            pipeline.add_source(video, name=name, pace=pace)
        crops = {result.source: "crop" in event for result in pipeline for event in result.events}
    assert crops == {"camera": False, "other": True}
    sources = pipeline.summary()["sources"]
    assert (sources["camera"]["status"], sources["camera"]["processed"]) == ("ok", 40)
    assert "cannot write" in sources["file"]["message"] and not sources["file"]["finished"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda o: o.line(**GATE), "line needs tracked objects; call track first"),
        (lambda o: o.track().line(**GATE).line(**GATE), "there is already a line 'gate'"),
        (lambda o: o.zone(**LANE).where(zone="lan"), "unknown zone 'lan'; did you mean 'lane'?"),
        (lambda o: o.line(name="a", points=[[0, 0], [640, 480]]), "divide pixels by the width"),
        (lambda o: o.line(name="a", points=[[0, 0], [0, 0]]), "two ends, which differ"),
        (lambda o: o.line(points=GATE["points"]), "missing required field name"),
        (lambda o: o.zone(name="a", points=GATE["points"]), "from 3 to 1,000 corners"),
        (lambda o: o.zone(name="a", points=[[0, 0], [0.1, 0.3], [0.2, 0.6]]), "lie on one line"),
        (lambda o: o.zone(name="a", points=[[0, 0], [1, 0], [0, 1], [1, 1]]), "edges cross"),
        (lambda o: o.zone(**LANE, anchor="feet"), "choose from"),
        (lambda o: o.motion(), "motion works on a stream or a region"),
        (lambda o: o.crops(), "crops writes files, so it needs a folder"),
        (lambda o: o.publish(url="mqtt://127.0.0.1:1", events="lingre"), "did you mean 'linger'?"),
    ],
)
def test_mistakes(build, message, video, shapes_model):
    with pytest.raises(vi.SettingsError, match=re.escape(message)):
        run_graph(lambda stream: build(stream.infer(shapes_model)), video)


def test_label_filters_go_by_the_tracks_class(video, shapes_model, monkeypatch):
    found = Nms.found

    def mistaken_at_the_gate(self, tables):
        lines = tables[:, 1:]
        lines[..., 5] = np.where((lines[..., 0] > 80) & (lines[..., 0] < 130), 1, lines[..., 5])
        return found(self, tables)

    def graph(stream):
        objects = stream.infer(shapes_model).track()
        for label in "rectangle", "patch":
            objects.where(label=label, min_score=0.3).line(**GATE | {"name": label})

    monkeypatch.setattr(Nms, "found", mistaken_at_the_gate)
    results, _ = run_graph(graph, video)
    [(frame, event)] = events_of(results)
    assert event["name"] == event["label"] == "rectangle"
    assert "rectangle" not in results[frame].objects.labels


@pytest.mark.parametrize("counts", [True, False])
def test_a_rate_too_low_for_a_count_is_reported(counts, video, shapes_model, monkeypatch, caplog):
    def graph(stream):
        objects = stream.infer(shapes_model).track()
        if counts:
            objects.line(**GATE)

    monkeypatch.setattr(StreamTracker, "is_rate_too_low", True)
    source = run_graph(graph, video)[1]["sources"]["a.mp4"]
    assert source["status"] == "ok"
    assert ("raise --fps" in (source["message"] or "")) == counts
    assert caplog.text.count("raise --fps") == counts
