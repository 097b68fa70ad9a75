"""`videoinfer run` with cameras and brokers."""

import itertools
import json
import os
import re
import signal
import threading

import pytest

import videoinfer as vi
from tests.support.brokers import KafkaCluster, Mosquitto
from tests.support.cameras import LOOP, PASSWORD, Camera, MediaMtx
from tests.support.clips import Clip
from tests.support.jobs import command, records, results, start_command, summary
from tests.support.waiting import free_port, wait_for


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(shapes_model, out):
    return "--model", shapes_model, "--out", out, "--device", "cpu"


def test_files_rotate_and_none_is_replaced(flags, tmp_path, out):
    path, processed = LOOP.write(tmp_path / "gate.mp4"), 0
    for more in [], ["--overwrite"]:
        assert (
            command("run", path, *flags, "--pace", "once", "--rotate-seconds", 1, *more).exit_code
            == 0
        )
        processed += summary(out)["processed"]
    assert summary(out)["sources"]["gate.mp4"]["processed"] == processed
    names = sorted(results(out))
    assert len(names) >= 4
    assert all(re.fullmatch(r"gate\.mp4\.\d{8}T\d{6}Z\.jsonl", name) for name in names)
    times = [line["wall_time"] for name in names for line in records(out / name)]
    assert times == sorted(times) and len(times) == processed


def test_a_camera_and_a_file_until_ctrl_c(flags, tmp_path, out):
    path = Clip().write(tmp_path / "a.mp4")
    with MediaMtx() as server, Camera(server.url("locked")):
        job = start_command("run", server.url("locked", password=PASSWORD), path, *flags)
        try:
            wait_for(
                lambda: (out / "a.mp4.jsonl").exists() and any(results(out, "*Z.jsonl").values())
            )
        finally:
            os.kill(job.pid, signal.SIGINT)
            job.join()
    assert job.exitcode == 0
    [(name, content)] = results(out, "*Z.jsonl").items()
    report = summary(out)["sources"][name.rsplit(".", 2)[0]]
    assert report["processed"] == content.count(b"\n") and report["latency_seconds"]["max"] > 0
    for file in filter(os.path.isfile, out.rglob("*")):
        assert b"s3cr" not in file.read_bytes() + bytes(file)


@pytest.mark.parametrize("kind", ["mqtt", "kafka"])
def test_a_file_job_publishes_every_line(flags, videos, tmp_path, out, kind):
    broker = Mosquitto(tmp_path, login=("me", "s3cret")) if kind == "mqtt" else KafkaCluster()
    with broker, broker.subscribe() as subscriber:
        outcome = command("run", videos.folder, *flags, "--publish", broker.url() + "?queue=4")
        subscriber.wait_for(60)
    assert outcome.exit_code == 0 and "60 delivered, 0 dropped" in outcome.stdout
    for name in videos.clips:
        published = [record for record in subscriber.records() if record["source"] == name]
        assert published == records(out / f"{name}.jsonl")
    assert "s3cret" not in outcome.output + json.dumps(summary(out))
    assert "3 of 3 files are finished" in command("run", videos.folder, *flags).stderr


def test_a_file_is_not_finished_until_the_broker_has_it(flags, videos, tmp_path, out):
    with Mosquitto(tmp_path) as broker, broker.subscribe() as subscriber:
        arguments = "run", videos.folder / "a.mp4", *flags, "--publish", broker.url()
        broker.stop()
        job = start_command(*arguments, checkpoint_seconds=0)
        try:
            wait_for(lambda: results(out).get("a.mp4.jsonl.part", b"").count(b"\n") == 40)
        finally:
            job.terminate()
            job.join()
        assert job.exitcode == 1 and not summary(out)["sources"]["a.mp4"]["finished"]
        broker.start()
        assert command(*arguments).exit_code == 0
        subscriber.wait_for(40)
    assert subscriber.records() == records(out / "a.mp4.jsonl")


