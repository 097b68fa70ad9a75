"""The report's page, in Chromium."""

import base64
import csv
import io
import os
import shutil
import socket
import time

import pytest
from PIL import Image

from tests.support.clips import Clip
from tests.support.folders import (
    NOON,
    cross,
    record,
    thing,
    visit,
    write_lines,
    write_source,
    write_summary,
)
from tests.support.jobs import command, records, summary
from tests.support.serving import Server
from tests.support.waiting import wait_for
from tests.system.test_server_page import HOSTILE, browser  # noqa: F401
from videoinfer.media.decode.live.reader import FrameSequencer
from videoinfer.sinks.history import CameraHistory, store_history
from videoinfer.sinks.output_dir import OutputDir
from videoinfer.sources.names import utc_stamp
from videoinfer.stats import SourceStats
from videoinfer.tools.report import HtmlReport

ROWS = "rows => rows.map(row => [...row.cells].map(c => c.innerText.trim()).filter(Boolean))"
BOX = "path => ['x', 'y', 'width', 'height'].map(key => path.getBBox()[key])"
# The top and bottom of a band at a share of the chart's width, in the units of its axis.
EXTENT = """(path, share) => {
  const { width, height } = path.ownerSVGElement.viewBox.baseVal;
  const top = Number([...path.closest(".plot").querySelectorAll(".y")].at(-1).textContent);
  const inside = [...Array(height).keys()].filter(
    (y) => path.isPointInFill(new DOMPoint(share * width, height - y - 0.5)));
  return inside.length ? [inside[0], inside.at(-1) + 1].map((y) => (y * top) / height) : null;
}"""


