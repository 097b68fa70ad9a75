"""A verb and a sink each take one file and one line, and then work wherever the others do."""

import threading

import pytest

import videoinfer as vi
from tests.contract.extensions.peak import Peak
from tests.contract.extensions.table import TableSink
from tests.support.clips import Clip
from tests.support.jobs import command, records, summary, tuned
from videoinfer.graph.ops import OPS
from videoinfer.jobs.checkpoint_writer import CheckpointWriter
from videoinfer.runtime.inference import InferencePool
from videoinfer.runtime.pool_sizes import PoolSizes
from videoinfer.sinks import SINKS, crops

FRAMES = 80
ROWS = "".join(f"{frame};2\n" for frame in range(FRAMES))


@pytest.fixture(autouse=True)
def _registered():
    OPS.append(Peak)
    SINKS.append(TableSink)
    yield
    OPS.remove(Peak)
    SINKS.remove(TableSink)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return Clip(frames=FRAMES).write(tmp_path_factory.mktemp("clip") / "a.mp4")


@pytest.fixture
def script(tmp_path, shapes_model):
    (path := tmp_path / "graph.lua").write_text(f"""
        function graph(stream)
          stream:infer(vi.model {{ file = "{shapes_model}", size = 160 }}):peak {{ min_count = 2 }}
          stream:table {{ separator = ";" }}
        end""")
    return path


def test_in_python(clip, shapes_model, tmp_path):
    model = vi.model(shapes_model, size=160)
    graph = vi.Graph(lambda stream: stream.infer(model).peak().table(separator=";"))
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(clip)
        events = [(result.frame, event) for result in pipeline for event in result.events]
    assert events == [(0, {"type": "peak", "count": 2})]
    assert (tmp_path / "a.mp4.txt").read_text() == ROWS
    assert pipeline.summary()["sources"]["a.mp4"]["sinks"] == {"table": {"bytes": len(ROWS)}}


def test_in_a_lua_job_that_is_stopped_and_resumed(clip, script, tmp_path, monkeypatch):
    def stop_after_one(writer, source, checkpoint):
        usual(writer, source, checkpoint)
        writer._on_error()

    out, usual = tmp_path / "out", CheckpointWriter.checkpoint
    run = "run", clip, "--graph", script, "--out", out, "--device", "cpu"
    monkeypatch.setattr(PoolSizes, "for_device", tuned(checkpoint_seconds=0))
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointWriter, "checkpoint", stop_after_one)
        assert command(*run).exit_code == 1
    assert command(*run).exit_code == 0
    assert summary(out)["sources"]["a.mp4"]["resumed_from"] > 0
    assert [line["frame"] for line in records(out / "a.mp4.jsonl") if "events" in line] == [0]
    assert (out / "a.mp4.txt").read_text() == ROWS


def test_mistakes_name_their_line(script, clip):
    assert "peak min_count=2" in command("check", script).stdout
    with (
        vi.Pipeline(vi.Graph.from_lua(script), device="cpu") as pipeline,
        pytest.raises(vi.SettingsError, match=r"graph\.lua:4: table writes files"),
    ):
        pipeline.add_source(clip)
    script.write_text(script.read_text().replace("min_count", "min_cont"))
    assert "graph.lua:3: peak: unknown option 'min_cont'" in command("check", script).stderr


@pytest.mark.parametrize("pace", [None, "once"])
def test_no_sink_writes_on_an_inference_thread(shapes_model, tmp_path, monkeypatch, pace, patient):
    def noting(function, threads):
        return lambda *given: threads.add(threading.current_thread()) or function(*given)

    def alarm(frame):
        for item in frame.objects:
            frame.emit("alarm", track_id=item.track_id)

    inferring, tables, pictures = set(), set(), set()
    monkeypatch.setattr(InferencePool, "_run", noting(InferencePool._run, inferring))
    monkeypatch.setattr(TableSink, "write", noting(TableSink.write, tables))
    monkeypatch.setattr(crops, "_write", noting(crops._write, pictures))
    model = vi.model(shapes_model, size=160)
    graph = vi.Graph(lambda stream: stream.infer(model).track().rule(alarm).crops().table())
    with vi.Pipeline(graph, device="cpu", out=tmp_path) as pipeline:
        pipeline.add_source(Clip(frames=8).write(tmp_path / "a.mp4"), pace=pace)
        saved = [event["crop"] for r in pipeline for event in r.events if "track_id" in event]
    assert saved and all((tmp_path / name).is_file() for name in saved)
    assert inferring and tables and pictures and not inferring & (tables | pictures)
