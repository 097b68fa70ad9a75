"""Sources that are changed while a server runs, over HTTP and in its list."""

import json
import os
import signal
from urllib.parse import quote

import pytest

from tests.support.cameras import PASSWORD, Camera, MediaMtx
from tests.support.jobs import records
from tests.support.serving import Server, need_server
from tests.support.sharded import GATE, crossings, ids_in, next_record, process_of, write_site
from tests.support.waiting import wait_for
from videoinfer.sinks.history import IDS_PER_TRACKER, CameraHistory, store_history
from videoinfer.sinks.output_dir import OutputDir

LINE = {"kind": "line", "name": "drawn", "points": [[0.4, 1], [0.4, 0]]}


@pytest.fixture
def flags(tmp_path, shapes_model):
    need_server()
    flags = write_site(tmp_path, shapes_model)
    script = tmp_path / "graph.lua"
    note = 'found:rule(function(f) f:emit("note", { text = stream.params.note }) end)'
    script.write_text(
        script.read_text().replace('found:rule("sign")', f'found:rule("sign") {note}')
    )
    GATE.write(tmp_path / "files/other.mp4")
    return flags


def patch(server, name, status=200, /, **fields):
    response = server.http.patch(f"/sources/{name}", json=fields)
    assert response.status_code == status, response.text
    return response.json()


def note_of(record):
    return next(event.get("text") for event in record["events"] if event["type"] == "note")


def drawn_crossings(server, name):
    return server.sources()[name].get("lines", {}).get("drawn", {}).get("in", 0)


def tracked(server, name):
    return ids_in(next_record(server, name, ids_in))


def test_a_change_keeps_what_it_does_not_concern(flags, tmp_path):
    with Server(tmp_path, *flags) as server:
        before = wait_for(lambda: crossings(server, "a"), pause=0.05)
        with server.events(source="a") as events:
            heard = [next(events)[1]]
            params = {"model": "***", "note": "hunter2", "every": 2}
            changed = patch(server, "a", params=params, drawings=[LINE])
            assert changed["params"] == {"model": "a", "note": "***", "every": 2}
            assert changed["drawings"] == [LINE] and crossings(server, "a") >= before
            while note_of(heard[-1]) != "hunter2":
                heard.append(next(events)[1])
        numbers = [record["frame"] for record in heard]
        assert numbers == sorted(set(numbers))
        wait_for(lambda: drawn_crossings(server, "a"), pause=0.05)

        for status, fields in [
            (422, {"params": {"model": "none"}}),
            (422, {"params": {"model": "a", "new": "***"}}),
            (422, {"drawings": [LINE | {"points": [[0, 0]]}]}),
            (422, {"drawings": [LINE | {"name": "gate"}]}),
            (422, {"url": "rtsp://***@127.0.0.1:1/a"}),
            (422, {"url": None}),
            (422, {"name": "c"}),
            (403, {"url": "../graph.lua", "drawings": []}),
        ]:
            patch(server, "a", status, **fields)
        patch(server, "c", 404, drawings=[])
        earlier, ids = server.sources(), tracked(server, "a")
        assert all(earlier["a"][key] == changed[key] for key in ("url", "params", "drawings"))

        # A new tracker would number from there.
        assert max(ids) < IDS_PER_TRACKER

        other = next_record(server, "b")["frame"]
        moved = patch(server, "a", url="other.mp4")
        assert moved["url"].endswith("other.mp4")
        assert moved["processed"] >= earlier["a"]["processed"]
        assert moved["lines"]["drawn"]["in"] >= earlier["a"]["lines"]["drawn"]["in"]
        assert min(tracked(server, "a")) > max(ids)
        assert note_of(next_record(server, "a")) == "hunter2"
        assert note_of(record := next_record(server, "b")) is None and record["frame"] > other

        models = server.http.get("/models").json()
        assert list(models) == ["a-best", "b-best"]
        model = models["a-best"]
        assert (model["task"], model["device"], model["input_size"]) == (
            "detect",
            "cpu",
            [160, 160],
        )
        assert (
            model["images"]
            and next_record(server, "a", ids_in)["objects"][0]["label"] in (model["labels"])
        )
        assert "hunter2" not in server.http.get("/sources").text + server.log


