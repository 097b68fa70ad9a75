"""--parquet on jobs, and every output on the server."""

import json
import signal

import av
import pytest

from tests.support.cameras import LOOP
from tests.support.jobs import command, records, results, summary
from tests.support.serving import Server
from tests.support.waiting import wait_for

parquet = pytest.importorskip("pyarrow.parquet")


def assert_tables_match(out):
    paths = sorted(out.rglob("*.jsonl"))
    assert paths and sorted(out.rglob("*.parquet")) == [p.with_suffix(".parquet") for p in paths]
    for path in paths:
        frames = [line["frame"] for line in records(path) for _ in line["objects"]]
        assert parquet.read_table(path.with_suffix(".parquet"))["frame"].to_pylist() == frames


def test_tables_with_a_job_or_after_it(videos, shapes_model, tmp_path):
    flags = "run", videos.folder, "--model", shapes_model, "--device", "cpu", "--out", tmp_path
    assert command(*flags, "--parquet").exit_code == 0
    assert_tables_match(tmp_path)
    assert command(*flags, "--overwrite", "--every", 2).exit_code == 0
    assert not results(tmp_path, "*.parquet")
    assert command(*flags, "--every", 2, "--parquet").exit_code == 0
    assert summary(tmp_path)["processed"] == 0
    assert_tables_match(tmp_path)


def test_a_table_that_cannot_be_written_loses_no_result(videos, shapes_model, tmp_path):
    (tmp_path / "a.mp4.parquet").mkdir()
    flags = "run", videos.folder / "a.mp4", "--model", shapes_model, "--out", tmp_path
    outcome = command(*flags, "--parquet")
    assert outcome.exit_code == 1 and "a.mp4.parquet: Is a directory" in outcome.stderr
    assert len(records(tmp_path / "a.mp4.jsonl")) == 40


def test_a_server_counts_records_and_tabulates(shapes_model, tmp_path):
    out, script = tmp_path / "out", tmp_path / "graph.lua"
    script.write_text(f"""function graph(stream)
        stream:infer(vi.model {{ file = {json.dumps(str(shapes_model))}, size = 160 }}):track()
          :line {{ name = "gate", points = {{ {{ 0.4, 0.9 }}, {{ 0.4, 0.1 }} }} }}
          :zone {{ name = "all", points = {{ {{0, 0}}, {{1, 0}}, {{1, 1}}, {{0, 1}} }} }}:crops()
        end""")
    flags = LOOP.write(tmp_path / "a.mp4"), "--graph", script, "--video", "--parquet"
    assert "needs --out" in command("serve", *flags).stderr
    patient = {"videoinfer.sinks.parquet._STOP_SECONDS": 60}
    with Server(tmp_path, *flags, "--out", out, "--rotate-seconds", 2, constants=patient) as server:
        wait_for(lambda: server.metrics().get(("line_crossings_total", "in", "gate", "a.mp4")))
        assert server.metrics()["zone_occupancy", "a.mp4", "all"] >= 2
        steps = server.http.get("/wall/state").raise_for_status().json()["graph"]["steps"]
        assert steps[-1] == {"depth": 0, "verb": "video", "text": ""}
        assert server.stop(signal.SIGTERM) == 0
    assert_tables_match(out)
    report, frames = summary(out)["sources"]["a.mp4"], 0
    for path in out.glob("*.annotated.mp4"):
        with av.open(str(path)) as container:
            frames += sum(1 for _ in container.decode(video=0))
    assert frames == report["videos"][0]["frames"] > 0
    lines = [line for path in out.glob("*.jsonl") for line in records(path)]
    crossings = [e for line in lines for e in line.get("events", ()) if e["type"] == "cross"]
    assert len(crossings) == sum(report["lines"]["gate"].values())
    assert all((out / event["crop"]).is_file() for event in crossings)
