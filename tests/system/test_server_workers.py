"""A server in several processes answers as one does, whatever befalls a worker."""

import json
import math
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.conftest import need
from tests.fakes.emulated_gpu import open_emulated
from tests.support.jobs import command, records, summary
from tests.support.serving import Server, need_server
from tests.support.sharded import (
    SCRIPT,
    check_two_workers,
    crossings,
    ids_in,
    next_record,
    snapshot,
    write_site,
)
from tests.support.waiting import wait_for
from tests.system.test_live_logins import MD5, recorder
from tests.system.test_workers import EMULATING
from videoinfer.media.decode.live.login import MAX_REFUSALS
from videoinfer.util import process

WITHOUT_PLUGIN = SCRIPT.replace('found:rule("sign")', "")


def workers_of(server):
    return psutil.Process(server.process.pid).children()


def one_for_two_cameras(devices, sources, *, encodes):
    return math.ceil(len(sources) / 2)


def two_workers(devices, sources, *, encodes):
    return 2


@pytest.fixture
def flags(tmp_path, shapes_model):
    """For a server with no plugin and no source, which takes a worker for every two cameras."""
    need_server()
    write_site(tmp_path, shapes_model)
    (tmp_path / "graph.lua").write_text(WITHOUT_PLUGIN % "")
    return "--graph", tmp_path / "graph.lua", "--files", tmp_path / "files", "--device", "cpu"


def growing(folder, *flags):
    constants = {"videoinfer.server.processes.default_count": one_for_two_cameras}
    return Server(folder, *flags, constants=constants)


def test_two_workers_and_one_that_is_killed(tmp_path, shapes_model):
    check_two_workers(tmp_path, shapes_model, "--workers", 2, "--parquet")
    assert min(tmp_path.glob("out/a.*Z.jsonl")).with_suffix(".parquet").exists()


def test_a_server_gains_a_worker_as_cameras_come(flags, tmp_path):
    with growing(tmp_path, *flags) as server:
        server.add("a", "gate.mp4", model="a"), server.add("b", "gate.mp4", model="a")
        assert server.http.post("/graph/reload").json() == {"revision": 1}
        assert not workers_of(server)
        server.add("c", "gate.mp4", model="b")
        [worker], metrics = workers_of(server), server.metrics()
        assert [metrics["worker_sources", slot] for slot in "01"] == [2, 1]
        assert next_record(server, "c", ids_in)["objects"][0]["model"] == "b-best"

        # A rule that fails only in the worker is rolled back everywhere.
        failing = 'if stream.name == "c" then found:rule(function() error("no") end) end'
        (tmp_path / "graph.lua").write_text(WITHOUT_PLUGIN % failing)
        for name in "ac":
            next_record(server, name, lambda record: record["revision"] == 3)
        assert "every frame of c failed" in server.log

        # With no folder, ids and totals go on from the worker's last report.
        wait_for(lambda: crossings(server, "c"), pause=0.05)
        ids, before = ids_in(next_record(server, "c", ids_in)), server.sources()["c"]
        worker.kill()
        wait_for(lambda: server.sources()["c"]["state"] == "reconnecting")
        after = next_record(server, "c", ids_in)
        assert min(ids_in(after)) > max(ids) and after["revision"] == 3 and "error" not in after
        assert crossings(server, "c") >= before["lines"]["gate"]["in"]
        assert server.sources()["c"]["processed"] >= before["processed"]
        assert server.metrics()["worker_deaths_total",] == 1

        # One that ends in good order has ended its cameras, which must return all the same.
        [worker] = workers_of(server)
        worker.terminate()
        wait_for(lambda: server.sources()["c"]["state"] == "reconnecting")
        (tmp_path / "b/best.onnx").rename(tmp_path / "b/away")
        held = wait_for(
            lambda: (own := server.sources()["c"])["state"] == "held" and own, pause=0.1
        )
        assert "best.onnx" in held["message"]
        (tmp_path / "b/away").rename(tmp_path / "b/best.onnx")
        (tmp_path / "graph.lua").write_text(WITHOUT_PLUGIN % "")
        assert next_record(server, "c")["revision"] == 4