def test_changes_outlast_a_worker_and_the_server(flags, tmp_path):
    out = tmp_path / "out"
    flags = *flags, "--out", out
    with Server(tmp_path, *flags, "--workers", 1) as server:
        body = {"url": "gate.mp4", "name": "c", "params": {"model": "a"}, "drawings": [LINE]}
        assert server.http.post("/sources", json=body).json()["drawings"] == [LINE]
        patch(server, "a", params={"model": "a", "note": "first"}, drawings=[LINE])
        before = wait_for(lambda: drawn_crossings(server, "a"), pause=0.05)
        assert patch(server, "a", url="other.mp4")["lines"]["drawn"]["in"] >= before
        os.kill(process_of(server, "a"), signal.SIGKILL)
        wait_for(lambda: server.sources()["a"]["state"] == "reconnecting")
        patch(server, "c", params={"model": "b", "note": "while down"})
        assert note_of(next_record(server, "c")) == "while down"
        assert note_of(next_record(server, "a")) == "first"
        wait_for(lambda: drawn_crossings(server, "a") > before, pause=0.05)
    written = [record for path in sorted(out.glob("a.*Z.jsonl")) for record in records(path)]
    events = [event for record in written for event in record["events"]]
    counts = [e["count"] for e in events if e["type"] == "cross" and e["name"] == "drawn"]
    assert counts == list(range(1, len(counts) + 1))

    stored = out / ".videoinfer/sources.json"
    content = json.loads(stored.read_text())
    content["sources"].append({"url": "gone.mp4", "name": "held", "params": {"model": "a"}})
    stored.write_text(json.dumps(content))
    never = {"videoinfer.server.service._WATCH_SECONDS": 3600}
    with Server(tmp_path, *flags, constants=never) as server:
        sources = server.sources()
        assert sources["a"]["url"].endswith("other.mp4") and sources["held"]["state"] == "held"
        assert sources["a"]["drawings"] == sources["c"]["drawings"] == [LINE]
        assert sources["a"]["lines"]["drawn"]["in"] >= len(counts)
        patch(server, "held", 403, drawings=[LINE])
        patch(server, "held", url="gate.mp4")
        server.wait_for_frames("held")

        stored.unlink()
        stored.mkdir()
        patch(server, "a", 507, url="gate.mp4", params={"model": "a"}, drawings=[])
        after = server.sources()["a"]
        assert all(after[key] == sources["a"][key] for key in ("url", "params", "drawings"))
        assert note_of(next_record(server, "a")) == "first"


def used_folder(tmp_path):
    """One in which a camera has run, so that a server's start there is a restart."""
    store_history(OutputDir(tmp_path / "out"), "gone", CameraHistory(), None, 0, True)
    return tmp_path / "out"


