"""Cameras whose ids and totals outlast restarts, crashes and the deletion of their folder."""

import itertools
import json
import shutil
import signal
import time

import pytest

import videoinfer as vi
from tests.support.cameras import Camera, MediaMtx
from tests.support.clips import Clip
from tests.support.jobs import command, records, summary
from tests.support.patience import be_patient
from tests.support.serving import TOKEN, Server, need_server
from tests.support.waiting import wait_for
from tests.system.test_workers import workers_here

# The rectangle passes the line and the zone once, and the patch stays out of both.
GATE = Clip(frames=30, b_frames=0)
SCRIPT = """function graph(stream)
  local found = stream:infer(vi.model { file = "shapes.onnx", size = 160 }):track()
  found:line { name = "gate", points = { { 0.35, 1 }, { 0.35, 0 } } }
  found:zone { name = "bay", points = { { 0.3, 0 }, { 0.4, 0 }, { 0.4, 0.5 }, { 0.3, 0.5 } } }
  %s
end"""
# A server that is held up would otherwise drop the frames of the one crossing.
PATIENT = {}
be_patient(lambda module, name, value: PATIENT.update({f"{module.__name__}.{name}": value}))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def flags(tmp_path, shapes_model, out):
    need_server()
    shutil.copy(shapes_model, tmp_path / "shapes.onnx")
    (tmp_path / "graph.lua").write_text(SCRIPT % "")
    GATE.write(tmp_path / "files/gate.mp4")
    return "--graph", tmp_path / "graph.lua", "--out", out, "--device", "cpu", "--pace", "once"


def stored(out, name="gate.mp4"):
    return [records(path) for path in sorted(out.glob(f"{name}.*Z.jsonl"))]


def ids_in(lines):
    return {found.get("track_id") for line in lines for found in line["objects"]} - {None}


def events_in(files, kind):
    lines = itertools.chain(*files)
    return [e for line in lines for e in line.get("events", ()) if e["type"] == kind]


def assert_no_id_is_reused(files):
    ids = [track for lines in files for track in ids_in(lines)]
    assert len(ids) == len(set(ids)) >= 2 * len(files)


def play(server, name="gate.mp4"):
    server.add(name, "gate.mp4")
    wait_for(lambda: server.sources()[name]["state"] == "ended", pause=0.05)
    return server.sources()[name]


def test_ids_and_totals_outlast_a_kill_a_stop_and_a_removal(flags, tmp_path, out):
    flags += "--files", tmp_path / "files"
    with Server(tmp_path, *flags, constants=PATIENT) as server:
        processed = play(server)["processed"]
        wait_for(lambda: sum(map(len, stored(out))) == processed)
        (out / ".videoinfer/sources.json").write_text('{"format": 1, "sources": []}')
        server.stop(signal.SIGKILL)
    with Server(tmp_path, *flags, constants=PATIENT) as server:
        for total in (2, 3):
            assert play(server)["lines"]["gate"] == {"in": total, "out": 0}
            metrics = server.metrics()
            assert metrics["zone_entries_total", "gate.mp4", "bay"] == total
            # Prometheus would take what earlier runs had counted for a sudden rise.
            assert 0 < metrics["source_frames_total", "processed", "gate.mp4"] <= GATE.frames
            server.clear()
    with Server(tmp_path, *flags, constants=PATIENT) as server:
        play(server, "other")
    files, reports = stored(out), summary(out)["sources"]
    assert_no_id_is_reused(files)
    assert [event["count"] for event in events_in(files, "cross")] == [1, 2, 3]
    assert reports["gate.mp4"]["processed"] == sum(map(len, files))
    assert (reports["gate.mp4"]["status"], reports["gate.mp4"]["state"]) == ("ok", "ended")
    assert [own["lines"]["gate"]["in"] for own in reports.values()] == [1, 3]
    zone, stays = reports["gate.mp4"]["zones"]["bay"], events_in(files, "leave")
    assert zone["dwell_seconds"] == pytest.approx(sum(e["dwell_seconds"] for e in stays), abs=0.01)