def test_a_worker_that_hangs_holds_up_no_other(flags, tmp_path):
    with growing(tmp_path, *flags, "--sources", tmp_path / "list.csv") as server:
        server.add("c", "gate.mp4", model="a")
        [worker] = workers_of(server)
        worker.suspend()
        try:
            assert list(server.sources()) == ["a", "b", "c"]
            wait_for(lambda: server.http.get("/sources/c/snapshot.jpg").status_code == 503)
            server.wait_for_frames(server.add("d", "gate.mp4", model="a"))
            assert server.http.delete("/sources/c").status_code == 204
        finally:
            worker.resume()
        server.wait_for_frames(server.add("c", "gate.mp4", model="a"))


def test_what_waits_for_a_worker_that_hangs_is_refused(flags, tmp_path):
    constants = {
        "videoinfer.server.links.STUCK_SECONDS": 1,
        "videoinfer.server.links.ServerCoordinator._stop_seconds": 0.1,
    }
    flags += "--workers", 1, "--out", tmp_path / "out"
    with Server(tmp_path, *flags, constants=constants) as server:
        server.wait_for_frames(server.add("a", "gate.mp4", model="a"))
        server.http.delete("/sources/a").raise_for_status()
        [worker] = workers_of(server)
        worker.suspend()
        try:
            assert server.http.post("/models/best/infer", content=b"text").status_code == 503
            again = {"url": "gate.mp4", "name": "a", "params": {"model": "a"}}
            assert server.http.post("/sources", json=again).status_code == 503
        finally:
            worker.resume()
        wait_for(lambda: server.http.post("/sources", json=again).is_success)
        worker.suspend()
        assert server.stop() == 0 and "A worker did not stop in time" in server.log


def test_changes_while_the_only_worker_is_dead(flags, tmp_path):
    def kill_worker():
        workers_of(server)[0].kill()
        wait_for(lambda: server.sources()["a"]["state"] == "reconnecting")

    out, script = tmp_path / "out", tmp_path / "graph.lua"
    with Server(tmp_path, *flags, "--workers", 1, "--out", out, "--parquet") as server:
        server.wait_for_frames(server.add("a", "gate.mp4", model="a"))
        kill_worker()
        script.write_text(WITHOUT_PLUGIN % 'found:rule(function() error("no") end)')
        assert "error" not in next_record(server, "a", lambda own: own.get("revision") == 2)

        # The picture that outlasts a worker must not show what has been pixelated since.
        snapshot(server, "a")
        script.write_text(WITHOUT_PLUGIN % 'stream:video { pixelate = "patch" }')
        server.http.post("/graph/reload").raise_for_status()
        kill_worker()
        assert server.http.get("/sources/a/snapshot.jpg").status_code == 503

        server.http.delete("/sources/a").raise_for_status()
        wait_for(max(out.glob("a.*Z.jsonl")).with_suffix(".parquet").exists)


def test_no_counter_falls_and_a_reload_is_checked_on_a_dead_workers_cameras(flags, tmp_path):
    highest = {}

    def check_counters(server):
        for key, value in server.metrics().items():
            if key[0].endswith(("_total", "_count")) and key[0] != "worker_cpu_seconds_total":
                assert value >= highest.get(key, 0), key
                highest[key] = value

    def workers_by_camera():
        files = ((Path(file.path), own) for own in workers_of(server) for file in own.open_files())
        return {path.name[0]: own for path, own in files if path.suffix == ".jsonl"}

    out = tmp_path / "out"
    with Server(tmp_path, *flags, "--workers", 2, "--out", out) as server:
        for name in "ab":
            server.add(name, "gate.mp4", model="a")
        wait_for(lambda: crossings(server, "a") and len(workers_by_camera()) == 2, pause=0.05)
        # Its worker gives up the model, which the other keeps.
        server.http.delete("/sources/b").raise_for_status()
        check_counters(server)
        server.http.post("/graph/reload").raise_for_status()
        server.wait_for_frames("a")
        check_counters(server)

        worker = workers_by_camera()["a"]
        worker.suspend()
        # As if the worker had written none of the records that it has reported.
        os.truncate(min(out.glob("a.*Z.jsonl")), 0)
        worker.kill()
        wait_for(lambda: server.sources()["a"]["state"] == "reconnecting")
        (tmp_path / "bad.onnx").write_text("not a model")
        further = 'if stream.name == "a" then stream:infer(vi.model { file = "bad.onnx" }) end'
        (tmp_path / "graph.lua").write_text(WITHOUT_PLUGIN % further)
        assert "bad.onnx" in server.http.post("/graph/reload").json()["detail"]
        check_counters(server)
        assert next_record(server, "a")["revision"] == 1