def test_a_lost_broker_costs_a_camera_no_frame(shapes_model, tmp_path, patient):
    def graph(stream):
        stream.infer(vi.model(shapes_model, size=160)).publish(url=broker.url(), queue=10)

    def take(count):
        frames.extend(result.frame for result in itertools.islice(pipeline, count))
        return next(iter(pipeline.summary()["publishers"].values()))

    path, frames = LOOP.write(tmp_path / "gate.mp4"), []
    with Mosquitto(tmp_path) as broker, vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        pipeline.add_source(path, pace="loop")
        wait_for(lambda: take(1)["delivered"], pause=0)
        broker.stop()
        away = take(40)
        assert away["dropped"] and away["queued"] <= 10 and not away["connected"]
        broker.start()
        wait_for(lambda: take(1)["delivered"] > away["delivered"] + 10, pause=0)
    [counts] = pipeline.summary()["publishers"].values()
    assert frames == list(range(len(frames)))
    assert counts["sent"] == counts["delivered"] + counts["dropped"] >= len(frames)


def test_a_script_s_password_is_not_shown(shapes_model, tmp_path):
    for options, status in ('url = "mqtt://me:s3cret@127.0.0.1"', 0), ('"mqtt://me:s3cret@h"', 2):
        script = f"function graph(s) s:publish {{ {options} }}:infer([[{shapes_model}]]) end"
        (tmp_path / "graph.lua").write_text(script)
        outcome = command("check", tmp_path / "graph.lua")
        assert outcome.exit_code == status
        assert "mqtt://" in outcome.output and "s3cret" not in outcome.output


def test_a_file_that_waits_for_a_broker_holds_up_no_camera(
    shapes_model, videos, tmp_path, monkeypatch
):
    monkeypatch.setattr("videoinfer.runtime.core.PUBLISH_SECONDS", 0)
    url, model = f"mqtt://127.0.0.1:{free_port()}", vi.model(shapes_model, size=160)
    graph = vi.Graph(lambda s: s.infer(model).publish(url=f"{url}/{s.name}", queue=4))
    with vi.Pipeline(graph, device="cpu") as pipeline:
        pipeline.add_source(videos.folder / "a.mp4")
        pipeline.add_source(LOOP.write(tmp_path / "gate.mp4"), pace="loop")
        assert {result.source for result in itertools.islice(pipeline, 30)} == {"gate.mp4"}


def test_a_removed_camera_s_own_publisher_goes_too(shapes_model, tmp_path):
    def publishing_threads():
        next(iter(pipeline))
        return sum(thread.name == "videoinfer-publish" for thread in threading.enumerate())

    path, model = LOOP.write(tmp_path / "gate.mp4"), vi.model(shapes_model, size=160)
    graph = vi.Graph(lambda s: s.infer(model).publish(url=broker.url(s.name)))
    with Mosquitto(tmp_path) as broker, vi.Pipeline(graph, device="cpu") as pipeline:
        for name in "abc":
            pipeline.add_source(path, name=name, pace="loop")
        assert publishing_threads() == 3
        pipeline.remove_source("a"), pipeline.remove_source("b")
        wait_for(lambda: publishing_threads() == 1, pause=0)


def test_a_url_given_in_place_of_a_list(flags):
    outcome = command("run", "--sources", "rtsp://me:s3cret@127.0.0.1/1", *flags)
    assert outcome.exit_code == 2 and "s3cret" not in outcome.output


def test_many_files_that_wait_for_a_broker_hold_up_no_camera(shapes_model, tmp_path, out):
    def lines():
        return sum(content.count(b"\n") for content in results(out, "*Z.jsonl").values())

    first = Clip(frames=1, size=(80, 80)).write(tmp_path / "in" / "0.mp4")
    for number in range(1, 140):
        first.with_stem(str(number)).write_bytes(first.read_bytes())
    script = tmp_path / "graph.lua"
    script.write_text(f"""function graph(stream)
        stream:infer(vi.model {{ file = [[{shapes_model}]], size = 96 }})
        if stream.name:match "mp4$" then
          stream:publish {{ url = "mqtt://127.0.0.1:{free_port()}" }}
        end
        end""")
    with MediaMtx() as server, Camera(server.url("gate")) as camera:
        job = start_command("run", camera.url, first.parent, "--graph", script, "--out", out)
        try:
            wait_for(lambda: len(results(out, "*.part")) == 140)
            before = lines()
            wait_for(lambda: lines() > before + 20)
        finally:
            job.kill()
            job.join()
