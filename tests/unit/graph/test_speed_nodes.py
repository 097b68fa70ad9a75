"""`speed` inside a graph, on a clip of a rectangle that drives towards the camera."""

import json
import re

import numpy as np
import pytest

import videoinfer as vi
from tests.support.clips import Clip
from tests.support.jobs import command, records, summary, tuned
from tests.support.perspective import PinholeCamera, journey
from tests.support.running import run_graph
from videoinfer.jobs.checkpoint_writer import CheckpointWriter
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sinks.base import ResultBatch
from videoinfer.sinks.dlstreamer import encode_messages

KMH = 30
CAMERA = PinholeCamera(8, 25, 560, size=(640, 480))
GROUND = CAMERA.calibration([[-4, 10], [4, 10], [4, 30], [-4, 30]])
# It leaves the frame at the bottom.
BOXES = CAMERA.boxes(journey((-2, 28), (1, 6), KMH, 25), (2.4, 2)).round().astype(int)
GATE = {"name": "gate", "points": [[0, 0.6], [1, 0.6]]}
ROAD = {"name": "road", "points": [[0, 0.45], [1, 0.45], [1, 0.8], [0, 0.8]]}


class Approach(Clip):
    def boxes(self, index):
        return {"rectangle": BOXES[index], "patch": [500, 300, 600, 380]}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return Approach(CAMERA.size, len(BOXES)).write(tmp_path_factory.mktemp("speed") / "a.mp4")


def speeds_of(results, label):
    speeds = np.concatenate([r.objects.speed_kmh[r.objects.labels == label] for r in results])
    return speeds[np.isfinite(speeds)]


def events_of(results):
    return [event for r in results for event in r.events if event["label"] == "rectangle"]


@pytest.mark.parametrize("every", [1, 3])
def test_objects_and_events_wherever_speed_stands(every, video, shapes_model):
    def tracked(stream):
        return stream.infer(shapes_model, every=every).track(predict=every > 1)

    results, _ = run_graph(lambda s: tracked(s).line(**GATE).zone(**ROAD).speed(**GROUND), video)
    assert len(speeds_of(results, "rectangle")) > 45
    np.testing.assert_allclose(speeds_of(results, "rectangle"), KMH, rtol=0.03)
    assert set(speeds_of(results, "patch")) == {0}
    near = pytest.approx(KMH, rel=0.03)
    found = [(event["type"], event.get("speed_kmh")) for event in events_of(results)]
    assert found == [("enter", None), ("cross", near), ("leave", near)]
    before, _ = run_graph(lambda s: tracked(s).speed(**GROUND).line(**GATE).zone(**ROAD), video)
    assert events_of(before) == events_of(results)

    last = results[40]
    batch = ResultBatch("a", [0], [0.0], *CAMERA.size, last.objects, [len(last.objects)], {}, 0)
    sent = json.loads(encode_messages(batch, [0])[0])["objects"]
    assert sorted(own["extra_params"]["speed_kmh"] for own in sent) == [0, near]


def test_conditions_before_and_after_it_and_the_edge_of_a_region(video, shapes_model):
    def graph(stream):
        objects = stream.region(box=[0, 0, 1, 0.85]).infer(shapes_model).track().zone(**ROAD)
        objects.where(label="rectangle").speed(**GROUND)
        objects.where(label="patch", min_width=200).speed(**GROUND)
        objects.line(name="early", points=[[0, 0.329], [1, 0.329]])

    results, _ = run_graph(graph, video)
    np.testing.assert_allclose(speeds_of(results, "rectangle"), KMH, rtol=0.03)
    assert not len(speeds_of(results, "patch"))
    # It crosses before it shows a speed.
    crossing = next(result for result in results if events_of([result]))
    assert not len(speeds_of([crossing], "rectangle"))
    assert events_of([crossing])[0]["speed_kmh"] == pytest.approx(KMH, rel=0.1)


def test_cameras_that_share_steps(video, shapes_model, patient):
    def graph(stream):
        # The second camera's ground is twice as large.
        metres = np.multiply(GROUND["metres"], int(stream.name))
        stream.infer(shapes_model).track().speed(**GROUND | {"metres": metres})

    with vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        for name in "12":
            pipeline.add_source(video, name=name, pace="once")
        results = list(pipeline)
    for scale in 1, 2:
        speeds = speeds_of([own for own in results if own.source == str(scale)], "rectangle")
        assert np.median(speeds) == pytest.approx(scale * KMH, rel=0.03)


def test_a_script_with_a_rule_and_outputs_resumes(video, shapes_model, tmp_path, monkeypatch):
    def lua(points):
        return json.dumps(points).replace("[", "{").replace("]", "}")

    script = tmp_path / "speed.lua"
    script.write_text(f"""
        function graph(stream)
          local objects = stream:infer("{shapes_model}"):track()
          objects:speed {{ points = {lua(GROUND["points"])}, metres = {lua(GROUND["metres"])} }}
          objects:zone {{ name = "road", points = {lua(ROAD["points"])}, linger_seconds = 0.5 }}
          objects:rule(function(frame)
            for _, object in ipairs(frame.objects) do
              if (object.speed_kmh or 0) > 25 then frame:emit("fast", {{ at = object.speed_kmh }}) end
            end
          end)
          stream:crops {{ events = "fast" }}
        end""")  # noqa: E501
    parquet = pytest.importorskip("pyarrow.parquet")
    run = "run", video, "--graph", script, "--device", "cpu", "--parquet", "--video", "--out"
    assert command(*run, tmp_path / "out").exit_code == 0
    lines = records(tmp_path / "out/a.mp4.jsonl")
    written = [own.get("speed_kmh") for line in lines for own in line["objects"]]
    assert "speed_kmh" not in lines[0]["objects"][0] and 0 in written
    events = [event for line in lines for event in line.get("events", ())]
    assert [event["type"] for event in events].count("linger") == 2
    told = [event["at"] for event in events if event["type"] == "fast"]
    assert told and told == list(filter(None, written))
    assert parquet.read_table(tmp_path / "out/a.mp4.parquet")["speed_kmh"].to_pylist() == written

    def stop_half_way(writer, source, checkpoint):
        usual(writer, source, checkpoint)
        if source.consumed >= 30:
            writer._on_error()

    usual, resumed = CheckpointWriter.checkpoint, tmp_path / "resumed"
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "checkpoint", stop_half_way)
        assert command(*run, resumed).exit_code == 1
    assert command(*run, resumed).exit_code == 0
    assert summary(resumed)["sources"]["a.mp4"]["resumed_from"] >= 30
    assert records(resumed / "a.mp4.jsonl") == lines


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda o: o.speed(**GROUND), "speed needs tracked objects; call track first"),
        (lambda o: o.track().speed(**GROUND).speed(**GROUND), "already have a speed"),
        (lambda o: o.track().speed(points=GROUND["points"]), "missing required field metres"),
    ],
)
def test_mistakes(build, message, video, shapes_model):
    with pytest.raises(vi.SettingsError, match=re.escape(message)):
        run_graph(lambda stream: build(stream.infer(shapes_model)), video)
