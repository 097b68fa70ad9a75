"""The alerts guide's commands, with real cameras, brokers and receivers that come and go."""

import json
import os
import signal
from itertools import pairwise
from pathlib import Path

import pytest

import videoinfer as vi
from tests.support.brokers import Mosquitto, Receiver
from tests.support.cameras import LOOP, Camera, MediaMtx, frame_index
from tests.support.jobs import command, records, start_command, summary
from tests.support.serving import Server
from tests.support.waiting import wait_for
from tests.system.test_manual import code_blocks, commands_in
from tests.system.test_server_page import browser  # noqa: F401

pytestmark = pytest.mark.timeout(400)

GUIDE = (Path(__file__).parents[2] / "docs/guides/alerts.md").read_text()
BEFORE, AFTER = 1, 0.6
# Plays a clip to its end. Gives its length, and the rectangle's edges at each of these times.
PLAY = """async ([path, times]) => {
  const video = document.createElement("video");
  const next = (name) => new Promise((resolve, reject) => {
    video.addEventListener(name, resolve, { once: true });
    video.onerror = () => reject(new Error(`${path}: ${video.error.message}`));
  });
  const file = await (await fetch(`/files/${path}`)).blob();
  Object.assign(video, { src: URL.createObjectURL(file), muted: true });
  await next("loadeddata");
  video.playbackRate = 16;
  await Promise.all([next("ended"), video.play()]);
  const { videoWidth: width, videoHeight: height } = video;
  const canvas = new OffscreenCanvas(width, height).getContext("2d");
  const edges = [];
  for (const time of times) {
    video.currentTime = time + 0.02;
    await next("seeked");
    // On a busy machine, the picture follows the event.
    for (let tries = 0, isThere = false; !isThere && tries < 500; tries++) {
      const frame = new VideoFrame(video);
      isThere = Math.abs(frame.timestamp / 1e6 - time) < 0.1;
      canvas.drawImage(frame, 0, 0);
      frame.close();
      await new Promise((resolve) => setTimeout(resolve, 20));
    }
    const row = canvas.getImageData(0, Math.round(height * 0.3), width, 1).data;
    const red = [...Array(width).keys()].filter((x) => row[4 * x] - row[4 * x + 1] > 90);
    edges.push([red[0], 0, red.at(-1) + 1]);
  }
  return [video.duration, edges];
}"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


@pytest.fixture(scope="module")
def compiled(shapes_model, tmp_path_factory):
    """With a cold cache on a busy machine, a server would compile for longer than tests wait."""

    def graph(stream):
        tracks = stream.infer(vi.model(shapes_model, size=96)).track()
        tracks.zone(name="all", points=[[0, 0], [1, 0], [1, 1]])

    with vi.Pipeline(vi.Graph(graph), device="cpu") as pipeline:
        pipeline.add_source(LOOP.write(tmp_path_factory.mktemp("warm") / "a.mp4"))
        list(pipeline)


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(old, str(new))
    return text


def written(out):
    """The records of each run and hour, without a line that a kill has cut."""
    texts = (path.read_text() for path in sorted(out.glob("*Z.jsonl")))
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def alerts_in(lines):
    """By id and in order, each with its record. A repeat must say the same."""
    found = {}
    for record in lines:
        for event in record.get("events", ()):
            if event["type"] == "linger":
                alert = event, {**record, "events": None}
                assert found.setdefault(event["event_id"], alert) == alert
    return found


def wait_for_alerts(out, more):
    enough = len(alerts_in(written(out))) + more
    wait_for(lambda: len(alerts_in(written(out))) >= enough, 120, pause=0.2)


def check_delivered(out, subscriber):
    """A kill may have kept one out of the results that was already on its way."""
    stored = alerts_in(written(out))
    wait_for(lambda: stored.keys() <= alerts_in(subscriber.records()).keys(), pause=0.1)
    arrived = alerts_in(subscriber.records())
    assert [item for item in arrived.items() if item[0] in stored] == list(stored.items())


def check_clip(page, event, record, lines):
    """It shows the right frames, for as long around the event as the camera was watched."""
    at, moment, middle = lines.index(record), record["time"], event["clip_seconds"]
    steps = [b["time"] - a["time"] for a, b in pairwise(lines)]
    breaks = [place for place, step in enumerate(steps) if not 0 < step < 0.5]
    first = max((place + 1 for place in breaks if place < at), default=0)
    last = min((place for place in breaks if place >= at), default=len(lines) - 1)
    before = BEFORE if lines[first]["time"] <= moment - BEFORE else 0
    # A kill also takes what had yet to be written.
    after = AFTER if lines[last]["time"] >= moment + AFTER + 1.5 else 0
    offsets = [-before, 0, after]
    length, edges = page.evaluate(PLAY, [event["clip"], [middle + own for own in offsets]])
    assert middle >= before - 0.001 and length >= middle + after
    [box] = [own["box"] for own in record["objects"] if own.get("track_id") == event["track_id"]]
    for offset, shown in zip(offsets, edges, strict=True):
        late = frame_index(LOOP, shown) - frame_index(LOOP, box) - round(offset * 25)
        assert (late + 1) % LOOP.frames <= 2, (event, offset, late)
    return before and after


@pytest.mark.usefixtures("compiled")
def test_every_alert_arrives_with_its_clip(browser, tmp_path, out, shapes_model):  # noqa: F811
    def serve():
        return Server(tmp_path, *arguments[1:], "--device", "cpu")

    def stored(server):
        return [n for key, n in server.metrics().items() if key[0] == "publisher_stored"]

    with (
        Mosquitto(tmp_path) as broker,
        broker.subscribe() as subscriber,
        Receiver() as receiver,
        MediaMtx() as relay,
        Camera(relay.url("gate")) as camera,
    ):
        changes = {
            '"yolov8n.onnx"': f"vi.model {{ file = [[{shapes_model}]], size = 160 }}",
            '"person"': '"rectangle"',
            "linger_seconds = 30": "linger_seconds = 0.4",
            "before_seconds = 10": f"before_seconds = {BEFORE}",
            "after_seconds = 5": f"after_seconds = {AFTER}",
            "https://receiver/": receiver.url(""),
            "mqtt://broker/": broker.url(),
            "rtsp://camera/1": camera.url,
            "alerts.lua": tmp_path / "alerts.lua",
        }
        (tmp_path / "alerts.lua").write_text(replaced(code_blocks(GUIDE, "lua")[0], changes))
        arguments = [out if x == "results" else replaced(x, changes) for x in commands_in(GUIDE)[0]]
        with serve() as server:
            wait_for_alerts(out, 1)
            receiver.stop()
            wait_for_alerts(out, 1)
            broker.stop()
            wait_for_alerts(out, 2)
            wait_for(lambda: min(stored(server)) >= 1, pause=0.1)
            server.stop(signal.SIGKILL)
        with serve() as server:
            wait_for_alerts(out, 1)
            broker.start()
            camera.kill()
            relay.__exit__()
            wait_for(lambda: "reconnecting" in str(server.sources()), pause=0.1)
            relay.__enter__()
            camera.start()
            wait_for_alerts(out, 1)
            receiver.start()
            wait_for_alerts(out, 3)
            server.clear()
            wait_for(lambda: not any(stored(server)), pause=0.1)

            lines = [{**record, "events": None} for record in written(out)]
            alerts, page = alerts_in(written(out)), browser.new_page()
            page.goto(server.url)
            are_whole = [check_clip(page, *alert, lines) for alert in alerts.values()]
            assert len(alerts) >= 9 and any(are_whole)
            for event, _ in alerts.values():
                assert event.keys() == json.loads(code_blocks(GUIDE, "json")[0]).keys()
                assert server.http.get(f"/files/{event['crop']}").content[:2] == b"\xff\xd8"
            listed = server.http.get("/events", params={"type": "linger"}).json()["events"]
            assert [event["event_id"] for event in listed] == list(alerts)[::-1]
        check_delivered(out, subscriber)
        check_delivered(out, receiver)
    assert {headers["authorization"] for _, headers in receiver.requests} == {"Bearer TOKEN"}
    assert not [path for path in (out / ".videoinfer/spool").rglob("*") if path.is_file()]


@pytest.mark.usefixtures("compiled")
def test_a_drawn_zone_s_alerts_outlast_a_worker(tmp_path, out, shapes_model):
    import psutil

    def totals():
        return next(n for key, n in server.metrics().items() if key[0] == "publisher_stored")

    receiver = Receiver()
    changes = {
        "yolov8n.onnx": shapes_model,
        "https://receiver/": receiver.url("hunter2/"),
        "rtsp://camera/1": LOOP.write(tmp_path / "gate.mp4"),
    }
    arguments = [out if x == "results" else replaced(x, changes) for x in commands_in(GUIDE)[1]]
    points = [[0.2, 0.3], [0.8, 0.3], [0.8, 0.5], [0.2, 0.5]]
    zone = {"kind": "zone", "name": "door", "points": points, "linger_seconds": 0.4}
    with Server(tmp_path, *arguments[1:], "--device", "cpu", "--workers", 1) as server:
        server.http.patch("/sources/gate.mp4", json={"drawings": [zone]}).raise_for_status()
        wait_for_alerts(out, 2)
        for child in psutil.Process(server.process.pid).children():
            os.kill(child.pid, signal.SIGKILL)
        wait_for_alerts(out, 1)
        wait_for(lambda: totals() >= 3, pause=0.1)
        with receiver:
            server.clear()
            wait_for(lambda: not totals(), pause=0.1)
        shown = server.http.get("/metrics").text + server.log
    check_delivered(out, receiver)
    [counts] = summary(out)["publishers"].values()
    assert counts["sent"] == counts["delivered"] == len(receiver.messages)
    assert "hunter2" not in shown + json.dumps(summary(out))


def ticking(video, model, out, receiver):
    """A job in which every frame has an event."""
    (script := out.with_name("tick.lua")).write_text(f"""function graph(stream)
        stream:infer(vi.model {{ file = [[{model}]], size = 96 }})
              :rule(function(frame) frame:emit("tick") end) end""")
    arguments = "run", video, "--graph", script, "--out", out, "--device", "cpu"
    return *arguments, "--publish", receiver.url()


def test_a_file_job_repeats_its_ids_until_it_is_overwritten(out, shapes_model, videos):
    def ids():
        found = [record["events"][0]["event_id"] for record in receiver.records()]
        receiver.messages.clear()
        return found

    with Receiver() as receiver:
        arguments = ticking(videos.folder / "a.mp4", shapes_model, out, receiver)
        receiver.answer = lambda request: (503, {})
        job = start_command(*arguments, checkpoint_seconds=0)
        try:
            wait_for(lambda: len(list(out.glob(".videoinfer/spool/*/*/0*"))) == 40)
        finally:
            job.kill()
            job.join()
        receiver.answer = lambda request: (401, {})
        refused = command(*arguments)
        assert refused.exit_code == 1 and "80 waiting on disk" in refused.stdout
        receiver.answer = lambda request: (204, {})
        # The file is finished, and the token is corrected.
        arguments = *arguments[:-1], f"{receiver.url()}#header=X-Token:right"
        assert command(*arguments).exit_code == 0
        first, results = ids(), records(out / "a.mp4.jsonl")
        assert first[:40] == first[40:] and len(set(first)) == 40
        assert command(*arguments, "--overwrite").exit_code == 0
        assert len({*ids(), *first}) == 80 and records(out / "a.mp4.jsonl") == results


@pytest.mark.parametrize(("status", "exit_code"), [(503, 0), (401, 1)])
def test_a_camera_s_job_fails_only_if_it_is_refused(
    tmp_path, out, shapes_model, monkeypatch, status, exit_code
):
    monkeypatch.setattr("videoinfer.runtime.core.PUBLISH_SECONDS", 0)
    with Receiver() as receiver:
        receiver.answer = lambda request: (status, {})
        arguments = ticking(LOOP.write(tmp_path / "a.mp4"), shapes_model, out, receiver)
        outcome = command(*arguments, "--pace", "once")
    assert outcome.exit_code == exit_code and "waiting on disk" in outcome.stdout
    assert "no source has" not in outcome.stderr