def test_results_without_a_history_are_gone_on_from(flags, tmp_path, out, patient):
    """As the first release left them."""
    for total in (1, 2):
        assert command("run", tmp_path / "files", *flags).exit_code == 0
        assert summary(out)["sources"]["gate.mp4"]["zones"]["bay"]["entered"] == total
        shutil.rmtree(out / ".videoinfer/cameras")
    assert_no_id_is_reused(stored(out))


def test_a_line_that_has_moved_counts_from_nothing(flags, tmp_path, out, patient):
    command("run", tmp_path / "files", *flags)
    (tmp_path / "graph.lua").write_text(SCRIPT.replace("0.35", "0.36") % "")
    command("run", tmp_path / "files", *flags)
    report = summary(out)["sources"]["gate.mp4"]
    assert (report["lines"]["gate"]["in"], report["zones"]["bay"]["entered"]) == (1, 2)


def test_a_history_of_a_later_format_is_refused(flags, tmp_path, out):
    command("run", tmp_path / "files", *flags)
    [path] = out.glob(".videoinfer/cameras/*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    outcome = command("run", tmp_path / "files", *flags)
    assert outcome.exit_code == 2 and "newer videoinfer" in outcome.stderr


def test_ids_and_totals_outlast_a_worker(flags, tmp_path, out):
    (tmp_path / "graph.lua").write_text(SCRIPT % 'found:rule("die")')
    (tmp_path / "plugin.py").write_text(f"""
import os, pathlib, time
def die(frame):
    out = pathlib.Path({str(out)!r})
    if frame.frame >= 27 and not (out / "died").exists():
        (out / "died").touch()
        time.sleep(1.5)
        os.kill(os.getpid(), 9)
""")
    command("run", tmp_path / "files", *flags, "--plugin", tmp_path / "plugin.py", "--workers", 1)
    files, ours = stored(out), summary(out)
    assert ours["workers"]["deaths"] == 1
    assert_no_id_is_reused(files)
    assert [event["count"] for event in events_in(files, "cross")] == [1, 2]
    assert ours["sources"]["gate.mp4"]["lines"]["gate"]["in"] == 2
    assert ours["sources"]["gate.mp4"]["processed"] == ours["processed"] == sum(map(len, files))


def test_ids_outlast_a_worker_in_python(shapes_model):
    with MediaMtx() as server, Camera(server.url("gate")) as camera:
        model = vi.model(shapes_model, size=160)
        results = vi.run(camera.url, model=model, track=True, device="cpu", workers=1)
        before = {track for r in itertools.islice(results, 5) for track in r.objects.tracker_id}
        [worker] = workers_here()
        worker.kill()
        killed_at = time.time() + 0.1
        first_after = next(r for r in results if r.wall_time > killed_at and len(r.objects))
        results.close()
    assert max(before) >= 1 and not before & set(first_after.objects.tracker_id) - {-1}


def test_the_join_of_a_looping_file_crosses_no_line(flags, tmp_path, patient):
    with vi.Pipeline(vi.Graph.from_lua(tmp_path / "graph.lua"), device="cpu") as pipeline:
        pipeline.add_source(tmp_path / "files/gate.mp4", pace="loop")
        results = list(itertools.takewhile(lambda r: r.frame < 2 * GATE.frames, pipeline))
    crossings = [e["direction"] for r in results for e in r.events if e["type"] == "cross"]
    assert crossings == ["in", "in"]
    assert len({track for r in results for track in r.objects.tracker_id}) == 4


def test_a_deleted_folder_is_made_again(flags, tmp_path, out):
    flags += "--files", tmp_path / "files", "--pace", "loop", "--video"
    with Server(tmp_path, *flags, constants=PATIENT) as server:
        server.add("gate.mp4", "gate.mp4")
        wait_for(lambda: events_in(stored(out), "cross"), pause=0.05)
        old = ids_in(stored(out)[0])
        out.rename(tmp_path / "deleted")
        shutil.rmtree(tmp_path / "deleted", ignore_errors=True)
        wait_for(lambda: any(stored(out)) and (out / ".videoinfer/sources.json").exists())
        wait_for(lambda: any(out.glob("*.annotated.mp4")))
        assert "another run is using" in command("run", tmp_path / "files", *flags[:6]).stderr
    with Server(tmp_path, *flags, constants=PATIENT) as server:
        assert server.sources()["gate.mp4"]["lines"]["gate"]["in"] >= 1
        with server.events() as events:
            assert min(ids_in([next(events)[1]])) > max(old)


def test_a_reload_that_fails_on_every_frame_is_rolled_back(flags, tmp_path):
    script = tmp_path / "graph.lua"
    with Server(tmp_path, *flags, tmp_path / "files", "--pace", "loop") as server:
        wait_for(lambda: server.sources()["gate.mp4"].get("lines", {}).get("gate", {}).get("in"))
        broken = SCRIPT % "found:rule(function(frame) return frame.objcts end)"
        script.write_text(broken.replace('"gate"', '"renamed"'))
        wait_for(lambda: server.metrics()["graph_reload_failed",], pause=0.1)
        error = server.http.get("/wall/state").json()["graph"]["error"]
        assert "graph.lua:5" in error and "objcts" in error and error in server.log
        server.wait_for_frames("gate.mp4")
        report = server.sources()["gate.mp4"]
        assert report["message"] is None and report["lines"]["gate"]["in"] >= 1

        script.write_text(SCRIPT % "found:rule(function(frame) assert(frame.frame % 2 == 0) end)")
        wait_for(lambda: server.metrics()["graph_revision",] == 3, pause=0.1)
        server.wait_for_frames("gate.mp4", 25)
        assert server.metrics()["graph_revision",] == 3


def test_an_empty_scene_does_not_save_a_rule_that_fails_on_every_object(flags, tmp_path):
    broken = """local n = 0
      found:rule(function(frame)
        n = n + 1
        for _, object in ipairs(frame.objects) do
          if n < 5 then object:drop() else print(object.lable) end
        end
      end)"""
    with Server(tmp_path, *flags, tmp_path / "files", "--pace", "loop") as server:
        server.wait_for_frames("gate.mp4")
        (tmp_path / "graph.lua").write_text(SCRIPT % broken)
        wait_for(lambda: server.metrics()["graph_reload_failed",], pause=0.1)
        assert server.metrics()["graph_revision",] == 2 and "lable" in server.log


def test_past_events_and_their_crops_outlast_a_kill_and_a_removal(flags, tmp_path, out):
    def crossings():
        return server.http.get("/events?type=cross").raise_for_status().json()["events"]

    (tmp_path / "graph.lua").write_text(SCRIPT % "stream:crops()")
    flags += "--files", tmp_path / "files"
    with Server(tmp_path, *flags, "--workers", 1) as server:
        play(server, "gate/north")
        [event] = wait_for(crossings, pause=0.05)
        server.clear()
        server.stop(signal.SIGKILL)
    with Server(tmp_path, *flags, token=TOKEN) as server:
        assert wait_for(crossings) == [event] and event["source"] == "gate/north"
        crop = server.http.get(f"/files/{event['crop']}")
        assert crop.content == (out / event["crop"]).read_bytes()
        assert crop.headers["x-content-type-options"] == "nosniff"
        for path in ("/events", f"/files/{event['crop']}"):
            assert server.http.get(path, headers={"authorization": "Bearer no"}).status_code == 401
        # Unlike httpx, this leaves the dots in the path.
        climb = f"GET /files/../out/{event['crop']}", f"Authorization: Bearer {TOKEN}"
        with server.connect(*climb) as connection:
            assert b" 404 " in connection.recv(20)


def test_a_server_with_no_folder_gives_its_recent_events(flags, tmp_path):
    with Server(tmp_path, *flags[:2], *flags[4:], "--files", tmp_path / "files") as server:
        play(server)
        first = server.http.get("/events?limit=2").json()
        rest = server.http.get("/events", params={"cursor": first["next"]}).json()
        events = first["events"] + rest["events"]
        assert [event["type"] for event in events] == ["leave", "cross", "enter"]
        assert server.http.get("/events?type=cross").json() == {"events": events[1:2], "next": None}
        assert server.http.get("/files/a.crops/20260101T000000Z-0-0.jpg").status_code == 404
