"""GET /events and GET /files, over folders that no camera has had to run for."""

import os
import shutil
import sqlite3
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from tests.support.live_folders import CROSS, line, put, records_file, running, segment
from tests.support.waiting import wait_for
from videoinfer.config import RunConfig
from videoinfer.sinks.index.store import IndexStore
from videoinfer.sinks.live_files import LiveFiles
from videoinfer.sinks.output_dir import OutputDir
from videoinfer.sources.names import utc_stamp
from videoinfer.util.threads import executor

httpx = pytest.importorskip("httpx")
pytest.importorskip("fastapi")

NOON = 1_767_268_800  # 2026-01-01T12:00Z
LINGER = {"type": "linger", "name": "bay", "dwell_seconds": 5.0}


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr("videoinfer.server.past_events._POLL_SECONDS", 0.01)
    monkeypatch.setattr("videoinfer.server.past_events._SWEEP_SECONDS", 0.01)
    monkeypatch.setattr("videoinfer.server.past_events._WAIT_SECONDS", 60)
    (tmp_path / "out/.videoinfer").mkdir(parents=True)
    return tmp_path / "out"


@contextmanager
def serving(out, file_sources=()):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from videoinfer.server.errors import HttpError
    from videoinfer.server.evidence import evidence_routes
    from videoinfer.server.http import error_response
    from videoinfer.server.past_events import PastEvents

    folder = OutputDir(out)
    folder.file_sources = file_sources
    with closing(PastEvents(LiveFiles(folder))) as past, executor("test", 1) as pool:
        config = RunConfig(timezone="Europe/Berlin")
        service = SimpleNamespace(past_events=past, queries=pool, reads=pool, config=config)
        service.index = IndexStore(out)
        app = FastAPI(exception_handlers={HttpError: lambda _, e: error_response(e.status, str(e))})
        app.include_router(evidence_routes(service, None))
        past.start()
        assert past.is_complete.wait(60)
        with TestClient(app) as client:
            yield client


def times(client, query=""):
    answer = client.get(f"/events?{query}").raise_for_status().json()
    return [event["wall_time"] - NOON for event in answer["events"]]


def test_events_are_found_by_source_type_and_time_with_no_history(out):
    records_file(out, "gate/north", NOON, CROSS, LINGER, CROSS)
    records_file(out, "gate/north", NOON + 10, LINGER | {"source": "a rule's", "frame": "own"})
    records_file(out, "yard", NOON + 3, CROSS, CROSS)
    shutil.copytree(out / "gate", out / "backup")
    put(out / f"yard.{utc_stamp(NOON + 20)}.jsonl", line("a file's", NOON + 20, CROSS), NOON)
    with serving(out) as client:
        where = {"source": "gate/north", "wall_time": NOON + 10, "frame": 0}
        assert client.get("/events?limit=1").json()["events"] == [where | LINGER]
        assert times(client, "source=&type=&start=&end=&cursor=") == [10, 4, 3, 2, 1, 0]
        assert times(client, "source=yard") == [4, 3]
        assert times(client, "source=yard&source=gate/north&type=cross") == [4, 3, 2, 0]
        assert times(client, "source=gate") == times(client, "type=%25") == []
        for start in (NOON + 1, NOON + 0.001, "2026-01-01T12:00:01Z", "2026-01-01 13:00:01"):
            for end in (NOON + 4, "2026-01-01T14:00:04%2B02:00", "2026-01-01t14:00:04+02:00"):
                assert times(client, f"start={start}&end={end}") == [3, 2, 1]
        for bad in ("start=noon", "end=nan", "end=1e300", "cursor=1", "limit=0", "limit=1001"):
            assert client.get(f"/events?{bad}").status_code == 422


def test_pages_neither_repeat_nor_skip_events_of_one_moment(out):
    for camera in "abc":
        lines = [
            line(camera, NOON, *[CROSS | {"count": 2 * f + n} for n in (0, 1)]) for f in (0, 1)
        ]
        put(out / f"{camera}.{utc_stamp(NOON)}.jsonl", b'{damaged "events"\n'.join(lines), NOON)
    with serving(out) as client:
        found, answer = [], {"next": ""}
        while answer["next"] is not None:
            answer = client.get("/events", params={"limit": 3, "cursor": answer["next"]}).json()
            found += [(event["source"], event["count"]) for event in answer["events"]]
            assert len(answer["events"]) == 3
    assert sorted(found) == [(camera, count) for camera in "abc" for count in range(4)]


def test_new_events_are_found_without_a_sweep(out, monkeypatch):
    monkeypatch.setattr("videoinfer.server.past_events._SWEEP_SECONDS", 600)
    with serving(out) as client:
        running(out, "a", path := records_file(out, "a", NOON, CROSS))
        wait_for(lambda: times(client) == [0])
        with path.open("ab", buffering=0) as file:
            file.write(line("a", NOON + 0.25, CROSS) + (last := line("a", NOON + 0.5, CROSS))[:-9])
            wait_for(lambda: times(client) == [0.25, 0])
            file.write(last[-9:])
        records_file(out, "a", NOON + 1, CROSS)
        running(out, "a", records_file(out, "a", NOON + 2, CROSS))
        wait_for(lambda: times(client) == [2, 1, 0.5, 0.25, 0])


