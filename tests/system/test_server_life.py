"""Starting, stopping, failing, restarting and reloading."""

import contextlib
import importlib
import json
import os
import shutil
import signal
import socket
import stat
import time

import pytest

from tests.conftest import need
from tests.fakes.emulated_gpu import open_emulated
from tests.support.brokers import Mosquitto
from tests.support.jobs import command, records, summary
from tests.support.serving import Server, make_site, need_server
from tests.support.waiting import free_port, wait_for


@pytest.fixture
def flags(tmp_path, shapes_model):
    need_server()
    return make_site(tmp_path, shapes_model)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def refusal(*arguments):
    """The one message of a server that cannot start."""
    outcome = command("serve", "--port", 0, *arguments)
    assert outcome.exit_code == 2, outcome.output
    [message] = outcome.output.splitlines()
    return message


def test_mistakes_show_before_models_load(flags, tmp_path, monkeypatch):
    absent = "--model", tmp_path / "absent.onnx", "--device", "cpu"
    monkeypatch.delenv("VIDEOINFER_TOKEN", raising=False)
    assert "absent.onnx" in refusal(*absent)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal(*absent, "--port", taken.getsockname()[1])
    assert "VIDEOINFER_TOKEN" in refusal(*absent, "--host", "0.0.0.0")
    assert "VIDEOINFER_TOKEN" in refusal(*absent, "--host", "::", "--token", " ")
    assert "--host" in refusal(*absent, "--host", "a..b")
    assert "ASCII" in refusal(*absent, "--token", "pässword")
    assert "--files" in refusal(*absent, "--files", tmp_path / "graph.lua")
    assert "no video" in refusal(*absent, tmp_path / "absent.mp4")
    (tmp_path / "graph.lua").write_text("function graph(stream) stream:infr() end")
    assert "graph.lua:1" in refusal(*flags)
    monkeypatch.setattr(importlib.import_module("videoinfer.cli.serve"), "find_spec", lambda _: 0)
    assert "[server] extra" in refusal(*absent)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_flushes_everything(flags, tmp_path, out, number):
    with Mosquitto(tmp_path) as broker, broker.subscribe() as subscriber:
        arguments = tmp_path / "files", "--out", out, "--publish", broker.url("all")
        with Server(tmp_path, *flags, *arguments) as server:
            wait_for(lambda: server.metrics().get(("publisher_connected", broker.url("all"))))
            with (
                server.events() as events,
                server.connect("GET /results"),
                server.connect("POST /sources", "Content-Length: 9"),
            ):
                server.wait_for_frames("clip.mp4", 5)
                assert server.stop(number) == 0
                heard = [record for _, record in events]
        [file] = out.glob("clip.mp4.*Z.jsonl")
        written, report = records(file), summary(out)["sources"]["clip.mp4"]
        assert report["status"] == "ok" and report["processed"] == len(written)
        assert heard == written[-len(heard) :]
        subscriber.wait_for(len(written))
        published = subscriber.records()
        assert published[: len(written)] == written
        # Publishers come first, so they may also have a frame that was in flight at the signal.
        assert all(own["frame"] > written[-1]["frame"] for own in published[len(written) :])


def test_a_failed_write_ends_it(flags, tmp_path, out):
    import psutil

    with Server(tmp_path, *flags, "--out", out) as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (6000, 6000))
        server.add("a")
        assert server.wait() == 1
        [message] = [line for line in server.log.splitlines() if "error:" in line]
    assert message.startswith("error: cannot write") and "File too large" in message
    assert "the run failed" in summary(out)["sources"]["a"]["message"]


def test_health_is_false_while_results_are_stuck(flags, tmp_path, out):
    constants = {"videoinfer.server.shard.STUCK_SECONDS": 1}
    with Server(tmp_path, *flags, "--out", out, constants=constants) as server:
        wait_for(lambda: server.http.get("/healthz").status_code == 200)
        # Opening a pipe that nobody reads blocks, as a dead network disk does.
        for second in range(-1, 60):
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + second))
            with contextlib.suppress(FileExistsError):
                os.mkfifo(out / f"a.{stamp}.jsonl")
        server.add("a")
        answer = wait_for(lambda: (own := server.http.get("/healthz")).is_error and own, pause=0.1)
        assert (answer.status_code, answer.json()) == (503, {"ok": False})
        server.stop(signal.SIGKILL)