@pytest.fixture
def show(browser):  # noqa: F811
    """Opens a folder's report. It fails on a request, a dialog or a breach of the policy."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("request", lambda sent: sent.is_navigation_request() or faults.append(sent.url))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("console", lambda line: faults.append(line.text))
    page.faults = faults

    def show(folder):
        HtmlReport(folder).write(folder / "report.html")
        page.goto((folder / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        return page

    yield show
    page.close()
    assert not faults


def table(page, selector):
    return page.locator(f"{selector} tbody tr").evaluate_all(ROWS)


def totals(page):
    tiles = [tile.splitlines() for tile in page.locator("#totals > div").all_inner_texts()]
    return {name: values for name, *values in tiles}


def pictures(page, selector):
    urls = page.locator(f"{selector} img").evaluate_all("all => all.map(image => image.src)")
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def test_the_totals(tmp_path, show):
    cars, person = [thing(track_id=n) for n in range(3)], thing("person", track_id=7)
    happenings = [cross("in"), cross("in"), cross("out"), visit(1), visit(2)]
    endings = [visit(1, 2), visit(0, 5), {"type": "alarm"}]
    last = [{"objects": [cars[0], person], "events": each} for each in (happenings, endings)]
    write_source(tmp_path, "a", *[cars] * 500, *[[cars[0], person]] * 498, *last)
    write_source(tmp_path, "b", {"error": "rule.lua:3: oops"})
    write_lines(tmp_path / "cam.20261225T120000Z.jsonl", [record("cam", 0, wall_time=NOON)])
    sources = {
        "a": {"processed": 1000, "skipped": 30, "still": 20, "videos": [{"message": "disk slow"}]},
        "b": {"status": "partial", "failed": 1},
        "c": {"status": "failed", "message": "c: no such file"},
    }
    stages = {"decode": 2.5, "encoding": 90}
    write_summary(tmp_path, sources, limited_by="video", stage_seconds=stages)
    page = show(tmp_path)

    assert totals(page) == {
        "Sources": ["4", "1 ok, 1 partial, 1 failed, 1 unknown"],
        "Video": ["40 s"],
        "Frames": ["1,001", "and 1 that failed"],
        "Objects": ["2,500", "2.5 per frame"],
        "Tracks": ["4"],
        "Crossings": ["3", "2 in, 1 out"],
    }
    assert page.locator("section").first.locator("li").all_inner_texts() == [
        "failed c no such file",
        "partial b 1 frame(s) failed, the first with: rule.lua:3: oops",
        "ok a Its video: disk slow",
    ]
    assert table(page, "#labels") == [["car", "2,000", "3"], ["person", "500", "1"]]
    assert table(page, "#lines") == [["entry", "3 car", "2", "1"]]
    stays = [["1 s to 3 s", "1"], ["3 s to 10 s", "1"]]
    assert table(page, "#zones") == [["queue", "2", "2", "2", "3.5 s", "5 s"], *stays]
    assert table(page, "#rules") == [["alarm", "1"]]
    assert table(page, "#sources")[0] == ["a", "ok", "40 s", "1,000", "2,500", "4", "2", "1"]
    assert table(page, ".stages") == [["decode", "2.5 s"], ["encoding", "1 min 30 s"]]
    outcomes = {"processed": "1,000", "skipped": "10", "skipped as still": "20", "failed": "1"}
    assert dict(table(page, ".outcomes")) == outcomes
    assert "encoding video limited" in page.inner_text(".run")

    files, live = page.locator(".timeline").all()
    bands = [files.locator(f"path.c{colour}").first for colour in (0, 1)]
    assert [band.evaluate(EXTENT, 0.49) for band in bands] == [[0, 3], None]
    later = [edge for band in bands for edge in band.evaluate(EXTENT, 0.51)]
    assert later == pytest.approx([0, 1, 1, 2], abs=0.01)
    assert files.locator("figure").count() == 3
    assert "UTC, from 2026-12-25 12:00:00" in live.inner_text()


def test_hostile_text_stays_text(tmp_path, show):
    folder, text = tmp_path / HOSTILE, f"</style></title></svg>{HOSTILE}{{{{7*7}}}}"
    found = [cross("in", text, label=text, crop="a.jpg"), visit(0, 1, text), {"type": text}]
    found.append({"type": "lost", "crop": text})
    write_source(folder, HOSTILE, {"objects": [thing(text, track_id=1)], "events": found})
    write_source(folder, "long", [thing("w" * 100_000)])
    write_lines(folder / os.fsdecode(b"<i>\xff.jsonl"), [{}])
    Image.new("RGB", (9, 9)).save(folder / "a.jpg")
    video = {"encoder": text, "software_reason": text, "message": text}
    state = {"status": '"><i>', "message": text, "decoder": text, "videos": [video]}
    fields = {"device": {"name": text}, "stage_seconds": {text: 1}, "models": {text: {}}}
    write_summary(folder, {HOSTILE: state}, **fields)
    page = show(folder)

    assert page.title().startswith(HOSTILE) and HOSTILE in page.inner_text("#sources")
    for part in "#problems #labels #lines #zones #rules #cards #crops .run #omissions".split():
        assert text in page.inner_text(part), part
    assert page.locator("img").count() == 1 and page.locator("i, script, [onerror]").count() == 0
    assert (folder / "report.html").stat().st_size < 40_000


def test_a_zone_without_a_tracker_claims_no_entries(tmp_path, show):
    write_source(tmp_path, "a", [thing(zones=["lawn"])] * 3)
    page = show(tmp_path)
    [[name, entered, left, most, *_]] = table(page, "#zones")
    assert (name, entered, left, most) == ("lawn", "\N{EN DASH}", "\N{EN DASH}", "3")
    assert "Zone lawn: at most 3 at once" in page.inner_text("#cards")


def test_lines_and_zones_on_the_picture_and_over_time(tmp_path, show):
    linger = visit(1, 5) | {"type": "linger"}
    at = {10: [cross("in", speed_kmh=30), cross("in", speed_kmh=50), visit(1)], 15: [linger]}
    for first in (0, 90):
        lines = [
            record("gate", n, time=n, wall_time=NOON + n, events=at.get(n, []))
            for n in range(first, first + 30)
        ]
        lines = [line | {"frame": line["frame"] - 60 * bool(first)} for line in lines]
        write_lines(tmp_path / f"gate.{utc_stamp(NOON + first)}.jsonl", lines)
    geometry = [
        {"kind": "line", "name": "entry", "points": [[0.25, 0.5], [0.75, 0.5]]},
        {"kind": "zone", "name": HOSTILE, "points": [[0, 0], [0.5, 0], [0.5, 0.2]]},
    ]
    stats = {"url": "u", "geometry": geometry, "lines": {"entry": {"in": 900, "out": 7}}}
    write_summary(tmp_path, {"gate": stats}, timezone="Asia/Kolkata")
    page = show(tmp_path)

    assert table(page, "#lines") == [["entry", "2 car", "2", "0", "40 km/h", "50 km/h"]]
    assert table(page, "#zones")[0][-1] == "1" and not page.locator("#rules").count()
    assert table(page, "#running") == [["gate", "entry", "900 in, 7 out"]]
    assert "not for 1 min in 1 gap" in page.inner_text("#cards")
    assert "Asia/Kolkata, from 2026-12-25 17:30:00" in page.inner_text(".timeline")
    line, zone = page.locator(".places .chart").all()
    assert line.locator(".x").all_text_contents()[:2] == ["17:30:00", "17:30:30"]
    assert line.locator("path.c0").evaluate(EXTENT, 10.5 / 120) == [0, 2]
    assert zone.locator("path[class^=c]:not(.covered)").evaluate(EXTENT, 10.5 / 120) == [0, 1]
    assert line.locator(".covered").evaluate(EXTENT, 0.5) is None
    # The line runs from left to right, so its arrow points down.
    box = page.locator(".view .line").evaluate(BOX)
    assert box == [120, 135, 240, 26] and not page.locator("[onerror]").count()


def test_the_folder_of_a_running_server(tmp_path, show, shapes_model):
    """One camera never connects, and the other gets a line some time after it has started."""
    out, clip = tmp_path / "out", Clip(frames=24).write(tmp_path / "loop.mp4")
    line = {"kind": "line", "name": "late", "points": [[0.1, 0.95], [0.9, 0.95]]}

    def counts():
        rows = csv.DictReader(command("counts", out, "--interval", "1s").stdout.splitlines())
        return [row["count"] for row in rows if row["source"] == "loop.mp4"]

    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"rtsp://admin:hunter2@127.0.0.1:{refusing.getsockname()[1]}/dead"
        flags = "--model", shapes_model, "--device", "cpu", "--track", "--out", out
        with Server(tmp_path, clip, url, *flags) as server:
            server.wait_for_frames("loop.mp4", 30)
            server.http.patch("/sources/loop.mp4", json={"drawings": [line]}).raise_for_status()
            wait_for(lambda: counts()[-1:] == ["0"], pause=0.2)
            assert counts()[0] == ""
            wait_for(
                lambda: show(out).locator("#problems li", has_text="refused").count(), pause=0.2
            )
            page = show(out)
    assert page.locator("#problems li").first.inner_text().startswith("failed 127.0.0.1")
    assert "late" in page.locator(".view text").all_text_contents()
    assert "hunter2" not in page.content()


@pytest.mark.parametrize("is_decoding_slow", [False, True])
def test_decoding_is_blamed_only_if_it_lagged(
    tmp_path, show, shapes_model, request, monkeypatch, is_decoding_slow
):
    clip = Clip(frames=60 if is_decoding_slow else 8).write(tmp_path / "a.mp4")
    earlier_run = CameraHistory(report=SourceStats(frames=500, dropped=500))
    store_history(OutputDir(out := tmp_path / "out"), "a.mp4", earlier_run, None, 0, True)
    emit = FrameSequencer.emit

    def stalling(sequencer, wanted):
        if sequencer.frames == 1 and is_decoding_slow:
            time.sleep(3)
        return emit(sequencer, wanted)

    monkeypatch.setattr(FrameSequencer, "emit", stalling)
    if not is_decoding_slow:
        request.getfixturevalue("patient")
    command("run", clip, "--pace", "once", "--model", shapes_model, "--device", "cpu", "--out", out)
    verdict = "Decoding limited the run" if is_decoding_slow else "The run kept up"
    assert verdict in show(out).inner_text(".run")


def test_the_policy_would_stop_a_script(tmp_path, show):
    write_source(tmp_path, "a", [])
    page, report = show(tmp_path), tmp_path / "report.html"
    report.write_text(report.read_text().replace("<main>", "<script>window.ran = 1</script><main>"))
    page.reload()
    assert page.evaluate("window.ran") is None and "Security Policy" in page.faults.pop()


def test_only_crops_inside_the_folder_are_read(tmp_path, show):
    out, secret = tmp_path / "out", tmp_path / "secret.jpg"
    paths = [f"a.crops/{name}.jpg" for name in ("good", "link", "text", "pipe", "gone", "\0")]
    paths += ["../secret.jpg", str(secret)]
    write_source(out, "a", {"events": [cross("in", crop=path) for path in paths]})
    (out / "a.crops").mkdir()
    Image.new("RGB", (9, 9)).save(secret)
    Image.new("RGB", (1000, 2000)).save(out / paths[0])
    (out / paths[1]).symlink_to(secret)
    (out / paths[2]).write_text("no picture")
    os.mkfifo(out / paths[3])
    page = show(out)
    assert [picture.size for picture in pictures(page, "#crops")] == [(80, 160)]
    assert "outside the folder: 7" in page.inner_text("#omissions")


def test_a_real_job_and_its_pictures(tmp_path, videos, shapes_model, show):
    inputs, out = shutil.copytree(videos.folder, tmp_path / "in"), tmp_path / "out"
    command("run", inputs, "--model", shapes_model, "--device", "cpu", "--out", out)
    page = show(out)
    written = [line for path in out.rglob("*.jsonl") for line in records(path)]
    assert totals(page)["Frames"] == [str(summary(out)["processed"])]
    assert totals(page)["Objects"][0] == str(sum(len(line["objects"]) for line in written))
    sizes = [picture.size for picture in pictures(page, "#cards")]
    assert len(sizes) == 3 and sizes[1:] == [(480, 272), (240, 320)]

    Clip(size=(192, 128), frames=2).write(out / "a.mp4.annotated.mp4")
    (out / "gate/b.mp4.annotated.mp4.part").touch()
    shutil.copy(inputs / "a.mp4", inputs / "gate/c.MKV")
    write_lines(out / "live.20261225T120000Z.jsonl", [record("live", 0, wall_time=NOON)])
    Clip(size=(128, 192), frames=2).write(out / "live.20261225T120000Z.annotated.mp4")
    (out / "live.20261225T130000Z.annotated.mp4").write_text("cut short")
    assert [picture.size for picture in pictures(show(out), "#cards")] == [(192, 128), (128, 192)]


def test_many_sources_are_all_counted_but_not_all_listed(tmp_path, show):
    for number in range(700):
        write_source(tmp_path, f"{number:03}", [thing(f"kind {number}")] * (1 + (number == 699)))
    write_summary(tmp_path, {f"bad {number}": {"status": "failed"} for number in range(150)})
    page = show(tmp_path)
    assert totals(page)["Sources"][0] == "850" and totals(page)["Objects"][0] == "701"
    listed = table(page, "#sources")
    assert len(listed) == 500 and listed[-1][0] == "699"
    assert page.locator("#cards section").count() == 24 and "699" in page.inner_text("#cards")
    for words in ("50 more problems", "670 more labels", "other 350", "The 24 sources with"):
        assert words in page.inner_text("main")