def test_the_index_is_made_again_whatever_is_wrong_with_it(out):
    def later_format():
        with closing(sqlite3.connect(index)) as database:
            database.executescript("DELETE FROM events; PRAGMA user_version = 99")

    def torn():
        index.write_bytes(index.read_bytes()[:8192].ljust(index.stat().st_size, b"\xff"))

    index, path = out / ".videoinfer/events.sqlite", records_file(out, "a", NOON, CROSS, CROSS)
    for harm in (
        lambda: None,
        index.unlink,
        lambda: index.write_text("?" * 99),
        torn,
        later_format,
    ):
        harm()
        with serving(out) as client:
            assert times(client) == [1, 0]
    with serving(out) as client:
        index.unlink()
        assert times(client) == [1, 0] and index.exists()
        path.write_bytes(path.read_bytes().replace(b"801", b"807"))
        wait_for(lambda: times(client) == [7, 0])


def test_the_index_shrinks_with_the_records(out):
    paths = [records_file(out, "a", NOON + 5000 * n, *[CROSS] * 4000) for n in range(3)]
    index = out / ".videoinfer/events.sqlite"
    with serving(out) as client:
        assert times(client, "limit=1") == [13_999]
    before = index.stat().st_size
    paths[0].unlink()
    with serving(out) as client:
        paths[2].unlink()
        assert times(client, "limit=1") == [8999]
    assert index.stat().st_size < before / 2


def test_ranges_of_a_clip_that_grows(out):
    *_, video, crop, clip = segment(out, "gate/nörd #1", NOON)
    url, content = f"/files/{quote(str(clip.relative_to(out)))}", os.urandom(600_000)
    with serving(out) as client:
        for path, kind in ((crop, "image/jpeg"), (video, "video/mp4"), (clip, "video/mp4")):
            answer = client.get(f"/files/{quote(str(path.relative_to(out)))}")
            assert (answer.content, answer.headers["content-type"]) == (bytes(100), kind)
        clip.write_bytes(content)
        assert client.head(url).headers["content-length"] == "600000"
        parts = {"0-": (0, 599_999), "5-9": (5, 9), "-4": (599_996, 599_999)}
        for wanted, (first, last) in (parts | {"9-999999": (9, 599_999)}).items():
            answer = client.get(url, headers={"range": f"bytes={wanted}"})
            assert (answer.status_code, answer.content) == (206, content[first : last + 1])
            assert answer.headers["content-range"] == f"bytes {first}-{last}/600000"
        for wanted in ("600000-", "-0"):
            answer = client.get(url, headers={"range": f"bytes={wanted}"})
            assert (answer.status_code, answer.headers["content-range"]) == (416, "bytes */600000")
        for wanted in ("9-5", "0-1,5-6", "x", "-"):
            assert client.get(url, headers={"range": f"bytes={wanted}"}).content == content


def test_nothing_but_cameras_pictures_is_served(out, tmp_path):
    stamp, other = utc_stamp(NOON), utc_stamp(NOON + 1)
    crop = f"a.crops/{stamp}-0-7.jpg"
    for folder in (out, tmp_path, out / ".videoinfer", out / "copy"):
        segment(folder, "a", NOON)
    for camera in ("b", "linked/a"):
        running(out, camera, None)
    (out / "b.crops").symlink_to(tmp_path / "a.crops")
    (out / "linked").symlink_to(tmp_path)
    secret = put(out / ".videoinfer/sources.json", b"password", NOON)
    (out / f"a.crops/{stamp}-1-1.jpg").symlink_to(secret)
    os.mkfifo(out / f"a.crops/{stamp}-2-2.jpg")
    (out / f"a.crops/{stamp}-3-3.jpg").mkdir()
    theirs = "holiday.jpg", "a.crops/me.jpg", "a.crops/x.html", f"a.{other}.annotated.mp4"
    for name in theirs:
        put(out / name, b"<script>", NOON)
    refused = [
        *theirs,
        *(f"{lead}/{crop}" for lead in ("%2e%2e", "a.crops/%2e%2e/%2e%2e", "%2e", "", tmp_path)),
        *(f"{lead}/{crop}" for lead in (".videoinfer", "copy", "linked", "%00", "%ff", "x" * 300)),
        *(f"a.crops/{stamp}-{n}-{n}.jpg" for n in (1, 2, 3, 4, "5" * 300)),
        *(f"..%2f{crop}", f"..%5c{crop}", f"%252e%252e/{crop}", f"b{crop[1:]}", f"{crop}/", ""),
        *(".videoinfer/sources.json", f"a.{stamp}.jsonl", f"a.{stamp}.parquet", "a.crops"),
    ]
    with serving(out, file_sources={f"a.{other}"}) as client:
        assert client.get(f"/files/{crop}").status_code == 200
        assert [path for path in refused if client.get(f"/files/{path}").status_code != 404] == []