def test_the_list_survives_a_kill(flags, tmp_path, out):
    stored, clip = out / ".videoinfer" / "sources.json", tmp_path / "files" / "clip.mp4"
    url = f"rtsp://user:secret@127.0.0.1:{free_port()}/a"
    with Server(tmp_path, *flags, clip, "--out", out, "--rotate-seconds", 1) as server:
        server.add("gate/a", every=5, note="kept"), server.add("b", url), server.add("c")
        server.http.delete("/sources/c").raise_for_status()
        wait_for(lambda: len(list(out.glob("gate/a.*.jsonl"))) > 1)
        assert "another run is using" in refusal(*flags, "--out", out)
        job = command("run", clip, "--out", out, *flags[:2])
        assert job.exit_code == 2 and "another run is using" in job.output
        server.stop(signal.SIGKILL)
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600
    content = json.loads(stored.read_text())
    assert list(content.pop("names")) == ["clip.mp4"]
    assert content == {
        "format": 2,
        "sources": [
            {"url": "clip.mp4", "name": "gate/a", "params": {"every": 5, "note": "kept"}},
            {"url": url, "name": "b", "params": {}},
        ],
    }
    with Server(tmp_path, *flags, "--out", out) as server:
        assert list(server.sources()) == ["gate/a", "b"]
        with server.events() as events:
            assert next(events)[1]["events"] == [{"type": "tick", "note": "kept"}]


def store(out, *sources, format=1):
    (out / ".videoinfer").mkdir(parents=True, exist_ok=True)
    path = out / ".videoinfer" / "sources.json"
    path.write_text(json.dumps({"format": format, "sources": sources}))
    return path


def test_stored_sources_that_cannot_run_are_held(flags, tmp_path, out):
    clip = tmp_path / "files" / "clip.mp4"
    stored = store(
        out,
        {"url": "later.mp4", "name": "later.mp4"},
        {"url": "clip.mp4", "name": "refused", "params": {"every": 0}},
        {"url": "ftp://user:secret@127.0.0.1/", "name": "unwanted"},
        {"url": "clip.mp4", "name": "clip.mp4", "params": {"every": 7}},
    )

    def states():
        return {name: report["state"] == "held" for name, report in server.sources().items()}

    with Server(tmp_path, *flags, clip, "--out", out) as server:
        assert states() == {"clip.mp4": False, "later.mp4": True, "refused": True, "unwanted": True}
        assert server.sources()["refused"].keys() == server.sources()["clip.mp4"].keys()
        assert "graph.lua:4" in server.sources()["refused"]["message"]
        assert server.metrics()["source_state", "refused", "held"] == 1
        assert server.http.get("/sources/refused/snapshot.jpg").status_code == 503
        assert "secret" not in server.http.get("/sources").text + server.log
        again = server.http.post("/sources", json={"url": "clip.mp4", "name": "refused"})
        assert again.status_code == 409

        os.link(clip, clip.with_name("later.mp4"))
        assert server.add(None, "later.mp4", every=9) == "later~2.mp4"
        server.http.delete("/sources/unwanted").raise_for_status()
        server.http.post("/graph/reload").raise_for_status()
        server.wait_for_frames("later.mp4")
    names = [source["name"] for source in json.loads(stored.read_text())["sources"]]
    assert names == ["later.mp4", "refused", "clip.mp4", "later~2.mp4"]


def test_a_list_that_cannot_be_read_is_left_alone(flags, out):
    path = store(out, {"address": "from the future"}, format=3)
    assert "newer videoinfer" in refusal(*flags, "--out", out)
    path.write_text('{"format": 1, "sour')
    assert "damaged" in refusal(*flags, "--out", out)
    assert path.read_text() == '{"format": 1, "sour'


def test_a_change_that_cannot_be_stored_is_undone(flags, tmp_path, out):
    stored = out / ".videoinfer" / "sources.json"
    # Or it could find the list missing, fail to store it again, and stop.
    never = {"videoinfer.server.service._WATCH_SECONDS": 3600}
    with Server(tmp_path, *flags, "--out", out, constants=never) as server:
        server.add("a")
        stored.unlink()
        stored.mkdir()
        new = {"url": "clip.mp4", "name": "b"}
        assert server.http.post("/sources", json=new).status_code == 507
        assert server.http.delete("/sources/a").status_code == 507
        assert list(server.sources()) == ["a"]
        server.wait_for_frames("a")
        stored.rmdir()
        server.add("b")
        (out / "notes").write_text("")
        assert server.http.post("/sources", json=new | {"name": "notes/a"}).status_code == 422
    assert [source["name"] for source in json.loads(stored.read_text())["sources"]] == ["a", "b"]