def test_workers_share_the_limit_on_login_attempts(flags, tmp_path):
    with recorder(MD5) as seen:
        rows = [f"rtsp://me:wrong@{seen.address}/{n},camera{n},a" for n in range(8)]
        (tmp_path / "list.csv").write_text("\n".join(["url,name,model", *rows]))
        with Server(tmp_path, *flags, "--sources", tmp_path / "list.csv", "--workers", 2) as server:
            wait_for(lambda: all(own["message"] for own in server.sources().values()), pause=0.05)
            assert "wrong" not in server.log + str(server.sources())
    assert len(seen.logins) == MAX_REFUSALS


def test_stored_cameras_start_in_workers_and_a_signal_to_all_loses_nothing(flags, tmp_path):
    out = tmp_path / "out"
    (out / ".videoinfer").mkdir(parents=True)
    models = {"a": "a", "b": "b", "c": "a", "d": "b"}
    sources = [{"url": "gate.mp4", "name": n, "params": {"model": m}} for n, m in models.items()]
    (out / ".videoinfer/sources.json").write_text(json.dumps({"format": 1, "sources": sources}))

    def cameras_in(worker):
        names = (Path(file.path).name for file in worker.open_files())
        return sorted(name[0] for name in names if name.endswith(".jsonl"))

    with growing(tmp_path, *flags, "--out", out) as server:
        workers = workers_of(server)
        wait_for(lambda: sorted(map(cameras_in, workers)) == [["a", "c"], ["b", "d"]], pause=0.05)
        # It comes back on the other worker, and goes on from its history.
        server.http.delete("/sources/b").raise_for_status()
        server.http.delete("/sources/a").raise_for_status()
        server.wait_for_frames(server.add("a", "gate.mp4", model="b"), 30)
        assert sorted(map(cameras_in, workers)) == [["a", "d"], ["c"]]
        # As if a model's load held its GIL, for longer than a job would wait.
        workers[0].suspend()
        os.kill(server.process.pid, signal.SIGTERM)
        for worker in workers:
            worker.terminate()
        server.process.join(2)
        workers[0].resume()
        assert server.wait() == 0 and "did not stop" not in server.log
    whole = summary(out)
    assert whole["workers"] == {"count": 2, "deaths": 0} and whole["sources"].keys() == set("abcd")
    for name, own in whole["sources"].items():
        written = sum(len(records(path)) for path in out.glob(f"{name}.*Z.jsonl"))
        assert own["processed"] == written > 0 and own["status"] == "ok"


@pytest.mark.parametrize(("free_bytes", "workers"), [(80 * 2**30, 2), (2**30, 1)])
def test_a_gpu_gets_as_many_workers_as_fit(flags, tmp_path, free_bytes, workers):
    need(shutil.which("g++"), "emulation needs g++")
    constants = {
        "videoinfer.server.processes.default_count": two_workers,
        "videoinfer.devices._open_gpu": open_emulated,
        "videoinfer.util.process._PROGRAM": EMULATING.format(free_bytes) + process._PROGRAM,
    }
    flags += "--sources", tmp_path / "list.csv", "--device", "cuda", "--engine", "onnxruntime"
    environment = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with Server(tmp_path, *flags, constants=constants, environment=environment) as server:
        server.wait_for_frames("a", 1), server.wait_for_frames("b", 1)
        metrics = server.metrics()
        assert len([key for key in metrics if key[0] == "worker_up"]) == workers
        assert metrics["gpu_memory_bytes", "cuda:0"] == free_bytes
        assert ("Going on without a worker on cuda:0" in server.log) == (workers == 1)


def test_a_worker_that_cannot_write_ends_the_server(flags, tmp_path):
    with Server(tmp_path, *flags, "--out", tmp_path / "out", "--workers", 1) as server:
        [worker] = workers_of(server)
        worker.rlimit(psutil.RLIMIT_FSIZE, (6000, 6000))
        server.add("a", "gate.mp4", model="a")
        assert server.wait() == 1
        assert server.log.splitlines()[-1].startswith("error: cannot write")


def test_a_bad_model_is_told_once_and_no_camera_starts(flags, tmp_path):
    (tmp_path / "b/best.onnx").write_text("not a model")
    flags += "--sources", tmp_path / "list.csv", "--out", tmp_path / "out", "--port", 0
    outcome = command("serve", *flags, "--workers", 2)
    assert outcome.exit_code == 2 and outcome.stderr == command("serve", *flags).stderr
    assert not list(tmp_path.glob("out/*.jsonl"))