def test_the_list_is_watched(flags, tmp_path):
    table, header = tmp_path / "list.csv", "url,name,model,note\n"
    a, b, unnamed = "files/gate.mp4,a,a,\n", "files/gate.mp4,b,b,\n", "files/other.mp4,,a,\n"
    table.write_text(header + a + b + "files/gate.mp4,refused,none,\n")
    quick = {"videoinfer.server.list_watcher._REMOVAL_SECONDS": 0.3}

    def states():
        return {name: own["state"] == "held" for name, own in server.sources().items()}

    with Server(tmp_path, *flags, "--out", used_folder(tmp_path), constants=quick) as server:
        assert states() == {"a": False, "b": False, "refused": True}
        patch(server, "b", params={"model": "***", "note": "edited"}, drawings=[LINE])
        with server.events(source="a") as events:
            table.write_text(header + a + "files/gate.mp4,b\nrtsp://me:s3cret@,c\n")
            wait_for(lambda: server.metrics()["source_list_failed",], pause=0.05)
            assert "list.csv:4: " in server.log and "s3cret" not in server.log
            assert states() == {"a": False, "b": False, "refused": True}

            # As Excel saves it.
            text = header + a + unnamed + "files/gate.mp4,refused,b,\n"
            (tmp_path / "new").write_text(text.replace(",", ";"), "utf-8-sig", newline="\r\n")
            (tmp_path / "new").rename(table)
            wait_for(lambda: states() == dict.fromkeys(["a", "refused", "other.mp4"], False))
            assert not server.metrics()["source_list_failed",]

            table.write_text(header + a[:-1] + "listed\n" + b + "files/gate.mp4,refused\n")
            heard = [next(events)[1]]
            while note_of(heard[-1]) != "listed":
                heard.append(next(events)[1])
        numbers = [record["frame"] for record in heard]
        assert numbers == sorted(set(numbers))
        # Its row now names no model, so it runs on with the one that it has.
        wait_for(lambda: states() == {"a": False, "b": False, "refused": False})
        assert "runs as before" in server.sources()["refused"]["message"]
        assert server.metrics()["source_list_failed",]
        server.wait_for_frames("refused")
        patch(server, "refused", params={"model": "a"})
        assert not server.metrics()["source_list_failed",]
        assert server.sources()["b"]["drawings"] == [LINE]
        assert note_of(next_record(server, "b")) == "edited"


def test_a_list_of_which_no_row_can_run_stops_the_server(flags, tmp_path):
    (tmp_path / "a/best.onnx").write_text("not a model")
    rows = "".join(f"files/gate.mp4,{number},a\n" for number in range(5))
    (tmp_path / "list.csv").write_text("url,name,model\n" + rows)
    with pytest.raises(AssertionError, match=r"error: no source can run: .*best\.onnx"):
        Server(tmp_path, *flags, "--out", used_folder(tmp_path))


def test_a_refused_password_is_mended(tmp_path, shapes_model):
    flags = "--model", shapes_model, "--device", "cpu"
    with MediaMtx() as cameras, Camera(cameras.url("locked")), Server(tmp_path, *flags) as server:
        server.add("a", cameras.url("locked", password="wr0ngPw"))
        wait_for(lambda: "401" in (server.sources()["a"]["message"] or ""), pause=0.05)
        shown = server.sources()["a"]["url"]
        patch(server, "a", url=shown.replace("***", f"***:{quote(PASSWORD, safe='')}"))
        server.wait_for_frames("a")
        elsewhere = shown.replace("127.0.0.1", "localhost")
        assert "Type the user" in patch(server, "a", 409, url=elsewhere)["detail"]
        whole = cameras.url("locked", password=PASSWORD).replace("127.0.0.1", "localhost")
        assert patch(server, "a", url=whole)["url"] == elsewhere
        server.wait_for_frames("a")
        assert "wr0ngPw" not in server.log and PASSWORD[:4] not in server.log


def test_no_error_quotes_a_secret_param(flags, tmp_path):
    script = tmp_path / "graph.lua"
    rule = "found:rule(function() if stream.params.token then error(stream.params.token) end end)"
    good = script.read_text().replace("found:drawn()", rule)
    script.write_text(good)
    with Server(tmp_path, *flags, "--out", tmp_path / "out") as server:
        patch(server, "a", params={"model": "a", "token": "hunter2"})
        seen = [wait_for(lambda: server.sources()["a"]["message"], pause=0.05)]
        for mistake in (
            "error(stream.params.token)",
            "found:track { min_iou = stream.params.token }",
        ):
            script.write_text(good.replace(rule, mistake))
            seen.append(server.http.post("/graph/reload").json()["detail"])
        assert all("***" in text for text in seen), seen
        seen += [server.http.get("/wall/state").text]
    seen += [server.log, *(path.read_text() for path in (tmp_path / "out").glob("*.json*"))]
    assert not [text for text in seen if "hunter2" in text]