def test_a_jobs_summary_is_kept(flags, tmp_path, out):
    assert command("run", tmp_path / "files", "--out", out, *flags[:2]).exit_code == 0
    before = summary(out)
    with Server(tmp_path, *flags, "--out", out) as server:
        server.wait_for_frames(server.add("a"))
    assert summary(out) == before
    assert list(json.loads((out / "serve-summary.json").read_text())["sources"]) == ["a"]

    (tmp_path / "summary.json").write_text("someone else's")
    assert "no record of what made it" in refusal(*flags, "--out", tmp_path)


def test_reloading(flags, tmp_path):
    script, plugin = tmp_path / "graph.lua", tmp_path / "plugins" / "plugin.py"
    text = script.read_text()
    plugin.parent.mkdir()
    plugin.write_text("def mark(frame):\n    frame.emit('first')\n")

    def graph():
        return server.http.get("/wall/state").json()["graph"]

    def wait_for_event(kind):
        with server.events(events="true") as events:
            return next(record for _, record in events if record["events"][0]["type"] == kind)

    with Server(tmp_path, *flags, "--plugin", plugin) as server:
        server.add("a")
        assert server.http.post("/graph/reload").json() == {"revision": 1}
        script.write_text(text.replace("tick", "in-place"))
        assert wait_for_event("in-place")["revision"] == 2

        for broken, complaint in [("", "must define"), (text[:-20], "graph.lua:")]:
            before = graph()["error"]
            script.write_text(broken)
            wait_for(lambda before=before: graph()["error"] != before)
            response = server.http.post("/graph/reload")
            assert response.status_code == 422 and complaint in response.json()["detail"]
            assert graph()["error"] == response.json()["detail"] and graph()["error"] in server.log
        assert server.metrics()["graph_reload_failed",] == 1
        assert wait_for_event("in-place")["revision"] == 2

        # As an editor does that first moves the old file aside.
        script.rename(tmp_path / "graph.lua~")
        wait_for(lambda: "cannot read" in graph()["error"])
        (tmp_path / "new").write_text(text.replace(":rule(", ':rule("mark"):rule('))
        (tmp_path / "new").rename(script)
        assert wait_for_event("first")["revision"] == 3 and graph()["error"] is None

        plugin.write_text("def mark(frame:\n")
        wait_for(lambda: "SyntaxError" in (graph()["error"] or ""))
        plugin.write_text("def mark(frame):\n    frame.emit('second')\n")
        assert wait_for_event("second")["revision"] == 4


def test_a_script_that_needs_params_starts_with_no_source(flags, tmp_path):
    script = tmp_path / "graph.lua"
    script.write_text(script.read_text().replace(" or 1", " + 0"))
    with Server(tmp_path, *flags) as server:
        assert "graph.lua:4" in server.log
        assert server.http.post("/graph/reload").json() == {"revision": 1}
        assert server.http.post("/sources", json={"url": "clip.mp4"}).status_code == 422
        server.wait_for_frames(server.add("a", every=2))


def test_a_reload_that_hangs_holds_up_neither_removal_nor_the_end(flags, tmp_path, out):
    plugin, began = tmp_path / "plugin.py", tmp_path / "began"
    plugin.write_text("")
    with Server(tmp_path, *flags, "--plugin", plugin, "--out", out) as server:
        server.add("a"), server.add("b")
        plugin.write_text(f"open({str(began)!r}, 'w'); import time; time.sleep(3600)")
        wait_for(began.exists)
        assert server.http.delete("/sources/b").status_code == 204
        server.wait_for_frames("a")
        assert server.stop() == 0
    assert summary(out)["sources"]["a"]["status"] == "ok"


def test_on_an_emulated_gpu(flags, tmp_path):
    need(shutil.which("g++"), "emulation needs g++")
    flags += "--device", "cuda", "--engine", "onnxruntime"
    constants = {"videoinfer.devices._open_gpu": open_emulated}
    with Server(tmp_path, *flags, constants=constants) as server:
        server.wait_for_frames(server.add("a", every=5))
        shot = wait_for(
            lambda: (own := server.http.get("/sources/a/snapshot.jpg")).is_success and own
        )
        assert server.http.post("/models/shapes/infer", content=shot.content).json()["width"] == 320
        metrics = server.metrics()
    assert metrics["gpu_memory_used_bytes", "cuda:0"] == 10**9
    assert metrics["gpu_memory_bytes", "cuda:0"] == 8 * 10**9


def no_room(*_):
    raise MemoryError("the GPU has no room")


def test_running_out_of_memory_ends_it(flags, tmp_path):
    constants = {"videoinfer.runtime.live_source.LiveBatch": no_room}
    with Server(tmp_path, *flags, tmp_path / "files", constants=constants) as server:
        assert server.wait() == 1
        [message] = [line for line in server.log.splitlines() if "error:" in line]
    assert message.startswith("error: memory ran out (the GPU has no room)")
