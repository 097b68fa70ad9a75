"""A site of two cameras with a model each, and what any server must do with it."""

import base64
import io
import os
import shutil
import signal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.clips import Clip
from tests.support.jobs import records, summary
from tests.support.serving import Server
from tests.support.waiting import wait_for

# The rectangle passes the line once in each loop.
GATE = Clip(frames=30, b_frames=0)
SCRIPT = """function graph(stream)
  local model = vi.model { file = stream.params.model .. "/best.onnx", size = 160 }
  local found = stream:infer(model):track()
  found:line { name = "gate", points = { { 0.35, 1 }, { 0.35, 0 } } }
  found:drawn()
  found:rule("sign")
  %s
end"""
PLUGIN = """
import os
def sign(frame):
    frame.emit("signed", pid=os.getpid())
"""


def write_site(folder, model):
    """Gives the flags for a server of the cameras a and b."""
    for name in "ab":
        (folder / name).mkdir()
        shutil.copy(model, folder / name / "best.onnx")
    (folder / "graph.lua").write_text(SCRIPT % "")
    (folder / "plugin.py").write_text(PLUGIN)
    GATE.write(folder / "files/gate.mp4")
    (folder / "list.csv").write_text("url,name,model\nfiles/gate.mp4,a,a\nfiles/gate.mp4,b,b\n")
    graph = "--graph", folder / "graph.lua", "--plugin", folder / "plugin.py", "--device", "cpu"
    return *graph, "--sources", folder / "list.csv", "--files", folder / "files"


def next_record(server, name, wanted=lambda record: True):
    with server.events(source=name) as events:
        return next(record for _, record in events if wanted(record))


def process_of(server, name):
    return next(e["pid"] for e in next_record(server, name)["events"] if e["type"] == "signed")


def snapshot(server, name):
    path = f"/sources/{name}/snapshot.jpg"
    return wait_for(lambda: (own := server.http.get(path)).is_success and own).content


def crossings(server, name):
    return server.sources()[name].get("lines", {}).get("gate", {}).get("in", 0)


def ids_in(record):
    return {found["track_id"] for found in record["objects"] if "track_id" in found}


def answers_of(server):
    """Whatever does not depend on timing, from each route."""
    from PIL import Image

    http, answers, image = server.http, {}, io.BytesIO()
    Image.fromarray(GATE.shown(3)).save(image, "PNG")
    for name in "ab":
        record = next_record(server, name, lambda record: record["frame"] % GATE.frames == 10)
        answers[name] = (
            record.keys(),
            [(o["model"], o["label"], o["box"]) for o in record["objects"]],
        )
        answers[name, "snapshot"] = Image.open(io.BytesIO(snapshot(server, name))).size
    for model in ("a-best", "b-best", "best"):
        for content in (image.getvalue(), b"text"):
            answer = http.post(f"/models/{model}/infer", content=content)
            answers[model, len(content)] = answer.status_code, answer.json()
            data = [base64.b64encode(content).decode()]
            tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
            answer = http.post(f"/v2/models/{model}/infer", json={"inputs": [tensor]})
            answers[model, len(content), "v2"] = answer.status_code, answer.json()
    for body in ({"name": "a"}, {"name": "c"}, {"name": "c", "params": {"model": "none"}}):
        answer = http.post("/sources", json=body | {"url": "gate.mp4"})
        answers[str(body)] = answer.status_code, answer.json()["detail"][:30]
    state, metrics = http.get("/wall/state?source=b").json(), server.metrics()
    answers["page"] = state["graph"], state["device"], state["events"][0].keys()
    answers["sources"] = [(n, own["state"], own.keys()) for n, own in server.sources().items()]
    answers["metrics"] = {key for key in metrics if not key[0].startswith(("worker_", "disk_"))}
    models = http.get("/models").json()
    answers["models"] = {name: (own["labels"], own["input_size"]) for name, own in models.items()}
    answers["health"] = http.get("/healthz").json()
    return answers


@cache
def _answers_of_one_process(model):
    with (
        TemporaryDirectory() as folder,
        Server(Path(folder), *write_site(Path(folder), model)) as server,
    ):
        return answers_of(server)


def check_two_workers(folder, model, *flags, environment=None):
    """They answer as one process does, reload together, and go on after one is killed."""
    expected = _answers_of_one_process(model)
    out, script = folder / "out", folder / "graph.lua"
    flags = *write_site(folder, model), *flags, "--out", out
    with Server(folder, *flags, environment=environment) as server:
        assert answers_of(server) == expected
        processes = {name: process_of(server, name) for name in "ab"}
        assert len({server.process.pid, *processes.values()}) == 3

        # Only one of the workers can find this out.
        (folder / "b/best.onnx").write_text("not a model")
        refusal = server.http.post("/graph/reload")
        assert refusal.status_code == 422 and "best.onnx" in refusal.json()["detail"]
        assert [next_record(server, name).get("revision") for name in "ab"] == [None, None]
        shutil.copy(model, folder / "b/best.onnx")
        assert server.http.post("/graph/reload").json() == {"revision": 1}

        zone = {"kind": "zone", "name": "all", "points": [[0, 0], [1, 0], [1, 1], [0, 1]]}
        server.http.patch("/sources/a", json={"drawings": [zone]}).raise_for_status()
        shutil.copy(folder / "files/gate.mp4", folder / "files/copy.mp4")
        moved = server.http.patch("/sources/b", json={"url": "copy.mp4"}).json()
        assert moved["url"].endswith("copy.mp4") and moved["processed"]

        # The replacement must run the graph that the other has, and not these.
        script.write_text("function graph(")
        (folder / "plugin.py").write_text("raise SystemExit")
        wait_for(lambda: server.metrics()["graph_reload_failed",])
        before = wait_for(lambda: crossings(server, "a"), pause=0.05)
        server.wait_for_frames("a", 20)
        snapshot(server, "a")
        images = server.metrics()["model_images_total", "a-best"]
        os.kill(processes["a"], signal.SIGKILL)
        down = wait_for(lambda: (own := server.sources())["a"]["state"] != "running" and own)
        assert down["a"]["state"] == "reconnecting" and "its worker died" in down["a"]["message"]
        assert down["b"]["state"] == "running" and server.http.get("/healthz").is_success
        assert server.http.get("/sources/a/snapshot.jpg").is_success
        wait_for(lambda: server.sources()["a"]["state"] == "running", pause=0.05)
        assert crossings(server, "a") >= before
        assert [next_record(server, name)["revision"] for name in "ab"] == [1, 1]
        next_record(server, "a", lambda own: "enter" in (e["type"] for e in own["events"]))
        assert process_of(server, "a") != processes["a"]
        assert process_of(server, "b") == processes["b"]
        wait_for(lambda: crossings(server, "a") > down["a"]["lines"]["gate"]["in"], pause=0.05)
        assert server.metrics()["model_images_total", "a-best"] > images
        assert server.stop() == 0
    whole, files = summary(out), [records(path) for path in sorted(out.glob("a.*Z.jsonl"))]
    assert whole["workers"] == {"count": 2, "deaths": 1} and list(whole["sources"]) == ["a", "b"]
    assert whole["sources"]["a"]["processed"] == sum(map(len, files))
    assert {own["status"] for own in whole["sources"].values()} == {"ok"}
    first, second = (set().union(*map(ids_in, lines)) for lines in files)
    assert max(first) < min(second)
    events = [event for lines in files for line in lines for event in line["events"]]
    counts = [event["count"] for event in events if event["type"] == "cross"]
    assert counts == list(range(1, whole["sources"]["a"]["lines"]["gate"]["in"] + 1))
